"""The kernel of a product on sm_90a, and what the emulator makes of faults in its pipeline."""

import dataclasses
import os
import re

import numpy as np
import pytest
from matrix_support import BF16, collectives, emulate, is_right, product, whole
from support import afresh, assemble, op, same, shaped

import einsmith as es
from einsmith.backends.cuda import architectures, nvvm
from einsmith.lowering.gpu import matrix_shapes, tensor_maps, tile_grid, warpgroup_tile
from einsmith.lowering.gpu.warpgroup_tile import WarpgroupShape
from einsmith.lowering.loop_ir import loops, traverse


@pytest.fixture
def gpu(gpu):
    if gpu == "cuda" and os.environ.get("EINSMITH_GPU_ARCH") != "sm_90a":
        pytest.skip("it needs EINSMITH_GPU_ARCH=sm_90a")
    return gpu


def force(patch, shape, boxes=True):
    """Two processors and a short ring, so that small products take several tiles and laps."""
    emulate(patch, "sm_90a", processors=2)
    patch.setattr(matrix_shapes, "_SHAPES", [shape])
    patch.setattr(warpgroup_tile, "_MAX_SLOTS", 3)
    if not boxes:
        patch.setattr(tensor_maps.TensorMap, "of", lambda *_: None)


@pytest.mark.sampled(24)
@pytest.mark.parametrize("boxes", [True, False])
@pytest.mark.parametrize("flips", ["", "a", "b", "ab"])
@pytest.mark.parametrize("shape", matrix_shapes._SHAPES, ids=lambda s: str(dataclasses.astuple(s)))
def test_every_shape_and_layout(gpu, monkeypatch, shape, flips, boxes):
    force(monkeypatch, shape, boxes)
    sizes = 2 * shape.height + 8, shape.width + 24, 136
    assert is_right(afresh(product(flips), gpu), sizes, flips=flips)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "dtypes", [("f2", "f2"), ("i1", "i1"), ("u1", "i1"), ("i1", "u1")], ids=str
)
def test_every_type(gpu, monkeypatch, dtypes):
    force(monkeypatch, WarpgroupShape(128, 128, False))
    assert is_right(afresh(product("b"), gpu), (136, 72, 272), dtypes, "b")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("flips", ["", "ab"])
def test_copies_pad_a_few_terms_with_zeros(gpu, monkeypatch, flips):
    force(monkeypatch, WarpgroupShape(64, 64, True), boxes=False)
    assert is_right(afresh(product(flips), gpu), (24, 16, 16), flips=flips)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_bands_take_every_tile_once(gpu, monkeypatch, architecture):
    force(monkeypatch, WarpgroupShape(64, 64, True))
    emulate(monkeypatch, architecture, processors=100)
    monkeypatch.setattr(tile_grid, "_MAX_PLAIN_COLUMNS", 0)
    monkeypatch.setattr(tile_grid, "_BAND_ROWS", 128)
    assert is_right(afresh(product(), gpu), (136, 72, 16))


def without(name):
    return lambda s: None if s.op == name else s


def later(name):
    def change(s):
        return dataclasses.replace(s, operands=(s.operands[0] + 1, *s.operands[1:]))

    return lambda s: change(s) if s.op == name else s


def shows(patch, fault):
    """Whether the result is wrong, or the emulator refuses it."""

    def block(body):
        changed = (fault(s) if isinstance(s, loops.Collective) else s for s in body)
        return [traverse.map_blocks(s, block) for s in changed if s]

    def faulty(*arguments):
        made = kernel(*arguments)
        return dataclasses.replace(made, body=tuple(block(made.body)))

    force(patch, WarpgroupShape(64, 64, True))
    patch.setattr(warpgroup_tile, "_MAX_RESULT_BUFFERS", 1)
    kernel = warpgroup_tile.WarpgroupKernel.kernel
    patch.setattr(warpgroup_tile.WarpgroupKernel, "kernel", faulty)
    try:
        return not is_right(afresh(product(), "cuda-sim"), (320, 64, 256))
    except es.BackendError:
        return True


