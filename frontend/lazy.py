"""An attribute that is computed when it is first read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

_T = TypeVar("_T")


class lazy(Generic[_T]):
    """`functools.cached_property` without the lock that it has in Python 3.11.

    A child process would wait for ever on that lock, if another thread held it during the fork.
    """

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        if instance is None:
            return cast(_T, self)
        return cast(_T, vars(instance).setdefault(self._compute.__name__, self._compute(instance)))
