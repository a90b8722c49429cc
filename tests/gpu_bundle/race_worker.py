"""A worker that races each workload in a process of its own, so that a fault spoils only one row."""

import re
import subprocess
import sys

from gpu_bundle.journal import Journal, Outcome

FIRST = (
    *("softmax", "matmul_bf16", "causal_attention_bf16", "selective_scan", "layer_norm"),
    *("dense_gelu_bf16", "gaussian_sum", "matmul", "embedding", "ctc", "conv_bf16", "max_plus"),
)
"""One workload for each kind of kernel, and then more."""


def workloads(arguments: list[str]) -> list[str]:
    """The arguments are the names of workloads, or `--share=first`, or `--share=rest`."""
    first = [f"gpu_{name}" for name in FIRST]
    if arguments == ["--share=rest"]:
        from workloads import GPU

        return [name for name in GPU if name not in first]
    return first if arguments == ["--share=first"] else arguments


def raced(name: str) -> Outcome:
    command = [sys.executable, "benchmarks/race.py", "--gpu", name]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    rows = [re.split(r" ?\| ?", row)[1:-1] for row in re.findall(r"(?m)^\| .*", done.stdout)]
    if len(rows) == 2 and not done.returncode:
        (_, *times, ratio), (_, *cells, score) = rows
        shown = [f"{head} {cell}" for head, cell in zip(times, cells) if cell != "not run"]
        return Outcome(name, "passed", f"  {name}, in ms: {', '.join(shown)}. {ratio}: {score}")
    # A contestant's error comes first, and then the broken pipe that it causes.
    cause = re.search(
        rf"(?m)^([\w.]*(Error|Exception)\b|Fatal Python error|{name}:).*", done.stdout
    )
    reason = cause[0] if cause else f"exit status {done.returncode}"
    return Outcome(name, "failed", reason, done.stdout[:20_000])


if __name__ == "__main__":
    journal = Journal()
    for name in journal.claimed(workloads(sys.argv[1:])):
        journal.finish(raced(name))
