"""How workers share out the cases of a part, and tell the supervisor what became of each.

A worker writes a line before it starts a case and another after, so its death names the culprit.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

VARIABLE = "EINSMITH_BUNDLE_JOURNAL"
"""It holds the path of a worker's journal. The workers of a part have theirs in one folder."""


@dataclasses.dataclass
class Outcome:
    name: str
    status: str
    """A worker gives passed, skipped or failed. The supervisor gives crashed, hung or cut."""
    reason: str = ""
    """One line. For a case that passed, it is a result to show."""
    detail: str = ""


class Journal:
    def __init__(self) -> None:
        self._path = Path(os.environ[VARIABLE])

    def claimed(self, names: Sequence[str]) -> Iterator[str]:
        """Those of the cases that no other worker has started, in order."""
        self._write(planned=list(names))
        for name in names:
            try:
                (self._path.parent / hashlib.sha256(name.encode()).hexdigest()).mkdir()
            except FileExistsError:
                continue
            self._write(started=name)
            yield name

    def finish(self, outcome: Outcome) -> None:
        self._write(finished=dataclasses.asdict(outcome))

    def _write(self, **event: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")
