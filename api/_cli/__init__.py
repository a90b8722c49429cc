"""The `einsmith` command."""

from einsmith._cli.commands import main

__all__ = ["main"]
