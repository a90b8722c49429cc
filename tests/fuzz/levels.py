"""Runs the code for an x86 level, even on a host that lacks it.

Such a host lowers and emits for that level, and has LLVM compile the result for itself, which
splits the vectors. Only the choice of the level's own instructions then goes unchecked.
"""

import dataclasses

from llvmlite import ir

from einsmith.backends.cpu import backend, processors
from einsmith.backends.cpu.host import host, processor
from einsmith.backends.llvm.code import Code, shaped, width
from einsmith.lowering.target import DotProducts

LEVELS = ("x86-64", "haswell", "skylake-avx512", "cascadelake")


def at_level(patch, level):
    """Gives the machine that kernels are now emitted for."""
    if not (level and host().x86):
        return host()
    if processors.X86[level] <= processor()[2]:
        patch.setenv("EINSMITH_CPU", level)
        host.cache_clear()
        return host()
    features, threads = processors.X86[level], host().target.threads
    machine = processors.describe(
        host().triple, level, "", features, processors.USUAL_CACHES, threads
    )
    # The schedule still uses them, and the emitter emulates them.
    machine = dataclasses.replace(machine, dot_products=DotProducts.NONE)
    patch.setattr(backend, "host", lambda: machine)
    patch.setattr(Code, "call", _portable_call)
    return machine


def _portable_call(code, name, result, *args, call=Code.call):
    if ".scalef." in name:
        return _scaled(code.b, *args[:2])
    if name.startswith("llvm.masked.load"):
        # The emitter does this only for AVX2, on which LLVM may load a part that is masked off.
        args = *args[:2], code.opaque(args[2]), *args[3:]
    return call(code, name, result, *args)


def _scaled(b, x, exponent):
    """`vscalef` multiplies by a power of two, which here is done in two halves that are finite."""
    bits, fraction, bias = (32, 23, 127) if x.type.element == ir.FloatType() else (64, 52, 1023)
    integers = shaped(ir.IntType(bits), width(x))
    is_number = b.fcmp_ordered("ord", exponent, exponent)
    whole = b.fptosi(b.select(is_number, exponent, x.type(0)), integers)
    half = b.ashr(whole, integers(1))
    for part in (half, b.sub(whole, half)):
        x = b.fmul(x, b.bitcast(b.shl(b.add(part, integers(bias)), integers(fraction)), x.type))
    return x
