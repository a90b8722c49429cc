"""Helpers for testing a pass of the loop IR alone: statements go in, and their text is compared."""

import inspect

from einsmith.frontend.ir.dtypes import F32
from einsmith.frontend.ir.nodes import ONE, Var, const
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.memory import assign_buffers
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.loop_ir.verify import verify


def buffer(name, dtype=F32, size=64):
    return loops.Buffer(name, dtype, const(size))


def module_of(*body, task=None):
    """A module of one kernel, whose buffers are all arguments."""
    kernel = loops.Kernel(task or Var("task", ONE), body, ())
    return assign_buffers((), traverse.buffers(body), [kernel])


def assert_kernel(module, expected):
    """`module` is valid and holds no `Reduce`, and the body of its kernel prints as `expected`."""
    verify(module, expanded=True)
    lines = format_module(module).splitlines()[3:-1]
    assert "\n".join(line[2:] for line in lines) == inspect.cleandoc(expected)
