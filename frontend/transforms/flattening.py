"""Flattening: restate an element-wise program over one axis, whose length is a parameter.

    s[] = 2 * rate[]                                 s[] = 2 * rate[]
    y[i < 3, j < 4] = w[i, j] - s[] * g[i, j]   ->   y[i < n] = w[i] - s[] * g[i]

A program is element-wise if each tensor has either the shape of the outputs or a single element,
each statement is a definition that reads at its own indices, and no index or size is used as a
number. On row-major arrays the flat program then gives the same results, and so it does on any
range of their elements. Programs that differ only in their shapes flatten to one object, so one
kernel serves every rank.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr, Param, Read, Tensor, Var


class Flattener:
    """Nodes are interned, so programs that are built of the same leaves can be compared."""

    def __init__(self, length: Param) -> None:
        self.length, self._index = length, Var("i", length)
        self._tensors: dict[Hashable, Tensor] = {}
        self._programs: dict[Hashable, ir.Program] = {}

    def flatten(self, program: ir.Program, numbers: Mapping[Expr, Expr]) -> ir.Program | None:
        """The flat form, if there is one. It has no gradient rules.

        `numbers` has the parameters that may be used as numbers, and what is to stand for each.
        """
        body = program.with_body(program.body).body
        stages = [stage for stage in body if isinstance(stage, ir.Define)]
        shape = program.outputs[0].shape
        if len(stages) < len(body) or ZERO in shape or _is_single(program.outputs[0]):
            return None
        if any(output.shape != shape for output in program.outputs):
            return None
        flat: dict[Tensor, Tensor] = {}
        for n, tensor in enumerate((*program.inputs, *(stage.tensor for stage in stages))):
            if tensor.shape != shape and not _is_single(tensor):
                return None
            own = replace(tensor, shape=(self.length,) if tensor.shape == shape else ())
            flat[tensor] = self._tensors.setdefault((n, own.dtype, own.shape, own.bounds), own)
        defines = []
        for stage in stages:
            if (value := self._value(stage, flat, numbers)) is None:
                return None
            axes = (self._index,) if flat[stage.tensor].shape else ()
            defines.append(ir.Define(flat[stage.tensor], axes, value, stage.span))
        inputs = tuple(flat[tensor] for tensor in program.inputs)
        outputs = tuple(flat[tensor] for tensor in program.outputs)
        key = inputs, tuple((define.tensor, define.value) for define in defines), outputs
        return self._programs.setdefault(key, ir.Program(inputs, tuple(defines), outputs))

    def _value(
        self, stage: ir.Define, flat: Mapping[Tensor, Tensor], numbers: Mapping[Expr, Expr]
    ) -> Expr | None:
        if stage.value.reduces:
            return None
        own, replacements = tuple(axis.value for axis in stage.axes), dict(numbers)
        for e in rewrite.walk(stage.value, enter=lambda e: not isinstance(e, Read)):
            if isinstance(e, Var | Param) and e not in numbers:
                return None
            if isinstance(e, Read):
                tensor = flat[e.tensor]
                if tensor.shape and not flat[stage.tensor].shape:
                    return None
                if e.args != (own if tensor.shape else (ZERO,) * len(e.args)):
                    return None
                replacements[e] = build.read(tensor, [self._index] if tensor.shape else [])
        return rewrite.replace(stage.value, replacements)


def _is_single(tensor: Tensor) -> bool:
    return all(extent is ONE for extent in tensor.shape)
