"""Linearity: which tensors can be computed from each share of a sum, and be added up afterwards.

Suppose that `p` is one share of a sum, such as a device's part of a product or an example's part
of a cotangent, and that `w` is known in full.

    a[i] = p[i] * w[i] - p[i + 1]   ->   partial: the shares of `a` add up to `a`
    b[i] = exp(w[i])                ->   whole
    c[i] = p[i] + w[i]              ->   not linear: the total would hold `w` once for each share

The answer is conservative. It holds for real numbers, so for floats it holds up to rounding and
while the factors are finite: shares of opposite sign, each times infinity, add up to NaN.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import reducers, rewrite
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Poly, Read, Reduce, Tensor, Var, limits


class Kind(enum.Enum):
    WHOLE = enum.auto()
    """Each element that is held has its true value."""
    PARTIAL = enum.auto()
    """The true value is the sum over all shares."""
    ZERO = enum.auto()
    """Zero in every share, which is both of the above."""


class NotLinearError(Exception):
    """A share of a sum is used in a way that does not commute with adding the shares."""


class Linearity:
    """The kind of each tensor that `stages` write. Making one may raise `NotLinearError`."""

    def __init__(
        self, stages: Sequence[ir.Stage], given: Mapping[Tensor, Kind], cut: Collection[Var] = ()
    ) -> None:
        """A tensor that is neither written nor `given` is whole. One that is both keeps its kind.

        Each share sees only a part of the range of an index in `cut`, so a sum over one is partial.
        """
        self._stages, self._cut = stages, cut
        self._narrowed: defaultdict[Tensor, set[DType]] = defaultdict(set)
        # A scan reads tensors before their statements, so start from zero and find a fixed point.
        self._kinds = {stage.tensor: Kind.ZERO for stage in stages} | dict(given)
        changed = True
        while changed:
            changed = False
            for stage in stages:
                kind = self._stage(stage)
                if kind is not Kind.ZERO and kind is not self._kinds[stage.tensor]:
                    self._kinds[stage.tensor] = _sum([kind, self._kinds[stage.tensor]])
                    changed = True

    def kind(self, tensor: Tensor) -> Kind:
        return self._kinds.get(tensor, Kind.WHOLE)

    def adds_up(self, tensor: Tensor) -> bool:
        """Whether the shares of `tensor` add up to it, to the precision of its own type.

        They do for an `f16` result of an `f32` sum. They do not for `f32(f16(sum(x[i])))`, in
        which the rounding of the total is a part of the result.
        """
        types = (t for source in ir.needed(self._stages, [tensor]) for t in self._narrowed[source])
        own = tensor.dtype.real
        precise = all(t is own or t.bits > own.bits for t in types)
        return self.kind(tensor) is not Kind.WHOLE and precise

    def _stage(self, stage: ir.Stage) -> Kind:
        if isinstance(stage, ir.Define):
            kind = self._expression(stage.value, stage.tensor)
            return _whole([kind]) if self._cut_among(stage.axes) and kind is not Kind.ZERO else kind
        if isinstance(stage, ir.Assert):
            self._cut_among(stage.axes)
            return _whole(self._expression(e, stage.tensor) for e in stage.expressions)
        kinds = []
        for update in stage.updates:
            positions = (*update.indices, update.guard, *limits(update.axes))
            _whole(self._expression(e, stage.tensor) for e in positions)
            kind = self._expression(update.value, stage.tensor)
            if cut := self._cut_among(update.axes):
                kind = _whole([kind])
                if cut not in update.indices:
                    kind = Kind.PARTIAL
            kinds.append(kind)
        return _sum(kinds) if stage.reducer is reducers.SUM else _whole(kinds)

    def _cut_among(self, axes: Iterable[Var]) -> Var | None:
        found = [axis for axis in axes if axis in self._cut]
        if len(found) > 1:
            # A share would see only the pairs in which both indices are its own.
            raise NotLinearError
        return found[0] if found else None

    def _expression(self, root: Expr, tensor: Tensor) -> Kind:
        kinds: dict[Expr, Kind] = {}
        for e in rewrite.walk(root):
            kinds[e] = self._node(e, kinds)
            if kinds[e] is Kind.PARTIAL and isinstance(e, Apply) and e.op == "cast":
                if e.dtype.bits <= e.args[0].dtype.bits:
                    self._narrowed[tensor].add(e.dtype)
        return kinds[root]

    def _node(self, e: Expr, known: Mapping[Expr, Kind]) -> Kind:
        kinds = [known[arg] for arg in e.args]
        match e:
            case Const(0):
                return Kind.ZERO
            case Read(tensor):
                _whole(kinds)
                return self.kind(tensor)
            case Poly():
                return _sum(_product([known[atom] for atom in monomial]) for monomial in e.terms)
            case Reduce(reducer, axes) if self._cut_among(axes):
                if reducer is not reducers.SUM:
                    raise NotLinearError
                _whole(kinds)
                return Kind.PARTIAL
            case Reduce(reducers.SUM):
                _whole(kinds[1:])
                return kinds[0]
            case Apply("add" | "sub" | "neg" | "stop_gradient"):
                return _sum(kinds)
            case Apply("complex" | "real" | "imag" | "conj"):
                return _sum(kinds)
            case Apply("mul" | "mul_no_nan"):
                return _product(kinds)
            case Apply("div") if e.dtype.is_float:
                _whole(kinds[1:])
                return kinds[0]
            case Apply("select"):
                _whole(kinds[:1])
                return _sum(kinds[1:])
            case Apply("cast", (operand,)) if e.dtype.is_float and operand.dtype.is_float:
                return kinds[0]
        return _whole(kinds)


def _whole(operands: Iterable[Kind]) -> Kind:
    """The kind of any function that is not linear."""
    if Kind.PARTIAL in list(operands):
        raise NotLinearError
    return Kind.WHOLE


def _sum(terms: Iterable[Kind]) -> Kind:
    kinds = set(terms) - {Kind.ZERO}
    if len(kinds) > 1:
        raise NotLinearError
    return kinds.pop() if kinds else Kind.ZERO


def _product(factors: Sequence[Kind]) -> Kind:
    if factors.count(Kind.PARTIAL) > 1:
        raise NotLinearError
    return next((kind for kind in (Kind.PARTIAL, Kind.ZERO) if kind in factors), Kind.WHOLE)
