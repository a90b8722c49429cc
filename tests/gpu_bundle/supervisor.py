"""Runs the workers of a part, replaces those that die or hang, and stops them at the time limit."""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpu_bundle.journal import VARIABLE, Outcome

_POLL_SECONDS = 0.05
_SAVE_SECONDS = 5
_GRACE_SECONDS = 1
_LOG_BYTES = 6000


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    """It starts a worker, which takes cases from a `Journal` until it leaves or none is left."""
    workers: int
    seconds: float
    case_seconds: float
    """A worker that writes nothing to its journal for this long has hung."""


@dataclasses.dataclass
class Progress:
    name: str
    planned: list[str] = dataclasses.field(default_factory=list)
    outcomes: dict[str, Outcome] = dataclasses.field(default_factory=dict)
    seconds: float = 0
    ended: bool = False

    def left(self) -> list[str]:
        return [name for name in self.planned if name not in self.outcomes]


class _Worker:
    def __init__(self, part: Part, stem: Path, environment: Mapping[str, str], cwd: Path) -> None:
        journal, self._log = stem.with_suffix(".journal"), stem.with_suffix(".log")
        journal.touch()
        with self._log.open("wb") as log:
            # A session of its own lets one signal reach its children, which may hold the GPU.
            self._process = subprocess.Popen(
                part.command,
                cwd=cwd,
                env={**environment, VARIABLE: str(journal), "PYTHONFAULTHANDLER": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._journal, self._read, self._heard = journal, 0, time.monotonic()
        self._case_seconds, self._aborted = part.case_seconds, None
        self.case: str | None = None
        self.has_worked = False

    def has_ended(self, progress: Progress) -> bool:
        """Adds what is new to `progress`."""
        code = self._process.poll()
        self.read(progress)
        if code is None and self._aborted is None:
            if time.monotonic() - self._heard > self._case_seconds:
                # Python answers this with the stack of each thread.
                self._process.send_signal(signal.SIGABRT)
                self._aborted = time.monotonic()
            return False
        if code is None and time.monotonic() - self._aborted < _GRACE_SECONDS:
            return False
        self.kill()
        if self._aborted is not None:
            self.blame(progress, "hung", f"no result in {self._case_seconds:g} s")
        elif code or self.case:
            reason = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            self.blame(progress, "crashed", reason)
        return True

    def read(self, progress: Progress) -> None:
        with self._journal.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            self._read, self._heard = self._read + len(line) + 1, time.monotonic()
            match json.loads(line):
                case {"planned": names}:
                    progress.planned = names
                case {"started": name}:
                    self.case, self.has_worked = name, True
                case {"finished": fields}:
                    self.case, progress.outcomes[fields["name"]] = None, Outcome(**fields)

    def blame(self, progress: Progress, status: str, reason: str) -> None:
        name = self.case or f"the {'end' if self.has_worked else 'start'} of a worker"
        log = self._log.read_bytes()
        # The innermost frames come first in the dump of a stack.
        start = log.rfind(b"Fatal Python error")
        start = max(0, len(log) - _LOG_BYTES if start < 0 else start - _LOG_BYTES // 4)
        detail = log[start : start + _LOG_BYTES].decode(errors="replace")
        progress.outcomes[name] = Outcome(name, status, reason, detail)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, deadline: float) -> None:
        """A process that is stuck in the driver may not die, and must not hold up the report."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))


def supervise(
    part: Part, environment: Mapping[str, str], cwd: Path, save: Callable[[Progress], None]
) -> Progress:
    """It calls `save` every few seconds, as this process may be killed too."""
    progress, workers, numbers = Progress(part.name), [], itertools.count()
    start = saved = time.monotonic()
    save(progress)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def hire() -> None:
            workers.append(_Worker(part, Path(folder, str(next(numbers))), environment, cwd))

        try:
            for _ in range(part.workers):
                hire()
            while workers and progress.seconds < part.seconds:
                time.sleep(_POLL_SECONDS)
                for worker in [w for w in workers if w.has_ended(progress)]:
                    workers.remove(worker)
                    # One that started no case would fare no better a second time.
                    if worker.has_worked and set(progress.left()) - {w.case for w in workers}:
                        hire()
                progress.seconds = time.monotonic() - start
                if time.monotonic() - saved > _SAVE_SECONDS:
                    save(progress)
                    saved = time.monotonic()
        finally:
            for worker in workers:
                worker.kill()
            deadline = time.monotonic() + 5 * _GRACE_SECONDS
            for worker in workers:
                worker.wait(deadline)
                worker.read(progress)
                if worker.case or not progress.planned:
                    worker.blame(progress, "cut", "it was running when the part ended")
            progress.seconds, progress.ended = time.monotonic() - start, True
            save(progress)
    return progress
