"""A few random programs, and tests of the fuzzer itself. `make fuzz` runs many more."""

import ast
import dataclasses
import math
import os
import signal

import numpy as np
import pytest
from support import ROOT

pytest.importorskip("torch")

import draws
import runner
import trials
from faults import FAULTS, planted
from oracle import Oracle
from samples import Arithmetic, data, exact, room
from shrinking import shrink
from spelling import written
from trees import Program, Signature, Tensor, apply, define, operator, read, reduce
from verdicts import MismatchError, Tally
from workers import Crash, isolated

PROGRAMS_IN_A_BATCH = 20
X = Tensor("x", "float", ("i",), "T")


@pytest.mark.parametrize("position", range(PROGRAMS_IN_A_BATCH))
def test_random_programs(fuzz_batch, position, gpu):
    number = fuzz_batch * PROGRAMS_IN_A_BATCH + position
    trial = trials.trial_of(number, gpu=gpu)
    if trial.backend in ("mlir", "vulkan"):
        pytest.skip("tests/backends/mlir runs those")
    try:
        trials.run(trial)
    except Exception as error:
        error.add_note(f"{trial}\n`python tests/fuzz {number}` shrinks it")
        raise


def test_the_oracle_and_the_generator_import_nothing_of_the_compiler():
    folder, seen, pending = ROOT / "tests" / "fuzz", set(), ["oracle", "programs", "verdicts"]
    while pending:
        seen.add(name := pending.pop())
        if (path := folder / f"{name}.py").exists():
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = [getattr(node, "module", alias.name) for alias in node.names]
                    pending += {name.partition(".")[0] for name in names} - seen
    assert "samples" in seen and not seen & {"einsmith", "support", "conftest"}


def test_threefry_gives_the_published_answer():
    """It is among the known answers of Random123, on the digits of pi."""
    key, counter = np.uint64(0x03707344_13198A2E), np.uint64(0x85A308D3_243F6A88)
    assert draws.threefry(key, counter) == 0x483DF7A0_C4923A9C


def oracle_of(value, x, axes=("i",)):
    """For `y = value`, in `f32`."""
    op = operator(Signature("f", (X,), ("y",)), [define(Tensor("y", "float", axes), value)])
    program = Program(op, "f32", {"I": len(x)}, {}, {"x": np.array(x, "f4")})
    return Oracle(program, Arithmetic(2.0**-23))


@pytest.mark.filterwarnings("ignore:invalid value")
class TestAllowance:
    def test_it_follows_the_conditioning_of_each_element(self):
        tight, loose = room(data(oracle_of(apply("sin", read(X)), [1, 6283]).outputs[0]))
        assert tight < 2e-5 and 1e-3 < loose < 1e-1

    def test_a_value_that_is_only_moved_has_none(self):
        (y,) = oracle_of(-read(X), [1, 0]).outputs
        Tally().compare("y", np.array([-1, -0.0], "f4"), y)
        for wrong in ([-1.0000001, -0.0], [-1, 0.0], [np.nan, -0.0]):
            with pytest.raises(MismatchError):
                Tally().compare("y", np.array(wrong, "f4"), y)

    def test_rounding_an_operand_keeps_the_sign_of_its_zero(self):
        arithmetic = Arithmetic(2.0**-23, np.dtype("f2"))
        y = arithmetic.multiply(exact([-0.0] * 9), exact([1] * 9), False, False)
        assert np.signbit(data(y)).all()

    def test_a_product_of_two_open_zeros_has_either_sign(self):
        (y,) = oracle_of((read(X) - 1) * (1 - read(X)), [1, 1]).outputs
        Tally().compare("y", np.array([0.0, -0.0], "f4"), y)

    def test_a_jump_within_rounding_is_counted_as_unchecked(self):
        (y,), tally = oracle_of(apply("floor", read(X) * 10), [0.3, 0.35]).outputs, Tally()
        tally.compare("y", np.array([77, 3], "f4"), y)
        assert tally == {"checked": 1, "unchecked": 1}

    @pytest.mark.parametrize(("term", "unchecked"), [(read(X), 0), (apply("sin", read(X)), 2)])
    def test_the_gradient_at_a_tie_is_checked_only_if_the_tie_is_exact(self, term, unchecked):
        oracle, tally = oracle_of(reduce("max", "i", term), [0, 1, 1], axes=()), Tally()
        (y,) = oracle.outputs
        (gradient,) = oracle.pull([y], [y.detach() * 0 + 1], [oracle.leaves["x"]])
        tally.compare("d_x", np.array([0, 1, 0], "f4"), gradient, is_derivative=True)
        assert tally["unchecked"] == unchecked

    @pytest.mark.parametrize(("cotangent", "unchecked"), [([1, -1], 2), ([1, 1], 0)])
    def test_only_cotangents_that_cancel_may_stop_a_nan(self, cotangent, unchecked):
        value = reduce("sum", ["i1"], read(X, "i1")) * math.nan
        oracle, tally = oracle_of(value, [1, 2]), Tally()
        (gradient,) = oracle.pull(oracle.outputs, [exact(cotangent)], [oracle.leaves["x"]])
        tally.compare("d_x", np.full(2, np.nan, "f4"), gradient, is_derivative=True)
        assert tally["unchecked"] == unchecked


@pytest.mark.parametrize("fault", FAULTS, ids=range(1, len(FAULTS) + 1))
def test_each_fault_still_has_its_place(fault):
    source = (ROOT / f"{fault.module.replace('.', '/')}.py").read_text("utf-8")
    assert source.count(fault.right) == 1


def test_a_planted_fault_is_found_and_shrunk():
    a, b = (Tensor(name, "float", ("i",)) for name in ("t0", "t1"))
    peak = apply("maximum", read(X), 0)
    body = [
        define(a, apply("exp", read(X)) * 2),
        define(b, apply("sin", read(a) + peak) * read(X) + peak),
    ]
    op = operator(Signature("f", (X,), ("t0", "t1")), body)
    program = Program(op, "f64", {"I": 9}, {}, {"x": np.arange(9.0) - 1})
    trial = trials.Trial(program, "reference", "add", {"x": "flipped"})
    assert trials.run(trial)["checked"] == 27
    with planted(FAULTS[4]):
        small = shrink(trial, lambda t: runner.outcome(t).get("kind") == "a wrong result")
    assert written(small.program)[0].splitlines()[1:-1] == ["    t1[i < I] = maximum(x[1], 0)"]
    assert dataclasses.astuple(small)[2:4] == ("vjp", {}) and small.program.sizes == {"I": 2}
    trials.run(small)


def test_a_crash_costs_only_its_own_item():
    def square(n):
        if n == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return n * n

    assert dict(isolated(square, range(4), 2)) == {0: 0, 1: 1, 2: Crash("Killed"), 3: 9}


def test_the_summary_counts_what_passed_in_a_row():
    results = [{"number": n, "backend": "cpu", "checked": 3, "unchecked": 1} for n in range(9)]
    results[2] = {"number": 2, "backend": "cpu", "kind": "Killed"}
    del results[7]
    *_, totals, last = runner.summary(results, range(9)).splitlines()
    assert last == "4 passed in a row. Failed: [2]" and "25.0%" in totals
