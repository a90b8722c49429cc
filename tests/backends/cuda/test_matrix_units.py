"""Products on the tensor cores. Operands are small integers, so every result is exact."""

import re

import numpy as np
import pytest
from matrix_support import BF16, collectives, emulate, is_right, product, whole
from support import afresh, assemble, op, same, shaped

import einsmith as es
from einsmith.backends.cuda import module
from einsmith.lowering.gpu import matrix_tile, packing
from einsmith.lowering.loop_ir import loops, traverse


@pytest.fixture(params=["sm_80", "sm_90a"])
def gpu(gpu, request, monkeypatch):
    """The emulator takes each architecture in turn, and a real GPU its own."""
    emulate(monkeypatch, request.param)
    return gpu


@pytest.mark.sampled(20)
@pytest.mark.parametrize("flips", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16), ("f2", "f2"), ("i1", "i1"), ("u1", "i1"), ("i1", "u1")], ids=str
)
@pytest.mark.parametrize(
    "sizes", [(80, 48, 496), (20, 36, 100), (33, 70, 45), (16, 16, 1104)], ids=str
)
def test_every_layout_and_alignment(gpu, flips, dtypes, sizes):
    assert is_right(afresh(product(flips), gpu), sizes, dtypes, flips)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("flips", ["", "ab"])
@pytest.mark.parametrize("dtype", [BF16, "i1"], ids=str)
@pytest.mark.parametrize("packs", [False, True])
def test_sizes_that_vary_take_either_version(gpu, monkeypatch, flips, dtype, packs):
    if packs:
        monkeypatch.setattr(packing, "_MIN_PRODUCTS", 0)
        monkeypatch.setattr(packing, "_MIN_USES", 0)
    f = afresh(product(flips), gpu)
    for sizes in [(24, 24, 24), (32, 48, 160), (70, 33, 145), (80, 16, 16), (3, 2, 5), (16, 24, 9)]:
        assert is_right(f, sizes, (dtype, dtype), flips), sizes


@pytest.mark.sampled(12)
@pytest.mark.parametrize("flips", ["", "ab"])
@pytest.mark.parametrize("dtype", [BF16, "u1"], ids=str)
@pytest.mark.parametrize("sizes", [(128, 128, 144), (120, 64, 80), (127, 125, 70)], ids=str)
def test_the_large_tiles(monkeypatch, flips, dtype, sizes):
    emulate(monkeypatch, "sm_80", processors=1)
    assert is_right(afresh(product(flips), "cuda-sim"), sizes, (dtype, dtype), flips)


@pytest.mark.sampled(10)
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    "formula",
    [
        "y[m, n] = maximum(sum(maximum(a[m, k], 0) * b[k, n]) + b[0, n], 0)",
        "y[m, n] = sum(a[ids[m], k] * b[ids[k], n])",
        "y[m < 40, n] = sum((a[m - 3, k] ?? 0) * b[k, n])",
        "y[m, n] = sum(where(m % 3 > 0, a[m, k], 0) * b[k, n])",
        "y[z < 2, m, n] = sum[i < 3, k < 8](a[m, z + i * 8 + k] * b[k * 3 + i, n])",
    ],
)
def test_prologues_and_epilogues_and_their_gradients(gpu, monkeypatch, formula, packs):
    if packs:
        monkeypatch.setattr(packing, "_MIN_PRODUCTS", 0)
        monkeypatch.setattr(packing, "_MIN_USES", 0)
    f = op(f"op f(a: T[N, N], b: T[N, N], ids: i64[N]) -> y {{ {formula} }}")
    a, b = (np.sign(whole((40, 40), BF16, seed)) for seed in (0, 1))
    ids = np.random.default_rng(0).permutation(40)
    y, pull = afresh(f, gpu).vjp(a, b, ids)
    expected, reference = f.on("reference").vjp(a.astype(float), b.astype(float), ids)
    same(y, expected)
    seed = np.sign(whole(y.shape, BF16))
    for found, gradient in zip(pull(seed).values(), reference(seed).values(), strict=True):
        same(found, gradient)


def test_a_block_takes_several_tiles_past_the_launch_limit(gpu, monkeypatch):
    monkeypatch.setattr(module, "MAX_BLOCKS", 1)
    assert is_right(afresh(product(), gpu), (72, 16, 136))


@pytest.mark.full
def test_a_sum_of_bytes_is_exact_past_32_bits(gpu):
    f = afresh(product("b"), gpu)
    # The last call has the variant that was tuned for the one before, whose sums are short.
    for terms in (32, 2400, 34_000):
        a = np.full((16, terms), 255, np.uint8)
        same(f(a, a), np.full((16, 16), 255**2 * terms), np.int64)


def is_wait(statement):
    return isinstance(statement, loops.Collective) and statement.op == "await_copies"


def in_the_loop(change):
    return lambda body: [traverse.map_blocks(s, change) for s in body]


def one_group_later(statement):
    return statement.map(lambda groups: groups + 1) if is_wait(statement) else statement


FAULTS = {
    "none": lambda body: body,
    "no barrier": in_the_loop(lambda body: [s for s in body if s is not loops.BARRIER]),
    "a short wait": in_the_loop(lambda body: list(map(one_group_later, body))),
}


def with_fault(monkeypatch, change):
    emulate(monkeypatch, "sm_80")
    main_loop = matrix_tile.MatrixTile.main_loop
    monkeypatch.setattr(matrix_tile.MatrixTile, "main_loop", lambda *a: change(main_loop(*a)))
    return afresh(product(), "cuda-sim")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_shows_a_fault_in_the_pipeline(monkeypatch, fault):
    assert is_right(with_fault(monkeypatch, FAULTS[fault]), (64, 64, 192)) == (fault == "none")


def test_a_copy_that_is_never_awaited_is_an_error(monkeypatch):
    with pytest.raises(es.BackendError, match="never awaited"):
        is_right(with_fault(monkeypatch, lambda body: body[:-1]), (16, 16, 160))


@pytest.mark.parametrize(
    ("dtype", "size", "kernels"), [(BF16, 1024, 1), (BF16, 1023, 3), ("i1", 1024, 1)], ids=str
)
@pytest.mark.parametrize(("architecture", "copy"), [("sm_80", "copy"), ("sm_90a", "load_box")])
def test_a_large_product_is_copied_asynchronously_whatever_its_alignment(
    monkeypatch, architecture, copy, dtype, size, kernels
):
    emulate(monkeypatch, architecture)
    a = shaped(2048, size, dtype=dtype)
    *packs, main = collectives(product("b"), a, a)
    assert len(packs) == kernels - 1 and copy in main and any("multiply" in name for name in main)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("flips", ["", "a", "b"])
@pytest.mark.parametrize("dtype", [BF16, "i1"], ids=str)
def test_the_main_loops_have_no_branch_and_nothing_spills_when_sizes_vary(arch, flips, dtype):
    f = afresh(product(flips), "cuda")
    for size in (1024, 2048):
        lowered = f.lower(*[shaped(size, size, dtype=dtype)] * 2)
    ptx = lowered.text("ptx", arch)
    assert set(re.findall(r"(\d+) bytes spill", assemble(ptx, arch))) == {"0"}
    bodies = re.findall(r"(?s)(\$L__\w+):((?:(?!\$L__).)*)bra\s+\1;", ptx)
    assert sum("mma.sync" in body and "cp.async.cg" in body for _, body in bodies) == 2
