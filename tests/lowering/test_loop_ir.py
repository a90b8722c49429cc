"""Buffer assignment, and the verifier of the loop IR."""

import dataclasses

import pytest
from loop_support import buffer, module_of

from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir.dtypes import F32, F64
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Tensor, Var, const
from einsmith.frontend.ir.verify import InvalidProgramError
from einsmith.lowering.loop_ir.loops import (
    Assign,
    For,
    ForWhile,
    If,
    Kernel,
    Lane,
    Local,
    Store,
    load,
)
from einsmith.lowering.loop_ir.memory import assign_buffers
from einsmith.lowering.loop_ir.verify import verify

x, y, a, b, c = map(buffer, "xyabc")
large, larger = buffer("large", size=1024), buffer("larger", size=1040)
i, lane, one = Var("i", const(8)), Lane(4), const(1, F32)
r = Local("r", F32, Lane(1))


def copy(target, *sources, private=()):
    stores = tuple(Store(target, ZERO, load(source, ZERO)) for source in sources)
    return Kernel(Var("task", ONE), stores, private)


# A slot takes a line of 64 bytes more than its data: 320 bytes for 64 floats, and 4160 for 1024.
@pytest.mark.parametrize(
    ("kernels", "offsets", "shared", "private"),
    [
        ([copy(y, x)], {}, 0, 0),
        ([copy(a, x), copy(b, a), copy(c, b), copy(y, c)], {a: 0, b: 320, c: 0}, 640, 0),
        ([copy(a, x), copy(b, a), copy(c, b), copy(y, c, a)], {a: 0, b: 320, c: 640}, 960, 0),
        (
            [copy(a, x), copy(large, a), copy(y, large), copy(larger, x)],
            {a: 0, large: 320, larger: 320},
            320 + 4224,
            0,
        ),
        ([copy(a, b, private=(a, b)), copy(c, x, private=(c,))], {a: 0, b: 320, c: 0}, 0, 640),
    ],
    ids=["arguments", "dead", "still live", "nearest size", "private"],
)
def test_assign_buffers(kernels, offsets, shared, private):
    module = assign_buffers((), [x, y], kernels)
    verify(module)
    assert {key: offset.value for key, offset in module.offsets.items()} == offsets
    assert (module.shared_bytes.value, module.private_bytes.value) == (shared, private)


STORE = Store(y, ZERO, one)
MISTAKES = {
    "an index is unbound": [For(i, (STORE,)), Store(y, i, one)],
    "mixes two lanes": [Store(y, lane, load(x, Lane(4)))],
    "a read was not lowered": [Store(y, ZERO, build.read(Tensor("t", F32, ()), ()))],
    "read before it is set": [If(load(x, ZERO) > 0, (Assign({r: one}),)), Store(y, ZERO, r)],
    "control flow depends on a lane": [If(lane < 2, (STORE,))],
    "no bound scalar": [ForWhile(i, ZERO, lane, TRUE, (Assign({r: one}),))],
    "changes more than registers": [ForWhile(i, ZERO, const(4), TRUE, (STORE,))],
    "the wrong type": [Assign({r: const(1, F64)})],
    "gets another lane": [Assign({r: load(x, lane)})],
    "only some lanes": [Store(y, lane, one, overwrite=lane < 2)],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_verifier_rejects(message):
    module = module_of(STORE)
    kernel = dataclasses.replace(module.kernels[0], body=tuple(MISTAKES[message]))
    with pytest.raises(InvalidProgramError, match=message):
        verify(dataclasses.replace(module, arguments=(x, y), kernels=(kernel,)))


def test_a_buffer_needs_a_place():
    with pytest.raises(InvalidProgramError, match="has no place"):
        verify(dataclasses.replace(module_of(STORE), arguments=()))


def test_a_reduction_is_valid_only_before_expansion():
    module = module_of(Store(y, ZERO, build.reduce(reducers.SUM, [i], load(x, i))))
    verify(module)
    with pytest.raises(InvalidProgramError, match="not expanded"):
        verify(module, expanded=True)
