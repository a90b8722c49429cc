"""Emits the statements of the loop IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import replace

from einsmith.backends.llvm import reductions
from einsmith.backends.llvm.code import I64, Value, width
from einsmith.backends.llvm.expressions import Expressions
from einsmith.backends.llvm.operators import operate
from einsmith.frontend.ir import build
from einsmith.frontend.ir.dtypes import BOOL, F64
from einsmith.frontend.ir.nodes import FALSE, TRUE, ZERO, Apply, Const, Expr
from einsmith.lowering.loop_ir.loops import (
    Assert,
    Assign,
    Collective,
    For,
    If,
    Mode,
    Prefetch,
    Statement,
    Store,
    lane_of,
    loads,
)


def emit_block(emit: Expressions, body: Iterable[Statement]) -> None:
    for overwrite, run in itertools.groupby(body, _overwrite_condition):
        statements = list(run)
        if overwrite is None or len(statements) == 1:
            _statements(emit, statements)
            continue
        # One branch for all the stores of a tile.
        emit.forget()
        with emit.code.b.if_else(emit(overwrite)) as sides:
            for side, known in zip(sides, (TRUE, FALSE)):
                with side, emit.region():
                    stores = (s for s in statements if isinstance(s, Store))
                    _statements(emit, [replace(store, overwrite=known) for store in stores])


def _overwrite_condition(s: Statement) -> Expr | None:
    """For a store of registers, the condition on which it does not combine them, if that varies."""
    if isinstance(s, Store) and not isinstance(s.overwrite, Const) and not loads(s.value):
        return s.overwrite
    return None


def _statements(emit: Expressions, body: Iterable[Statement]) -> None:
    code = emit.code
    for statement in body:
        emit.forget()
        match statement:
            case For(index) if statement.unrolled:
                for n in range(index.extent.bounds[1]):
                    with emit.at(index, I64(n)):
                        emit_block(emit, statement.body)
            case For(index):
                last = emit(index.extent - 1) if statement.reverse else None
                with (
                    emit.counting(ZERO, index.extent) as (count, _),
                    emit.at(index, code.b.sub(last, count) if last else count),
                ):
                    emit_block(emit, statement.body)
                    latch = code.b.block
                if statement.unroll_factor > 1:
                    code.unroll(latch, statement.unroll_factor)
            case If(condition):
                with code.b.if_then(emit(condition)), emit.region():
                    emit_block(emit, statement.body)
            case Assign(values):
                new = [emit(value) for value in values.values()]
                if statement.transposed:
                    new = code.transposed([code.splat(value, len(new)) for value in new])
                reductions.assign(emit, dict(zip(values, new)))
            case Collective():
                reductions.assign(emit, dict(zip(statement.results, emit.collective(statement))))
            case Prefetch(buffer, offset):
                code.prefetch(code.b.gep(emit.pointers[buffer], [emit(offset)]))
            case Assert():
                emit.check(statement)
            case Store():
                _guarded_store(emit, statement)


def _guarded_store(emit: Expressions, store: Store) -> None:
    """The conditions that all lanes share become a branch."""
    parts = build.conjuncts(store.guard)
    shared = [part for part in parts if not lane_of(part)]
    mask = build.all_of(part for part in parts if part not in shared)
    if not shared:
        _store(emit, store, mask)
    elif store.guard is not FALSE:
        with emit.code.b.if_then(emit(build.all_of(shared))), emit.region():
            _store(emit, store, mask)


def _leading_lanes(mask: Expr) -> int | None:
    """`n`, if `mask` is `lane < n`."""
    if isinstance(mask, Apply) and mask.op == "nonneg" and (lane := lane_of(mask)):
        rest = mask.args[0] + lane
        return int(rest.value) + 1 if isinstance(rest, Const) else None
    return None


def _store(emit: Expressions, store: Store, condition: Expr) -> None:
    code, dtype = emit.code, store.buffer.dtype
    mask = None if condition is TRUE else emit(condition)
    value = emit(store.value)
    at = emit.address(
        store.buffer, store.offset, max(store.lanes, width(value), width(mask or value))
    )
    lanes = _leading_lanes(condition) or (mask and code.splat(mask, at.lanes))
    source = store.value.dtype
    joint = (F64 if F64 in (source, dtype) else dtype.computed) if dtype.is_float else dtype

    def stored(value: Value) -> Value:
        return code.resized(value, 8, False) if dtype is BOOL else value

    def combine(old: Value, new: Value) -> Value:
        sides = emit.cast(emit.from_memory(old, dtype), dtype, joint), emit.cast(new, source, joint)
        return stored(emit.cast(operate(code, store.combine, joint, *sides), joint, dtype))

    def write() -> None:
        place = replace(at, streams=store.streams)
        emit.store(place, stored(emit.cast(value, source, dtype)), lanes, None)

    if store.overwrite is TRUE:
        write()
    elif store.mode is Mode.ATOMIC:
        emit.update(store, at, value, combine)
    elif store.overwrite is FALSE:
        emit.store(at, value, lanes, combine)
    else:
        with code.b.if_else(emit(store.overwrite)) as (overwrite, stale):
            with overwrite, emit.region():
                write()
            with stale, emit.region():
                emit.store(at, value, lanes, combine)
