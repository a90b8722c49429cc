"""Records what a release computes for its frozen programs, for `test_released.py` to compare with.

To freeze a release, write `COMMIT.ein` with the forms that are new in it, and add its calls to
`CALLS`. Then run `python record.py COMMIT` with an interpreter that imports that release, and check
the values in `COMMIT.npz` against NumPy before you commit them. Never record a release again to
make a test pass.

The archive holds the arguments too, under keys of the form `OP/KIND/NAME`.
"""

import sys
from pathlib import Path

import numpy as np

import einsmith as es

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.asarray(RANDOM.standard_normal(shape))


# In each call the NumPy arrays are the inputs, and the rest are the attributes.
CALLS = {
    "491a15e": {
        "dense": {"x": normal(2, 1, 3), "w": normal(2, 3), "bias": normal(2), "scale": 0.5},
        "broadcast": {"a": normal(2, 1, 2), "b": normal(3, 4), "gain": normal()},
        "along": {"x": normal(2, 3, 2), "axis": -2, "mode": "wrap"},
        "attributes": {"x": np.float32([0.5, -1.25, 2]), "block": 2, "dims": (2, 3), "rate": 0.5}
        | {"step": 3, "on": True, "name": "a", "kind": "i16"},
        "calls": {"x": normal(2, 3)},
        "functions": {"x": normal(3), "z": normal(3)},
        "integers": {"a": np.int64([7, -7, 9, 3]), "b": np.int32([2, 2, -4, 0])},
        "types": {"a": np.float16([1, -2.5, 0.7]), "b": np.uint8([200, 0, 100])}
        | {"c": np.array([True, False, True])},
        "reducers": {"x": np.array([[0.5, 1.5, -0.25], [-2, 0.75, 0.125]])},
        "scatters": {"g": normal(4), "ids": np.int32([1, -1, 0, 1])},
        "ragged": {"starts": np.int64([0, 2, 2, 3]), "columns": np.int64([2, 0, 2])}
        | {"values": normal(3), "x": normal(3)},
        "pool": {"x": normal(1, 3, 2), "window": (2, 2), "stride": (2, 1), "pad": (1, 0)},
        "tuples": {"x": normal(2, 3, 2), "perm": (1, 2, 0), "axes": (0, -1)},
        "draws": {"x": normal(5), "seed": np.array(7)},
        "rnn": {"x": normal(3, 2), "u": normal(2, 2)},
        "returns": {"reward": normal(4)},
        "paths": {"cost": normal(2, 3)},
        "quantise": {"x": normal(3), "step": np.array(0.25)},
        "future_names": {"x": normal(3), "while": normal(3)},
        "present_names": {"mean": normal(3), "scan": normal(3)},
        "hidden_names": {"x": normal(3)},
    },
}


def record(op, arguments):
    """Yields the kind, the name and the value of each array to store."""
    inputs = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    attributes = {name: x for name, x in arguments.items() if name not in inputs}
    yield "attributes", "all", repr(attributes)
    yield from (("input", name, x) for name, x in inputs.items())
    result = op(**arguments)
    outputs = result if isinstance(result, tuple) else (result,)
    yield from (("output", n, y) for n, y in enumerate(outputs))
    if any(x.dtype == np.float64 for x in inputs.values()):
        seeds = [normal(*y.shape) if y.dtype == np.float64 else None for y in outputs]
        yield from (("cotangent", n, seed) for n, seed in enumerate(seeds) if seed is not None)
        yield from (("gradient", name, d) for name, d in op.vjp(**arguments)[1](*seeds).items())


if __name__ == "__main__":
    release = sys.argv[1]
    source = Path(__file__).with_name(f"{release}.ein")
    ops = es.load(source)
    arrays = {
        f"{op}/{kind}/{name}": value
        for op, arguments in CALLS[release].items()
        for kind, name, value in record(ops[op], arguments)
    }
    np.savez_compressed(source.with_suffix(".npz"), **arrays)
