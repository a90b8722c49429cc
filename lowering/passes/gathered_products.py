"""Recognises the products that are matrix products once their rows are grouped by a key.

A key is a subscript that comes from data, and the rows are the indices that it reads. It may choose
a matrix to multiply by, or the matrix that a scatter adds outer products to:

    sum[c](w[e[n], o, c] * x[n, c])               rows n, key e[n], contracted c
    d_w[e[n], o, c] += d_y[n, o] * x[n, c]        rows n, key e[n], and the rows are contracted

Other subscripts that read only the rows are keys too, as `b` is in `w[b, e[b, n], o, c]`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Expr, Read, Reduce, Var, any_ragged, product
from einsmith.lowering.passes import terms
from einsmith.lowering.passes.terms import Factor


@dataclass(frozen=True)
class Keys:
    """Some subscripts of a tensor, each with the extent of its dimension."""

    extents: Mapping[Expr, Expr]

    @staticmethod
    def among(subscripts: Sequence[Expr], shape: Sequence[Expr]) -> Keys | None:
        """None unless one comes from data, and every other has only its indices or none of them."""
        rows = _free(index for index in subscripts if index.reads_memory)
        extents: dict[Expr, Expr] = {}
        for index, extent in zip(subscripts, shape):
            if not index.free.isdisjoint(rows):
                if not index.free <= rows or extents.setdefault(index, extent) is not extent:
                    return None
        return Keys(extents) if extents else None

    @property
    def axes(self) -> frozenset[Var]:
        return _free(self.extents)

    @property
    def _counts(self) -> list[Expr]:
        """How many values each takes. All that are out of range count as one, the extent."""
        return [n if self._inside(key) is TRUE else n + 1 for key, n in self.extents.items()]

    def _inside(self, key: Expr) -> Expr:
        return build.in_range([key], [self.extents[key]])

    @property
    def groups(self) -> Expr:
        return product(self._counts)

    @property
    def group(self) -> Expr:
        """The number of a row's group."""
        values = (build.select(self._inside(key), key, n) for key, n in self.extents.items())
        # Clamping changes no value. It gives them bounds, and so a radix sort fewer digits.
        return algebra.ravel(map(build.clamp, values, self._counts), self._counts)

    def of_group(self, group: Expr) -> dict[Expr, Expr]:
        """The value that each has in a group."""
        values = algebra.unravel(group, self._counts)
        return {key: build.clamp(v, n) for key, v, n in zip(self.extents, values, self._counts)}

    def replaced(self, root: Expr, values: Mapping[Expr, Expr]) -> Expr:
        """`root` with `values` for the keys, where they subscript dimensions of their extents."""
        replacements: dict[Expr, Expr] = {}
        for read in rewrite.reads(root):
            own = [self.extents.get(index) is n for index, n in zip(read.args, read.tensor.shape)]
            if any(own) and not self.extents.keys().isdisjoint(read.args):
                at = (values[index] if is_key else index for index, is_key in zip(read.args, own))
                replacements[read] = build.read(read.tensor, at)
        return rewrite.replace(root, replacements)

    def decide(self, e: Expr) -> bool:
        """Whether `e` is the same for all the rows of a group."""
        some_group = self.of_group(Var("group", self.groups))
        return self.replaced(e, some_group).free.isdisjoint(self.axes)


@dataclass(frozen=True)
class GatheredProduct:
    """A term whose factors are sorted into two operands, and the rest."""

    keys: Keys
    rows: tuple[Var, ...]
    """The axes of the keys, and the others along which the matrix stays the same."""
    matrix: tuple[frozenset[Var], frozenset[Var]]
    """The axes along the two sides of a group's matrix."""
    lhs: Factor
    rhs: Factor
    outside: tuple[Factor, ...]
    """The factors that do not vary along what is contracted."""
    conditions: tuple[Expr, ...]


