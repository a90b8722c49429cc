"""A program that was written for a release keeps working, and gives the same results.

These tests use only the public API, so that no change inside the compiler is a reason to edit them.
`released/record.py` says how to freeze another release.
"""

import ast
import functools
import re
from pathlib import Path

import numpy as np
import pytest
from support import close

import einsmith as es

RELEASED = Path(__file__).with_name("released")
load = functools.cache(es.load)


def recorded_calls():
    for path in sorted(RELEASED.glob("*.npz")):
        with np.load(path) as archive:
            for name in dict.fromkeys(key.split("/")[0] for key in archive):
                yield path.stem, name


def agree(actual, expected):
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        close(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("release", "name"), list(recorded_calls()))
def test_a_frozen_program_gives_what_its_release_gave(release, name, backend):
    with np.load(RELEASED / f"{release}.npz") as archive:
        inputs, attributes, outputs, cotangents, gradients = (
            {
                key.split("/")[2]: archive[key]
                for key in archive
                if key.startswith(f"{name}/{kind}/")
            }
            for kind in ("input", "attributes", "output", "cotangent", "gradient")
        )
    op = load(RELEASED / f"{release}.ein")[name].on(backend)
    arguments = inputs | ast.literal_eval(attributes["all"].item())
    result, pull = op.vjp(**arguments) if gradients else (op(**arguments), None)
    results = result if isinstance(result, tuple) else (result,)
    for actual, expected in zip(results, outputs.values(), strict=True):
        agree(actual, expected)
    if gradients:
        found = pull(*map(cotangents.get, outputs))
        assert found.keys() == gradients.keys()
        for wrt, expected in gradients.items():
            agree(found[wrt], expected)


# The rest of this file pins which subscripts out of range raised an error on the CPU at 491a15e.
# Every program is called twice with one bad id, at position 1. In the first call `keep` is false
# there, so nothing needs the bad element. In the second it is true, and the call must raise.

X = np.array([1.5, -2.0, 3.0, 0.5])
IDS = np.array([2, 9, 0])
KEEP = np.array([True, False, True])
ALL = np.ones(3, bool)
READ = X[IDS.clip(0, 3)]
MASKED = np.where(KEEP, READ, 0)
HITS = np.bincount(IDS[KEEP], minlength=4)
"""How often each element of `X` is read where it is needed."""

DEFINITIONS = """
fn choose(c, a, b) = where(c, a, b)
fn left(a, b) = a
fn square_if(c, a) {
    square = a * a
    where(c, square, 0)
}
fn with_dead_local(a, b) {
    dead = b * b
    a
}
op both(x: T[N], ids: i64[M]) -> (gathered, doubled) {
    gathered[i] = x[ids[i]]
    doubled[n] = 2 * x[n]
}
"""


def program(body):
    """The statements of `body` are separated by semicolons."""
    statements = body.replace("; ", "\n")
    source = f"{DEFINITIONS}op f(x: T[N], ids: i64[M], keep: bool[M]) -> y {{\n{statements}\n}}"
    return es.compile(source).f.on("cpu")


def out_of_range(index=9, tensor="x"):
    return f"index {index} is out of range for axis 0 of `{tensor}`, which has size 4"


NOT_BOUNDED = "`ids[i]` is 9, but must be at least 0 and less than 4"
MESSAGES = {
    "std.embedding": out_of_range(tensor="table"),
    "embedding through a short sum": out_of_range(tensor="table"),
    "gather before a scan": out_of_range(tensor="table"),
    "target of a scatter": out_of_range(tensor="h"),
    "target of a max scatter": out_of_range(tensor="h"),
    "ragged range": out_of_range(4),
    "local that overhangs its input": out_of_range(4),
    "first that would pass the end": out_of_range(4),
    "bounded": NOT_BOUNDED,
    "bounded in an earlier statement": NOT_BOUNDED,
    "constant element of a tuple": NOT_BOUNDED,
}
"""The message of each case below whose error is not about `x[9]`."""


def raises(message):
    return pytest.raises(es.BoundsError, match=re.escape(message))


def raises_for(case):
    return raises(MESSAGES.get(case, out_of_range()))


GATHER = "g[i] = x[ids[i]]; "
MASK = "y[i] = where(keep[i], g[i], 0)"

