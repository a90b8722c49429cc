"""Loads source files as modules of ops."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from einsmith import _frameworks
from einsmith._definition import Written
from einsmith._definition.units import restored_unit, standard_unit
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.labels import new_label
from einsmith._op import Op
from einsmith._variadic import FAMILIES
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import CompileError, suggest
from einsmith.frontend.sema.check import check
from einsmith.frontend.sema.units import Loader, Location, Unit
from einsmith.frontend.units import Sources


class UnknownOpError(CompileError, AttributeError, KeyError):
    """A module has no such op."""


class Module:
    """The ops of a source file, as attributes or by `module["name"]`. Iterating gives the names."""

    __module__ = "einsmith"

    def __init__(self, name: str, unit: Callable[[], Unit]) -> None:
        self.__name = name
        self.__unit = unit
        self.__label = new_label(self)
        self.__ops: dict[str, Op] = {}

    def __getitem__(self, name: str) -> Op:
        op: Op = _frameworks.make(self, self.__label, "_Module__op", name)
        return op

    def __op(self, name: str) -> Op:
        if name not in self.__ops:
            if name not in self:
                note = suggest(name, self) or f"its ops are: {', '.join(self) or 'none'}"
                raise UnknownOpError(f"{self.__name} has no op `{name}`", note=note)
            with STATE.compiling():
                unit = self.__unit()
                dispatcher = Dispatcher(Written(self, unit, unit.operator(name)))
                family = FAMILIES.get(name) if self is std else None
                op = family(dispatcher, compile) if family else Op(dispatcher)
                self.__ops.setdefault(name, op)
        return self.__ops[name]

    def __getattr__(self, name: str) -> Op:
        if name.startswith("__"):
            raise AttributeError(name)
        op = self[name]
        if not _frameworks.is_dynamo_tracing():
            self.__dict__[name] = op
        return op

    def __iter__(self) -> Iterator[str]:
        return (n for n in self.__unit().operators if self is not std or not n.startswith("_"))

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"<einsmith module {self.__name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "std" if self is std else (_restore, (self.__name, self.__unit().sources))


std = Module("std", standard_unit)


def load(path: str | os.PathLike[str] | Traversable) -> Module:
    """The ops in a `.ein` file, which may be one that `importlib.resources` finds in a package."""
    if not isinstance(path, str | os.PathLike | Traversable):
        raise TypeError(f"`load` takes a path or a `Traversable`, not {type(path).__name__}")
    file = Location.of(Path(path) if isinstance(path, str | os.PathLike) else path)
    with STATE.compiling():
        unit = Loader(standard_unit, check).from_file(file)
    return Module(file.name, lambda: unit)


def compile(source: str) -> Module:
    """The ops in source text. Paths in `use` start from the working directory."""
    with STATE.compiling():
        unit = Loader(standard_unit, check).from_text("<source>", source, Path())
    return Module("<source>", lambda: unit)


@functools.lru_cache(maxsize=64)
def _restore(name: str, sources: Sources) -> Module:
    """Cached, so that a worker that is sent one op many times compiles it once."""
    unit = restored_unit(sources)
    return Module(name, lambda: unit)
