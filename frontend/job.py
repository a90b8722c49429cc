"""What a backend is asked to compile."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from einsmith.frontend.nodes import Expr, Param, Tensor
from einsmith.frontend.program import Program


@dataclass(frozen=True, eq=False)
class Job:
    """A program, and how its arguments arrive. No output overlaps another argument."""

    program: Program
    parameters: tuple[Param, ...] = ()
    strides: Mapping[Tensor, tuple[Expr, ...]] = field(default_factory=dict)
    """In elements, for the inputs that are not row-major."""
    adds: Mapping[Tensor, Param] = field(default_factory=dict)
    """For some outputs, the flag that says to add to what the array holds."""


@dataclass(frozen=True, eq=False)
class Passes:
    """A program and its gradient, as two programs that run one after the other.

    `forward` may have more outputs than were asked for. The inputs of `backward` are the inputs
    of `forward`, then its outputs, then the cotangents.
    """

    forward: Program
    backward: Program
