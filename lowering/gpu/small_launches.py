"""Launch merging: neighbouring small kernels that do not depend on each other become one.

    parallel task < 24 { a[task] = … }        parallel task < 48 {
    parallel task < 24 { b[task] = … }   ->     if task < 24 { a[task] = … }
                                                if task >= 24 { b[task - 24] = … }
                                              }

A kernel that cannot fill the GPU takes about as long as its launch. The combiners of a group's
partial results are such kernels. Assertions keep their own launches, and so their order.
"""

from __future__ import annotations

from dataclasses import fields, replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import Var
from einsmith.lowering.gpu.thread_block import substituted
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Collective, Kernel
from einsmith.lowering.nests.kernels import Kernels
from einsmith.lowering.target import Gpu

_MAX_THREADS = 1024
"""For each processor, in all of a small kernel."""
_MAX_STATEMENTS = 400
_MERGED_FIELDS = (
    "task",
    "body",
    "thread",
    "on_chip",
    "on_chip_bytes",
    "resident_threads",
    "loaded_early",
    "computes",
)
"""A kernel that sets any other, such as one that the host repeats, keeps its own launch."""


def merge_small_launches(module: Kernels, target: Gpu) -> Kernels:
    kernels: list[Kernel] = []
    for kernel in module.kernels:
        if kernels and _can_merge(kernels[-1], kernel, target):
            kernel = _merged(kernels.pop(), kernel)
        kernels.append(kernel)
    return replace(module, kernels=tuple(kernels))


def _can_merge(first: Kernel, second: Kernel, target: Gpu) -> bool:
    assert first.thread and second.thread
    if first.thread.extent is not second.thread.extent:
        return False
    if not (_is_small(first, target) and _is_small(second, target)):
        return False
    pairs = (first.body, second.body), (second.body, first.body)
    return all(
        traverse.written(writer).isdisjoint(traverse.buffers(user)) for writer, user in pairs
    )


def _is_small(kernel: Kernel, target: Gpu) -> bool:
    """And simple: contractions take the registers or the shared memory that others would need."""
    assert kernel.thread
    special = (field.name for field in fields(kernel) if field.name not in _MERGED_FIELDS)
    if any(getattr(kernel, name) for name in special) or kernel.task.extent.measures:
        return False
    if rewrite.hint(kernel.task.extent * kernel.thread.extent) > _MAX_THREADS * target.processors:
        return False
    statements = list(traverse.statements(kernel.body))
    collectives = {s.op for s in statements if isinstance(s, Collective)}
    is_simple = (
        collectives <= {"barrier", "shuffle"} and kernel.on_chip_bytes <= target.block_bytes // 4
    )
    return is_simple and len(statements) <= _MAX_STATEMENTS and not traverse.asserts(kernel.body)


def _merged(first: Kernel, second: Kernel) -> Kernel:
    assert first.thread and second.thread
    count = first.task.extent
    task = Var("task", count + second.task.extent)
    # The algebra relies on the bounds of the old indices, which the branches do not tell it.
    early = build.minimum(task.value, build.maximum(count - 1, 0))
    late = build.maximum(task.value - count, 0)
    body = [
        *loops.when(task.value < count, substituted(first.body, {first.task: early})),
        *loops.when(
            task.value >= count,
            substituted(second.body, {second.task: late, second.thread: first.thread}),
        ),
    ]
    on_chip = {**first.on_chip, **second.on_chip}
    room = max(first.on_chip_bytes, second.on_chip_bytes)
    return replace(
        first,
        task=task,
        body=tuple(body),
        on_chip=on_chip,
        on_chip_bytes=room,
        loaded_early=first.loaded_early | second.loaded_early,
        computes=(*first.computes, *second.computes),
        resident_threads=min(first.resident_threads, second.resident_threads),
    )
