"""The names that the language provides."""

import math

from einsmith.dsl.syntax import REDUCERS
from einsmith.frontend.ir import dtypes

CONSTANTS: dict[str, float | bool | None] = {
    "inf": math.inf,
    "nan": math.nan,
    "pi": math.pi,
    "true": True,
    "false": False,
    "none": None,
}

FLOAT_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos"),
    *("tanh", "sigmoid", "erf", "lgamma"),
)
RANDOM_FUNCTIONS = ("uniform", "normal", "random_bits")

ARITY: dict[str, int | None] = {
    **dict.fromkeys(FLOAT_FUNCTIONS, 1),
    **dict.fromkeys(("abs", "sign", "floor", "ceil", "round", "isnan", "stop_gradient"), 1),
    **dict.fromkeys(("has", "size", "rank", "inverse", "range", "type"), 1),
    **dict.fromkeys(dtypes.BY_NAME, 1),
    **dict.fromkeys(("maximum", "minimum", "logaddexp", "ravel", "unravel"), 2),
    **dict.fromkeys(("bounded", "among"), 2),
    **dict.fromkeys(("where", "permuted"), 3),
    **dict.fromkeys(RANDOM_FUNCTIONS),
}
"""How many arguments each built-in function takes; None for one or more."""

YIELDING = frozenset(("bounded", "among", "type"))
"""Built-ins that a file's own definitions hide. A new one must be here, or it breaks programs."""

FUNCTION_NAMES = frozenset(ARITY) | REDUCERS
VALUE_NAMES = frozenset(CONSTANTS) | frozenset(dtypes.BY_NAME)
ATTRIBUTE_KINDS = ("int", "ints", "float", "number", "bool", "str", "type")
