"""Strings that stand for objects, as Dynamo passes only constants to code that it does not trace.

It also guards on a string that it has read, so a graph is never reused for another op.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

_serials = itertools.count()
_labelled: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def new_label(thing: object) -> str:
    _labelled[label := f"{type(thing).__name__} {next(_serials)}"] = thing
    return label


def labelled(label: str) -> Any:
    return _labelled[label]
