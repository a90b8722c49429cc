"""The operands of matrix units: their types, the order of their axes, and the copies made of them.

An operand is best read in whole chunks of 16 bytes, straight from memory. In a large product two
kinds of kernel can make it so. `packing` evaluates the operand itself. Where that would be many
times what it reads, as the windows of a convolution are, `transposition` instead copies the tensor
with its channels last:

    x[n, c, h + r - 1, w + s - 1]   ->   copy[n, h + r - 1, w + s - 1, c]

It also puts the terms of an operand of bytes last, as warpgroups need them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir.dtypes import BF16, F16, F32, I8, I64, U8, DType
from einsmith.frontend.ir.nodes import ZERO, Apply, Expr, Read, Reduce, Tensor, Var, product
from einsmith.frontend.lazy import lazy
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction, fits
from einsmith.lowering.gpu import packing, warpgroup_panels
from einsmith.lowering.gpu.matrix_panels import CHUNK_BYTES, Source
from einsmith.lowering.gpu.multiples import Multiples, worth_assuming
from einsmith.lowering.gpu.panels import runs_along_terms
from einsmith.lowering.gpu.reuse import Reuse
from einsmith.lowering.gpu.transposition import transposition
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Buffer, Kernel, load
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.target import Gpu


@dataclass(frozen=True)
class Factors:
    """The two operands in the tensor IR, rows first, and the types to multiply them in."""

    reuse: Reuse
    values: Sequence[Expr]
    dtypes: Sequence[DType]
    term_guard: Expr
    """Where it fails, both must be taken for zero."""

    @staticmethod
    def of(reuse: Reuse, e: Reduce, result: DType) -> Factors | None:
        """None if matrix units cannot take `e`. `result` is the type of the first output.

        One float must have the 16-bit type. The other is rounded to it only if the result will be.
        """
        contraction = Contraction.of(e)
        values = list(contraction.operands if contraction else e.body.args)
        if len(values) != 2 or e.reducer is not reducers.SUM:
            return None
        reuse = _with_batch(reuse, values[0].free & values[1].free)
        values.sort(key=lambda value: value.free.isdisjoint(reuse.rows))
        guard = build.all_of(c for c in build.conjuncts(e.guard) if not c.free.isdisjoint(e.axes))
        foreign = zip((*values, guard), (reuse.columns, reuse.rows, reuse.rows + reuse.columns))
        if any(not x.free.isdisjoint(axes) for x, axes in foreign):
            return None
        if contraction and e.dtype is F32:
            for half in (F16, BF16):
                exact = [is_exactly(value, half) for value in values]
                if all(exact) or (any(exact) and result is half):
                    return Factors(reuse, values, (half, half), guard)
        if all(x.dtype is I64 for x in (e, *values)) and e.body is product(values):
            lhs, rhs = (next((t for t in (I8, U8) if fits(x, t)), None) for x in values)
            if lhs and rhs:
                return Factors(reuse, values, (lhs, rhs), guard)
        return None


def _with_batch(reuse: Reuse, shared: frozenset[Var]) -> Reuse:
    """An axis that only the mask of one operand has, such as the phase of a stride, is a batch."""
    rows, columns = ([a for a in side if a not in shared] for side in (reuse.rows, reuse.columns))
    batch = [axis for axis in reuse.stage.axes if axis not in rows + columns]
    return replace(reuse, batch=batch, rows=rows, columns=columns) if rows and columns else reuse


def is_exactly(e: Expr, half: DType) -> bool:
    """Whether `e` only moves or selects values of type `half`."""
    match e:
        case Apply("cast", (inner,)):
            return inner.dtype is half
        case Apply("select", (_, a, b)):
            return is_exactly(a, half) and build.is_constant(b, 0)
    return False


@dataclass(frozen=True)
class Axes:
    """Each kind has its shortest strides last."""

    rows: Sequence[Var]
    columns: Sequence[Var]
    terms: Sequence[Var]

    def under(self, multiples: Multiples) -> Axes:
        return Axes(*map(multiples.axes, (self.rows, self.columns, self.terms)))


@dataclass(frozen=True)
class _Copy:
    """A tensor whose `axes` have been put in another order."""

    element: Expr
    axes: Sequence[Var]
    buffer: Buffer


@dataclass(frozen=True)
class Operands:
    reuse: Reuse
    terms: Sequence[Var]
    values: Sequence[Expr]
    """In the loop IR, and in the types that they are multiplied in."""
    target: Gpu
    copies: Sequence[_Copy] = ()

    @staticmethod
    def of(
        factors: Factors, terms: Sequence[Var], views: Mapping[Tensor, View], target: Gpu
    ) -> Operands:
        masked = (build.where(factors.term_guard, value) for value in factors.values)
        values = [build.cast(with_loads(x, views), t) for x, t in zip(masked, factors.dtypes)]
        return Operands(factors.reuse, terms, values, target)

    @lazy
    def _products(self) -> int:
        return cost.points([*self.reuse.stage.axes, *self.terms])

    @lazy
    def axes(self) -> Axes:
        lhs, rhs = map(traverse.loads, self.values)
        # The terms follow an operand that is far the larger, as the other costs little to pack.
        small, large = sorted(self.values, key=lambda value: cost.points(value.free))
        leads = cost.points(large.free) >= 4 * cost.points(small.free)
        terms = vectors.in_loop_order(self.terms, [*lhs, *rhs])
        terms = vectors.in_loop_order(terms, traverse.loads(large)) if leads else terms
        columns = vectors.in_loop_order(self.reuse.columns, rhs)
        # An operand that runs along the terms leaves the columns free to follow the result.
        if runs_along_terms(self.values[1], columns[-1], terms[-1]):
            columns = self.reuse.columns
        return Axes(vectors.in_loop_order(self.reuse.rows, lhs), columns, terms)

    @lazy
    def aligned(self) -> Multiples:
        """The sizes that decide whether the operands are read in whole chunks."""
        axes, chunk = self.axes, CHUNK_BYTES // self.values[0].dtype.size
        return worth_assuming(
            [x.offset for x in traverse.loads(*self.values)],
            [*axes.rows, *axes.columns, *axes.terms, *(a for c in self.copies for a in c.axes)],
            chunk,
            lambda multiples: sum(source.lanes for source in self._sources(multiples)),
        )

    def _sources(self, multiples: Multiples) -> list[Source]:
        axes = self.axes.under(multiples)
        return [
            Source.of(multiples.rewritten(value), side, axes.terms, self.target)
            for value, side in zip(self.values, (axes.rows, axes.columns))
        ]

    def prepared(self, multiples: Multiples, runs: Expr) -> tuple[list[Source], list[Kernel]]:
        """The operands as the product reads them, and the kernels that must run before it."""
        sources, kernels = [], []
        for copy in self.copies:
            (*others, last), element = multiples.axes(copy.axes), multiples.rewritten(copy.element)
            kernels.append(transposition(element, others, last, copy.buffer, runs, self.target))
        for source in self._sources(multiples):
            if packing.pays(source, self._products, self.target):
                source, filling = packing.packed(source, self.reuse.batch, runs, self.target)
                kernels += filling
            sources.append(source)
        return sources, kernels

    def transposed(self, factors: Factors, views: Mapping[Tensor, View]) -> Operands:
        """These operands, with copies where they pay. They are valid only when `aligned`."""
        best = self
        for n in sorted((0, 1), key=lambda n: -cost.points(self.values[n].free)):
            reads = rewrite.reads(factors.values[n])
            if len(reads) == 1 and not best._is_ready(n):
                (read,) = reads
                dimensions = reversed(range(len(read.args)))
                tried = (best._with_copy(n, read, last, views) for last in dimensions)
                valid = (each for each in tried if each and each._copies_whole_chunks())
                best = next((each for each in valid if each._is_direct(n)), best)
        return best

    def _copies_whole_chunks(self) -> bool:
        chunk = CHUNK_BYTES // self.values[0].dtype.size
        lasts = self.aligned.axes(copy.axes[-1] for copy in self.copies)
        return all(last.extent % chunk is ZERO for last in lasts)

    def _is_direct(self, n: int) -> bool:
        source = self._sources(self.aligned)[n]
        if self.target.warpgroups:
            return warpgroup_panels.can_hold(source)
        return source.copied_bytes == CHUNK_BYTES

    def _is_ready(self, n: int) -> bool:
        """Whether operand `n` is direct, or packing will make it so."""
        source = self._sources(self.aligned)[n]
        suits = source.along_terms or source.value.dtype.is_float or not self.target.warpgroups
        return self._is_direct(n) or (suits and packing.pays(source, self._products, self.target))

    def _with_copy(
        self, n: int, read: Read, last: int, views: Mapping[Tensor, View]
    ) -> Operands | None:
        """Operand `n` reads a copy whose dimension `last` is moved to the end, if that can pay."""
        tensor, index, dtype = read.tensor, read.args[last], self.values[n].dtype
        if not isinstance(index, Var) or index.extent is not tensor.shape[last]:
            return None
        if len(read.args) < 2 or not packing.is_reused(cost.elements(tensor.shape), self._products):
            return None
        axes = [Var("index", extent) for extent in tensor.shape]
        element = with_loads(build.read(tensor, [axis.value for axis in axes]), views)
        others = vectors.in_loop_order(axes[:last] + axes[last + 1 :], traverse.loads(element))
        order = [*map(axes.index, others), last]
        buffer = Buffer("transposed", dtype, tensor.size)
        offset = algebra.ravel((read.args[d] for d in order), (tensor.shape[d] for d in order))
        moved = load(buffer, offset, build.in_range(read.args, tensor.shape))
        swapped = {with_loads(read, views): build.cast(moved, tensor.dtype)}
        values = list(self.values)
        values[n] = rewrite.replace(values[n], swapped)
        copy = _Copy(element, [*others, axes[last]], buffer)
        return replace(self, values=values, copies=[*self.copies, copy])
