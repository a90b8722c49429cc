"""Code for a processor other than the host's."""

import pytest
from llvmlite import binding
from support import jobs, op, shaped

from einsmith.backends.cpu import codegen
from einsmith.backends.cpu.module import LlvmModule
from einsmith.lowering.pipeline import lower
from einsmith.lowering.target import Cpu, Machine


def machine(triple, cpu, native_f16, vector_bytes, registers):
    target = Cpu(vector_bytes, registers, 32 << 10, 1 << 20, 32 << 20, threads=4)
    return Machine(triple, cpu, "", native_f16, vector_bytes, target)


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
SOURCE = "op f(x: T[M, K], w: T[K, N]) -> y { y[m, n] = sum(x[m, k] * w[k, n]) }"


@pytest.mark.parametrize(
    ("target", "present", "absent", "elf_machine"),
    [
        (machine(X86, "x86-64", False, 16, 16), ["mulps"], ["ymm", "cvtph2ps", "hfsf"], 62),
        (machine(X86, "haswell", True, 32, 16), ["vfmadd", "ymm", "vcvtph2ps"], ["zmm"], 62),
        (machine(X86, "skylake-avx512", True, 64, 32), ["vfmadd", "zmm"], [], 62),
        (machine(ARM, "neoverse-n1", True, 16, 32), ["fmla", ".4s", "fcvt"], ["xmm"], 183),
    ],
    ids=["sse2", "avx2", "avx512", "neon"],
)
def test_the_machine_decides_the_instructions(monkeypatch, target, present, absent, elf_machine):
    (job,) = jobs(op(SOURCE), shaped(4, 64, dtype="f2"), shaped(64, 32, dtype="f2"))[:1]
    for name in ("get_process_triple", "get_host_cpu_name", "get_host_cpu_features"):
        monkeypatch.delattr(binding, name)
    text = LlvmModule(lower(job, target.target), target).text
    assembly = codegen.assembly(text, target)
    assert [word for word in (*present, *absent) if word in assembly] == present
    assert codegen.object_code(text, target)[18] == elf_machine
