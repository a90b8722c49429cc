"""A plugin that makes pytest a worker for the tests that use a GPU.

A fault in a kernel leaves its context unusable, so that every later test in the process would fail.
A worker therefore waits for the GPU after each test, and leaves if that reports an error.
"""

import collections
import contextlib
import ctypes
import os
import zlib
from collections.abc import Sequence

import pytest

from gpu_bundle.journal import Journal, Outcome

_FIRST_CASES = 4
_DETAIL_CHARACTERS = 6000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", choices=["first", "rest"], help="run only a share of the cases")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker())


def ordered(items: Sequence[pytest.Item], share: str | None) -> list[pytest.Item]:
    """Tests that have never run without a GPU, then the CUDA backend's, then one case of each other
    test, then a second, and so on. The first share ends after `_FIRST_CASES` such rounds."""
    seen, ranks = collections.Counter(), {}
    # The shuffle keeps the first cases from all having the same type or backend.
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        test = item.nodeid.partition("[")[0]
        if item.get_closest_marker("gpu"):
            ranks[item] = -2
        elif {"on", "gpu"} & set(item.fixturenames):
            ranks[item] = -1 if "backends/cuda/" in test else seen[test]
            seen[test] += 1
    unwanted = {"first": lambda r: r >= _FIRST_CASES, "rest": lambda r: r < _FIRST_CASES}
    wanted = (item for item, rank in ranks.items() if not (share and unwanted[share](rank)))
    return sorted(wanted, key=ranks.get)


def _context_error() -> str | None:
    """It waits for the first GPU. Where there is none, the tests themselves say so."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if driver.cuInit(0):
        return None
    context, text = ctypes.c_void_p(), ctypes.c_char_p()
    status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    status = status or driver.cuCtxPushCurrent_v2(context) or driver.cuCtxSynchronize()
    if not status:
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        return None
    driver.cuGetErrorString(status, ctypes.byref(text))
    return f"{(text.value or b'unknown error').decode()} ({status})"


def _outcome(name: str, reports: Sequence[pytest.TestReport | pytest.CollectReport]) -> Outcome:
    for report in reports:
        if report.failed:
            text = report.longreprtext
            errors = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
            with contextlib.suppress(AttributeError):
                errors = report.longrepr.reprcrash.message.splitlines()
            reason = " ".join(filter(None, errors[:3])) or text.strip().rpartition("\n")[2]
            return Outcome(name, "failed", reason, text[-_DETAIL_CHARACTERS:])
    for report in reports:
        if report.skipped:
            return Outcome(name, "skipped", getattr(report, "wasxfail", None) or report.longrepr[2])
    return Outcome(name, "passed")


class _Worker:
    def __init__(self) -> None:
        self._journal, self._reports = Journal(), []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._journal.finish(_outcome(report.nodeid, [report]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {i.nodeid: i for i in ordered(session.items, session.config.getoption("share"))}
        for name in self._journal.claimed(list(items)):
            self._reports.clear()
            # The next test is not known yet. This keeps only the fixtures of the whole session.
            session.ihook.pytest_runtest_protocol(item=items[name], nextitem=session)
            outcome = _outcome(name, self._reports)
            if error := _context_error():
                reason = f"it broke the CUDA context: {error}"
                self._journal.finish(Outcome(name, "failed", reason, outcome.detail))
                os._exit(0)
            self._journal.finish(outcome)
        return True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """The journal has the failures. Any other status tells of a fault in the worker itself."""
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK
