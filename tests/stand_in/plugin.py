"""Has the emulator run what real pycuda launches on the stand-in driver. Use it with `-p`."""

import ctypes

from einsmith.backends.cuda import driver, emulator, nvvm

_LAUNCH_FAILED = 719
_entries = {}
_load = driver._Driver.load


def _remembering(device, module):
    text = nvvm.ptx(module.text, "sm_90")[0].encode()
    for entry, function in zip(module.entries, emulator.emulator().load(module)):
        _entries[text, entry.name.encode()] = entry, function
    return _load(device, module)


@ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_char_p] * 2, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.c_size_t
)
def _launch(text, name, blocks, threads, shared, arguments, size):
    entry, function = _entries[text, name]
    if (threads, shared) != (entry.threads, entry.kernel.on_chip_bytes):
        return _LAUNCH_FAILED
    function(blocks, list((ctypes.c_int64 * (size // 8)).from_address(arguments)))
    return 0


driver._Driver.load = _remembering
_hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_launch")
_hook.value = ctypes.cast(_launch, ctypes.c_void_p).value
