"""The passes of the loop IR, each alone. In every kernel, `i` is the task."""

import dataclasses

import pytest
from loop_support import assert_kernel, buffer, module_of

from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir.dtypes import F32, I64
from einsmith.frontend.ir.nodes import ZERO, Range, Var, const
from einsmith.lowering.loop_ir.loops import (
    BARRIER,
    Assert,
    Assign,
    Buffer,
    For,
    If,
    Lane,
    Local,
    Store,
    load,
)
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.loop_passes.branches import mark_branches
from einsmith.lowering.loop_passes.overwrites import hoist_overwrites
from einsmith.lowering.loop_passes.reductions import expand_reductions

i, j, lane = Var("i", const(8)), Var("j", const(8)), Lane(4)
x, y, z = (buffer(name) for name in "xyz")
n, ids = Buffer("n", I64, const(64), bounds=(0, 64)), buffer("ids", I64)
r, s = Local("r", F32, Lane(1)), Local("s", F32, Lane(1))


def kernel(*body):
    return module_of(*body, task=i)


def up_to_n(reducer=reducers.MAX, term=lambda k: load(x, k), row=i):
    """`reducer[k in 0..n[row]](term(k))`. Each call makes a copy, as a substitution does."""
    k = Var("k", Range(ZERO, load(n, row), const(64)))
    return build.reduce(reducer, [k], term(k))


def greatest_id():
    return up_to_n(term=lambda k: load(ids, k))


EXPANSIONS = {
    "a long sum is kept in f64": (
        [Store(y, i, up_to_n(reducers.SUM))],
        """
        sum = 0
        for k in 0..n[i] {
          sum = select(k < n[i], f64(x[k]), 0) + sum
        }
        result = f32(sum)
        y[i] = result
        """,
    ),
    "a search ends early": (
        [Store(ids, i, build.reduce(reducers.FIRST, [j], load(x, j) > load(y, i)))],
        """
        first = 9223372036854775807
        for j in 0..8 while first == 9223372036854775807 {
          first = select((first == 9223372036854775807) & (y[i] < x[j]), j, first)
        }
        ids[i] = first
        """,
    ),
    "lanes run different lengths": (
        [Store(ids, lane, up_to_n(reducers.FIRST, lambda k: load(x, k) > 0, lane))],
        """
        first = 9223372036854775807
        for k in 0..reduce_maximum(n[lane4]) while (first == 9223372036854775807) & (k < n[lane4]) {
          first = select(((first == 9223372036854775807) & (k < n[lane4])) & (0 < x[k]), k, first)
        }
        ids[lane4] = first
        """,
    ),
    "one reduction inside another": (
        [Store(y, i, up_to_n(term=lambda k: up_to_n(reducers.MIN, row=k)))],
        """
        max = -inf
        for k in 0..n[i] {
          min = inf
          for k.1 in 0..n[k] {
            min = minimum(select(k.1 < n[k], x[k.1], inf), min)
          }
          max = maximum(select(k < n[i], min, -inf), max)
        }
        y[i] = max
        """,
    ),
    "the extent of a loop": (
        [For(m := Var("m", build.minimum(greatest_id(), 64)), (Store(y, m, load(z, m)),))],
        """
        max = -9223372036854775808
        for k in 0..n[i] {
          max = maximum(select(k < n[i], ids[k], -9223372036854775808), max)
        }
        for m < minimum(max, 64) {
          y[m] = z[m]
        }
        """,
    ),
    "a condition shares with its block": (
        [If(up_to_n() > 0, (Store(y, i, up_to_n()),))],
        """
        max = -inf
        for k in 0..n[i] {
          max = maximum(select(k < n[i], x[k], -inf), max)
        }
        if 0 < max {
          y[i] = max
        }
        """,
    ),
    "a guard skips the loop": (
        [Store(y, i, up_to_n(), guard=i < 3)],
        """
        if i < 3 {
          max = -inf
          for k in 0..n[i] {
            max = maximum(select(k < n[i], x[k], -inf), max)
          }
          y[i] = max
        }
        """,
    ),
    "only a bad index needs the guard": (
        [Assert(load(ids, i), const(5), up_to_n() > 0, None)],
        """
        if not((0 <= ids[i]) & (ids[i] < 5)) {
          max = -inf
          for k in 0..n[i] {
            max = maximum(select(k < n[i], x[k], -inf), max)
          }
          assert 0 <= ids[i] < 5 if 0 < max
        }
        """,
    ),
    "registers are read before any is set": (
        [
            Assign({r: load(y, i), s: load(z, i)}),
            Assign({r: s, s: up_to_n(term=lambda k: load(x, k) * r)}),
        ],
        """
        r = y[i]
        s = z[i]
        max = -inf
        for k in 0..n[i] {
          max = maximum(select(k < n[i], x[k] * r, -inf), max)
        }
        r = s
        s = max
        """,
    ),
}


