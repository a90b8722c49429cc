"""Verifies every pass, poisons fresh memory, and runs each test that takes `on` on every backend."""

import dataclasses
import random
import zlib

import gpu_choices
import poison
import pytest
from support import afresh, assemble

from einsmith._dispatch import plan
from einsmith.backends import PASS_HOOKS
from einsmith.backends.cpu import backend
from einsmith.backends.cuda import architectures, emulator, nvvm
from einsmith.frontend.transforms import sinking
from einsmith.lowering import hooks, mask_analysis
from einsmith.lowering.cpu import matrix_tiles, outer_loop, planar, prepack, summation, windows
from einsmith.lowering.gpu import blockwise, elementwise, packing, rematerialize, resident_tile
from einsmith.lowering.gpu import tiling as gpu_tiling
from einsmith.lowering.gpu.chains import inlining, links, tables
from einsmith.lowering.gpu.orders import extremes, merge_sort, selection
from einsmith.lowering.gpu.orders import forms as order_forms
from einsmith.lowering.gpu.scans import composed, resident, stepwise
from einsmith.lowering.gpu.scans import forms as scan_forms
from einsmith.lowering.passes import (
    grouping,
    histories,
    pairs,
    parallel_scans,
    residuals,
    triangular,
)
from einsmith.lowering.passes.bands import choices as bands
from einsmith.lowering.passes.bands import search, shifted
from einsmith.lowering.passes.checkpoints import driver
from einsmith.lowering.schedule import tiling
from einsmith.lowering.target import Cpu, DotProducts

VARIATIONS = ("scrambled", "sim", "sim-reversed", "sim-scrambled")
LIMITS = [
    (outer_loop, "_PACKED_TERMS"),
    (outer_loop, "_STREAMED_TERMS"),
    (outer_loop, "_MIN_REUSE"),
]
LIMITS += [(summation, "_MAX_CHAIN_LENGTH"), (prepack, "_MIN_REUSE")]
LIMITS += [(mask_analysis, "_MIN_EXTENT")]
LIMITS += [(windows, name) for name in ("_MIN_REUSE", "_MIN_USES", "_MIN_USES_TO_REORDER")]
"""The lengths from which reductions are cut, packed and masked."""
SEGMENTS = [(driver, name) for name in ("_MIN_STEPS", "_MIN_BYTES", "_MIN_RATIO", "_MIN_GAIN")]
SEGMENTS += [(driver, "_LARGE_RATIO"), (residuals, "_SMALL_BYTES"), (residuals, "_MIN_RATIO")]
SEGMENTS += [(histories, "_MIN_BYTES"), (histories, "_MIN_RATIO")]
"""The sizes from which scans run in segments, and up to which their histories are saved."""
PRODUCTS = [(grouping, f"_MIN_{name}") for name in ("GROUP_ROWS", "GROUP_TERMS", "TERMS", "SIDE")]
PRODUCTS += [(grouping, "_MIN_MATRIX_ELEMENTS"), (pairs, "_MIN_WORK"), (pairs, "_STORED")]
PRODUCTS += [(sinking, "_MIN_WORK"), (triangular, "_MIN_BLOCKS"), (triangular, "_MIN_ROWS")]
PRODUCTS += [(packing, "_MIN_PRODUCTS"), (packing, "_MIN_USES")]
"""The sizes from which products are grouped, paired, blocked and packed, and large locals sunk."""
BANDS = {(bands, "_MIN_EXTENT"): 2, (bands, "_MIN_BLOCK_POINTS"): 0, (bands, "_MAX_SHARE"): 0.9}
BANDS |= {(bands, "_MIN_BLOCKED_EXTENT"): 3, (search, "_STRETCH"): 4, (search, "_MIN_STRETCHES"): 1}
BANDS |= {(shifted, "_MIN_BYTES"): 0, (shifted, "_MIN_GROWTH"): 0}
"""The sizes from which masks are narrowed to bands, and values that small inputs reach."""
COPIES = {(planar, "_MIN_LENGTH"): 2, (planar, "_MIN_REUSE"): 1}
COPIES |= {(windows, "_MIN_OVERLAP_FOR_BORDERS"): 1, (windows, "_MAX_GROWTH"): 100}
"""The sizes from which a CPU copies an operand into planes, or with its borders."""
STREAMS = {
    (blockwise, name): 3 for name in ("_MAX_ROW", "_MAX_COLUMN", "_ROW_BLOCK", "_COLUMN_BLOCK")
}
STREAMS |= {
    (blockwise, "_MIN_POINTS"): 0,
    (rematerialize, "_MIN_BYTES"): 0,
    (elementwise, "_MIN_COPIES"): 0,
}
STREAMS |= {(gpu_tiling, "_MIN_SLICES"): 2, (resident_tile, "_MAX_CHAIN_LENGTH"): 2}
"""The sizes from which a GPU recomputes, reduces in blocks, and gives scatters tiles or copies."""
GPU_FORMS = [
    {(scan_forms, "_MIN_STEPS"): 2, (scan_forms, "_EXPANSION"): 1},
    {(resident, "_MIN_PLAIN_PRODUCTS"): 0},
    {(scan_forms, "_MIN_COMPOSED_STEPS"): 2},
    {(composed, "_MAX_TEAM"): 32, (composed, "_MIN_SPLIT_TILES"): 0},
    {(stepwise, "_LAUNCH_CYCLES"): -1},
    {(order_forms, "_MIN_TERMS"): 0},
    {(merge_sort, "_THREADS"): 2, (merge_sort, "_HELD_BYTES"): 36},
    {(selection, "_MIN_TERMS"): 2, (selection, "_MIN_TERMS_PER_RANK"): 2},
    {(selection, "_MIN_SEGMENT"): 3},
    {(extremes, "_MIN_PART"): 2, (extremes, "_MIN_PARTS"): 1},
]
"""Each lets small inputs reach one of the GPU's forms."""
CHAINS = [(inlining, f"_MIN_{name}") for name in ("SIDE", "RATIO", "ROWS")]
CHAINS += [(links, "_MIN_DEPTH"), (tables, "_MIN_COLUMNS")]
"""The sizes from which a GPU keeps a product on chip for the sums that read it."""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run all of what is otherwise sampled")
    parser.addoption("--gpu", action="store_true", help="run the tests of every backend on a GPU")
    parser.addoption("--fuzz", default="0:1", help="the range of seeds for the random tests")
    parser.addoption("--large", action="store_true", help="run the tests that need 20 GiB")
    parser.addoption(
        "--manual", metavar="FOLDER", help="run the manual's slow commands, in a copy made there"
    )


