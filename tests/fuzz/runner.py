"""Runs a range of random programs, shrinks those that fail, and sums up.

Each result goes to a journal that is named after the code, so a run that is stopped goes on where
it was, and starts afresh once the compiler or the fuzzer has changed.
"""

import argparse
import collections
import contextlib
import gc
import hashlib
import importlib.util
import json
import os
import tempfile
import time
import traceback
from pathlib import Path

import poison
import torch
import trials
from faults import FAULTS, planted
from shrinking import shrink
from support import ROOT
from verdicts import MismatchError
from workers import Crash, isolated

from einsmith.backends.cache import own_version

_SHRINKING_SECONDS = 60


def outcome(trial):
    """What a trial came to, as JSON. Two failures of one `kind` are taken to have one cause."""
    start, result = time.process_time(), {"backend": trial.backend}
    try:
        result |= trials.run(trial)
    except MismatchError as error:
        result |= {"kind": error.kind, "failure": str(error)}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
        result |= {"kind": kind, "failure": "".join(traceback.format_exception(error, limit=-4))}
    return result | {"seconds": round(time.process_time() - start, 3)}


def outcomes(trial_of, numbers, workers=1):
    for number, result in isolated(lambda n: outcome(trial_of(n)), numbers, workers):
        if isinstance(result, Crash):
            backend = trial_of(number).backend
            result = {"backend": backend, "kind": result.reason, "failure": result.reason}
        yield {"number": number} | result


def reproducer(trial, result, seconds=_SHRINKING_SECONDS):
    """The smallest trial that is found to fail alike, and how it fails."""
    deadline, failures = time.monotonic() + seconds, [result["failure"]]

    def fails(candidate):
        if time.monotonic() > deadline:
            return False
        # A fault that gives a wrong number in one program may crash a smaller one.
        (found,) = outcomes(lambda _: candidate, [0])
        is_alike = found.get("kind") == result["kind"]
        failures.extend([found["failure"]] if is_alike else [])
        return is_alike

    return f"{shrink(trial, fails)}\n{failures[-1]}"


@contextlib.contextmanager
def warmed_up():
    """Loads here what each worker would load again."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EINSMITH_CACHE_DIR"] = cache
        torch.set_num_threads(1)
        poison.poison_temporaries()
        trials.warm_up()
        gc.freeze()
        gc.set_threshold(100_000)
        yield


def summary(results, numbers):
    failed = sorted(result["number"] for result in results if "kind" in result)
    done = {result["number"] for result in results} - set(failed)
    longest = run = 0
    for number in numbers:
        run = run + 1 if number in done else 0
        longest = max(longest, run)
    totals = collections.defaultdict(collections.Counter)
    for result in results:
        counts = {key: result.get(key, 0) for key in ("checked", "unchecked", "seconds")}
        counts |= {"programs": 1, "failed": "kind" in result}
        counts["blind"] = counts["unchecked"] > 0 and counts["checked"] == 0
        counts["share"] = counts["unchecked"] / max(counts["checked"] + counts["unchecked"], 1)
        for name in (result["backend"], "all"):
            totals[name].update(counts)
    lines = [
        f"{'':10}programs failed  s each    elements  unchecked  in a mean program  whole programs"
    ]
    for name, total in sorted(totals.items(), key=lambda item: item[1]["programs"]):
        count, elements = total["programs"], total["checked"] + total["unchecked"]
        lines.append(
            f"{name:10}{count:8}{total['failed']:7}{total['seconds'] / count:8.2f}{elements:12}"
            f"{total['unchecked'] / max(elements, 1):11.1%}{total['share'] / count:19.1%}"
            f"{total['blind'] / count:16.1%}"
        )
    return "\n".join([*lines, f"{longest} passed in a row. Failed: {failed or 'none'}"])


def _journal(options):
    digest = hashlib.sha256(f"{own_version()} {options.backend} {options.gpu}".encode())
    for path in sorted([*ROOT.glob("tests/fuzz/*.py"), ROOT / "tests/conftest.py"]):
        digest.update(path.read_bytes())
    options.journals.mkdir(parents=True, exist_ok=True)
    return options.journals / f"{digest.hexdigest()[:16]}.jsonl"


def _numbers(text):
    """As in `0:1000`, `17` or `17,20:30`."""
    ranges = ([int(n) for n in part.split(":")] for part in text.split(","))
    return [n for ends in ranges for n in (range(*ends) if ends[1:] else ends)]


def first_failure(fault, trial_of, numbers, workers=1):
    """With `fault` planted. A program that fails without it too does not count."""
    numbers = iter(numbers)
    while True:
        with planted(fault), contextlib.closing(outcomes(trial_of, numbers, workers)) as results:
            failure = next((result for result in results if "kind" in result), None)
        if not failure or "kind" not in next(outcomes(trial_of, [failure["number"]])):
            return failure


def _plant(trial_of, options):
    chosen, found = options.plant or range(1, len(FAULTS) + 1), 0
    with warmed_up():
        for n in chosen:
            verdict = f"not found in {len(options.numbers)} programs"
            if failure := first_failure(FAULTS[n - 1], trial_of, options.numbers, options.workers):
                count, found = options.numbers.index(failure["number"]) + 1, found + 1
                verdict = f"found after {count}, on {failure['backend']}: {failure['kind']}"
            print(f"{n:2} {FAULTS[n - 1].name}: {verdict}", flush=True)
    print(f"{found} of {len(chosen)} found")
    return int(found < len(chosen))


def main():
    parser = argparse.ArgumentParser("python tests/fuzz", description=__doc__)
    parser.add_argument("numbers", type=_numbers, help=_numbers.__doc__)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--backend", choices=[*trials.BACKENDS, "cuda"], help="for all programs")
    parser.add_argument("--gpu", action="store_true", help="a GPU in the place of the emulator")
    parser.add_argument("--shrink", type=int, default=_SHRINKING_SECONDS, metavar="SECONDS")
    parser.add_argument("--show", action="store_true", help="print the programs, and run none")
    parser.add_argument(
        "--plant", type=int, nargs="*", metavar="FAULT", help="all, or those from 1 on"
    )
    parser.add_argument("--journals", type=Path, default=ROOT / ".venv" / "fuzz", metavar="FOLDER")
    options = parser.parse_args()

    def trial_of(number):
        return trials.trial_of(number, options.backend, "cuda" if options.gpu else "cuda-sim")

    if options.plant is not None:
        return _plant(trial_of, options)
    if options.show:
        print(*(f"# {number}\n{trial_of(number)}" for number in options.numbers), sep="\n\n")
        return 0
    if not importlib.util.find_spec("iree"):
        parser.error("the backends `mlir` and `vulkan` need the extra `mlir`: run `make mlir`")
    path, wanted = _journal(options), set(options.numbers)
    lines = path.read_text().splitlines() if path.exists() else []
    results = {r["number"]: r for r in map(json.loads, lines) if r["number"] in wanted}
    results = {number: result for number, result in results.items() if "kind" not in result}
    left = [number for number in options.numbers if number not in results]
    with (
        warmed_up(),
        path.open("a", buffering=1) as journal,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for result in outcomes(trial_of, left, options.workers):
            results[number := result["number"]] = result
            print(json.dumps(result), file=journal)
            if "kind" in result:
                text = reproducer(trial_of(number), result, options.shrink)
                print(f"\n# {number} fails with {result['kind']}\n{text}", flush=True)
            if len(results) % 500 == 0:
                print(f"{len(results)} of {len(wanted)}", flush=True)
    print(summary(results.values(), options.numbers))
    return int(len(results) < len(wanted) or any("kind" in r for r in results.values()))
