"""Products whose operands are small integers, so that every result is exact."""

import ml_dtypes
import numpy as np
import pytest
from support import afresh, job_of, lower, op, same

from einsmith.backends.cuda import architectures, emulator
from einsmith.backends.cuda.backend import TYPICAL
from einsmith.lowering import pipeline
from einsmith.lowering.gpu import packing
from einsmith.lowering.loop_ir import loops, traverse

BF16 = np.dtype(ml_dtypes.bfloat16)


def whole(shape, dtype, seed=0):
    is_integer = np.dtype(dtype).kind in "iu"
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-3, 3)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def product(flips=""):
    lhs, rhs = "k, m" if "a" in flips else "m, k", "n, k" if "b" in flips else "k, n"
    return op(f"op f(a: T[A, B], b: U[C, D]) -> y {{ y[m, n] = sum(a[{lhs}] * b[{rhs}]) }}")


def is_right(f, sizes, dtypes=(BF16, BF16), flips=""):
    """In both orders of the threads."""
    m, n, k = sizes
    a, b = whole((m, k), dtypes[0]), whole((k, n), dtypes[1], seed=1)
    stored = [x.T.copy() if name in flips else x for name, x in zip("ab", (a, b))]
    found = []
    with pytest.MonkeyPatch.context() as patch:
        for order in ("forward", "reversed"):
            patch.setenv("EINSMITH_SIM_ORDER", order)
            found.append(f(*stored))
    expected = (a.astype(float) @ b.astype(float)).astype(found[0].dtype)
    return all(np.array_equal(y, expected) for y in found)


def collectives(f, *inputs):
    """The names of those in each kernel."""
    kernels = pipeline.lower(job_of(f, *inputs), emulator.Emulator.target).kernels
    found = (traverse.statements(kernel.body) for kernel in kernels)
    return [{s.op for s in each if isinstance(s, loops.Collective)} for each in found]


def emulate(patch, architecture, processors=TYPICAL.processors):
    patch.setattr(emulator.Emulator, "target", architectures.target(architecture, processors))


def copy_at_any_size(patch):
    patch.setattr(packing, "_MIN_PRODUCTS", 0)
    patch.setattr(packing, "_MIN_USES", 0)


def agrees_with_reference(f, backend, *inputs, **attributes):
    """Forward and backward. The reference is exact, and is then rounded as the result must be."""
    y, pull = afresh(f, backend).vjp(*inputs, **attributes)
    wide = [x if x.dtype.kind in "iu" else x.astype(float) for x in inputs]
    expected, reference = f.on("reference").vjp(*wide, **attributes)
    same(y, expected.astype(y.dtype))
    seed = np.sign(whole(y.shape, y.dtype))
    for found, gradient in zip(pull(seed).values(), reference(seed).values(), strict=True):
        same(found, gradient.astype(found.dtype))


def stored(job):
    """For each kernel, the names of what it writes to global memory."""
    return [
        {b.name for b in traverse.written(k.body) if b not in (*k.on_chip, *k.private)}
        for k in lower(job, emulator.Emulator.target).kernels
    ]
