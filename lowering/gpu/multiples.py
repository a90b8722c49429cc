"""Versioning: code of its own for the calls in which some sizes are multiples of a vector.

A GPU's wide access must be aligned, and a row of `x[M, N]` starts at a multiple of 16 bytes only if
`N` allows it. Where `N` is a parameter, the code is therefore lowered twice:

    x[i * N + j]   ->   if N % 8 == 0:   x[i * 8 * (N // 8) + j]       16 bytes at a time
                        otherwise:       x[i * N + j]                  an element at a time

The first form has the same value, but the index algebra can see that it is aligned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import Expr, Param, Var
from einsmith.lowering.nests.nest import Nest


class Multiples:
    """The assumption that `divisor` divides each of `parameters`, for expressions over `axes`."""

    def __init__(
        self, parameters: Sequence[Param] = (), divisor: int = 1, axes: Iterable[Var] = ()
    ) -> None:
        self.parameters = parameters
        self.condition = build.all_of((p % divisor).equals(0) for p in parameters)
        self._rounded: dict[Expr, Expr] = {
            p: build.maximum(p // divisor, 1) * divisor for p in parameters
        }
        extents = {axis: rewrite.replace(axis.extent, self._rounded) for axis in axes}
        self._axes = {a: Var(a.name, n) for a, n in extents.items() if n is not a.extent}

    def axes(self, axes: Iterable[Var]) -> list[Var]:
        """The indices that stand for `axes` in what `rewritten` gives."""
        return [self._axes.get(axis, axis) for axis in axes]

    def rewritten(self, e: Expr) -> Expr:
        """An expression that equals `e` wherever `condition` holds."""
        if not self.parameters:
            return e
        return rewrite.substitute(rewrite.replace(e, self._rounded), self._axes)

    def nest(self, nest: Nest) -> Nest:
        kept, reduced = (tuple(self.axes(axes)) for axes in (nest.kept, nest.reduced))
        return Nest(kept, reduced, nest.map(self.rewritten).results)


def worth_assuming(
    offsets: Iterable[Expr], axes: Sequence[Var], divisor: int, width: Callable[[Multiples], int]
) -> Multiples:
    """As few of the parameters of `offsets` and `axes` as give the same `width` as all of them."""
    nodes = rewrite.walk(*offsets, *(axis.extent for axis in axes))
    sizes = [e for e in nodes if isinstance(e, Param) and e.dtype is I64]
    chosen = [p for p in sizes if p.bounds[0] >= 1 and p.bounds[1] >= divisor]
    if not chosen:
        return Multiples()
    widest = width(Multiples(chosen, divisor, axes))
    for parameter in list(chosen):
        others = [p for p in chosen if p is not parameter]
        if width(Multiples(others, divisor, axes)) >= widest:
            chosen = others
    return Multiples(chosen, divisor, axes)