@pytest.mark.parametrize("name", EXPANSIONS)
def test_expand_reductions(name):
    body, expected = EXPANSIONS[name]
    assert_kernel(expand_reductions(kernel(*body)), expected)


def use():
    return Store(y, i, up_to_n(term=lambda k: load(x, k) * r))


def nested():
    return up_to_n(term=lambda k: up_to_n(reducers.MIN, row=k))


@pytest.mark.parametrize(
    ("body", "loops"),
    [
        ([Store(y, i, up_to_n(), guard=up_to_n() > 0)], 1),
        ([Store(y, i, inner := nested()), Store(z, i, inner)], 2),
        ([use(), Store(z, i, r), Assign({s: r}), use()], 1),
        ([use(), For(j, (use(),))], 1),
        ([use(), Store(x, i, r), use()], 2),
        ([use(), Store(n, i, i), use()], 2),
        ([use(), Assign({r: r + 1}), use()], 2),
        ([use(), BARRIER, use()], 2),
        ([use(), If(i < 3, (Store(x, i, r),)), use()], 2),
        ([If(i < 3, (use(),)), use()], 2),
        ([use(), For(j, (use(), Store(x, j, r)))], 2),
    ],
)
def test_a_result_is_reused_until_it_may_be_stale(body, loops):
    module = expand_reductions(kernel(Assign({r: load(z, i)}), *body))
    assert format_module(module).count(" in 0..") == loops


def exp(e):
    return build.apply("exp", e)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            build.where(i < 3, exp(load(x, i))),
            "select(i < 3, exp(x[i]) only if i < 3, 0)",
        ),
        (
            build.where((i < 3) & (load(z, i) > 0), exp(load(x, i))) + 1,
            "select((i < 3) & (0 < z[i]), exp(x[i]) only if i < 3, 0) + 1",
        ),
        # The side is cheap, the condition depends on data, or the work is done anyway.
        (build.where(i < 3, load(x, i) * 2), "select(i < 3, x[i] * 2, 0)"),
        (build.where(load(z, i) > 0, exp(load(x, i))), "select(0 < z[i], exp(x[i]), 0)"),
        (
            build.select(i < 3, exp(load(x, i)) * 2, exp(load(x, i))),
            "select(i < 3, exp(x[i]) * 2, exp(x[i]))",
        ),
    ],
)
def test_mark_branches(value, expected):
    assert_kernel(mark_branches(kernel(Store(y, i, value))), f"y[i] = {expected}")


def test_adjacent_stores_share_their_branch():
    stores = [Store(y, i, r, overwrite=j.equals(0)), Store(z, i, r, overwrite=j.equals(0))]
    assert_kernel(
        hoist_overwrites(kernel(Assign({r: load(x, i)}), For(j, tuple(stores)))),
        """
        r = x[i]
        for j < 8 {
          if j < 1 {
            y[i] = r
            z[i] = r
          } else {
            y[i] add= r
            z[i] add= r
          }
        }
        """,
    )


@pytest.mark.parametrize("change", [{"overwrite": i.equals(1)}, {"value": load(x, i)}])
def test_other_stores_keep_their_own(change):
    store = Store(y, i, const(1, F32), overwrite=i.equals(0))
    module = kernel(store, dataclasses.replace(store, buffer=z, **change))
    assert format_module(hoist_overwrites(module)) == format_module(module)
