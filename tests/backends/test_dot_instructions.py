"""The instructions for narrow products, most of which the host cannot run, and who gets them."""

import ctypes
import re
import struct
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import pytest
from llvmlite import binding, ir
from support import job_of, lower, op, shaped

from einsmith.backends.cpu import codegen, host, jit, matrices
from einsmith.backends.cpu.module import LlvmModule
from einsmith.backends.llvm.code import I8, Code
from einsmith.lowering.loop_ir.loops import Matrix
from einsmith.lowering.target import Cpu, DotProducts, Machine

BF16 = ml_dtypes.bfloat16
DENSE = "op f(a: A[M, K], b: B[N, K]) -> y { y[m, n] = sum(a[m, k] * b[n, k]) }"
VNNI = DotProducts.PMADDWD | DotProducts.VNNI
pytestmark = pytest.mark.skipif(not host.host().x86, reason="these are x86's instructions")


def assembly(cpu, vector_bytes, instructions, dtypes, sizes=(64, 64)):
    registers = vector_bytes // 2
    target = Cpu(vector_bytes, registers, 48 << 10, 2 << 20, 32 << 20, 1, False, instructions)
    machine = Machine("x86_64-unknown-linux-gnu", cpu, "", True, vector_bytes, target, instructions)
    job = job_of(op(DENSE), *(shaped(n, 256, dtype=t) for n, t in zip(sizes, dtypes)))
    return codegen.assembly(LlvmModule(lower(job, target), machine).text, machine)


@pytest.mark.parametrize(
    ("cpu", "vector_bytes", "instructions", "dtype", "expected"),
    [
        ("haswell", 32, DotProducts.PMADDWD, "i1", r"vpmaddwd.*ymm"),
        ("alderlake", 32, VNNI, "i1", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("cascadelake", 64, VNNI, "u1", r"vpdpbusd.*zmm"),
        ("znver4", 64, VNNI | DotProducts.BF16, BF16, r"vdpbf16ps.*zmm"),
    ],
)
def test_each_processor_gets_its_instruction(cpu, vector_bytes, instructions, dtype, expected):
    text = assembly(cpu, vector_bytes, instructions, (dtype, dtype))
    assert re.search(expected, text)
    assert not re.search("vpmaddubsw|vpdpbusds|vpdpwssds|vpadds", text), "these saturate"


@pytest.mark.parametrize(
    ("dtypes", "multiply"),
    [(("u1", "i1"), "tdpbusd"), (("i1", "u1"), "tdpbsud"), ((BF16, BF16), "tdpbf16ps")],
)
def test_amx_is_configured_before_its_use_and_restored_after(dtypes, multiply):
    text = assembly("sapphirerapids", 64, VNNI | DotProducts.AMX, dtypes)
    found = re.findall(r"^\s+((?:ldtile|sttile|tile|tdp)\w+)", text, re.MULTILINE)
    assert found[:2] == ["sttilecfg", "ldtilecfg"]
    assert set(found[2:]) == {
        *("tilezero", "tileloadd", multiply, "tilestored"),
        *("tilerelease", "ldtilecfg"),
    }
    assert (found.count("tilerelease"), found.count("ldtilecfg")) == (1, 2)
    # This syntax puts the destination last: the sums in 0 to 3, of an lhs in 4 or 5.
    operands = re.findall(rf"{multiply}\s+%tmm(\d), %tmm(\d), %tmm(\d)", text)
    assert set(map("".join, operands)) == {"640", "741", "652", "753"}


@pytest.mark.parametrize("rows", [0, 5])
def test_the_thread_gets_its_configuration_back(rows):
    """On the model: one that another library has left loaded, or else none."""
    pointer = I8.as_pointer()
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [pointer] * 3), "run")
    code = Code(function)
    unit = matrices.registers(code, replace(host.host(), dot_products=DotProducts.NONE))
    unit.run("ldtilecfg", function.args[0])
    for name, seen in zip(("acquire", "release"), function.args[1:]):
        matrices.emit(unit, Matrix(name), SimpleNamespace(code=code))
        unit.run("sttilecfg", seen)
    code.b.ret_void()
    engine = jit.load(codegen.object_code(str(function.module), host.host()))
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 3)(engine.get_function_address("run"))

    def configuration(palette, rows, row_bytes):
        """As in the table under LDTILECFG in Intel's manual."""
        widths = struct.pack("<H", row_bytes) * 8
        return bytes([palette]) + bytes(15) + widths + bytes(16) + bytes([rows] * 8) + bytes(8)

    theirs = configuration(rows > 0, rows, 4 * rows)
    during, after = (ctypes.create_string_buffer(64) for _ in range(2))
    run(theirs, during, after)
    assert (during.raw, after.raw) == (configuration(1, 16, 64), theirs)


@pytest.mark.parametrize(
    ("cpu", "features", "permitted", "expected"),
    [
        ("haswell", "", True, DotProducts.PMADDWD),
        ("alderlake", "avxvnni", True, VNNI),
        ("znver4", "avx512vnni avx512bf16", True, VNNI | DotProducts.BF16),
        ("sapphirerapids", "avx512vnni avx512bf16 amx-tile amx-int8 amx-bf16", False, VNNI),
        (
            "sapphirerapids",
            "avx512vnni avx512bf16 amx-tile amx-int8 amx-bf16",
            True,
            VNNI | DotProducts.AMX,
        ),
    ],
)
def test_what_a_host_is_given(monkeypatch, cpu, features, permitted, expected):
    found = binding.FeatureMap.fromkeys(["sse2", "avx2", *features.split()], True)
    monkeypatch.delenv("EINSMITH_CPU", raising=False)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: binding.FeatureMap(found))
    monkeypatch.setattr(host, "_may_use_tiles", lambda: permitted)
    machine = host.host.__wrapped__()
    assert machine.target.dot_products == expected
    assert machine.dot_products & DotProducts.AMX == expected & DotProducts.AMX