FAULTS = {
    "none": lambda s: s,
    "no waits at mbarriers": without("await_phase"),
    "no arrivals": without("arrive"),
    "no fence": without("fence_sums"),
    "no barrier of the warp": without("barrier_of_warp"),
    "products left in flight": later("await_products"),
    "boxes left in flight": later("await_boxes"),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_emulator_shows_a_fault_in_the_pipeline(monkeypatch, fault):
    assert shows(monkeypatch, FAULTS[fault]) == (fault != "none")


@pytest.mark.parametrize(
    ("capability", "setting", "chosen"),
    [
        ((7, 0), "", None),
        ((8, 6), "", "sm_86"),
        ((9, 0), "", "sm_90"),
        ((9, 0), "sm_90a", "sm_90a"),
        ((9, 0), "sm_86", "sm_86"),
        ((12, 0), "", "sm_90"),
    ],
)
def test_warpgroups_must_be_asked_for(monkeypatch, capability, setting, chosen):
    monkeypatch.setenv("EINSMITH_GPU_ARCH", setting)
    assert architectures.chosen_for(capability) == chosen


@pytest.mark.parametrize(
    ("capability", "setting", "ptx"),
    [((10, 0), "sm_90a", 9), ((9, 0), "sm_90a", 8), ((8, 6), "sm_80", 9), ((9, 0), "hopper", 9)],
    ids=["a-later-gpu", "an-old-libnvvm", "more-shared-memory", "unknown"],
)
def test_an_architecture_that_cannot_run_is_refused(monkeypatch, capability, setting, ptx):
    monkeypatch.setenv("EINSMITH_GPU_ARCH", setting)
    monkeypatch.setattr(nvvm, "ptx_version", lambda: (ptx, 0))
    with pytest.raises(es.BackendError, match=f"EINSMITH_GPU_ARCH cannot be `{setting}`"):
        architectures.chosen_for(capability)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize(
    "formula",
    [
        "sum(a[m, k] * b[k, n])",
        "sum(a[ids[m], k] * b[n, k])",
        "std.gelu(sum(a[k, m] * b[k, n]) + b[0, n])",
    ],
)
def test_nothing_spills_and_no_product_is_serialized(formula, varies):
    f = afresh(
        op(f"op f(a: T[N, N], b: T[N, N], ids: i32[N]) -> y {{ y[m, n] = {formula} }}"), "cuda"
    )
    for n in [2048] * varies + [4096]:
        lowered = f.lower(*[shaped(n, n, dtype=BF16)] * 2, shaped(n, dtype="i4"))
    ptx = lowered.text("ptx", "sm_90a")
    report = assemble(ptx, "sm_90a")
    assert "wgmma.mma_async" in ptx and "Performance Loss" not in report
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    assert "wgmma" not in lowered.text("ptx", "sm_90")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("gathers", [False, True])
def test_a_batch_whose_matrices_are_chosen_by_data(gpu, monkeypatch, gathers):
    force(monkeypatch, WarpgroupShape(64, 64, True))
    row = "ids[m]" if gathers else "m"
    f = op(f"""op f(a: T[Z, M, K], b: T[E, K, N], chosen: i64[Z], ids: i64[M]) -> y {{
        y[z, m, n] = sum(a[z, {row}, k] * b[chosen[z], k, n])
    }}""")
    a, b = whole((5, 24, 72), BF16), whole((3, 72, 16), BF16, seed=1)
    chosen, ids = np.array([2, 0, 1, 2, 2]), np.arange(24)[:: -1 if gathers else 1].copy()
    assert ("copy" in collectives(f, a, b, chosen, ids)[-1]) == gathers
    expected = a[:, ids].astype(float) @ b[chosen].astype(float)
    same(afresh(f, gpu)(a, b, chosen, ids), expected.astype(BF16))
    with pytest.raises(es.BoundsError):
        afresh(f, gpu)(a, b, chosen + 1, ids)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("alternates", [False, True])
def test_parts_of_unequal_length(gpu, monkeypatch, alternates):
    force(monkeypatch, WarpgroupShape(128, 64, alternates))
    monkeypatch.setattr(matrix_shapes, "warpgroup_parts", lambda sizes: 3)
    assert is_right(afresh(product(), gpu), (136, 72, 392))
