"""Random programs on every backend, under random schedules, with their arrays against guard pages."""

import random
import re

import hypothesis
import ml_dtypes
import numpy as np
from conftest import scramble
from guards import guarded
from hypothesis import strategies as st
from programs import Program
from pytest import MonkeyPatch, mark
from support import afresh, fenced, normal, op

import einsmith as es
from einsmith.backends.cpu import codegen, jit
from einsmith.backends.cpu.host import host

PROGRAMS_IN_A_BATCH = 10
TYPES = [np.float64] * 5 + [np.float32] * 3 + [np.float16, ml_dtypes.bfloat16]


def several(results):
    return results if isinstance(results, tuple) else (results,)


def wide(array):
    return array.astype(np.float64) if array.dtype.kind not in "iub" else array


def dot(left, right):
    return sum(np.vdot(a, b) for a, b in zip(left, right) if a is not None)


def distance(left, right):
    return max(abs(wide(a) - b).max(initial=0) for a, b in zip(left, right))


class Expected:
    """The reference backend's results, and how far from them rounding can take a right one."""

    def __init__(self, f, inputs, attributes):
        self.f, self.inputs, self.attributes = f.on("reference"), inputs, attributes
        y, pull = self.f.vjp(*inputs, **attributes)
        self.outputs = several(y)
        self.seeds = [
            None if y.dtype.kind in "iu" else normal(*y.shape, dtype=y.dtype) for y in self.outputs
        ]
        self.gradients = pull(*self.seeds)
        self.rounding, self.noise = 1e-9, 0
        if inputs[0].dtype != np.float64:
            exact, eps = self.in_f64(1), float(ml_dtypes.finfo(inputs[0].dtype).eps)
            self.rounding = 16 * eps
            self.noise = 8 * distance([*self.outputs, *self.gradients.values()], exact)
        if inputs[0].dtype == np.float32:
            # The reference can round luckily where one rounding matters, as in sin(2710).
            self.noise = max(self.noise, distance(self.in_f64(1 + eps), exact))

    def in_f64(self, factor):
        inputs = (x if x.dtype.kind in "iu" else np.asarray(wide(x) * factor) for x in self.inputs)
        y, pull = self.f.vjp(*inputs, **self.attributes)
        return [*several(y), *pull(*self.seeds).values()]

    def check(self, found, expected, times=1):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if found.dtype.kind in "iu":
            np.testing.assert_array_equal(found, expected)
            return
        room = self.noise + self.rounding * max(1, abs(wide(expected)).max(initial=0))
        np.testing.assert_allclose(
            wide(found), times * wide(expected), 0, times * room, equal_nan=False
        )


def check_backend(f, expected, at_end, has_ties):
    inputs = [fenced(x, at_end) for x in expected.inputs]
    y, pull = f.vjp(*inputs, **expected.attributes)
    for pair in zip(several(y), expected.outputs, strict=True):
        expected.check(*pair)
    seeds = [seed if seed is None else fenced(seed, at_end) for seed in expected.seeds]
    totals = {
        name: fenced(np.full_like(g, np.nan), at_end) for name, g in expected.gradients.items()
    }
    for request, times in (("write", 1), ("add", 2)):
        pull(*seeds, out=totals, req=request)
        # Short floats often round to a tie, and the gradient of a maximum then goes either way.
        if inputs[0].itemsize > 2 or not has_ties:
            for name, gradient in expected.gradients.items():
                expected.check(totals[name], gradient, times)


def check_derivatives(expected, has_forward_mode):
    f, inputs, attributes = expected.f, expected.inputs, expected.attributes
    steps = [normal(*x.shape, seed=9) if x.dtype.kind == "f" else None for x in inputs]
    slope = dot([step for step in steps if step is not None], expected.gradients.values())
    if has_forward_mode:
        tangents = several(f.jvp(inputs, steps, **attributes)[1])
        np.testing.assert_allclose(dot(expected.seeds, tangents), slope, 1e-8, 1e-8)

    def moved(size):
        there = [x if step is None else x + size * step for x, step in zip(inputs, steps)]
        return dot(expected.seeds, several(f(*there, **attributes)))

    # One step may cross a kink, and another lose too many digits.
    differences = ((moved(size) - moved(-size)) / (2 * size) for size in (1e-6, 1e-8, 1e-4))
    assert any(abs(found - slope) <= 1e-5 * (1 + abs(slope)) for found in differences)


