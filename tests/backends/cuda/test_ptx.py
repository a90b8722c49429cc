"""What libNVVM and ptxas make of the kernels. None of this needs a GPU."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import run_einsmith
import workloads
from support import TOUR, afresh, assemble, elementwise, jobs, op, shaped

import einsmith as es
from einsmith.backends.cuda import backend, nvvm


def ptx(op, *inputs, arch="sm_90", **attributes):
    return afresh(op, "cuda").lower(*inputs, **attributes).text("ptx", arch)


class Untouched:
    """Stands in for a random generator, so that large workloads take no memory."""

    def __getattr__(self, name):
        def make(*args):
            shape = next(arg for arg in args if isinstance(arg, tuple))
            return np.zeros(shape, np.int64 if name == "integers" else np.float32)

        return make


@pytest.mark.sampled(12)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", workloads.GPU)
def test_the_workloads_assemble_without_spills(name, arch):
    workload = workloads.GPU[name]
    inputs = [workload._typed(make(Untouched())) for make in workload.makers]
    for job in jobs(afresh(run_einsmith.find(workload)), *inputs, **workload.attributes):
        report = assemble(backend.stages(job, arch)["ptx"](), arch)
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("width", [768, 4096, 8192])
def test_a_norm_does_not_spill_when_its_width_varies(width, dtype):
    f = afresh(es.std.layer_norm, "cuda")
    for n in (width // 2, width):
        lowered = f.lower(shaped(2 * n, n, dtype=dtype), *[shaped(n, dtype=dtype)] * 2)
    assert set(re.findall(r"(\d+) bytes spill", assemble(lowered.text("ptx"), "sm_80"))) == {"0"}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_half_precision_products_use_the_matrix_units(dtype):
    a = shaped(32, 128, 768, dtype=dtype)
    assert ("mma.sync" in ptx(es.std.batch_dot, a, a, transpose_b=True)) == (
        dtype is not np.float32
    )
    assert "mma.sync" not in ptx(es.std.batch_dot, a, a, transpose_b=True, arch="sm_75")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_element_wise_work_moves_sixteen_bytes_at_a_time(dtype):
    text = ptx(elementwise("2 * x + 1"), shaped(1 << 20, dtype=dtype))
    accesses = re.findall(r"\b(?:ld|st)\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", text)
    assert {int(count or 1) * int(bits) for count, bits in accesses} == {128}


def test_rows_are_reduced_by_shuffles_in_one_launch():
    text = ptx(TOUR.softmax, shaped(4096, 1024))
    assert text.count(".entry") == 1 and "shfl.sync" in text


@pytest.mark.parametrize(("read", "launches"), [("b[N - 1 - j]", 1), ("y[k % M]", 2)])
def test_small_kernels_share_a_launch_unless_one_reads_the_other(read, launches):
    f = op(f"""op f(a: T[M, K], b: T[N], c: T[N, K]) -> (y, z) {{
        y[i] = max(a[i, k])
        z[j] = max(c[j, k] * {read})
    }}""")
    assert ptx(f, shaped(24, 512), shaped(40), shaped(40, 512)).count(".entry") == launches


def test_rows_whose_length_varies_are_read_sixteen_bytes_at_a_time_where_they_can_be():
    layer_norm = afresh(es.std.layer_norm, "cuda")
    for length in (2048, 4096):
        shapes = (8192, length), (length,), (length,)
        lowered = layer_norm.lower(*(shaped(*s, dtype=ml_dtypes.bfloat16) for s in shapes))
    accesses = set(re.findall(r"\b(?:ld|st)\.global(?:\.nc)?\.(\S+)", lowered.text("ptx")))
    assert accesses == {"v4.u32", "u16"}


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_exp_and_rounding_use_the_instructions_that_there_are(arch):
    text = ptx(elementwise("exp(x)"), shaped(4096, dtype=ml_dtypes.bfloat16), arch=arch)
    assemble(text, arch)
    assert "ex2.approx" in text and ("cvt.rn.bf16x2.f32" in text) == (arch == "sm_80")


def test_a_scan_is_one_launch():
    rows, states = shaped(4, 256, 256), shaped(4, 256, 16)
    assert (
        ptx(TOUR.selective_scan, rows, rows, shaped(256, 16), states, states).count(".entry") == 1
    )


@pytest.mark.parametrize(("size", "wide"), [(1 << 20, False), (1 << 33, True)])
def test_offsets_are_64_bits_where_they_must_be(size, wide):
    x = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), [size], [1])
    text = afresh(elementwise("x"), "cuda").lower(x).text("llvm")
    assert bool(re.search(r"mul i64", text)) == wide


def test_an_unknown_architecture_is_named():
    with pytest.raises(es.BackendError, match="unknown GPU architecture `sm_20`"):
        ptx(TOUR.softmax, shaped(2, 2), arch="sm_20")


def test_missing_libnvvm_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(nvvm, "_library", nvvm._library.__wrapped__)
    monkeypatch.setattr(nvvm, "sys", type("sys", (), {"path": []}))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(es.BackendError, match=r"(?s)needs libNVVM.*pip install .nvidia-nvvm"):
        ptx(TOUR.softmax, shaped(2, 2))


def test_the_command_line_emits_ptx_without_pycuda():
    program = "import sys; sys.modules['pycuda'] = None; from einsmith._cli import main; main()"
    arguments = [
        "emit",
        "std",
        "softmax",
        "x=f32[8,64]",
        "--stage",
        "ptx",
        "--arch",
        "sm_90",
        "--grad",
        "x",
    ]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert ".target sm_90" in done.stdout, done.stderr
