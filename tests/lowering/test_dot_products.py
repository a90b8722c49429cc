"""Contractions of narrow numbers, on every set of dot-product instructions.

A set that the host lacks is emulated, so each of these tests runs everywhere.
"""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import TARGET, afresh, close, fenced, job_of, jobs, lower, normal, op, same, shaped

import einsmith as es
from einsmith._dispatch import plan
from einsmith.backends.cpu import backend
from einsmith.frontend.ir import rewrite
from einsmith.lowering import pipeline
from einsmith.lowering.cpu import forms, matrix_tiles, outer_loop, windows
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.schedule.choices import InnerLoop, MatrixTiles, OuterLoop
from einsmith.lowering.target import DotProducts

BF16 = ml_dtypes.bfloat16
AVX2 = replace(TARGET, dot_products=DotProducts.PMADDWD)
AVX_VNNI = replace(TARGET, dot_products=DotProducts.PMADDWD | DotProducts.VNNI)
AVX512 = replace(AVX_VNNI, vector_bytes=64, registers=32)
ZEN = replace(AVX512, dot_products=AVX512.dot_products | DotProducts.BF16)
AMX = replace(AVX512, dot_products=AVX512.dot_products | DotProducts.AMX)
NEOVERSE_N1 = replace(TARGET, vector_bytes=16, registers=32, dot_products=DotProducts.SDOT)
NEOVERSE_V1 = replace(NEOVERSE_N1, dot_products=DotProducts.SDOT | DotProducts.USDOT)

FORMS = {
    "inner": lambda form: isinstance(form, InnerLoop),
    "in-place": lambda form: isinstance(form, OuterLoop) and form.column and not form.packs,
    "packed": lambda form: isinstance(form, OuterLoop) and form.packs,
    "matrix": lambda form: isinstance(form, MatrixTiles),
}
WAYS = {
    "avx2-packed": (AVX2, "packed"),
    "avx2-inner": (AVX2, "inner"),
    "avxvnni-packed": (AVX_VNNI, "packed"),
    "zen-packed": (ZEN, "packed"),
    "zen-in-place": (ZEN, "in-place"),
    "zen-inner": (ZEN, "inner"),
    "amx": (AMX, "matrix"),
}
ARM_WAYS = {
    "sdot-packed": (NEOVERSE_N1, "packed"),
    "sdot-inner": (NEOVERSE_N1, "inner"),
    "usdot-packed": (NEOVERSE_V1, "packed"),
}
"""Arm has no dot product of `i16`, which some of the tests in every other way need."""
FLOAT_WAYS = [name for name, (target, _) in WAYS.items() if target in (ZEN, AMX)]

MATMUL = "op f(a: A[M, K], b: B[K, N]) -> y { y[m, n] = sum(a[m, k] * b[k, n]) }"
DENSE = "op f(a: A[M, K], b: B[N, K]) -> y { y[m, n] = sum(a[m, k] * b[n, k]) }"
CONV = """op f(x: A[B, C, H, W], w: D[O, C, R, S]) -> y {
    y[b, o, i < H, j < W] = sum((x[b, c, i + r - 1, j + s - 1] ?? 0) * w[o, c, r, s])
}"""
NIBBLES = "((w[n, k // 2] >> (4 * (k % 2))) & 15) - 8"
QUANTIZED = f"""op f(x: T[M, K], w: u8[N, H]) -> y {{
    u[n, k < K] = {NIBBLES}
    y[m, n] = sum(x[m, k] * u[n, k])
}}"""
DEQUANTIZED = f"""op f(x: T[M, K], w: u8[N, H], s: T[N, G]) -> y {{
    u[n, k < K] = ({NIBBLES}) * s[n, k // 32]
    y[m, n] = sum(x[m, k] * u[n, k])
}}"""