def unoptimized(text):
    """The emulator's speed is no matter, but a GPU's optimiser would exploit undefined behaviour
    in the same text, so one program in four is still optimised.

    At level 0, LLVM folds the load of an `f64` into a 16-byte blend, which can hit a guard page."""
    return codegen.new_target_machine(host(), 1).emit_object(codegen.parsed(text, host())), False


def check_results(program, seed, gpu):
    rng, f = np.random.default_rng(seed), op(program.source)
    dtype, at_end = TYPES[rng.integers(len(TYPES))], bool(rng.integers(4))
    has_ties = any(word in program.source for word in ("max", "min", "abs"))
    # A size that has had three values is a run-time argument.
    calls = [program.arguments(seed, dtype, grown) for grown in (0, 1, 3)]
    inputs, attributes = calls[0]
    if dtype is np.float64:
        # Finite differences say nothing at a tie, which repeated elements make.
        distinct = [x + normal(*x.shape, seed=3) if x.dtype.kind == "f" else x for x in inputs]
        check_derivatives(
            Expected(f, list(map(np.asarray, distinct)), attributes),
            "= damp(" not in program.source,
        )
    for backend, generic in zip(("cpu", gpu), rng.permutation(2).tolist()):
        with guarded(at_end), MonkeyPatch.context() as patch:
            if rng.integers(4):
                scramble(patch, seed)
            if backend == "cuda-sim" and seed % 4:
                patch.setattr(jit, "object_code", unoptimized)
            compiled = afresh(f, backend)
            for earlier, settings in calls[:2] * generic:
                compiled._dispatcher.plan(tuple(earlier), settings)
            hypothesis.note(f"{backend}, {np.dtype(dtype)}, generic: {generic}")
            check_backend(compiled, Expected(f, *calls[2 * generic]), at_end, has_ties)


def outputs_or_error(f, inputs, attributes):
    try:
        return several(f(*inputs, **attributes))
    except es.BoundsError:
        return None


def check_bounds(program, seed, gpu):
    """Without some `??`, a program raises on every backend, or else needed none of those."""
    rng = random.Random(seed)
    source = re.sub(r" \?\? 0(\.5)?\)", lambda m: rng.choice([")", m[0], m[0]]), program.source)
    inputs, attributes = program.arguments(seed)
    strict = op(source)
    found = outputs_or_error(strict.on("reference"), inputs, attributes)
    expected = found and several(op(program.source).on("reference")(*inputs, **attributes))
    with guarded(at_end=True), MonkeyPatch.context() as patch:
        scramble(patch, seed)
        backend = rng.choice(["cpu", "cpu", gpu])
        hypothesis.note(f"{backend}, without some defaults:\n{source}")
        compiled = outputs_or_error(
            afresh(strict, backend), [fenced(x, True) for x in inputs], attributes
        )
    assert (compiled is None) == (found is None)
    for results in (found, compiled) if found else ():
        for y, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(
                y, wanted, 0, 1e-9 * max(1, abs(wide(wanted)).max(initial=0))
            )


@mark.parametrize("check", [check_results, check_bounds])
def test_random_programs(check, fuzz_batch, gpu):
    @hypothesis.seed(fuzz_batch)
    @hypothesis.settings(
        max_examples=PROGRAMS_IN_A_BATCH,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.integers(0, 2**32))
    def run(number):
        rng = random.Random(f"{fuzz_batch} {number}")
        program, seed = Program(rng), rng.randrange(2**32)
        hypothesis.note(f"{program.source}\n{program.sizes}, seed {seed}")
        check(program, seed, gpu)

    run()
