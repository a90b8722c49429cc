from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.passes.early_exits import simplify_early_exits

HALVING = """
scan t < 100 {
    x[t] = (x[t - 1] ?? a) / 2
    stop if x[t] < 0.1
}
y = x[99]
"""


def test_the_last_step_is_captured_and_the_masks_go():
    before = program("(a: f32[]) -> y", HALVING)
    after = simplify_early_exits(before)
    assert_body(
        after,
        """
        scan t < 100 {
            x[t < 100]: f32 = select(t >= 1, x[t - 1], a[]) / 2
            stop at last: i64[]
            last[] min= t for t < 100 if (x[t] < 0.100000001) | (t >= 99)
            let x.last: f32[]
            x.last[] max= x[t] for t < 100 if t == last[]
        }
        x.1[]: f32 = x.last[]
        y[]: f32 = x.1[]
        """,
    )
    assert_equivalent(before, after, a=9)


def test_examples_that_stop_apart_keep_their_masks():
    callee = f"op halve(a: f32[]) -> y {{ {HALVING} }}"
    before = program("(a: f32[3]) -> y", "y[b] = halve(a[b])", callee)
    after = simplify_early_exits(before)
    assert "select(t <= last[b], " in format_program(after)
    assert_equivalent(before, after, a=[9, 0, 500])


def test_a_replay_needs_no_mask():
    primal = program("(a: f32[]) -> y", HALVING)
    before = reverse(primal, primal.inputs, primal.body[0].span)
    after = simplify_early_exits(before)
    assert "<= last" in format_program(before)
    assert "<= last" not in format_program(after)
    assert_equivalent(before, after, a=9)
