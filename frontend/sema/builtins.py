"""The names that the language provides."""

import math

from einsmith.dsl.syntax import REDUCERS
from einsmith.frontend.ir import dtypes, semantics

CONSTANTS: dict[str, float | bool | None] = {
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
    "true": True,
    "false": False,
    "none": None,
}

RANDOM_FUNCTIONS = ("uniform", "normal", "random_bits")

ARITY: dict[str, int | None] = {
    **{f.name: f.arity for f in semantics.FUNCTIONS.values() if not f.derivative_of},
    **dict.fromkeys(("rsqrt", "sign", "isnan", "isinf", "isfinite", "stop_gradient"), 1),
    **dict.fromkeys(("real", "imag", "conj", "angle"), 1),
    "complex": 2,
    "popcount": 1,
    "bitcast": 2,
    **dict.fromkeys(("has", "size", "rank", "inverse", "range", "type"), 1),
    **dict.fromkeys(dtypes.BY_NAME, 1),
    **dict.fromkeys(("maximum", "minimum", "ravel", "unravel"), 2),
    **dict.fromkeys(("bounded", "among"), 2),
    **dict.fromkeys(("where", "permuted"), 3),
    **dict.fromkeys(RANDOM_FUNCTIONS),
}
"""How many arguments each built-in function takes; None for one or more."""

RESERVED = frozenset(
    (
        *("exp", "expm1", "log", "log1p", "logaddexp", "sqrt", "rsqrt", "sin", "cos", "tanh"),
        *("sigmoid", "erf", "lgamma", "abs", "sign", "floor", "ceil", "round", "isnan"),
        *("maximum", "minimum", "where", "stop_gradient", "has", "size", "rank", "inverse"),
        *("range", "ravel", "unravel", "uniform", "normal", "random_bits", "permuted"),
        *("f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"),
        "bool",
    )
)
"""The built-in functions of the first release, which no definition hides. Never add to these:
any other yields to a file's own definition of its name, so that a new one breaks no program."""

FUNCTION_NAMES = frozenset(ARITY) | REDUCERS
VALUE_NAMES = frozenset(CONSTANTS) | frozenset(dtypes.BY_NAME)
ATTRIBUTE_KINDS = ("int", "ints", "float", "number", "bool", "str", "type")
