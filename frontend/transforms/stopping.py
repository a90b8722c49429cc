"""What the passes that handle an early exit must agree on. `program.Stop` is the statement."""

from __future__ import annotations

from einsmith.frontend.ir.nodes import ZERO, Expr, Var


def final_step(index: Var, reverse: bool) -> Expr:
    """The last step of a scan that does not stop early."""
    return ZERO if reverse else index.extent - 1


def is_running(step: Expr, reverse: bool, last: Expr) -> Expr:
    """The mask on every statement of a scan that may stop: that `step` is not past `last`."""
    return step >= last if reverse else step <= last
