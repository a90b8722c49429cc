"""Loads source files as modules of ops."""

from __future__ import annotations

import functools
import os
import textwrap
import warnings
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, cast

from einsmith import _frameworks
from einsmith._definition import Written
from einsmith._definition.units import restored_unit, standard_unit
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.labels import new_label
from einsmith._op import Op
from einsmith._variadic import FAMILIES
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import CompileError, CompileWarning, count, printable, suggest
from einsmith.dsl.syntax import Operator
from einsmith.frontend.sema.check import check
from einsmith.frontend.sema.lint import lint
from einsmith.frontend.sema.units import Loader, Location, Unit
from einsmith.frontend.units import Sources


class UnknownOpError(CompileError, AttributeError, KeyError):
    """A module has no such op."""


class _Docstring:
    """The docstring of a class, whose instances each make their own. That is what `help` shows.

    It is made on demand, as for `std` it takes the whole library to be parsed.
    """

    def __init__(self, of_class: str | None, of_instance: Callable[[Module], str]) -> None:
        self._of_class, self._of_instance = of_class, of_instance

    def __get__(self, module: Module | None, owner: type) -> str | None:
        return self._of_class if module is None else self._of_instance(module)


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

    def __listing(self) -> str:
        with STATE.compiling():
            ops = [self.__unit().operator(name) for name in self]
        return "\n\n".join([f"{count(len(ops), 'op')}.", *map(summary, ops)])

    __doc__ = cast(str, _Docstring(__doc__, __listing))

    def __repr__(self) -> str:
        return f"<einsmith module {self.__name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "std" if self is std else (_restore, (self.__name, self.__unit().sources))


std = Module("std", standard_unit)


def summary(op: Operator) -> str:
    """Its signature and its docstring, as a terminal lists them."""
    return printable(f"{op.signature}\n{textwrap.indent(op.doc, '    ')}".rstrip())


def load(path: str | os.PathLike[str] | Traversable) -> Module:
    """The ops in a `.ein` file, which may be one that `importlib.resources` finds in a package."""
    if not isinstance(path, str | os.PathLike | Traversable):
        raise TypeError(f"`load` takes a path or a `Traversable`, not {type(path).__name__}")
    file = Location.of(Path(path) if isinstance(path, str | os.PathLike) else path)
    return _module(file.name, lambda loader: loader.from_file(file))


def compile(source: str) -> Module:
    """The ops in source text. Paths in `use` start from the working directory."""
    return _module("<source>", lambda loader: loader.from_text("<source>", source, Path()))


def compile_generated(source: str) -> Module:
    """`compile` without warnings, for source that the user did not write and cannot mend."""
    with STATE.compiling():
        unit = Loader(standard_unit, check).from_text("<source>", source, Path())
    return Module("<source>", lambda: unit)


def _module(name: str, read: Callable[[Loader], Unit]) -> Module:
    """Warns at the line that called `load` or `compile`, of the files that it uses too."""
    found: list[CompileWarning] = []

    def check_and_lint(unit: Unit) -> None:
        check(unit)
        found.extend(lint(unit))

    with STATE.compiling():
        unit = read(Loader(standard_unit, check_and_lint))
    for warning in found:
        warnings.warn(warning, stacklevel=3)
    return Module(name, lambda: unit)


@functools.lru_cache(maxsize=64)
def _restore(name: str, sources: Sources) -> Module:
    """Cached, so that a worker that is sent one op many times compiles it once."""
    unit = restored_unit(sources)
    return Module(name, lambda: unit)
