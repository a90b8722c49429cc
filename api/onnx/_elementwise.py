"""Operators that work on each element, and broadcast."""

from __future__ import annotations

import functools
import re

from einsmith.onnx._node import Node, Rule
from einsmith.onnx._values import literal, quotient

# `{0}` is an element of the first input, and `{alpha}` an attribute.
_FORMULAS = {
    **{
        name: f"{name.lower()}({{0}})"
        for name in (
            *("Abs", "Ceil", "Erf", "Exp", "Expm1", "Floor", "IsNaN", "Log", "Log1p", "Round"),
            *("Sigmoid", "Sign", "Sqrt", "Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"),
            *("Asin", "Acos", "Atan", "Asinh", "Acosh", "Atanh"),
        )
    },
    "Add": "{0} + {1}",
    "And": "{0} and {1}",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseNot": "0 - {0} - 1",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "Celu": "where({0} > 0, {0}, {alpha} * expm1({0} / {alpha}))",
    "Elu": "where({0} > 0, {0}, {alpha} * expm1({0}))",
    "Equal": "{0} == {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "HardSigmoid": "maximum(minimum({alpha} * {0} + {beta}, 1), 0)",
    "HardSwish": "{0} * maximum(minimum({0} / 6 + 0.5, 1), 0)",
    "Identity": "{0}",
    "IsInf": "{0} == inf and {detect_positive} or {0} == -inf and {detect_negative}",
    "LeakyRelu": "where({0} > 0, {0}, {alpha} * {0})",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Mish": "{0} * tanh(logaddexp({0}, 0))",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "not {0}",
    "Or": "{0} or {1}",
    "PRelu": "where({0} > 0, {0}, {1} * {0})",
    "Reciprocal": "1 / {0}",
    "Relu": "maximum({0}, 0)",
    "Selu": "{gamma} * where({0} > 0, {0}, {alpha} * expm1({0}))",
    "Shrink": "where({0} < -{lambd}, {0} + {bias}, where({0} > {lambd}, {0} - {bias}, 0))",
    "Softplus": "logaddexp({0}, 0)",
    "Softsign": "{0} / (1 + abs({0}))",
    "Sub": "{0} - {1}",
    "Swish": "{0} * sigmoid({alpha} * {0})",
    "ThresholdedRelu": "where({0} > {alpha}, {0}, 0)",
    "Where": "where({0}, {1}, {2})",
    "Xor": "{0} != {1}",
}


def _elements(node: Node) -> list[str]:
    return [value.spread(node.i) if value else "" for value in node.inputs]


def _formula(text: str, node: Node) -> str:
    attributes = {name: node.coefficient(name) for name in re.findall(r"{([a-z_]+)}", text)}
    return text.format(*_elements(node), **attributes)


def _divide(node: Node) -> str:
    return _formula("{0} / {1}" if node.x.dtype.is_float else quotient("{0}", "{1}"), node)


def _power(node: Node) -> str:
    """An integer that meets a float would be rounded to `f32`, and lose digits or its parity."""
    base, exponent = (node[n].dtype.is_float for n in (0, 1))
    wide = "f64({0}) ** f64({1})"
    if base == exponent:
        return _formula("{0} ** {1}", node)
    if base:
        return _formula(wide, node)
    is_whole = "{1} == floor({1}) and 0 <= {1} < 64"
    return _formula(f"where({is_whole}, {{0}} ** i64({{1}}), i64({wide}))", node)


def _modulo(node: Node) -> str:
    like_c = "where({0} < 0, -(-{0} % abs({1})), {0} % abs({1}))"
    return _formula(like_c if node.get("fmod") else "{0} % {1}", node)


def _shift(node: Node) -> str:
    shifted = node.choice("direction", {"LEFT": "{0} << {1}", "RIGHT": "{0} >> {1}"})
    beyond = "where({0} < 0, -1, 0)" if ">>" in shifted and node.x.dtype.signed else "0"
    return _formula(f"where({{1}} >= 0 and {{1}} < {node.x.dtype.bits}, {shifted}, {beyond})", node)


def _fold(function: str, node: Node) -> str:
    return functools.reduce(lambda a, b: f"{function}({a}, {b})", _elements(node))


def _clip(node: Node) -> str:
    x, low, high, *_ = *_elements(node), "", ""
    if node.version < 11:
        low, high = literal(node.get("min")), literal(node.get("max"))
    raised = f"maximum({low}, {x})" if low else x
    return f"minimum({high}, {raised})" if high else raised


def _cast(node: Node) -> str:
    # The type is the output's, and the other attributes concern only 8-bit floats.
    node.read |= {"to", "saturate", "round_mode"}
    return node.x.at(node.i)


def _gelu(node: Node) -> object:
    approximate = node.choice("approximate", {"none": "none", "tanh": "tanh"})
    return node.y.call("gelu", node.x, approximate=approximate)


RULES: dict[str, Rule] = {
    **{name: functools.partial(_formula, text) for name, text in _FORMULAS.items()},
    "BitShift": _shift,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Div": _divide,
    "Gelu": _gelu,
    "Max": functools.partial(_fold, "maximum"),
    "Mean": lambda node: f"({' + '.join(_elements(node))}) / {len(node.inputs)}",
    "Min": functools.partial(_fold, "minimum"),
    "Mod": _modulo,
    "Pow": _power,
    "Sum": lambda node: " + ".join(_elements(node)),
}
