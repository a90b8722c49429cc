"""Has the emulator run what is launched on the stand-in driver. Use it with `-p`."""

import ctypes
import traceback

from einsmith.backends.cuda import emulator, loading, nvvm

_LAUNCH_FAILED = 719
_entries = {}
_ptx = loading.ptx


def _remembering(module, architecture, driver_version):
    text = nvvm.ptx(module.text, architecture)[0].encode()
    for entry, function in zip(module.entries, emulator.emulator().load(module)):
        _entries[text, entry.name.encode()] = entry, function
    return _ptx(module, architecture, driver_version)


@ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_char_p] * 2, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.c_size_t
)
def _launch(text, name, blocks, threads, shared, arguments, size):
    # ctypes would only print an exception, and return an arbitrary status.
    try:
        entry, function = _entries[text, name]
        assert (threads, shared) == (entry.threads, entry.kernel.on_chip_bytes)
        assert size == 8 * entry.argument_count
        function(blocks, list((ctypes.c_int64 * entry.argument_count).from_address(arguments)))
    except Exception:
        traceback.print_exc()
        return _LAUNCH_FAILED
    return 0


loading.ptx = _remembering
_hook = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_launch")
_hook.value = ctypes.cast(_launch, ctypes.c_void_p).value
