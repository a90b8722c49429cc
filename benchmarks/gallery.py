"""Measures the ops of `examples/gallery/` beside PyTorch, and writes `docs/gallery.md`.

    python benchmarks/gallery.py [OP ...]

With names, it only prints their rows. It needs Linux and glibc, to measure memory.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gallery_cases import CASES
from gallery_peers import PEERS
from limit import limited
from long_scans import resident_bytes
from workloads import Array, first

import einsmith as es

ROOT = Path(__file__).resolve().parents[1]
GALLERY, PAGE = ROOT / "examples" / "gallery", ROOT / "docs" / "gallery.md"
OURS = "einsmith"
ROUNDS = 3
TURN_SECONDS = 0.15
REST_SECONDS = 0.05
"""Between turns, so that the last contestant's threads have stopped spinning."""
TOLERANCE = 1e-3
SAMPLE = 1 << 18
"""About how many elements of each result are compared."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
"""Parameters of glibc's `mallopt`."""

TEXT = """\
# Gallery

[`examples/gallery/`](../examples/gallery) has ops that people write by hand in CUDA or Triton. Each
is written as its maths reads, with no tiling and no backward pass. `python benchmarks/gallery.py`
measures them beside PyTorch, and writes this page. With the names of ops, it only prints their
rows.

{figures}

The speed-up is PyTorch's time over einsmith's, so under 1 einsmith is slower. Lines are those of
the op's file, without comments and blank lines.

## What is measured

{cases}

## Method

The figures are from {hardware}, with PyTorch {version}. No GPU was measured.

- Both sides take `f32` tensors, and get their gradients through PyTorch's autograd.
- PyTorch's formulations are in [`gallery_peers.py`](../benchmarks/gallery_peers.py). Its time is
  that of the fastest, and its memory that of the same one. Where another needs less, that follows
  in brackets. "Compiled" means `torch.compile`, which is not given loops over steps, as it unrolls
  them. The hand-written kernels of torchvision, torchaudio and other packages are not measured.
- Each formulation has its own process. Its results and gradients must agree with einsmith's to
  {tolerance:g} of their norm. They then take {rounds} turns each, and the time is the least of the
  turns' medians. Compiling is not timed, and glibc keeps freed memory meanwhile, so that page
  faults do not count.
- Memory is how far the peak resident set rises during one step after the first, while glibc returns
  every freed block of 64 KiB or more to the system. It includes the results and the gradients. It
  leaves out the inputs, and whatever a library keeps from call to call.
"""


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int


def count_lines(name: str) -> int:
    lines = (GALLERY / f"{name}.ein").read_text("utf-8").splitlines()
    return sum(bool(line.partition("#")[0].strip()) for line in lines)


def _optimizer_step(op: es.Op, contestant: str, lists: list[Any]) -> Callable[[], list[Any]]:
    weights, gradients = lists
    if contestant != OURS:
        update = PEERS["adamw"][contestant](weights, gradients)
    else:
        m, v = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
        steps = iter(range(1, sys.maxsize))

        def update() -> None:
            op.map(weights, gradients, m, v, next(steps), out=(weights, m, v))

    return lambda: (update(), weights)[1]


def prepare(name: str, contestant: str) -> Callable[[], list[Any]]:
    """A step, which gives the first output and the gradients."""
    torch.manual_seed(0)
    case, op = CASES[name], es.load(GALLERY / f"{name}.ein")[name]
    inputs = case.inputs()
    if name == "adamw":
        return _optimizer_step(op, contestant, inputs)
    function = op if contestant == OURS else PEERS[name][contestant]
    trained = [tensor.requires_grad_() for tensor in inputs[: case.trainable]]
    if not trained:
        return lambda: [first(function(*inputs, **case.attributes))]
    seed = torch.randn(first(function(*inputs, **case.attributes)).shape)

    def step() -> list[Any]:
        y = first(function(*inputs, **case.attributes))
        return [y.detach(), *torch.autograd.grad(y, trained, seed)]

    return step


