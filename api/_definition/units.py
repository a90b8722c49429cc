"""The units that come from no file of the user's: the standard library, and stored sources."""

from __future__ import annotations

import functools
from importlib import resources

from einsmith.backends import cache
from einsmith.backends.state import STATE
from einsmith.dsl import grammar
from einsmith.dsl.diagnostics import Source
from einsmith.frontend.sema.check import check
from einsmith.frontend.sema.units import Library, Loader, Unit
from einsmith.frontend.units import Sources

grammar.keep = lambda key, make: cache.cached((cache.own_version(), *key), make)[0]


@functools.cache
@STATE.compiling()
def standard_unit() -> Unit:
    files = sorted(resources.files("einsmith.stdlib_ops").iterdir(), key=lambda file: file.name)
    sources = [
        Source(f"std/{f.name}", f.read_text("utf-8")) for f in files if f.name.endswith(".ein")
    ]
    return Library(sources)


@STATE.compiling()
def restored_unit(sources: Sources) -> Unit:
    """The inverse of `Unit.sources`."""
    if sources == standard_unit().sources:
        return standard_unit()
    return Loader(standard_unit, check).from_sources(sources)
