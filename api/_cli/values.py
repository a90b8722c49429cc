"""The values of the command line: literals, random data of a type, and NumPy's files."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any

import numpy as np

from einsmith._cli import reading
from einsmith.dsl.diagnostics import Error, suggest
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.semantics import Array
from einsmith.frontend.sema.builtins import CONSTANTS

_TYPE = re.compile(r"\s*(\w+)\s*\[([^\]]*)\]\s*(?:<\s*(\d+)\s*)?")
_DEFAULT_LIMIT = 10


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(CONSTANTS[node.id]) if node.id in CONSTANTS else node


def _literal(text: str) -> Any:
    """Python's, with the language's constants. It raises ValueError for anything else."""
    try:
        return ast.literal_eval(_Constants().visit(ast.parse(text.strip(), mode="eval")))
    except (SyntaxError, TypeError, RecursionError) as error:
        raise ValueError(text) from error


def attribute(text: str, kind: str | None) -> Any:
    """A word needs no quotes."""
    try:
        value = _literal(text)
    except ValueError:
        return text
    return text if kind == "str" and not isinstance(value, str) else value


def tensor(name: str, text: str, seed: int) -> Any:
    if text.lower().endswith((".npy", ".npz")):
        return reading.array(Path(text))
    if match := _TYPE.fullmatch(text):
        return _random(name, match, np.random.default_rng([seed, *name.encode()]))
    try:
        return _literal(text)
    except ValueError:
        note = "a value is a .npy file, a literal such as [1, 2], or a type such as f32[2,3]"
        raise Error(f"cannot make sense of `{name}={text}`", note=note) from None


def _random(name: str, match: re.Match[str], random: np.random.Generator) -> Array:
    element, sizes, limit = match.groups()
    if (dtype := dtypes.BY_NAME.get(element)) is None:
        raise Error(f"unknown element type `{element}`", note=suggest(element, dtypes.BY_NAME))
    extents = [size.strip() for size in sizes.strip().removesuffix(",").split(",") if sizes.strip()]
    if not all(extent.isdecimal() for extent in extents):
        raise Error(f"the sizes of `{name}` must be whole numbers, not [{sizes}]")
    if limit and not (dtype.is_integer and 1 <= int(limit) <= dtype.range[1] + 1):
        raise Error(f"`<{limit}` is no limit for random values of type {dtype}")
    shape = tuple(map(int, extents))
    try:
        if dtype.is_complex:
            parts = random.standard_normal((*shape, 2), dtype.real.numpy)
            return parts.view(dtype.numpy)[..., 0]
        if dtype.is_float:
            return np.asarray(random.standard_normal(shape, dtype.computed.numpy), dtype.numpy)
        high = int(limit or _DEFAULT_LIMIT) if dtype.is_integer else 2
        return np.asarray(random.integers(0, high, shape, dtype.numpy))
    except ValueError:
        raise Error(f"`{name}` would be too large: [{sizes}]") from None
