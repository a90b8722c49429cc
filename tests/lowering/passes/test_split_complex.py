from ir_support import assert_body, program

from einsmith.frontend.ir.job import Job
from einsmith.lowering import pipeline
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.passes.split_complex import split_complex, with_parts
from einsmith.lowering.schedule.printer import format_schedule
from einsmith.lowering.target import Cpu

TARGET = Cpu(64, 32, 1 << 15, 1 << 20, 1 << 25, 2, False)


def split(signature, body):
    given = pipeline.run(pipeline.NORMALIZE, program(signature, body))
    return split_complex(given, with_parts(Job(given)))


def test_a_real_program_is_left_as_it_is():
    given = program("(x: f32[8]) -> y", "y[i] = real(x[i]) * 2")
    assert split_complex(given, with_parts(Job(given))) is given


def test_each_statement_becomes_two():
    assert_body(
        split("(a: c64[8], b: c64[8]) -> y", "y[i] = a[i] * b[i]"),
        """
        y.re[i < 8]: f32 = (a.re[i] * b.re[i]) - (a.im[i] * b.im[i])
        y.im[i < 8]: f32 = (a.re[i] * b.im[i]) + (a.im[i] * b.re[i])
        """,
    )


def test_a_matrix_product_becomes_real_ones_and_a_real_operand_halves_them():
    body = "y[m, n] = sum(a[m, k] * b[k, n])"
    assert_body(
        split("(a: f32[4, 16], b: c64[16, 8]) -> y", body),
        """
        y.re'[m < 4, n < 8]: f32 = sum[k < 16](a[m, k] * b.re[k, n])
        y.re[m < 4, n < 8]: f32 = y.re'[m, n]
        y.im'[m < 4, n < 8]: f32 = sum[k.1 < 16](a[m, k.1] * b.im[k.1, n])
        y.im[m < 4, n < 8]: f32 = y.im'[m, n]
        """,
    )
    job = Job(program("(a: c64[64, 64], b: c64[64, 64]) -> y", body))
    assert format_schedule(pipeline.schedule_of(job, TARGET)).count("register tile") == 4


def test_a_recurrence_keeps_its_state_apart_from_the_output():
    assert_body(
        split("(x: c64[8]) -> h", "scan t < 8 { h[t] = conj(h[t - 1] ?? 0) + x[t] }"),
        """
        scan t < 8 {
            h.state.re[t < 8]: f32 = h.state.re[t - 1] + x.re[t]
            h.state.im[t < 8]: f32 = neg(h.state.im[t - 1]) + x.im[t]
            h.re[t < 8]: f32 = h.state.re[t]
            h.im[t < 8]: f32 = h.state.im[t]
        }
        """,
    )


def test_one_vector_loop_writes_both_parts_of_an_output():
    module = pipeline.lower(Job(program("(z: c64[1048576]) -> y", "y[i] = conj(z[i])")), TARGET)
    assert [(b.name, b.size.value) for b in module.arguments] == [("z", 2**21), ("y", 2**21)]
    (kernel,) = module.kernels
    bodies = (s.body for s in traverse.statements(kernel.body) if isinstance(s, loops.For))
    (stores,) = filter(None, ([s for s in body if isinstance(s, loops.Store)] for body in bodies))
    assert {(s.offset % 2).value for s in stores} == {0, 1}
    assert all(loops.lane_of(s.offset).width == 16 for s in stores)
