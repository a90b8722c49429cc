"""The code for AVX-512, executed by Bochs, which emulates those instructions on any x86-64 host.

Every tensor and temporary ends at an unmapped page, so a mask that LLVM drops is a fault.

Bochs 2.7 to 3.1 has faults of its own, which these cases miss. Look for them first if one fails:
`kshiftlw` and `kshiftrw` by 15 give zero, and with an EVEX prefix `vpinsrb` doubles a displacement
of one byte and `vmovddup` reads 16 bytes for an xmm register. Its AMX, which is not used here,
lacks `sttilecfg` and takes signed bytes for unsigned ones.
"""

import re
import runpy
import sys

import numpy as np
import pytest
from export_support import PLATFORMS, Platform, run, tool
from support import ROOT, elementwise, normal
from table import CASES

import einsmith as es
from einsmith.backends.cpu.host import host

pytestmark = [pytest.mark.full, pytest.mark.skipif(not host().x86, reason="it needs x86")]
HERE = ROOT / "tests/export"
MODELS = {"skylake-avx512": "corei7_skylake_x", "icelake-server": "tigerlake"}
"""The processor that Bochs emulates for each `--cpu`. The second has VNNI."""


@pytest.fixture
def values(monkeypatch):
    """What test_values.py defines, with `MODELS` among its platforms."""
    tool("bochs")
    flags = "-static", "-Wl,--wrap=malloc,--wrap=free", HERE / "bochs_fences.c"
    for cpu, model in MODELS.items():
        runner = sys.executable, HERE / "bochs.py", model
        monkeypatch.setitem(PLATFORMS, cpu, Platform(cpu=cpu, runner=runner, flags=flags))
    return runpy.run_path(HERE / "test_values.py")


@pytest.mark.parametrize("cpu", MODELS)
@pytest.mark.parametrize(
    "test",
    [
        "test_products_that_are_packed_and_shared_among_threads",
        "test_products_of_narrow_numbers",
        "test_every_function_of_floats",
        "test_other_types_orders_and_sizes_from_data",
    ],
)
def test_what_other_platforms_run(values, test, cpu, tmp_path):
    values[test](cpu, tmp_path)
    assert b"%zmm" in run("objdump", "-d", *tmp_path.glob("*.o"))


@pytest.mark.parametrize("cpu", MODELS)
def test_the_tour(values, cpu, tmp_path):
    values["test_the_tour_and_its_gradients_in_one_program"](cpu, values["CASES"], tmp_path)


@pytest.mark.parametrize("part", range(8))
def test_the_standard_library(values, part, tmp_path):
    comparison = values["Comparison"]([*MODELS][part % 2], tmp_path)
    for n, case in enumerate(CASES[part::8]):
        f, inputs = es.std[case.op], values["typed"](case.inputs, np.float32)
        # The cotangents are given by position, so no optional input may be missing before them.
        has_all = len(inputs) == len(f._dispatcher.definition.inputs(()))
        options = {"name": f"op{n}", "gradient": has_all and any(a.dtype == "f4" for a in inputs)}
        comparison.export(f, *inputs, **options, **case.attributes)
        comparison.add(f, *inputs, **options, **case.attributes)
    comparison.check()


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        # With the prefix of an instruction on 512 bits, `vmulps` becomes `vaddps`.
        (rb"(\x62..[\x48\xc9])\x59", b"\\1\x58", "Not equal to tolerance"),
        # The masked load of the last three elements becomes a whole one.
        (rb"(\x62..)\xc9\x10", b"\\1\x48\x10", "the exit status is 0x4"),
    ],
    ids=["a wrong number", "a stray load"],
)
def test_a_planted_fault_is_found(values, pattern, replacement, message, tmp_path):
    comparison = values["Comparison"]("skylake-avx512", tmp_path)
    f, x = elementwise("x * x"), normal(67, dtype=np.float32)
    comparison.export(f, x, dynamic=["N"])
    comparison.add(f, x)
    comparison.check()
    (path,) = tmp_path.glob("*.o")
    path.write_bytes(re.sub(pattern, replacement, path.read_bytes(), flags=re.DOTALL))
    with pytest.raises(AssertionError, match=message):
        comparison.check()
