"""The check that lets `op.map` write an element-wise op's outputs over its inputs."""

import pytest

from einsmith.backends.cpu.in_place import loads_before_storing
from einsmith.frontend.ir.dtypes import F32
from einsmith.frontend.ir.nodes import ONE, ZERO, Var, const
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Buffer, For, Lane, Local, Store

A, X, Y = (Buffer(name, F32, const(64)) for name in "axy")
LANE, STEP = Lane(8), Var("step", const(4))
VALUE = Local("value", F32, LANE)


def sweep(start, outputs=(X, Y), shift=0, early=True):
    at = start + STEP * 8 + LANE
    loaded = loops.load(A, at + shift)
    stores = [Store(output, at, VALUE if early else loaded) for output in outputs]
    return For(STEP, (Assign({VALUE: loaded}), *stores))


@pytest.mark.parametrize(
    ("body", "safe"),
    [
        ([sweep(ZERO), sweep(const(32))], True),
        ([sweep(ZERO), sweep(const(24))], False),
        ([sweep(ZERO, [X]), sweep(ZERO, [Y])], False),
        ([sweep(ZERO, []), sweep(ZERO)], True),
        ([sweep(ZERO), sweep(ZERO, [])], False),
        ([sweep(ZERO, shift=1)], False),
        ([sweep(ZERO, early=False)], False),
    ],
    ids=[
        "in order",
        "overlapping",
        "a loop each",
        "loads first",
        "loads last",
        "shifted",
        "a load after a store",
    ],
)
def test_loads_before_storing(body, safe):
    kernel = loops.Kernel(Var("task", ONE), tuple(body), ())
    module = loops.Module((), (A, X, Y), (kernel,), {}, ZERO, ZERO)
    assert loads_before_storing(module, {A, X, Y}) == safe
