"""Keeps Dynamo out of code that runs for real.

After a graph break, Dynamo tries to compile every function that is called, such as those of a
backward pass that a compiled function starts.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def shielded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, which takes seconds to import Dynamo where nothing uses it."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **keywords)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **keywords)

    return wrapper