@pytest.fixture
def run(request, monkeypatch):
    """Gives an op that runs in one of the `WAYS`, in short blocks, and checks that it did."""
    target, kind = (WAYS | ARM_WAYS)[request.param]
    host = replace(backend.host(), target=target)
    monkeypatch.setattr(backend, "host", lambda: host)
    monkeypatch.setattr(plan, "stored", lambda definition, variant, key, make: make())
    monkeypatch.setattr(outer_loop, "_MIN_REUSE", 2 if kind == "packed" else 10**9)
    monkeypatch.setattr(outer_loop, "_PACKED_TERMS", 32)
    monkeypatch.setattr(matrix_tiles, "_PACKED_WORDS", 32)
    monkeypatch.setattr(windows, "_MIN_REUSE", 12)
    monkeypatch.setattr(windows, "_MIN_USES", 12)
    offers, taken = forms._offers, []

    def wanted(nest, core):
        every = list(offers(nest, core))
        own = [(form, offer) for form, offer in every if form.words and FORMS[kind](form)]
        taken.extend(own)
        return own or every

    monkeypatch.setattr(forms, "_offers", wanted)
    yield lambda source: afresh(op(source) if isinstance(source, str) else source, "cpu")
    assert taken


def ways(names=WAYS):
    return pytest.mark.parametrize("run", names, indirect=True)


def full_range(dtype, *shape, at_end=True):
    """Half of the values are the type's least or greatest. A page beside them is unreadable."""
    info, random = np.iinfo(dtype), np.random.default_rng(shape)
    values = random.integers(info.min, info.max, shape, dtype, endpoint=True)
    extremes = random.choice(np.array([info.min, info.max], dtype), shape)
    return fenced(np.where(random.random(shape) < 0.5, extremes, values), at_end)


def small_bf16(*shape):
    """Halves, whose short sums are exact in `f32` in any order."""
    return fenced((np.round(normal(*shape) * 4) / 2).astype(BF16), True)


def wide(array):
    return array.astype(np.int64 if array.dtype.kind in "iub" else np.float64)


def unpacked(w):
    return np.stack([w & 15, w >> 4], -1).reshape(len(w), -1).astype(np.int64) - 8


