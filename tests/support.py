"""Helpers for the tests."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import einsmith as es
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._op import Op
from einsmith.backends.cpu.backend import split
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.lowering import hooks, pipeline
from einsmith.lowering.target import Cpu

ROOT = Path(__file__).parents[1]
TOUR = es.load(ROOT / "examples" / "tour.ein")
TARGET = Cpu(32, 16, 32 << 10, 512 << 10, 32 << 20, threads=2)
"""Tests of structure do not depend on the machine that runs them."""

_TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def op(source):
    """The last op of `source`."""
    return es.compile(source)[re.findall(r"^\s*op (\w+)", source, re.MULTILINE)[-1]]


def elementwise(expression, inputs="x"):
    """`y = expression` over vectors, in which each input stands for its element."""
    names = inputs.split()
    signature = ", ".join(f"{name}: T{name}[N]" for name in names)
    elements = ", ".join(f"{name}[i]" for name in names)
    return op(
        f"fn f({', '.join(names)}) = {expression}\nop g({signature}) -> r {{ r[i] = f({elements}) }}"
    )


def normal(*shape, dtype=np.float64, seed=0):
    """The values depend on the shape and `seed` alone."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def integers(high, *shape):
    return np.random.default_rng([high, *shape]).integers(0, high, shape)


def shaped(*shape, dtype=np.float32):
    """An argument for compiling only. Its pages are never touched."""
    return np.empty(shape, dtype)


def fenced(array, at_end):
    """A copy with the same strides, and an unreadable page right before or after it."""
    low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    page, size = mmap.PAGESIZE, high - low
    room = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, room + page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    offset = page + (room - size) * at_end + array.ctypes.data - low
    copy = np.ndarray(array.shape, array.dtype, pages, offset, array.strides)
    copy[...] = array
    return copy


def close(actual, expected, scale=None):
    """Equal to the precision of the type of `actual`, relative to each element or to `scale`.

    A sum's error follows the size of its terms, even where they cancel. By default the median
    element stands for that size, so that a few large elements hide nothing in the others.
    """
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    tolerance = _TOLERANCES[actual.dtype.name]
    if scale is None:
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        scale = np.median(sizes) if sizes.size else 0
    # A subnormal number has fewer digits, and none can be closer than the nearest.
    with np.errstate(over="ignore"):
        nearest = np.isfinite(actual) & (actual == expected.astype(actual.dtype))
    found = np.where(nearest, expected, actual.astype(np.float64))
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale)


def same(actual, expected, dtype=None):
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype or actual.dtype), strict=True)


def gradients(op, *inputs, seed=1.0, **attributes):
    return op.vjp(*inputs, **attributes)[1](seed)


def afresh(op, backend=None):
    """`op` with no memory of the sizes that other tests have given it."""
    return Op(Dispatcher(op._dispatcher.definition, backend or op._dispatcher.backend))


def lower(job, target=TARGET, schedule=None):
    """The loop IR of `job`, with every pass verified."""
    return pipeline.lower(job, target, schedule, [hooks.verify])


def job_of(op, *inputs, **attributes):
    """What a plain call compiles."""
    plan, _ = afresh(op)._dispatcher.plan(inputs, attributes)
    return plan.job(plan.variant.program)


def kernel(op, *inputs, **attributes):
    """The loop IR of a plain call, for `TARGET`."""
    return lower(job_of(op, *inputs, **attributes))


def jobs(op, *inputs, wrt=None, **attributes):
    """The forward and the backward pass."""
    plan, _ = afresh(op)._dispatcher.plan(inputs, attributes)
    primal = plan.variant.program
    both = split(
        primal, reverse(primal, [plan.variant.tensors[n] for n in plan.wrt(wrt)], plan.span)
    )
    return plan.job(both.forward), plan.job(both.backward, adds=True)


def passes(op, *inputs, **attributes):
    """The loop IR of both passes, for `TARGET`."""
    return [lower(job) for job in jobs(op, *inputs, **attributes)]


def python(script, cwd, **environment):
    command = [sys.executable, "-c", f"import einsmith as es, numpy as np\n{script}"]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )
    return done.stdout.strip() or done.stderr


def in_processes(file, count, folder):
    """Runs `file` as each rank of a group on the loopback, with its number and a shared folder."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "tests")}
    ranks = [
        subprocess.Popen([sys.executable, file, str(rank), folder], env=environment)
        for rank in range(count)
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0] * count
    finally:
        for process in ranks:
            process.kill()


def assemble(ptx, architecture):
    """What ptxas reports. It comes from its wheel, or else from a CUDA toolkit."""
    wheels = (Path(folder, "nvidia", "cu13", "bin") for folder in sys.path)
    ptxas = shutil.which("ptxas", path=os.pathsep.join([*map(str, wheels), os.environ["PATH"]]))
    command = [ptxas, "-v", f"-arch={architecture}", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr
