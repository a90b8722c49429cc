"""What the compiler refuses to start on. All are far above real use."""

from einsmith.dsl.diagnostics import CompileError, Span

MOST_CHARACTERS = 1 << 22
MOST_NESTING = 500
"""Levels of operators, brackets and blocks, counted through calls."""
MOST_INLINED_NODES = 2_000_000
MOST_INDICES = 32
"""The axes of a tensor, and the indices around an expression."""
MOST_ELEMENTS = 1024
"""Of a tuple."""
STACK_FRAMES = 20 * MOST_NESTING
"""What compiling may add to Python's stack."""


def too_deep(span: Span, note: str | None = None) -> CompileError:
    return CompileError(f"this is nested more than {MOST_NESTING} levels deep", span, note=note)
