"""Masked loads and stores that LLVM's x86 backend gets wrong if it can see into the mask."""

import ctypes

import numpy as np
import pytest
from llvmlite import binding, ir
from support import same

from einsmith.backends.cpu import codegen, jit, memory
from einsmith.backends.cpu.host import host
from einsmith.backends.llvm.address import Address
from einsmith.backends.llvm.code import I1, I32, I64, Code, numbers


@pytest.fixture(params=["avx2", "avx512f"])
def machine(request, monkeypatch):
    if not binding.get_host_cpu_features().get(request.param):
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("EINSMITH_CPU", "haswell" if request.param == "avx2" else "skylake-avx512")
    return host.__wrapped__()


@pytest.fixture
def compiled(machine):
    """Takes a `Code` whose arguments are all words."""
    engines = []

    def finish(code):
        code.b.ret_void()
        text = str(code.function.module)
        engines.append(jit.load(codegen.object_code(text, machine)))
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(code.function.args))
        return signature(engines[-1].get_function_address("f"))

    return finish


def function(*arguments):
    return Code(ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), arguments), "f"))


@pytest.mark.parametrize("lanes", [8, 16])
def test_a_narrowing_store_of_one_lane_writes_one_element(machine, compiled, lanes):
    code = function(ir.IntType(16).as_pointer(), ir.VectorType(I32, lanes).as_pointer())
    target, source = code.function.args
    value = code.resized(code.b.load(source, align=4), 16, False)
    first = numbers(I1, [int(n == 0) for n in range(lanes)])
    memory.store(code, Address(target, I64(0), 1, lanes, 2), value, first, None, machine)
    found, given = np.ones(lanes, np.int16), np.full(lanes, 0x70005, np.int32)
    compiled(code)(found.ctypes.data, given.ctypes.data)
    same(found, [5] + [1] * (lanes - 1))


@pytest.mark.parametrize(("lanes", "size"), [(4, 8), (8, 8), (8, 4), (16, 4)])
@pytest.mark.parametrize("stride", [-1, 1, 2, 3, 4])
def test_a_load_whose_mask_is_partly_constant(machine, compiled, lanes, size, stride):
    element, count = ir.IntType(8 * size), np.arange(lanes)
    masks = np.array([*(count >= n for n in count[1:]), *(count < n for n in count[1:])])
    code = function(ir.VectorType(element, lanes).as_pointer(), element.as_pointer(), I64)
    (target, source, flag), b = code.function.args, code.b
    for row, known in enumerate(masks):
        enabled = code.splat(b.icmp_signed(">", flag, I64(row)), lanes)
        mask = b.and_(enabled, numbers(I1, known.astype(int).tolist()))
        value = memory.load(code, Address(source, I64(lanes), stride, lanes, size), mask, machine)
        b.store(b.add(value, value), b.gep(target, [I64(row)]), align=size)
    run, given = compiled(code), np.arange(1, 5 * lanes, dtype=f"i{size}")
    for flag in (0, len(masks)):
        found = np.empty(masks.shape, given.dtype)
        run(found.ctypes.data, given.ctypes.data, flag)
        same(found, 2 * given[lanes + stride * count] * masks * bool(flag))


DEAD_LANES = """
declare <16 x double> @llvm.masked.load.v16f64.p0(ptr, <16 x i1>, <16 x double>)
define <2 x double> @f(ptr %p) {
  %wide = call <16 x double> @llvm.masked.load.v16f64.p0(ptr %p, <16 x i1> <i1 0, i1 0, i1 0, i1 0, i1 0, i1 0, i1 0, i1 0, i1 1, i1 0, i1 0, i1 0, i1 0, i1 0, i1 0, i1 0>, <16 x double> zeroinitializer)
  %first = shufflevector <16 x double> %wide, <16 x double> poison, <2 x i32> <i32 0, i32 4>
  ret <2 x double> %first
}
"""


def test_a_strided_load_whose_used_lanes_are_all_masked_off_compiles(machine):
    code = codegen.target_machine(host()).emit_object(codegen.parsed(DEAD_LANES, host()))
    assert jit.load(code).get_function_address("f")
