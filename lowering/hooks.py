"""The ways to watch the pipeline. A hook is called after each pass, and changes nothing.

For example, `pipeline.lower(job, target, hooks=[verify, dump(print), Profile()])`.
"""

from __future__ import annotations

from collections.abc import Callable

from einsmith.frontend.ir.nodes import ZERO
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.ir.program import Program
from einsmith.frontend.ir.verify import InvalidProgramError
from einsmith.frontend.ir.verify import verify as verify_program
from einsmith.lowering.loop_ir.loops import Module
from einsmith.lowering.loop_ir.memory import assign_buffers
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.loop_ir.verify import verify as verify_module
from einsmith.lowering.nests.kernels import Kernels
from einsmith.lowering.schedule.choices import Scheduled
from einsmith.lowering.schedule.printer import format_schedule

Form = Program | Scheduled | Kernels | Module
"""What a pass gives."""
Hook = Callable[[str, Form, float], None]
"""Takes the name of a pass, what it gave, and the seconds that it took."""


def format_form(form: Form) -> str:
    match form:
        case Program():
            return format_program(form)
        case Scheduled():
            return format_schedule(form.schedule)
        case Kernels():
            unplaced = Module(form.parameters, form.arguments, form.kernels, {}, ZERO, ZERO)
            return format_module(unplaced)
    return format_module(form)


def verify(name: str, form: Form, seconds: float) -> None:
    """Check the invariants of the IR. A schedule is checked whenever loops are built from it."""
    try:
        match form:
            case Program():
                verify_program(form)
            case Kernels():
                # The loop IR's verifier wants a place for every buffer.
                verify_module(assign_buffers(form.parameters, form.arguments, form.kernels))
            case Module():
                verify_module(form, expanded=name == "expand_reductions")
    except InvalidProgramError as error:
        error.add_note(f"found after `{name}`")
        raise


def dump(write: Callable[[str], object]) -> Hook:
    """A hook that gives `write` the text of each result, under the name of its pass."""

    def hook(name: str, form: Form, seconds: float) -> None:
        write(f"# {name}\n{format_form(form)}")

    return hook


class Profile:
    """A hook that adds up the time of each pass, and prints as a table."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def __call__(self, name: str, form: object, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        rows = [*self.seconds.items(), ("total", total)]
        width = max(len(name) for name, _ in rows)
        return "".join(
            f"{name:{width}} {1e3 * seconds:9.1f} ms {seconds / (total or 1):5.0%}\n"
            for name, seconds in rows
        )