def _sample(tensor: torch.Tensor) -> Array:
    return tensor.flatten()[:: tensor.numel() // SAMPLE | 1].numpy().astype(np.complex128)


def _peak_bytes(step: Callable[[], Any], libc: ctypes.CDLL) -> int:
    libc.malloc_trim(0)
    # This resets the peak to the present resident set.
    Path("/proc/self/clear_refs").write_text("5")
    start = resident_bytes("VmRSS")
    step()
    return max(resident_bytes("VmHWM") - start, 0)


def _serve(name: str, contestant: str, pipe: Connection) -> None:
    """Sends its values and its memory, and then the time of a step whenever it is asked."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 64 << 10)
    step = prepare(name, contestant)
    pipe.send(([_sample(value) for value in step()], _peak_bytes(step, libc)))
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    while pipe.recv():
        step()
        times: list[float] = []
        while len(times) < 3 or sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


@contextmanager
def _process(name: str, contestant: str) -> Iterator[Connection]:
    # Forking from a server that has imported PyTorch saves seconds for each contestant.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._inductor.compile_fx", "einsmith"])
    pipe, end = context.Pipe()
    process = context.Process(target=_serve, args=(name, contestant, end))
    process.start()
    end.close()
    try:
        yield pipe
        pipe.send(False)
    except BaseException:
        process.terminate()
        raise
    finally:
        process.join()


def measure(name: str) -> dict[str, Figures]:
    with ExitStack() as stack:
        pipes = {c: stack.enter_context(_process(name, c)) for c in (OURS, *PEERS[name])}
        values, peaks = {}, {}
        for contestant, pipe in pipes.items():
            values[contestant], peaks[contestant] = pipe.recv()
        for peer in PEERS[name]:
            for n, (a, b) in enumerate(zip(values[OURS], values[peer], strict=True)):
                error = np.linalg.norm(a - b) / np.linalg.norm(b) if a.shape == b.shape else np.inf
                if not error <= TOLERANCE:
                    raise SystemExit(f"{name}: result {n} differs by {error:.2g} from {peer}")
        times: dict[str, list[float]] = {contestant: [] for contestant in pipes}
        for _ in range(ROUNDS):
            for contestant, pipe in pipes.items():
                time.sleep(REST_SECONDS)
                pipe.send(True)
                times[contestant].append(pipe.recv())
    return {contestant: Figures(min(times[contestant]), peaks[contestant]) for contestant in pipes}


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _mebibytes(figures: Figures) -> str:
    size = figures.peak_bytes / 2**20
    return f"{size:.{int(size < 10)}f}"


def _figures_row(name: str, ours: Figures, peers: list[Figures]) -> str:
    fastest, leanest = min(peers), min(peers, key=lambda peer: peer.peak_bytes)
    leaner = f" ({_mebibytes(leanest)})" * (_mebibytes(leanest) != _mebibytes(fastest))
    return _row(
        f"[`{name}`](../examples/gallery/{name}.ein)",
        count_lines(name),
        *(f"{1e3 * each.seconds:.1f}" for each in (ours, fastest)),
        f"{fastest.seconds / ours.seconds:.2f}",
        _mebibytes(ours),
        _mebibytes(fastest) + leaner,
    )


def _cases_row(name: str, peers: dict[str, Figures]) -> str:
    case, ranked = CASES[name], sorted(peers, key=peers.__getitem__)
    passes = "both" if case.trainable else "forward"
    return _row(f"`{name}`", case.sizes, passes, "; ".join(ranked))


def _hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{torch.get_num_threads()} threads of {model[1] if model else 'an unnamed processor'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="OP", help=", ".join(CASES))
    names = parser.parse_args().ops
    if unknown := set(names) - CASES.keys():
        parser.error(f"unknown ops: {', '.join(sorted(unknown))}")
    # Starting Inductor's pool of workers takes longer than the few kernels that it would share.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    heads = ["einsmith, ms", "PyTorch, ms", "Speed-up", "einsmith, MiB", "PyTorch, MiB"]
    figures = [_row("Op", "Lines", *heads), "|---|" + "--:|" * (1 + len(heads))]
    cases = [_row("Op", "Inputs", "Passes", "PyTorch, fastest first"), "|---" * 4 + "|"]
    print(*figures, sep="\n", flush=True)
    for name in limited(names or CASES):
        peers = measure(name)
        ours = peers.pop(OURS)
        figures.append(_figures_row(name, ours, list(peers.values())))
        cases.append(_cases_row(name, peers))
        print(figures[-1], flush=True)
    if not names:
        text = TEXT.format(
            figures="\n".join(figures),
            cases="\n".join(cases),
            hardware=_hardware(),
            version=torch.__version__,
            tolerance=TOLERANCE,
            rounds=ROUNDS,
        )
        PAGE.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
