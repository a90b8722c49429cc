"""What einsmith costs besides its kernels: importing, compiling, loading and calling."""

from __future__ import annotations

import functools
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

from limit import limited
from race import ALLOCATOR

_IMPORT = "import time; t = time.perf_counter(); import einsmith; print(time.perf_counter() - t)"
_LENGTHS = range(300, 800)


def _python(*arguments: str, **environment: str) -> list[float]:
    done = subprocess.check_output([sys.executable, *arguments], env=os.environ | environment)
    return [float(word) for word in done.split()]


def _in_turns(*functions: Callable[[], Any], number: int) -> list[float]:
    """The median seconds of each. They take turns, as a shared machine's speed drifts."""
    rounds = [[timeit.timeit(f, number=number) / number for f in functions] for _ in range(16)]
    return [statistics.median(times[1:]) for times in zip(*rounds)]


def first_calls() -> None:
    """Prints, for each workload, what its first step takes beyond a later one."""
    from run_einsmith import find
    from workloads import STANDARD, first

    for workload in limited(STANDARD.values()):
        op, inputs, attributes = find(workload), workload.inputs(), workload.attributes

        def step(op: Any = op, inputs: Any = inputs, attributes: Any = attributes) -> float:
            start = time.perf_counter()
            y, pull = op.vjp(*inputs, **attributes)
            pull(first(y))
            return time.perf_counter() - start

        print(step() - step())


def small_calls() -> dict[str, list[float]]:
    """The seconds of a call on 64 floats, and those of PyTorch's own op."""
    import torch

    import einsmith as es

    x, leaf, grad = torch.ones(64), torch.ones(64, requires_grad=True), torch.autograd.grad
    array, add, tanh = x.numpy(), es.std.add, es.std.tanh
    sgd, rate = es.std.sgd_update, itertools.count(0.1, 1e-9).__next__
    pairs = {
        "`add` on NumPy arrays": (lambda: add(array, array), lambda: torch.add(x, x)),
        "`add` on tensors": (lambda: add(x, x), lambda: torch.add(x, x)),
        "`tanh` on a tensor": (lambda: tanh(x), lambda: torch.tanh(x)),
        "`add` with its backward pass": (
            lambda: grad(add(leaf, x), leaf, x),
            lambda: grad(torch.add(leaf, x), leaf, x),
        ),
        "`tanh` with its backward pass": (
            lambda: grad(tanh(leaf), leaf, x),
            lambda: grad(torch.tanh(leaf), leaf, x),
        ),
        "`sgd_update` on NumPy arrays, with a new rate at each call": (
            lambda: sgd(array, array, lr=rate()),
            lambda: torch.sub(x, x, alpha=rate()),
        ),
        "`sgd_update` on tensors, with a new rate at each call": (
            lambda: sgd(x, x, lr=rate()),
            lambda: torch.sub(x, x, alpha=rate()),
        ),
        "`sgd_update` with its backward pass, with a new rate at each call": (
            lambda: grad(sgd(leaf, x, lr=rate()), leaf, x),
            lambda: grad(torch.sub(leaf, x, alpha=rate()), leaf, x),
        ),
    }
    return {name: _in_turns(*pair, number=3000) for name, pair in pairs.items()}


def _one_of_each(*functions: Callable[[], Any]) -> None:
    for function in functions:
        function()


def beside_torch() -> None:
    """Prints the time of calls that alternate with PyTorch's, over that of the same calls apart."""
    import torch

    import einsmith as es

    x = torch.randn(1024, 1024)
    for argument in (x, x.numpy()):
        ours, theirs = functools.partial(es.std.softmax, argument), functools.partial(x.softmax, -1)
        both, *apart = _in_turns(
            functools.partial(_one_of_each, ours, theirs), ours, theirs, number=100
        )
        print(both / sum(apart))


def product_on_avx2() -> None:
    """Prints the seconds of a matrix product, and those of NumPy's OpenBLAS."""
    import numpy as np

    import einsmith as es

    a = np.random.default_rng(0).standard_normal((1024, 1024), "f4")
    # OpenBLAS's threads spin for a while after its turn.
    ours, theirs, rest = lambda: es.std.batch_dot(a, a), lambda: a @ a, lambda: time.sleep(0.04)
    print(*_in_turns(ours, theirs, rest, number=5)[:2])


def many_lengths() -> tuple[int, list[float]]:
    """The compiles that many lengths cost, and the time of generic code over specialised."""
    import numpy as np

    import einsmith as es

    source = """
        op attend(x: T[L, D], w: T[D, D]) -> y {
            y = std.softmax(std.batch_dot(std.batch_dot(x, w), x, transpose_b = true))
        }
        op softmax(x: T[L, D], w: T[D, D]) -> y { y = std.softmax(x) }
        op centre(x: T[L, D], w: T[D, D]) -> y { y[i, d] = x[i, d] - mean(x[j, d]) }"""
    random, most, ratios = np.random.default_rng(0), 0, []
    x, w = (random.standard_normal((n, 256), "f4") for n in (_LENGTHS.stop, 256))
    for name in (module := es.compile(source)):
        before, generic, special = es.stats(), module[name], es.compile(source)[name]
        for length in _LENGTHS:
            generic(x[:length], w)
        after = es.stats()
        most = max(most, after.compiles + after.cache_hits - before.compiles - before.cache_hits)
        calls = (functools.partial(op, x[:555], w) for op in (generic, special))
        slow, fast = _in_turns(*calls, number=50)
        ratios.append(slow / fast)
    return most, ratios


def main() -> None:
    # An installed package has its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(f"import: {min(_python('-c', _IMPORT)[0] for _ in range(5)):.2f} s")
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "from the disk cache"):
            once, *times = _python(__file__, "first_calls", EINSMITH_CACHE_DIR=cache)
            times = times or [math.nan]
            rest = f"median {statistics.median(times):.3f} s, most {max(times):.3f} s"
            print(f"first step, {state}: {once:.3f} s for the first op, then {rest}")
    for name, (ours, theirs) in small_calls().items():
        print(f"{name}: {1e6 * ours:.2f} µs, and {ours / theirs:.2f} times PyTorch's own")
    tensors, arrays = _python(__file__, "beside_torch", **ALLOCATOR)
    print(f"alternating with PyTorch / apart: {tensors:.2f} on tensors, {arrays:.2f} on arrays")
    ours, theirs = _python(
        __file__, "product_on_avx2", EINSMITH_CPU="haswell", OPENBLAS_CORETYPE="Haswell"
    )
    print(f"1024³ product on AVX2, OpenBLAS / einsmith: {theirs / ours:.2f}")
    compiles, ratios = many_lengths()
    slower = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"{len(_LENGTHS)} lengths: at most {compiles} compiles; generic / specialised: {slower}")


if __name__ == "__main__":
    globals()[sys.argv[1] if sys.argv[1:] else "main"]()
