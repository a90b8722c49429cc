"""Emits expressions. Both sides of a choice are evaluated."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from einsmith.backends.llvm import halves, indices, maths, reductions
from einsmith.backends.llvm.address import Address, Combine
from einsmith.backends.llvm.code import (
    I1,
    I64,
    Code,
    Value,
    constant,
    like,
    numbers,
    register_type,
    shaped,
    width,
)
from einsmith.backends.llvm.operators import convert, operate
from einsmith.frontend.ir import algebra, build, dtypes, rewrite
from einsmith.frontend.ir.dtypes import BOOL, DType
from einsmith.frontend.ir.nodes import (
    TRUE,
    Apply,
    Const,
    Expr,
    Interval,
    Param,
    Poly,
    Reduce,
    Var,
)
from einsmith.frontend.ir.sites import Site
from einsmith.lowering import cost
from einsmith.lowering.loop_ir.loops import (
    Assert,
    Buffer,
    Collective,
    Lane,
    LaneReduce,
    Load,
    Local,
    Store,
    lane_of,
)

_BRANCH_CYCLES = 8


class Known(Expr):
    """A value that has been emitted."""

    def __init__(self, value: Value, dtype: DType, bounds: Interval | None = None) -> None:
        super().__init__(dtype, (), bounds)
        self.value = value


@functools.lru_cache(maxsize=1 << 12)
def _worth_a_branch(e: Apply) -> Expr:
    """For a choice of something dear, the part of its condition that is easy to predict."""
    if e.op != "select" or e.args[2].reduces:
        return TRUE
    regular = build.all_of(part for part in build.conjuncts(e.args[0]) if not part.reads_memory)
    if regular is TRUE or not regular.free:
        return TRUE
    saved = cost.arithmetic(*e.args) - cost.arithmetic(e.args[0], e.args[2])
    return regular if saved >= _BRANCH_CYCLES else TRUE


def parameter_layout(parameters: Iterable[Param]) -> str:
    """The words that `Expressions.bind` takes, as `struct` writes them."""
    return "".join("d" if parameter.dtype.is_float else "q" for parameter in parameters)


class Expressions(abc.ABC):
    """Each kind of processor has a subclass."""

    native_f16 = True
    narrow_scalars = False
    """Whether 64-bit arithmetic is dearer than 32-bit even on a scalar."""

    def __init__(self, code: Code, pointers: Mapping[Buffer, Value]) -> None:
        self.code, self.pointers = code, pointers
        self.bound: dict[Expr, Value] = {}
        """The values of parameters and indices."""
        self.registers: dict[Local, Value] = {}
        self._known: dict[Expr, Value] = {}

    @abc.abstractmethod
    def load(self, at: Address, mask: Value | None) -> Value:
        """Masked lanes give zero."""

    @abc.abstractmethod
    def store(
        self, at: Address, value: Value, mask: Value | int | None, combine: Combine | None
    ) -> None:
        """An integer mask is a count of leading lanes."""

    @abc.abstractmethod
    def fail(self, site: Site, index: Value, extent: Value) -> None:
        """Record a failed check."""

    def update(self, store: Store, at: Address, value: Value, combine: Combine) -> None:
        """A store that is atomic."""
        raise NotImplementedError

    def collective(self, statement: Collective) -> list[Value]:
        raise NotImplementedError

    def counting(self, start: Expr, stop: Expr) -> AbstractContextManager[tuple[Value, Any]]:
        narrow = self.narrow_scalars and all(indices.is_narrow(e.bounds) for e in (start, stop))
        return self.code.counting(self(start), self(stop), 32 if narrow else 64)

    def bind(self, parameters: Iterable[Param], words: Iterable[Value]) -> None:
        """Each parameter arrives in 64 bits."""
        b = self.code.b
        for parameter, word in zip(parameters, words):
            if parameter.dtype.is_float:
                word = b.bitcast(word, register_type(parameter.dtype))
            self.bound[parameter] = b.trunc(word, I1) if parameter.dtype is BOOL else word

    def forget(self) -> None:
        """Memory or registers have changed."""
        known = self._known.items()
        self._known = {e: v for e, v in known if not (e.reads_memory or e.reduces)}

    @contextlib.contextmanager
    def at(self, index: Var, value: Value) -> Iterator[None]:
        """The region in which `index` has `value`."""
        with self.region():
            if index in self.bound:
                self._known = {e: v for e, v in self._known.items() if index not in e.free}
            self.bound[index] = value
            yield

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        """Code that may be skipped, so that what it computes is not known after it."""
        known, self._known = self._known, dict(self._known)
        yield
        self._known = known

    def __call__(self, root: Expr) -> Value:
        def plain(e: Expr) -> bool:
            return e not in self._known and isinstance(e, Apply) and not self._is_special(e)

        for e in rewrite.walk(root, enter=plain):
            if e not in self._known:
                value = self._node(e)
                self._known[e] = value
        return self._known[root]

    def _is_special(self, e: Expr) -> bool:
        """Whether `e` decides for itself how its operands are evaluated."""
        if not isinstance(e, Apply):
            return False
        return e.op in ("rarely", "nonneg") or _worth_a_branch(e) is not TRUE

    def _node(self, e: Expr) -> Value:
        match e:
            case Const(value):
                return constant(value, e.dtype)
            case Known():
                return e.value
            case Lane():
                return numbers(I64, range(e.width))
            case Local():
                return self.code.b.load(self.registers[e])
            case Poly():
                return indices.polynomial(self, e)
            case Load():
                mask = None if e.guard is TRUE else self(e.guard)
                at = self.address(e.buffer, e.offset)
                return self.from_memory(self.load(at, mask), e.dtype)
            case LaneReduce():
                return self._lane_reduce(e)
            case Reduce():
                return reductions.emit(self, e)
            case Apply():
                return self._special(e) if self._is_special(e) else self._apply(e)
        return self.bound[e]

    def address(self, buffer: Buffer, offset: Expr, lanes: int = 1) -> Address:
        pointer, size = self.pointers[buffer], buffer.dtype.size
        if (lane := lane_of(offset)) is None:
            value = self(offset)
            return Address(
                pointer, value, 0 if width(value) == 1 else None, max(lanes, width(value)), size
            )
        parts = algebra.linear(offset, lane)
        if parts and isinstance(parts[0], Const) and width(base := self(parts[1])) == 1:
            return Address(pointer, base, int(parts[0].value), lane.width, size)
        return Address(pointer, self(offset), None, lane.width, size)

    def from_memory(self, value: Value, dtype: DType) -> Value:
        return self.code.b.icmp_unsigned("!=", value, like(value, 0)) if dtype is BOOL else value

    def _special(self, e: Apply) -> Value:
        if e.op == "nonneg":
            return indices.nonneg(self, e.args[0])
        if e.op == "rarely":
            return self._branch(e, e.args[0])
        return self._branch(e, _worth_a_branch(e))

    def _branch(self, e: Apply, needed: Expr) -> Value:
        """A choice whose first side is skipped unless `needed` holds in some lane."""
        code, b = self.code, self.code.b
        other, wanted = self(e.args[2]), code.any(self(needed))
        before = b.block
        with b.if_then(wanted), self.region():
            test, value = self(e.args[0]), self(e.args[1])
            chosen, inside = code.select(test, value, other), b.block
        with b.goto_block(before):
            other = code.splat(other, width(chosen))
        merged = b.phi(chosen.type)
        merged.add_incoming(other, before)
        merged.add_incoming(chosen, inside)
        return merged

    def _apply(self, e: Apply) -> Value:
        code, op, dtype = self.code, e.op, e.args[-1].dtype
        args = [self(arg) for arg in e.args]
        if expansion := (
            maths.FLOAT_EXPANSIONS if dtype.is_float else maths.INTEGER_EXPANSIONS
        ).get(op):
            known = (
                x if isinstance(x, Const) else Known(v, x.dtype, x.bounds)
                for x, v in zip(e.args, args)
            )
            return self(expansion(*known))
        match op, e.args:
            case "select", _:
                return code.select(*args)
            case "clamp", _:
                index, extent = code.alike(*args)
                return code.select(code.b.icmp_unsigned("<", index, extent), index, I64(0))
            case "bitcast", _:
                return code.b.bitcast(args[0], shaped(register_type(e.dtype), width(args[0])))
            case "cast", (source,):
                return self.cast(args[0], source.dtype, e.dtype, source.bounds)
            # Never `a * b - c`: `c` is often the maximum of the rounded products.
            case ("add", (Apply("mul", (x, y)), z)) | (
                ("add" | "sub"),
                (z, Apply("mul", (x, y))),
            ) if dtype.is_float:
                factor = self(x) if op == "add" else operate(code, "neg", dtype, self(x))
                return code.intrinsic("fmuladd", *code.alike(factor, self(y), self(z)))
        return (
            indices.operate(self, e, args)
            if dtype is dtypes.I64
            else operate(code, op, dtype, *args)
        )

    def cast(
        self, value: Value, source: DType, target: DType, bounds: Interval | None = None
    ) -> Value:
        if source is target:
            return value
        if (simpler := halves.rewritten(Known(value, source), target, self.native_f16)) is not None:
            return self(simpler)
        if (
            target.is_float
            and source.is_integer
            and source.bits >= 32
            and bounds
            and indices.is_narrow(bounds)
        ):
            value, source = self.code.resized(value, 32, True), dtypes.I32
        return convert(self.code, value, source, target)

    def _lane_reduce(self, e: LaneReduce) -> Value:
        code = self.code
        vector = code.splat(self(e.args[0]), e.lane.width)
        while (half := width(vector) // 2) >= 1:
            sides = (code.shuffle(vector, vector, range(n, n + half)) for n in (0, half))
            vector = operate(code, e.op, e.dtype, *sides)
        return vector

    def check(self, statement: Assert) -> None:
        """The guard is evaluated only if some lane is out of range."""
        code, b = self.code, self.code.b
        index, extent = code.alike(self(statement.index), self(statement.extent))
        outside = b.icmp_unsigned(">=", index, extent)
        with b.if_then(code.any(outside), likely=False), self.region():
            index, extent, *masks = code.alike(index, extent, outside, self(statement.guard))
            wrong = b.and_(*masks)
            with b.if_then(code.any(wrong), likely=False):
                culprit = [code.lane(v, 0) for v in (index, extent)]
                for n in reversed(range(width(index))):
                    here = code.lane(wrong, n)
                    culprit = [
                        b.select(here, code.lane(v, n), c) for v, c in zip((index, extent), culprit)
                    ]
                self.fail(statement.site, *culprit)
