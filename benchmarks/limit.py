"""With `EINSMITH_BENCH_CASES=2`, a long benchmark takes only its first two cases."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TypeVar

Case = TypeVar("Case")


def limited(cases: Iterable[Case]) -> list[Case]:
    count = os.environ.get("EINSMITH_BENCH_CASES")
    return list(cases)[: int(count) if count else None]
