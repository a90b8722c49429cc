import pytest
from ir_support import assert_body, program

from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import Param
from einsmith.frontend.transforms.flattening import Flattener


def flattener():
    return Flattener(Param("n", I64, 64, (2, 1024)))


def test_shapes_flatten_to_one_program():
    flatten = flattener().flatten
    body = "s = 2 * r\n y[{0}] = w[{0}] - s * {1}"
    flat = flatten(program("(w: f64[3, 1, 4], r: f64[]) -> y", body.format("i, j, k", 0.5)), {})
    assert_body(flat, "s[]: f64 = 2 * r[]\ny[i < n]: f64 = w[i] - (s[] * 0.5)")
    line = "(w: f64[7], r: f64[]) -> y"
    assert flatten(program(line, body.format("i", 0.5)), {}) is flat
    assert flatten(program(line, body.format("i", 0.5 + 1e-14)), {}) is not flat


@pytest.mark.parametrize(
    "body",
    [
        "y[i, j] = x[j, i]",
        "y[i, j] = x[i, j] + i",
        "y[i, j] = x[i, j] + x[0, 0]",
        "y[i, j] = x[i, j] + sum(x[i, k])",
        "y[i, j] = x[i, j] + (x[i - 1, j] ?? 0)",
        "s = x[0, 0]\n y[i, j] = x[i, j] + s",
        "y[i] = x[i, i]",
    ],
)
def test_what_is_not_element_wise(body):
    assert flattener().flatten(program("(x: f32[4, 4]) -> y", body), {}) is None