def convolved(x, w):
    padded = np.pad(wide(x), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("bcijrs,ocrs->boij", windows, wide(w))


@ways()
def test_signed_bytes_at_odd_sizes(run):
    a, b = full_range("i1", 37, 203), full_range("i1", 35, 203)
    same(run(DENSE)(a, b), wide(a) @ wide(b).T)


@pytest.mark.sampled(12)
@ways()
@pytest.mark.parametrize("types", ["u1 u1", "u1 i1", "i1 u1", "i1 i1", "i2 u1"])
def test_each_pair_of_types(run, types):
    first, second = types.split()
    if first == "i2" and backend.host().target is AMX:
        first = "i1"  # Matrix registers take no `i16`.
    a, b = full_range(first, 19, 131, at_end=False), full_range(second, 131, 21)
    same(run(MATMUL)(a, b), wide(a) @ wide(b))


@pytest.mark.sampled(4)
@ways(ARM_WAYS)
@pytest.mark.parametrize("types", ["u1 u1", "u1 i1", "i1 u1", "i1 i1"])
def test_each_pair_of_bytes_as_arm_takes_them(run, types):
    first, second = types.split()
    a, b = full_range(first, 19, 131, at_end=False), full_range(second, 21, 131)
    same(run(DENSE)(a, b), wide(a) @ wide(b).T)


@pytest.mark.sampled(5)
@ways()
@pytest.mark.parametrize(("first", "second"), [(np.int8(-128),) * 2, (np.uint8(255),) * 2])
def test_a_sum_past_32_bits_is_exact(run, first, second):
    length = 2**18 + 5
    found = run(DENSE)(np.full((3, length), first), np.full((2, length), second))
    same(found, np.full((3, 2), int(first) * int(second) * length))


@ways(["amx"])
def test_weights_that_are_used_once_stay_in_place(run):
    a, b = small_bf16(3, 96), small_bf16(64, 96)
    same(run(DENSE)(a, b), wide(a) @ wide(b).T)
    module = lower(
        job_of(op(DENSE), shaped(4, 1024, dtype=BF16), shaped(512, 1024, dtype=BF16)), AMX
    )
    statements = (s for kernel in module.kernels for s in traverse.statements(kernel.body))
    assert module.arguments[1] in {s.buffer for s in statements if isinstance(s, loops.Matrix)}


def test_the_one_pair_of_products_that_overflows_pmaddwd(on):
    a = np.full((20, 40), -(2**15), np.int16)
    same(on(op(DENSE))(a, a), np.full((20, 20), 40 * 2**30))


@pytest.mark.sampled(4)
@ways()
def test_zero_points(run):
    source = """op f(a: u8[M, K], b: u8[N, K], p: u8[M], q: u8[N]) -> y {
        y[m, n] = sum((a[m, k] - p[m]) * (b[n, k] - q[n]))
    }"""
    a, b, p, q = (full_range("u1", *shape) for shape in [(9, 70), (18, 70), (9,), (18,)])
    same(run(source)(a, b, p, q), (wide(a) - p[:, None]) @ (wide(b) - q[:, None]).T)


@pytest.mark.sampled(4)
@ways()
def test_a_padded_convolution_of_bytes(run):
    x, w = full_range("i1", 2, 7, 6, 9), full_range("i1", 18, 7, 3, 3)
    same(run(CONV)(x, w), convolved(x, w))


@pytest.mark.sampled(4)
@ways()
def test_weights_of_four_bits(run):
    x, w = full_range("i1", 5, 150), full_range("u1", 19, 75)
    same(run(QUANTIZED)(x, w), wide(x) @ unpacked(w).T)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rows", [1, 20])
def test_weights_of_four_bits_with_scales(on, rows):
    x, w, s = normal(rows, 96, dtype="f4"), full_range("u1", 19, 48), normal(19, 3, dtype="f4")
    weights = unpacked(w) * wide(s).repeat(32, 1)
    y, pull = on(op(DEQUANTIZED)).vjp(x, w, s, wrt=["x"])
    close(y, wide(x) @ weights.T)
    close(pull(np.ones_like(y))["x"], np.ones(y.shape) @ weights)


@pytest.mark.sampled(4)
@ways()
def test_sizes_that_vary(run):
    f = run(DENSE)
    for m, n, k in [(20, 20, 40), (33, 40, 150), (2, 17, 2), (65, 3, 259), (16, 64, 64)]:
        a, b = full_range("u1", m, k), full_range("i1", n, k)
        same(f(a, b), wide(a) @ wide(b).T)


@ways(FLOAT_WAYS)
def test_a_batch_of_bf16_products_and_its_gradient(run):
    a, b, seed = small_bf16(2, 19, 71), small_bf16(2, 71, 35), small_bf16(2, 19, 35)
    y, pull = run(es.std.batch_dot).vjp(a, b)
    same(y, wide(a) @ wide(b))
    found = pull(seed)
    same(found["a"], wide(seed) @ wide(b).transpose(0, 2, 1))
    same(found["b"], wide(a).transpose(0, 2, 1) @ wide(seed))


@pytest.mark.sampled(4)
@ways(FLOAT_WAYS)
def test_a_bf16_convolution_and_its_gradient(run):
    x, w, seed = small_bf16(2, 5, 6, 7), small_bf16(17, 5, 3, 3), small_bf16(2, 17, 6, 7)
    y, pull = run(CONV).vjp(x, w)
    same(y, convolved(x, w))
    expected = op(CONV).on("reference").vjp(wide(x), wide(w))[1](wide(seed))
    for name, gradient in pull(seed).items():
        same(gradient, expected[name])


@pytest.mark.sampled(4)
@ways(FLOAT_WAYS)
def test_an_infinity_or_a_nan_reaches_only_its_own_sums(run):
    a, b = small_bf16(18, 37), small_bf16(20, 37)
    a[3, -1], a[5, 0], b[7, -1], b[8, 0] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        same(wide(run(DENSE)(a, b)), wide((wide(a)[:, None] * wide(b)).sum(-1).astype(BF16)))


def dots(job, target):
    statements = (s for k in lower(job, target).kernels for s in traverse.statements(k.body))
    found = set()
    for s in statements:
        found |= {e.types for e in rewrite.walk(*s.expressions) if isinstance(e, loops.Dot)}
        found |= {("matrix", *s.types)} if isinstance(s, loops.Matrix) and s.types else set()
    return {" ".join(sorted(map(str, types))) for types in found}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("term", "types", "target", "expected"),
    [
        ("a[m, k] * b[n, k]", ("i1", "i1"), AVX_VNNI, {"i8 u8"}),
        ("a[m, k] * b[n, k]", ("i1", "i1"), AVX2, {"i16 i16"}),
        ("a[m, k] * b[n, k]", ("u1", "i1"), AMX, {"i8 matrix u8"}),
        ("(a[m, k] - 3) * (b[n, k] & 63)", ("u1", "i8"), ZEN, {"i8 u8"}),
        ("a[m, k] * b[n, k]", ("i4", "i1"), ZEN, set()),
        ("a[m, k] * b[n, k]", (BF16, BF16), ZEN, {"bf16 bf16"}),
        ("a[m, k] * b[n, k]", (BF16, BF16), AMX, {"bf16 bf16 matrix"}),
        ("a[m, k] * b[n, k]", (BF16, BF16), AVX512, set()),
        ("maximum(a[m, k], 0) * b[n, k]", (BF16, "i1"), ZEN, {"bf16 bf16"}),
        # These are not `bf16` values, and to round them would change the result.
        ("a[m, k] * b[n, k]", (BF16, "f4"), ZEN, set()),
        ("a[m, k] * b[n, k]", (BF16, "i2"), ZEN, set()),
        ("(a[m, k] + 1) * b[n, k]", (BF16, BF16), AMX, set()),
        ("maximum(a[m, k], 0.1) * b[n, k]", (BF16, BF16), ZEN, set()),
    ],
)
def test_the_values_decide_the_instructions(term, types, target, expected):
    f = op(DENSE.replace("a[m, k] * b[n, k]", term))
    assert dots(job_of(f, *(shaped(256, 256, dtype=t) for t in types)), target) == expected


