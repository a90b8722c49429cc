"""The places in the source where a check may fail, and the errors that they give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from einsmith.dsl.diagnostics import BoundsError, Span


@dataclass(frozen=True)
class Site:
    """What to tell the user when a check fails."""

    span: Span
    subject: str
    kind: int | Literal["step", "value", "rank", "i64", "u64"]
    """The axis of a subscript; or a read of a step that a scan has not run; or just a number; or
    the rank of an order statistic; or the type that must hold an integer."""

    def error(self, index: int, extent: int) -> BoundsError:
        if self.kind == "step":
            return BoundsError(f"this step of `{self.subject}` has not run yet", self.span)
        if self.kind == "i64":
            message = f"`{self.subject}` has a u64 value of 2^63 or more, which i64 cannot hold"
            return BoundsError(message, self.span)
        if self.kind == "u64":
            message = f"`{self.subject}` is negative, which its type u64 cannot hold"
            return BoundsError(message, self.span, note="cast the u64 operand with `i64(…)`")
        if self.kind == "rank":
            terms = "1 term" if extent == 1 else f"{extent} terms"
            message = f"rank {index} is out of range for this `{self.subject}`, which has {terms}"
            return BoundsError(message, self.span, note="ranks count from 0, and do not wrap")
        if self.kind == "value":
            message = f"`{self.subject}` is {index}, but must be at least 0 and less than {extent}"
            return BoundsError(message, self.span)
        message = f"index {index} is out of range for axis {self.kind} of `{self.subject}`"
        note = "negative subscripts do not wrap" if index < 0 else None
        return BoundsError(f"{message}, which has size {extent}", self.span, note=note)
