"""What the compiler refuses to start on. All are far above real use."""

from einsmith.dsl.diagnostics import CompileError, Span

MAX_CHARACTERS = 1 << 22
MAX_NESTING = 500
"""Levels of operators, brackets and blocks, counted through calls."""
MAX_INLINED_NODES = 2_000_000
MAX_INDICES = 32
"""The axes of a tensor, and the indices around an expression."""
MAX_ELEMENTS = 1024
"""Of a tuple."""
STACK_FRAMES = 20 * MAX_NESTING
"""What compiling may add to Python's stack."""


def too_deep(span: Span, note: str | None = None) -> CompileError:
    return CompileError(f"this is nested more than {MAX_NESTING} levels deep", span, note=note)