def pytest_generate_tests(metafunc):
    if "fuzz_batch" in metafunc.fixturenames:
        metafunc.parametrize(
            "fuzz_batch", range(*map(int, metafunc.config.getoption("fuzz").split(":")))
        )
    if "on" in metafunc.fixturenames:
        backends = ["cpu", "reference", *VARIATIONS]
        if metafunc.config.getoption("gpu"):
            backends = ["cuda", "cuda-scrambled"]
        metafunc.parametrize("on", backends, indirect=True)


def pytest_collection_modifyitems(config, items):
    """Without `--full`, a test that is marked `sampled(n)` runs for one in n of its cases.

    One in four cases of a test on every backend then takes one of the `VARIATIONS`.
    """

    def wanted(item):
        opt_ins = ("gpu", "large", "manual")
        if any(item.get_closest_marker(m) and not config.getoption(m) for m in opt_ins):
            return False
        sampled = item.get_closest_marker("sampled")
        skipped = sampled and zlib.crc32(item.name.encode()) % sampled.args[0]
        backend = getattr(item, "callspec", None) and item.callspec.params.get("on")
        if backend in VARIATIONS and not (backend == "sim" and item.get_closest_marker("pitfall")):
            case = item.name.replace(f"[{backend}", "[").encode()
            turn = zlib.crc32(case) % (4 * len(VARIATIONS))
            skipped = skipped or turn != VARIATIONS.index(backend)
        return config.getoption("full") or not (skipped or item.get_closest_marker("full"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(autouse=True, scope="session")
def verified_and_cold(tmp_path_factory, pytestconfig):
    load = emulator.Emulator.load

    def assembled_load(device, module):
        architecture = "sm_90" if device.target.tall_double_units else "sm_80"
        architecture += "a" * device.target.warpgroups
        assemble(nvvm.ptx(module.text, architecture)[0], architecture)
        return load(device, module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EINSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        PASS_HOOKS.append(hooks.verify)
        poison.poison_temporaries()
        poison.poison_results(patch)
        if pytestconfig.getoption("full"):
            patch.setattr(emulator.Emulator, "load", assembled_load)
        yield
        PASS_HOOKS.remove(hooks.verify)


def scramble(patch, seed):
    """Fuse and tile at random, for a random processor: small tests then reach large ones' loops."""
    rng = random.Random(seed)

    def best(self, group, private):
        extents = [tiling.cost.elements([axis.extent]) for axis in group.axes]
        sizes = [rng.choice([None, 1, 2, 3, 4, 8, 16, 24]) for _ in extents]
        sizes = tuple(size if size and size < n else None for size, n in zip(sizes, extents))
        if group.fixed_tiles and rng.random() < 0.7:
            sizes = tuple(map(group.fixed_tiles.get, group.axes, sizes))
        # A contraction or a scatter on a GPU, which has no axes, cannot be serial.
        parallel = rng.random() < 0.8 or not group.axes
        return tiling.Tiling(group, sizes, parallel, rng.uniform(1, 1.6))

    vector_bytes, registers = rng.choice([(16, 16), (32, 16), (64, 32)])
    caches, threads = (1 << 9, 1 << 12, 1 << 13), rng.choice([2, 3, 64])
    streams = (
        backend.host().target.streams and 32 <= vector_bytes <= backend.host().target.vector_bytes
    )
    # The emitter emulates the instructions that the host lacks.
    dot_products = DotProducts(random.Random(seed).randrange((~DotProducts.NONE).value + 1))
    target = Cpu(vector_bytes, registers, *caches, threads, streams, dot_products)
    host = dataclasses.replace(backend.host(), target=target)
    patch.setattr(tiling.Tiler, "best", best)
    patch.setattr(plan, "stored", lambda definition, variant, key, make: make())
    patch.setattr(backend, "host", lambda: host)
    architecture = "sm_90a" if random.Random(f"{seed} sm_90a").random() < 0.5 else "sm_90"
    gpu = architectures.target(architecture, processors=rng.choice([1, 3]))
    gpu = dataclasses.replace(gpu, block_bytes=rng.choice([64, 48 << 10]))
    patch.setattr(emulator.Emulator, "target", gpu)
    patch.setenv("EINSMITH_SIM_ORDER", rng.choice(["forward", "reversed"]))
    patch.setattr(matrix_tiles, "_START_CYCLES", 0)
    patch.setattr(matrix_tiles, "_MULTIPLY_CYCLES", 0)
    for module, limit in LIMITS:
        patch.setattr(module, limit, rng.choice([2, 5, getattr(module, limit)]))
    if rng.random() < 0.5:
        poison.separate_temporaries(patch)
    if rng.random() < 0.25:
        for module, limit in SEGMENTS:
            patch.setattr(module, limit, 0)
    if rng.random() < 0.25:
        patch.setattr(parallel_scans, "_BLOCK_STEPS", 2)
        patch.setattr(parallel_scans, "_pays", lambda steps, *_: steps > 2)
    shrink_gpu_forms(patch, random.Random(f"{seed} forms"))
    if rng.random() < 0.5:
        rewrite_small_products(patch, rng.choice([2, 3, 16]))
    if rng.random() < 0.5:
        for (module, limit), value in BANDS.items():
            patch.setattr(module, limit, value)
        patch.setattr(bands, "_MIN_BLOCKED_WIDTH", rng.choice([1, 12]))
        patch.setattr(bands, "_BLOCK_ROWS", (rng.choice([2, 3, 4, 8]),))
    if rng.random() < 0.5:
        gpu_choices.scramble(patch, rng)
    if random.Random(f"streams {seed}").random() < 0.6:
        for (module, limit), value in STREAMS.items():
            patch.setattr(module, limit, value)
    if rng.random() < 0.25:
        chain_small_products(patch)
    if rng.random() < 0.5:
        for (module, limit), value in COPIES.items():
            patch.setattr(module, limit, value)


def chain_small_products(patch):
    for module, limit in CHAINS:
        patch.setattr(module, limit, 0)


def rewrite_small_products(patch, block_rows):
    for module, limit in PRODUCTS:
        patch.setattr(module, limit, 0)
    patch.setattr(grouping, "_BLOCK_ROWS", [block_rows])
    patch.setattr(grouping, "_MIN_REUSE", block_rows)
    patch.setattr(triangular, "_BLOCK_STEPS", block_rows)
    patch.setattr(sinking, "_MIN_RATIO", 1)


def shrink_gpu_forms(patch, rng):
    """Lets small scans and orders reach the forms that a GPU has for large ones."""
    for limits in GPU_FORMS:
        if rng.random() < 0.6:
            for (module, limit), value in limits.items():
                patch.setattr(module, limit, value)


@pytest.fixture
def small_products(monkeypatch):
    """Groups, pairs, blocks and sinks at any size."""
    rewrite_small_products(monkeypatch, 4)


@pytest.fixture
def scrambled(monkeypatch):
    """Takes a seed and a backend, and gives what `on` gives."""

    def start(seed, backend="cpu"):
        scramble(monkeypatch, seed)
        return lambda op: afresh(op, backend)

    return start


@pytest.fixture
def on(request, scrambled, monkeypatch):
    """Takes an op, and gives it on one backend."""
    name, _, variation = {"scrambled": "cpu-scrambled"}.get(request.param, request.param).partition(
        "-"
    )
    name = name.replace("sim", "cuda-sim")
    if variation == "scrambled":
        return scrambled(request.node.name, name)
    monkeypatch.setenv("EINSMITH_SIM_ORDER", variation or "forward")
    return lambda op: op.on(name)


@pytest.fixture
def gpu(pytestconfig):
    """The name of the backend that stands for a GPU."""
    return "cuda" if pytestconfig.getoption("gpu") else "cuda-sim"
