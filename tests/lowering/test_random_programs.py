"""Random programs under random schedules, against the reference backend."""

import os

import numpy as np
import pytest
from programs import Generator
from support import normal, op

SEEDS = range(*map(int, os.environ.get("EINSMITH_TEST_SEEDS", "0:40").split(":")))


def agree(found, expected):
    np.testing.assert_allclose(found, expected, 1e-8, 1e-8 * max(1, abs(expected).max(initial=0)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_values_and_gradients(scrambled, gpu, kind, seed):
    generator = Generator(seed)
    print(generator.source, generator.sizes)
    written = op(generator.source)
    backend = gpu if kind == "gpu" else "cpu"
    compiled = scrambled(seed, backend)(written) if seed % 4 else written.on(backend)
    # Later sizes are run-time arguments.
    for grown in (0, 1, 3)[: 1 if seed % 3 else 3]:
        inputs = generator.arguments(seed, grown)
        (y, pull), (expected, reference) = (
            f.vjp(*inputs) for f in (compiled, written.on("reference"))
        )
        y, expected = (r if isinstance(r, tuple) else (r,) for r in (y, expected))
        for pair in zip(y, expected):
            agree(*pair)
        seeds = [normal(*output.shape) for output in y]
        gradients = reference(*seeds)
        totals = {name: np.ones(g.shape) for name, g in gradients.items()}
        for request, times in (("write", 1), ("add", 2)):
            pull(*seeds, out=totals, req=request)
            for name, gradient in gradients.items():
                agree(totals[name], times * gradient)