def test_the_backward_pass_uses_them_too():
    x, w = shaped(2, 64, 16, 16, dtype=BF16), shaped(64, 64, 3, 3, dtype=BF16)
    _, backward = jobs(op(CONV), x, w)
    nests = [nest for group in pipeline.schedule_of(backward, ZEN).groups for nest in group.nests]
    assert sum(nest.form.words is not None for nest in nests) == 2


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("source", [QUANTIZED, DEQUANTIZED], ids=["integers", "floats"])
def test_unpacked_weights_are_never_written_out(source, rows):
    w, f = shaped(4096, 2048, dtype="u1"), op(source)
    if source is QUANTIZED:
        found = [job_of(f, shaped(rows, 4096, dtype="i1"), w)]
    else:
        found = jobs(f, shaped(rows, 4096), w, shaped(4096, 128), wrt=["x"])
    for job in found:
        module = lower(job, ZEN)
        assert (
            max(buffer.usual_bytes for buffer in (*module.offsets, *module.arguments)) <= w.nbytes
        )


def test_a_schedule_with_words_is_replayed():
    job = job_of(op(DENSE), shaped(64, 256, dtype="u1"), shaped(64, 256, dtype="i1"))
    schedule = pipeline.schedule_of(job, AMX)
    (group,) = schedule.groups
    (nest,) = group.nests
    plain = next(form for form in nest.options if not form.words)
    edited = replace(schedule, groups=(replace(group, nests=(replace(nest, form=plain),)),))
    for given, matrices in ((schedule, True), (edited, False)):
        (kernel,) = lower(job, AMX, given).kernels
        assert (
            any(isinstance(s, loops.Matrix) for s in traverse.statements(kernel.body)) is matrices
        )
