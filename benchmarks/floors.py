"""The least time that a workload can take on this machine, from its measured peak and bandwidth."""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Callable

import numpy as np
from workloads import MODEL

from einsmith import get_num_threads
from einsmith.backends.cpu import jit
from einsmith.backends.cpu.host import host

_CHAINS = 12
_TRIES = 7
_PACKED_LENGTHS = MODEL["packed_attention"].known["lengths"]


def _streaming(size: int, moves: int = 5, arrays: int = 4) -> tuple[float, int, int]:
    """Forward reads x and writes y. Backward reads one of them and d_y, and writes d_x."""
    return 0, moves * size, arrays * size


def _arithmetic(operations: float) -> tuple[float, int, int]:
    return operations, 0, 1 << 16


_WORK = {
    "batch_dot": _arithmetic(3 * 2 * 32 * 128 * 128 * 768),
    "batch_dot_row": _streaming(32 * 128 * 768, 3, 2),
    "matmul": _arithmetic(2 * 1024**3),
    "dense_gelu": _arithmetic(3 * 2 * 512 * 768 * 3072),
    "conv": _arithmetic(3 * 2 * 8 * 56 * 56 * 64 * 64 * 9),
    "causal_attention": _arithmetic(6 * 2 * 24 * 512 * 512 / 2 * 64),
    "batch_norm": _streaming(32 * 64 * 56 * 56),
    "layer_norm": _streaming(4096 * 768),
    "softmax": _streaming(4096 * 1024),
    "softmax_cross_entropy": _streaming(256 * 32000, 3, 2),
    "global_avg_pool": _streaming(64 * 512 * 14 * 14, 2, 2),
    "max_pool": _streaming(8 * 64 * 56 * 56, 10, 10),
    "embedding": _streaming((3 * 64 * 256 + 30000) * 256, 1, 1),
    # From here on, an exp or a log counts as the 20 operations of its polynomial.
    "ctc": _arithmetic(32 * 200 * (81 * (4 + 3) + 64 * 2) * 20),
    "selective_scan": _arithmetic(4 * 256 * 256 * 16 * (26 + 34)),
    "gaussian_sum": _arithmetic(4096**2 * (31 + 41)),
    # Neither the sum nor the maximum is fused, so each takes the place of two operations.
    "max_plus": _arithmetic(4 * 256**3),
    "cost_volume": _arithmetic(3 * 2 * 4 * 64 * 48 * 64 * 49),
    "window_attention": _arithmetic(6 * 2 * 8 * 4096 * 128 * 64),
    "packed_attention": _arithmetic(6 * 2 * 8 * sum(n * n / 2 for n in _PACKED_LENGTHS) * 64),
    "experts": _arithmetic(3 * 2 * 1024 * 2 * 512 * 512),
    # A step reads the state with the key, updates it, and reads it with the query.
    "delta_rule": _arithmetic(3 * 2 * 3 * 8 * 512 * 64 * 64),
    "cholesky": _arithmetic(4 * 512**3 / 3),
    "sort": _streaming(256 * 4096, 2, 2),
    "top_k": _streaming(64 * 32000, 1, 1),
}
"""For each standard workload: its operations, and the `f32` elements that it moves and holds.

Products of `i8` and `bf16` have none, as the peak is measured only for `f32`.
"""


def _probe(setup: str, body: str, end: str = "") -> Callable[[int, int, int], None]:
    """A function of an address, a count of vectors and a count of passes over them."""
    text = f"""
define void @probe(ptr %data, i64 %count, i64 %passes) {{
entry:
  %first = load volatile V, ptr %data
  br label %outer
outer:
  %pass = phi i64 [0, %entry], [%pass.next, %again]
  br label %inner
inner:
  %n = phi i64 [0, %outer], [%n.next, %inner]
  {setup}
  %at = getelementptr V, ptr %data, i64 %n
  {body}
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %inner, label %again
again:
  {end}
  %pass.next = add i64 %pass, 1
  %repeat = icmp slt i64 %pass.next, %passes
  br i1 %repeat, label %outer, label %done
done:
  ret void
}}
!0 = !{{i32 1}}""".replace("V", f"<{host().target.vector_bytes // 4} x float>")
    engine = jit.load(jit.object_code(text)[0])
    address = engine.get_function_address("probe")
    engine.detach()
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address)


def _seconds(probe: Callable[[int, int, int], None], size: int, count: int, passes: int) -> float:
    """The best time for one pass on every thread at once, each with `size` bytes of its own."""
    arrays = [np.full(size + 128, 0, np.uint8) for _ in range(get_num_threads())]
    times = []
    for _ in range(_TRIES):
        threads = [
            threading.Thread(target=probe, args=(-(-a.ctypes.data // 64) * 64, count, passes))
            for a in arrays
        ]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        times.append(time.perf_counter() - start)
    return min(times) / passes


@functools.cache
def peak() -> float:
    """Operations on `f32` in a second, where a fused multiply-add is two."""
    chains, steps = range(_CHAINS), 1 << 24
    probe = _probe(
        "\n".join(f"%a{n} = phi V [splat (float {n}.0), %outer], [%b{n}, %inner]" for n in chains),
        "\n".join(f"%b{n} = call V @llvm.fmuladd(V %first, V %first, V %a{n})" for n in chains),
        "\n".join(f"store volatile V %b{n}, ptr %data" for n in chains)
        + "\nstore volatile V zeroinitializer, ptr %data",
    )
    operations = 2 * _CHAINS * steps * host().target.vector_bytes // 4
    return get_num_threads() * operations / _seconds(probe, 64, steps, 1)


def bandwidth(size: int) -> float:
    """Bytes in a second over `size` bytes: the best of reading, writing, and the two in halves."""
    store = "store V %first, ptr %at, !nontemporal !0"
    copy = "%from = getelementptr V, ptr %at, i64 %count\n%x = load volatile V, ptr %from\n"
    probes = [("%x = load volatile V, ptr %at", 1), (store, 1), (copy + store, 2)]
    own, passes = size // get_num_threads(), max(2, (1 << 30) // size)
    vectors = own // host().target.vector_bytes
    return size / min(_seconds(_probe("", body), own, vectors // n, passes) for body, n in probes)


def floor(name: str) -> float | None:
    """In seconds, if the workload has one."""
    if name not in _WORK:
        return None
    operations, moved, held = _WORK[name]
    return max(operations / peak(), 4 * moved / bandwidth(4 * held))