def gathering(e: Expr) -> Iterator[GatheredProduct]:
    """Each way to see a sum as rows, `lhs`, times the matrix that their keys choose, `rhs`."""
    if not isinstance(e, Reduce) or e.reducer is not reducers.SUM:
        return
    if any_ragged([*e.axes, *e.free]) or not terms.operands(e.body):
        return
    for read in rewrite.reads(e.body):
        if (keys := Keys.among(read.args, read.tensor.shape)) and (found := _by(e, read, keys)):
            yield found


def _by(e: Reduce, matrix: Read, keys: Keys) -> GatheredProduct | None:
    contracted = (matrix.free - keys.axes).intersection(e.axes)
    factors = _factors(e.body, keys)
    summed = [factor for factor in factors if not factor.value.free.isdisjoint(contracted)]
    lhs = [factor for factor in summed if not keys.decide(factor.value)]
    rhs = [factor for factor in summed if factor not in lhs]
    left, right = (_free(factor.value for factor in side) - keys.axes for side in (lhs, rhs))
    columns = right - left - contracted
    if not (lhs and columns and contracted <= left & right and columns.isdisjoint(e.axes)):
        return None
    rows = _in_order(keys, (left - right))
    # A scale that is written with an operand may be what keeps the products in range.
    rest = [factor for factor in factors if factor not in summed]
    lhs += [factor for factor in rest if factor.value.free <= left | keys.axes]
    outside = tuple(factor for factor in rest if factor not in lhs)
    sides = columns, contracted
    conditions = _conditions(e.guard, factors, [e.body])
    return GatheredProduct(
        keys, rows, sides, terms.multiplied(lhs), terms.multiplied(rhs), outside, conditions
    )


def scattering(update: ir.Update, shape: Sequence[Expr]) -> GatheredProduct | None:
    """An update that adds, to a tensor of `shape`, as outer products of `lhs` and `rhs`."""
    keys = Keys.among(update.indices, shape)
    if keys is None or any_ragged(update.axes) or not terms.operands(update.value):
        return None
    kept = _free(update.indices) - keys.axes
    rows = _in_order(keys, frozenset(update.axes) - kept - keys.axes)
    factors = _factors(update.value, keys)
    outside = [f for f in factors if keys.decide(f.value) and f.value.free <= kept | keys.axes]
    summed = [factor for factor in factors if factor not in outside]
    own = [factor.value.free & kept for factor in summed]
    left = max(own, key=len, default=frozenset())
    lhs = [factor for factor, axes in zip(summed, own) if axes <= left]
    rhs = [factor for factor in summed if factor not in lhs]
    right = _free(factor.value for factor in rhs) & kept
    if not (left - right and right - left):
        return None
    sides = left - right, right - left
    conditions = _conditions(update.guard, factors, [update.value, *update.indices])
    operands = terms.multiplied(lhs), terms.multiplied(rhs)
    return GatheredProduct(keys, rows, sides, *operands, tuple(outside), conditions)


def _factors(term: Expr, keys: Keys) -> list[Factor]:
    """A square stays whole, and so does a matrix with the scales that are written beside it."""
    return terms.factors(term, lambda e: len(set(terms.operands(e))) < 2 or keys.decide(e))


def _conditions(guard: Expr, factors: Iterable[Factor], roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """Those under which a term counts, once `mul_no_nan` has become a plain product."""
    is_gradient = any(factor.cancels for factor in factors)
    inside = terms.unclamped(*roots) if is_gradient else TRUE
    return tuple(build.conjuncts(build.all_of([guard, inside])))


def _in_order(keys: Keys, others: Iterable[Var]) -> tuple[Var, ...]:
    """The row axes, in an order that all the products with the same keys agree on."""
    _, own = rewrite.fingerprint(keys.group)
    return (*own, *sorted(others, key=lambda axis: axis.serial))


def _free(roots: Iterable[Expr]) -> frozenset[Var]:
    return frozenset[Var]().union(*(e.free for e in roots))