# Each row has a body, its result, and its gradient in `x` where that is tested too. Where an
# earlier statement gathers from `x`, the release raised in the backward pass although the element
# was masked. That was a fault, so those rows have no gradient and either outcome passes.
MASKED_BY_DATA = {
    "where": ("y[i] = where(keep[i], x[ids[i]], 0)", MASKED, HITS),
    "else side": ("y[i] = where(not keep[i], 0, x[ids[i]])", MASKED, None),
    "nested where": ("y[i] = where(keep[i], where(ids[i] > 0, x[ids[i]], 7), 0)", np.where(KEEP, np.where(IDS > 0, READ, 7), 0), None),
    "read in a condition": ("y[i] = where(keep[i], where(x[ids[i]] > 2, 1, 2), 0)", KEEP * np.where(READ > 2, 1, 2), None),
    "and": ("y[i] = keep[i] and x[ids[i]] > 2", KEEP & (READ > 2), None),
    "or": ("y[i] = not keep[i] or x[ids[i]] > 2", ~KEEP | (READ > 2), None),
    "default that is a read": ("y[i] = x[i + 9 * keep[i]] ?? x[ids[i]]", np.where(KEEP, READ, X[:3]), None),
    "read in the subscript of a default": ("y[i] = where(keep[i], x[i64(x[ids[i]])] ?? 0, 0)", KEEP * X[READ.astype(int)], None),
    "argument of a fn": ("y[i] = choose(keep[i], x[ids[i]], 0)", MASKED, HITS),
    "local of a fn": ("y[i] = square_if(keep[i], x[ids[i]])", MASKED**2, 2 * X * HITS),
    "earlier statement": (GATHER + MASK, MASKED, None),
    "earlier statement with two readers": (GATHER + "h[i] = exp(g[i]); y[i] = where(keep[i], h[i], 0) + where(keep[i], g[i], 1)", np.where(KEEP, np.exp(READ) + READ, 1), None),
    "typed local": ("let g: T[M]; " + GATHER + MASK, MASKED, None),
    "std.take": ("g = std.take(x, ids); " + MASK, MASKED, None),
    "std.embedding": ("g = std.embedding(x, ids); " + MASK, MASKED, None),
    "output of a called op": ("(g, doubled) = both(x, ids); " + MASK, MASKED, None),
    "mask in a sum": (GATHER + "y = sum(where(keep[i], g[i], 0))", MASKED.sum(), None),
    "short sum inside the mask": ("y[i] = where(keep[i], sum[r < 2](x[ids[i] + r]), 0)", KEEP * (READ + X[(IDS + 1).clip(0, 3)]), HITS + np.roll(HITS, 1)),
    "short sum before the mask": ("g[i] = sum[r < 2](x[ids[i] + r]); " + MASK, KEEP * (READ + X[(IDS + 1).clip(0, 3)]), None),
    "embedding through a short sum": ("table[n, c < 2] = x[n] * (c + 1); e = std.embedding(table, ids); g[i] = sum(e[i, c]); " + MASK, 3 * MASKED, None),
    "read in a scan": ("scan t < M { y[t] = (y[t - 1] ?? 0) + where(keep[t], x[ids[t]], 0) }", MASKED.cumsum(), np.bincount(IDS[KEEP], [3, 1], 4)),
    "gather before a scan": ("g = std.embedding(x, ids); scan t < M { y[t] = (y[t - 1] ?? 0) + where(keep[t], g[t], 0) }", MASKED.cumsum(), None),
    "statement of a scan": ("scan t < M { g[t] = x[ids[t]]; y[t] = (y[t - 1] ?? 0) + where(keep[t], g[t], 0) }", MASKED.cumsum(), None),
    "local that is gathered from": (GATHER + "y[i] = g[where(keep[i], i, 0)]", np.where(KEEP, READ, READ[0]), None),
    "element of a tuple": ("y[i] = (0, i64(x[ids[i]]))[i64(keep[i])]", MASKED.astype(int), None),
    "target of a scatter": ("let h: T[N]; h[ids[i]] += x[i + 1] if keep[i]; y = h", np.bincount(IDS[KEEP], X[1:][KEEP], 4), [0, *KEEP]),
    "target of a max scatter": ("let h: T[N]; h[ids[i] + r] max= x[i + 1] for r < 2 if keep[i]; y = h", X[[3, 3, 1, 1]], [0, 2, 0, 2]),
    "value of a scatter": (GATHER + "let h: T[2]; h[i % 2] += g[i] if keep[i]; y = h", [MASKED.sum(), 0], None),
    "ragged range": ("y[i] = where(keep[i], sum[p in 0..ids[i]](x[p]), 0)", [X[:2].sum(), 0, 0], [1, 1, 0, 0]),
    "empty ragged range": ("y[i] = sum[p in ids[i]..ids[i] + keep[i]](x[p])", MASKED, None),
    "first": ("y = first[k < M](not keep[k] or x[ids[k]] > 5)", 1, None),
    "bounded": ("y[i] = where(keep[i], bounded(ids[i], N), -1)", np.where(KEEP, IDS, -1), None),
    "bounded in an earlier statement": ("at[i] = bounded(ids[i], N); y[i] = where(keep[i], x[at[i]], 0)", MASKED, HITS),
}  # fmt: skip


@pytest.mark.parametrize("case", MASKED_BY_DATA)
def test_a_bad_subscript_raises_only_where_the_data_need_it(case):
    body, expected, _ = MASKED_BY_DATA[case]
    f = program(body)
    np.testing.assert_allclose(f(X, IDS, KEEP), expected, 1e-12)
    with raises_for(case):
        f(X, IDS, ALL)


@pytest.mark.parametrize(
    "case", [name for name, row in MASKED_BY_DATA.items() if row[2] is not None]
)
def test_a_gradient_raises_only_where_the_data_need_the_bad_subscript(case):
    body, expected, gradient = MASKED_BY_DATA[case]
    f = program(body)
    y, pull = f.vjp(X, IDS, KEEP)
    close(y, expected)
    close(pull(1.0)["x"], gradient)
    with raises_for(case):
        f.vjp(X, IDS, ALL)


