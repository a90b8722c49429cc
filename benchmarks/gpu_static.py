"""Compiles kernels for a GPU without one, and tabulates einsmith's beside Triton's.

python benchmarks/gpu_static.py [--loops] [NAME ...]

Nothing is run or timed. Both compilers' PTX goes through the same `ptxas` and `nvdisasm`, for
`sm_80`, where both use `mma.sync`. docs/gpu-testing.md explains the columns. `--loops` also prints
each main loop. It needs `pip install '.[gpu-static]'`.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gpu_assembly
import gpu_triton
import ml_dtypes
import numpy as np
import triton
from limit import limited
from triton.backends.compiler import GPUTarget

import einsmith as es
from einsmith.backends.cuda import architectures, nvvm
from einsmith.backends.cuda.backend import TYPICAL
from einsmith.backends.cuda.module import LlvmModule
from einsmith.frontend.ir import rewrite
from einsmith.lowering import pipeline

CAPABILITY = 80
ARCHITECTURE = f"sm_{CAPABILITY}"

SOURCE = """
op product(a: T[M, K], b: T[K, N]) -> y { y[m, n] = sum(a[m, k] * b[k, n]) }
op attention(q: T[H, S, D], k: T[H, S, D], v: T[H, S, D]) -> y {
    scores[h, i, j] = sum(q[h, i, d] * k[h, j, d]) / sqrt(D)
    weights = std.softmax(scores)
    y[h, i, d] = sum(weights[h, i, j] * v[h, j, d])
}
op layer_norm(x: T[M, N], gain: T[N], bias: T[N]) -> y { y = std.layer_norm(x, gain, bias) }
op scan(x: T[M, N]) -> y { y = std.cumsum(x, axis=1) }
"""


@dataclass(frozen=True)
class Case:
    size: int
    shapes: Callable[[int], list[tuple[int, ...]]]
    """Of the inputs, when the size that varies has a given value. The result is like the first."""
    sizes: str
    """The names of Triton's arguments that have that value."""
    constants: dict[str, int]
    warps: int = 4
    stages: int = 3


CASES = {
    "product": Case(4096, lambda n: [(n, n)] * 2, "MNK", {"TILE": 128, "DEPTH": 32}),
    "attention": Case(2048, lambda n: [(32, n, 64)] * 3, "S", {"D": 64, "ROWS": 128, "KEYS": 64}),
    "layer_norm": Case(4096, lambda n: [(2 * n, n), (n,), (n,)], "N", {"WIDTH": 4096}, warps=8),
    "scan": Case(4096, lambda n: [(n, n)], "N", {"WIDTH": 1024}),
}
SIZES = {"fixed": 0, "varying": 0, "varying, odd": -1}
"""What each row adds to the size of its case."""


class Compiled(NamedTuple):
    ptx: str
    shared_bytes: dict[str, int]
    """Of each kernel that a call launches."""
    moved_bytes: int


def ours(name, case, size, varies):
    op = es.compile(SOURCE)[name].on("cuda")
    # A size becomes a parameter once it has been seen to change.
    for n in [size // 2] * varies + [size]:
        inputs = tuple(np.empty(shape, ml_dtypes.bfloat16) for shape in case.shapes(n))
        plan, _ = op._dispatcher.plan(inputs, {})
    target = architectures.target(ARCHITECTURE, TYPICAL.processors)
    module = LlvmModule(pipeline.lower(plan.job(plan.variant.program), target), target)

    def value(e):
        return int(rewrite.evaluate(e, plan.values))

    launched = [entry for entry in module.entries if value(entry.kernel.task.extent)]
    moved = sum(
        value(buffer.size) * buffer.dtype.size
        for entry in launched
        for buffer in entry.buffers
        if buffer not in entry.kernel.private
    )
    shared = {entry.name: entry.kernel.on_chip_bytes for entry in launched}
    return Compiled(nvvm.ptx(module.text, ARCHITECTURE)[0], shared, moved)


def tritons(name, case, size, varies):
    """As Triton's launcher would specialise it: on the arguments that are multiples of 16."""
    kernel = getattr(gpu_triton, name)
    constants: dict[str, Any] = case.constants | {"EVEN": not varies}
    constants |= {} if varies else dict.fromkeys(case.sizes, size)
    signature, attributes = {}, {}
    for n, argument in enumerate(kernel.arg_names):
        is_size = argument in set(case.sizes)
        signature[argument] = (
            "constexpr" if argument in constants else "i32" if is_size else "*bf16"
        )
        if argument not in constants and not (is_size and size % 16):
            attributes[(n,)] = [["tt.divisibility", 16]]
    constants = {key: value for key, value in constants.items() if key in signature}
    compiled = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, attributes),
        GPUTarget("cuda", CAPABILITY, gpu_assembly.WARP),
        {"num_warps": case.warps, "num_stages": case.stages, "enable_fp_fusion": True},
    )
    shapes = case.shapes(size)
    moved = 2 * sum(map(math.prod, [*shapes, shapes[0]]))
    return Compiled(compiled.asm["ptx"], {name: compiled.metadata.shared}, moved)


def row(compiled, size, show_loops):
    """Where a call launches several kernels, a column has the worst of them."""
    nvdisasm = triton.knobs.nvidia.nvdisasm.path
    assembled = gpu_assembly.assemble(compiled.ptx, ARCHITECTURE, nvdisasm)
    kernels = [assembled[name] for name in compiled.shared_bytes]
    texts = gpu_assembly.entries(compiled.ptx)
    turns = [gpu_assembly.bank_conflicts(texts[name], size) for name in compiled.shared_bytes]
    loops = [kernel.main_loop for kernel in kernels if kernel.main_loop]
    if show_loops:
        print(*(line for loop in loops for line in [*loop, ""]), sep="\n")
    lengths = ((len(loop), gpu_assembly.products(loop)) for loop in loops)
    return [
        len(kernels),
        max(kernel.registers for kernel in kernels),
        max(kernel.spilled_bytes for kernel in kernels),
        f"{max(compiled.shared_bytes.values()) / 2**10:.1f}",
        min(kernel.widest_load for kernel in kernels),
        ", ".join(f"{n} / {products} = {n / products:.2f}" for n, products in lengths),
        "?" if None in turns else max(turns) or "",
        round(compiled.moved_bytes / 2**20),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--loops", action="store_true")
    options = parser.parse_args()
    print(
        f"Triton {triton.__version__}, {ARCHITECTURE}. Columns with * are computed. Nothing ran.\n"
    )
    print(
        "| Op | Sizes | Compiler | Kernels | Registers | Spilled bytes | Shared KiB | Widest load "
        "| Main loop / `mma` | Bank turns* | MiB moved* |\n|---|---|---|" + "--:|" * 8
    )
    for name in limited(options.names or CASES):
        for label, change in SIZES.items():
            size = CASES[name].size + change
            for compiler, build in (("einsmith", ours), ("Triton", tritons)):
                cells = row(build(name, CASES[name], size, label != "fixed"), size, options.loops)
                print("|", " | ".join(map(str, [name, label, compiler, *cells])), "|", flush=True)


if __name__ == "__main__":
    main()
