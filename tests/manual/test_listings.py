"""The pages on the compiler show what it prints and does, for targets that are not the host."""

import re
import textwrap

import numpy as np
import pytest
from manual_support import blocks
from support import ROOT, TARGET, job_of, jobs, lower, op, shaped

import einsmith as es
from einsmith._dispatch import dispatcher
from einsmith.backends.cuda import architectures, driver, emulator
from einsmith.backends.cuda.backend import TYPICAL
from einsmith.backends.stages import lowering_stages
from einsmith.frontend.ir import dtypes

LISTING = re.compile(
    r"(?P<source>op (?P<name>\w+)\((?P<inputs>.*?)\) -> .*?)\n\n"
    r"# stage (?P<stage>\w+)(?P<backward> of the backward pass)?"
    r"(?: for (?P<architecture>sm_\w+))?(?:, by (?P<by>\w+))?\n(?P<printed>.*)",
    re.DOTALL,
)
"""An op whose signature has its types and sizes, a comment, and the statements that it becomes."""

NAMES = ("internals", "passes", "ir", "gpu-kernels", "gpu-backend")
BLOCKS = [block for name in NAMES for block in blocks(ROOT / "docs" / f"{name}.md")]
TEXTS = [text for kind, text in BLOCKS if kind in ("ir", "loops")]
LISTINGS = [found for found in map(LISTING.fullmatch, TEXTS) if found]


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def arguments(inputs):
    for name, sizes in re.findall(r"\w+: (\w+)\[(.*?)\]", inputs):
        yield shaped(*map(int, re.findall(r"\d+", sizes)), dtype=dtypes.BY_NAME[name].numpy)


def gpu_target(architecture):
    return architectures.target(architecture, TYPICAL.processors)


def statements(text):
    """A program or a module, less the lines that give its arguments and its memory."""
    lines = text.splitlines(keepends=True)
    return textwrap.dedent("".join(lines[1:-1] if text.startswith("program") else lines[2:]))


def test_every_listing_is_checked():
    """The others belong to the walk-through, which `test_references.py` checks."""
    others = [text for text in TEXTS if not LISTING.fullmatch(text)]
    assert [text.split("(")[0] for text in others] == ["program", "module"]


@pytest.mark.parametrize("listing", LISTINGS, ids=lambda listing: listing["name"])
def test_a_listing_shows_what_the_compiler_prints(listing):
    f, inputs = op(listing["source"]), list(arguments(listing["inputs"]))
    job = jobs(f, *inputs)[1] if listing["backward"] else job_of(f, *inputs)
    target = gpu_target(listing["architecture"]) if listing["architecture"] else TARGET
    stages = lowering_stages(job, target, None, {})
    assert statements(stages[listing["stage"]]()) == listing["printed"]
    if by := listing["by"]:
        names = list(stages)
        assert stages[by]() != stages[names[names.index(by) - 1]]()


def test_the_parts_of_a_split_product():
    sentence = r"(\d+) × (\d+) by \2 × (\d+) has only one tile, and runs in (\d+) parts"  # noqa: RUF001
    text = page("gpu-kernels.md").replace("\n", " ")
    m, k, n, parts = map(int, re.search(sentence, text).groups())
    f = op("op f(a: T[M, K], b: T[K, N]) -> y { y[m, n] = sum(a[m, k] * b[k, n]) }")
    job = job_of(f, shaped(m, k, dtype=np.float16), shaped(k, n, dtype=np.float16))
    module = lower(job, gpu_target("sm_80"))
    product, _ = module.kernels
    assert product.task.extent.value == parts
    assert [buffer.size.value for buffer in module.offsets] == [parts * m * n]


def test_the_calls_that_make_a_variant_or_a_plan(monkeypatch):
    text, plans, plan = page("runtime.md"), [], dispatcher.Plan
    monkeypatch.setattr(dispatcher, "Plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    f = op(re.search(r"`(op step\(.*?)`", text)[1])
    rows = re.findall(r"(?m)^\| (\d+) \| ([\d.]+) \| (\w+) \| (\w+) \|", text)
    assert len(rows) == 5
    for length, rate, *expected in rows:
        variants, count = {each.variant for each in plans}, len(plans)
        found, _ = f._dispatcher.plan((shaped(int(length)),), {"rate": float(rate)})
        is_new = found.variant not in variants, len(plans) > count
        assert ["New" if new else "Reused" for new in is_new] == expected


def test_a_gpu_raises_a_bounds_error_after_the_call(monkeypatch, gpu):
    if gpu == "cuda-sim":
        monkeypatch.setattr(driver, "device", lambda ordinal: emulator.emulator())
    (example,) = (text for text in blocks(ROOT / "docs/gpu.md", "python") if "lookup" in text)
    call, _ = example.split("try:")
    exec(call, {"es": es, "np": np, "x": es.to_gpu(np.ones((64, 256), "f4"))})
    with pytest.raises(es.BoundsError, match="64"):
        es.synchronize()