@pytest.mark.parametrize(
    "case", ["where", "local of a fn", "read in a scan", "target of a scatter"]
)
def test_the_gradient_as_an_op_checks_its_own_subscripts(case):
    body, expected, gradient = MASKED_BY_DATA[case]
    back, cotangent = program(body).grad(), np.ones_like(expected)
    close(back(X, IDS, KEEP, cotangent), gradient)
    with raises_for(case):
        back(X, IDS, ALL, cotangent)


@pytest.mark.parametrize(
    "gather", ["g[i] = x[ids[i]]", "g = std.take(x, ids)", "g = std.embedding(x, ids)"]
)
def test_the_gradient_of_a_weight_on_a_masked_gather(gather):
    f = es.compile(f"""
    op f(x: T[N], ids: i64[M], keep: bool[M], w: T[M]) -> y {{
        {gather}
        y[i] = where(keep[i], g[i] * w[i], 0)
    }}""").f.on("cpu")
    ones, back = np.ones(3), f.grad(wrt=("w",))
    close(f.vjp(X, IDS, KEEP, ones, wrt=("w",))[1](ones)["w"], MASKED)
    close(back(X, IDS, KEEP, ones, ones), MASKED)
    with raises(out_of_range(tensor="table" if "embedding" in gather else "x")):
        back(X, IDS, ALL, ones, ones)


# Here the text of the program decides. Each row has a body with a gap, what fills the gap so that
# the bad element is not needed, the result then, and what fills it so that the call raises.
UNUSED = {
    "default": ("y[i] = x[ids[i]] GAP", "?? 7", np.where(KEEP, READ, 7), "+ 7"),
    "unused argument": ("y[i] = left(GAP)", "x[i + 1], x[ids[i]]", X[1:], "x[ids[i]], x[i + 1]"),
    "dead local of a fn": ("y[i] = with_dead_local(GAP)", "x[i + 1], x[ids[i]]", X[1:], "x[ids[i]], x[i + 1]"),
    "dead local": (GATHER + "y = GAP", "x", X, "g"),
    "unused output": ("(g, doubled) = both(x, ids); y = GAP", "doubled", 2 * X, "g"),
    "one element of a local": (GATHER + "y = g[GAP]", "2", READ[2], "1"),
    "every other element of a local": (GATHER + "y[j < 2] = g[GAP]", "2 * j", READ[::2], "j"),
    "local that overhangs its input": ("g[n < N] = x[n + 1]; y[n < GAP] = g[n]", "N - 1", X[1:], "N"),
    "condition on an index": (GATHER + "y[i] = where(i != GAP, g[i], 0)", "1", MASKED, "0"),
    "constant element of a tuple": ("y[i] = (i, bounded(ids[i], N))[GAP] + 0 * keep[i]", "0", np.arange(3), "1"),
    "first that stops in time": ("y = first[k < M](x[ids[k]] > GAP)", "2", 0, "5"),
    "first that would pass the end": ("y = first[k < 100](x[k] < GAP)", "0", 1, "-5"),
}  # fmt: skip


@pytest.mark.parametrize("case", UNUSED)
def test_a_bad_subscript_raises_only_if_the_program_uses_it(case):
    body, harmless, expected, harmful = UNUSED[case]
    np.testing.assert_allclose(
        program(body.replace("GAP", harmless))(X, IDS, KEEP), expected, 1e-12
    )
    with raises_for(case):
        program(body.replace("GAP", harmful))(X, IDS, KEEP)


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = where(keep[i], sum[p in 0..ids[i]](x[p]), 0)",
        "y[i] = choose(keep[i], sum[p in 0..ids[i]](x[p]), 0)",
    ],
)
def test_a_garbage_end_of_a_range_is_not_walked_to(body):
    """A loop that ran to this end, if only to check its subscripts, would take hours."""
    f, ends = program(body), np.array([2, 2**45, 3])
    y, pull = f.vjp(X, ends, KEEP)
    close(y, [X[:2].sum(), 0, X[:3].sum()])
    close(pull(1.0)["x"], [2, 2, 1, 0])
    with raises(out_of_range(4)):
        f.vjp(X, ends, ALL)


def test_a_masked_gather_of_u64_seeds_keeps_all_their_bits():
    f = es.compile("""
    op f(seeds: u64[N], ids: i64[M], keep: bool[M]) -> (y, all) {
        drawn[i] = random_bits(seeds[ids[i]], 0)
        y[i] = where(keep[i], drawn[i], u64(0))
        all[n] = random_bits(seeds[n], 0)
    }
    """).f.on("cpu")
    seeds = np.array([2**64 - 1, 1, 2**63, 3], np.uint64)
    y, every = f(seeds, IDS, KEEP)
    assert y.tolist() == [every[2], 0, every[0]] == [935996730537839283, 0, 10342821053571012148]
    with raises(out_of_range(tensor="seeds")):
        f(seeds, IDS, ALL)
