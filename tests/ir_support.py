"""Helpers for testing one pass alone: a program goes in, and its text is compared."""

import inspect

import numpy as np

from einsmith.backends import reference
from einsmith.dsl.diagnostics import Source
from einsmith.dsl.parser import parse
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.statements import elaborate
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import Tensor, const
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.ir.verify import verify
from einsmith.frontend.sema.units import Unit
from einsmith.lowering.passes.outputs import write_outputs_in_place


def program(signature, body, functions=""):
    """The tensor IR of an op whose sizes are all numbers, with no pass applied.

    program("(x: f32[8]) -> y", "y[i] = x[i] * 2")
    """
    source = Source("test.ein", f"{functions}\nop f{signature} {{\n{body}\n}}")
    unit = Unit([parse(source)], lambda: None)
    op = unit.operator("f")
    inputs = {
        i.name.text: Tensor(
            i.name.text,
            dtypes.BY_NAME[i.type.element.text],
            tuple(const(int(d.size.span.text)) for d in i.type.dimensions),
        )
        for i in op.inputs
    }
    # Elaboration copies each output, which would only lengthen the expected text.
    return write_outputs_in_place(elaborate(unit, op, inputs, Sizes({})))


def assert_body(result, expected):
    """`result` is valid, and its statements print as `expected`."""
    verify(result)
    lines = format_program(result).splitlines()[1:-1]
    found = "\n".join(line[4:] for line in lines)
    assert found == inspect.cleandoc(expected), f"found:\n{found}"


def run(given, *arrays):
    """The outputs of a program on the reference backend, which applies no pass of `lowering`."""
    outputs = [np.zeros([n.value for n in t.shape], t.dtype.numpy) for t in given.outputs]
    reference.build(Job(given))(())((*arrays, *outputs))
    return outputs


def assert_equivalent(before, after, **given):
    """Both compute the same. Inputs that are not `given` are random floats, or zeros and ones."""
    random, arrays = np.random.default_rng(0), []
    for tensor in before.inputs:
        shape = [n.value for n in tensor.shape]
        drawn = random.normal(size=shape) if tensor.dtype.is_float else random.integers(0, 2, shape)
        arrays.append(np.asarray(given.get(tensor.name, drawn), tensor.dtype.numpy))
    for expected, found in zip(run(before, *arrays), run(after, *arrays), strict=True):
        np.testing.assert_allclose(found, expected, 1e-5, 1e-5)
