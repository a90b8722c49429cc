"""What a backend is asked to compile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from einsmith.frontend.ir.nodes import Expr, Param, Tensor
from einsmith.frontend.ir.program import Program


@dataclass(frozen=True, eq=False)
class Job:
    """A program, and how its arguments arrive. No output overlaps another argument."""

    program: Program
    parameters: tuple[Param, ...] = ()
    strides: Mapping[Tensor, tuple[Expr, ...]] = field(default_factory=dict)
    """In elements, for the inputs that are not row-major."""
    adds: Mapping[Tensor, Param] = field(default_factory=dict)
    """For some outputs, the flag that says to add to what the array holds."""
    parts: Mapping[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Lowering's real tensors for each complex argument. They alternate in that one's array."""


@dataclass(frozen=True, eq=False)
class Passes:
    """A program and its gradient, as two programs that run one after the other.

    `forward` may have more outputs than were asked for. The inputs of `backward` are the inputs
    of `forward`, then its outputs, then the cotangents.
    """

    forward: Program
    backward: Program


def recomputing(primal: Program, joint: Program, saved: Iterable[Tensor]) -> Program:
    """A backward pass that computes everything again from the inputs.

    `joint` is what reverse mode made of `primal`. The result has inputs for what the forward pass
    `saved`, so that it is called like any other, but it reads none of them.
    """
    unread = (Tensor(t.name, t.dtype, t.shape) for t in saved)
    inputs = (*primal.inputs, *unread, *joint.inputs[len(primal.inputs) :])
    return Program(inputs, joint.body, ()).computing(joint.outputs[len(primal.outputs) :])
