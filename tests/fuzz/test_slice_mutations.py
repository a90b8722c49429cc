"""Damaged calls on slices give a result or an `es.Error`, and never anything else."""

import random
import re

import pytest
from support import integers, normal
from test_mutations import attempt, mutated

import einsmith as es

MUTANTS_IN_A_BATCH = 30
CALLEES = """
op unit(x: T[*B, N]) -> (y, length) {
    length[*b] = sqrt(sum(x[*b, i] ** 2))
    y[*b, i] = x[*b, i] / length[*b]
}
op add(a: T[~S], b: T[~S]; scale = 1.0) -> y { y[*s] = a[*s] + scale * b[*s] }
op running(x: T[N]) -> y { scan i < N { y[i] = (y[i - 1] ?? 0) / 2 + x[i] } }
op spread(x: T[N], ids: I[N]) -> y: T[N] { y[ids[i]] += x[i] }
op damp(x: T[*S]) -> y { y[*s] = tanh(x[*s]) }
grad damp { d.x[*s] = d.y[*s] / 2 }
"""
BODIES = [
    "(y[t, b, :], m[t, b]) = unit(x[t, b, :])",
    "y[*a, :] = add(x[*a, :], b = damp(h0[0, ...]), scale = 2)",
    "y[t < L, ...] = damp(x[t - 1, ...] ?? x[ids[t, 0], :, :] ?? 0)",
    "scan t < L {\n(y[t, ...], m[t, :]) = unit(add(x[t, ...], y[t - 1, ...] ?? h0))\n}",
    "let y: T[L, B, N]\nscan t < L {\ny[t, b, :] = spread(running(y[t - 1, b, :] ?? 1), ids[t, :])\n}",
    "scan t < L reversed {\ng[t, ...] = damp(y[t + 1, ...] ?? h0)\ny[t, b, n] = g[t, b, n] * x[t, b, n]\n}",
    "scan t < L {\nscan b < B {\ny[t, b, :] = damp(y[t, b - 1, :] ?? y[t - 1, b, :] ?? h0[b, :])\n}\n}",
    "scan t < L {\ny[t] = add(y[t - 1] ?? x[0, 0, 0], damp(t * h0[0, 0]))\n}",
]
SUBSCRIPT = re.compile(r"(?<=[\[,]) ?[^\[\](),=]+(?=[\],])")
READ = re.compile(r"\w+\[[^\[\]]*\]")


def with_other_slices(body, rng):
    """A change to one subscript or one read, which the parser nearly always accepts."""
    if rng.random() < 0.3:
        found = rng.choice(list(READ.finditer(body)))
        other = rng.choice([*READ.findall(body), "y", "h0", "ids", "0", "none", "L"])
        new = rng.choice([other, f"{found[0]} ?? {other}", f"damp({found[0]})"])
    else:
        found = rng.choice(list(SUBSCRIPT.finditer(body)))
        other = rng.choice([":", ":", "...", "...", "t", "b", "*a", "0", "t - 1", "k < 0", "*()"])
        new = rng.choice([other, other, f"{found[0]}, {other}", f"{other}, {found[0]}"])
    return body[: found.start()] + new + body[found.end() :]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_mutants(fuzz_batch):
    for number in range(fuzz_batch * MUTANTS_IN_A_BATCH, (fuzz_batch + 1) * MUTANTS_IN_A_BATCH):
        rng = random.Random(number)
        body = with_other_slices(rng.choice(BODIES), rng) if number % 3 else rng.choice(BODIES)
        body = mutated(body, rng) if number % 3 != 1 else body
        source = f"{CALLEES}op f(x: T[L, B, N], h0: T[B, N], ids: I[L, N]) -> y {{\n{body}\n}}"
        steps, batch, n = (rng.choice([0, 1, 2, 2, 3, 3]) for _ in range(3))
        inputs = [normal(steps, batch, n), normal(batch, n), integers(2, steps, n)]
        try:
            attempt(source, "f", inputs, {}, "reference" if number % 30 else "cpu")
        except es.Error as error:
            assert "-->" in str(error), f"mutant {number}:\n{source}"
        except Exception as error:
            error.add_note(f"mutant {number}:\n{source}")
            raise
