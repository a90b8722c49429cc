"""Runs the verifiers after every pass, and each test that takes `on` on every backend."""

import dataclasses
import random

import pytest

from einsmith._op import Op
from einsmith.backends.cpu import backend
from einsmith.frontend.verify import verify
from einsmith.lowering import simplify, tiling
from einsmith.lowering.cpu import lower
from einsmith.lowering.target import Cpu
from einsmith.lowering.verify import verify as verify_kernel


@pytest.fixture(autouse=True, scope="session")
def verified_and_cold(tmp_path_factory):
    run, to_loops = simplify.run, lower.lower

    def checked(rewrite):
        def step(program):
            verify(program)
            return rewrite(program)

        return step

    def checked_run(passes, program, added=()):
        program = run(tuple(map(checked, passes)), program, added)
        verify(program)
        return program

    def checked_lower(job, target):
        kernel = to_loops(job, target)
        verify_kernel(kernel)
        return kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EINSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(simplify, "run", checked_run)
        patch.setattr(lower, "lower", checked_lower)
        yield


def scramble(patch, seed):
    """Fuse and tile at random, for a random processor: small tests then reach large ones' loops."""
    rng = random.Random(seed)

    def best(self, group, private):
        extents = [tiling.cost.elements([axis.extent]) for axis in group.axes]
        sizes = [rng.choice([None, 1, 2, 3, 4, 8, 16, 24]) for _ in extents]
        sizes = tuple(size if size and size < n else None for size, n in zip(sizes, extents))
        return tiling.Tiling(group, sizes, rng.random() < 0.8, rng.uniform(1, 1.6))

    vector_bytes, registers = rng.choice([(16, 16), (32, 16), (64, 32)])
    target = Cpu(vector_bytes, registers, 1 << 9, 1 << 12, 1 << 16, threads=rng.choice([2, 3]))
    host = dataclasses.replace(backend.host(), target=target)
    patch.setattr(tiling.Tiler, "best", best)
    patch.setattr(backend, "host", lambda: host)


@pytest.fixture
def scrambled(monkeypatch):
    """Takes a seed, and gives what `on` gives."""

    def start(seed):
        scramble(monkeypatch, seed)
        return lambda op: Op(op._definition)

    return start


@pytest.fixture(params=["cpu", "reference", "scrambled"])
def on(request, scrambled):
    """Takes an op, and gives it on one backend."""
    if request.param == "scrambled":
        return scrambled(request.node.name)
    return lambda op: op.on(request.param)
