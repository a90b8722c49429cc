"""Runs a job on a device: compiles it there, places its buffers and queues its kernels."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from einsmith.backends import Launch
from einsmith.backends.cuda import arrays
from einsmith.backends.cuda.arrays import DeviceArray
from einsmith.backends.cuda.device import Device, Function
from einsmith.backends.cuda.module import LlvmModule
from einsmith.backends.llvm.expressions import parameter_layout
from einsmith.backends.llvm.failures import Failure
from einsmith.backends.state import STATE
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import Expr, Number
from einsmith.lowering.gpu import lower
from einsmith.lowering.loop_ir.memory import ALIGNMENT

_Code = tuple[LlvmModule, list[Function]]


class Executable:
    """It compiles for each device, and once more if an array does not start on a wide boundary."""

    def __init__(self, default: Callable[[], Device], job: Job) -> None:
        """`default` gives the device for a call whose arrays are all on the host."""
        self.default, self.job = default, job
        self._code: dict[tuple[Device, bool], _Code] = {}

    def __call__(self, values: Sequence[Number]) -> Launch:
        return _Launch(self, values)

    def code(self, device: Device, aligned: bool) -> _Code:
        with STATE.lock:
            if (device, aligned) not in self._code:
                target = device.target if aligned else replace(device.target, vector_bytes=1)
                module = LlvmModule(lower.lower(self.job, target), target)
                with device.active():
                    self._code[device, aligned] = module, device.load(module)
            return self._code[device, aligned]


@dataclass(frozen=True)
class _Kernel:
    function: Function
    blocks: int
    places: list[tuple[int, int]]
    """For each pointer, the number of an array and an offset. The temporaries are number -1."""


class _Launches:
    """The launches for some values of the parameters. The record of a failure comes first."""

    def __init__(self, code: _Code, values: Sequence[Number]) -> None:
        module, functions = code
        loop_module, self.sites = module.loop_module, module.sites
        known = dict(zip(loop_module.parameters, values))

        def size(e: Expr) -> int:
            return int(rewrite.evaluate(e, known))

        layout = parameter_layout(loop_module.parameters)
        self.words = struct.unpack("q" * len(layout), struct.pack(layout, *values))
        start = ALIGNMENT if self.sites else 0
        self.size = own = start + size(loop_module.shared_bytes)
        self.kernels = []
        for entry, function in zip(module.entries, functions):
            blocks = min(size(entry.kernel.task.extent), entry.most_blocks)
            places = [
                (loop_module.arguments.index(buffer), 0)
                if buffer in loop_module.arguments
                else (
                    -1,
                    (own if buffer in entry.kernel.private else start)
                    + size(loop_module.offsets[buffer]),
                )
                for buffer in entry.buffers
            ]
            if entry.kernel.private:
                self.size = max(self.size, own + blocks * size(loop_module.private_bytes))
            if blocks > 0:
                self.kernels.append(_Kernel(function, blocks, [*places, (-1, 0)]))

    def run(self, device: Device, addresses: list[int]) -> None:
        memory = device.allocate(self.size) if self.size else 0
        addresses = [*addresses, int(memory)]
        if self.sites:
            device.upload(int(memory), failure := Failure())
        for kernel in self.kernels:
            pointers = [addresses[n] + offset for n, offset in kernel.places]
            kernel.function(kernel.blocks, (*pointers, *self.words))
        if self.sites:
            device.download(failure, int(memory))
            if failure[0]:
                raise self.sites.error(*failure)


class _Launch:
    def __init__(self, executable: Executable, values: Sequence[Number]) -> None:
        self._executable, self._values, job = executable, values, executable.job
        self._first_output = len(job.program.inputs)
        flags = dict(zip(job.parameters, values))
        self._read = [True] * self._first_output
        self._read += [t in job.adds and bool(flags[job.adds[t]]) for t in job.program.outputs]
        self._launches: dict[tuple[Device, bool], _Launches] = {}

    def __call__(self, given: tuple[Any, ...]) -> None:
        resident = [array for array in given if isinstance(array, DeviceArray)]
        device = resident[0]._device if resident else self._executable.default()
        placed = resident
        if len(resident) < len(given):
            placed = [_placed(device, array, read) for array, read in zip(given, self._read)]
        addresses = [array._address for array in placed]
        key = device, not any(address % device.target.vector_bytes for address in addresses)
        if key not in self._launches:
            self._launches[key] = _Launches(self._executable.code(*key), self._values)
        with device.active():
            self._launches[key].run(device, addresses)
            for array, copy in zip(given[self._first_output :], placed[self._first_output :]):
                if array is not copy and array.size:
                    device.download(arrays.host_bytes(array), copy._address)
            if any(array._foreign for array in resident):
                device.synchronize()


def _placed(device: Device, array: Any, read: bool) -> DeviceArray:
    if isinstance(array, DeviceArray):
        return array
    return (
        arrays.uploaded(device, array) if read else arrays.empty(device, array.shape, array.dtype)
    )
