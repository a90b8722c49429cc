"""Matrix products, the LSTM and losses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einsmith._subscripts import Term, parse
from einsmith.onnx._node import Node, Rule
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import indices, literal, ranges, reduced

_ACTIVATIONS = {
    "relu": "maximum({0}, 0)",
    "sigmoid": "sigmoid({0})",
    "softplus": "logaddexp({0}, 0)",
    "softsign": "({0}) / (1 + abs({0}))",
    "tanh": "tanh({0})",
}
"""Those of an LSTM that take no parameters."""


def _matmul(node: Node) -> str:
    a, b, batch = node[0], node[1], node.i
    column, row = ([batch.pop()] if x.rank > 1 else [] for x in (b, a))
    product = f"{a.spread([*batch, *row, 'k'])} * {b.spread([*batch, 'k', *column])}"
    return f"sum[k < {a.shape[-1]}]({product})"


def _gemm(node: Node) -> str:
    *rows, column = node.i
    a = node[0].at([*rows[:-1], "k", *rows[-1:]] if node.get("transA") else [*rows, "k"])
    b = node[1].at([column, "k"] if node.get("transB") else ["k", column])
    alpha, beta = (
        "" if node.get(n) == 1 else f"{node.coefficient(n)} * " for n in ("alpha", "beta")
    )
    given = node.optional(2)
    bias = f" + {beta}{given.spread(node.i)}" if given and node.get("beta") else ""
    return f"{alpha}sum[k]({a} * {b}){bias}"


def parse_equation(node: Node) -> tuple[list[Term], Term, Mapping[str, Extent]]:
    shapes: list[Any] = [x.shape for x in node.inputs if x]
    return parse(node.get("equation"), shapes)


def _einsum(node: Node) -> str:
    operands = [value for value in node.inputs if value]
    terms, output, sizes = parse_equation(node)
    summed = {index: f"r{n}" for n, index in enumerate(sizes) if index not in output}
    names = summed | dict(zip(output, node.i)) | {"0": "0"}
    product = " * ".join(x.at([names[i] for i in term]) for x, term in zip(operands, terms))
    return reduced("sum", [f"{name} < {sizes[i]}" for i, name in summed.items()], product)


def _activations(node: Node, directions: int) -> list[str]:
    """The formulas for an LSTM's gates, for its candidate cell, and for its output."""
    default = [b"Sigmoid", b"Tanh", b"Tanh"] * directions
    names = [name.decode(errors="replace") for name in node.get("activations") or default]
    if len(names) != len(default) or not all(name.lower() in _ACTIVATIONS for name in names):
        raise node.refusal(f"activations = {names}")
    node.read |= {"activation_alpha", "activation_beta"}
    formulas = [_ACTIVATIONS[name.lower()] for name in names]
    pairs = zip(formulas[:3], formulas[-3:])
    return [f"({a})" if a == b else f"where(i1 == 0, {a}, {b})" for a, b in pairs]


def _lstm(node: Node) -> None:
    """The indices are step, direction, sample and unit. Gates 0 to 2 are input, output, forget."""
    x, w, r, bias, lengths, first_h, first_c, peepholes = map(node.optional, range(8))
    assert x and w and r
    node.get("hidden_size")
    backward = node.choice(
        "direction", {"forward": "false", "reverse": "true", "bidirectional": "i1 == 1"}
    )
    batch_first, (directions, _, units) = node.get("layout"), r.shape
    on_gate, on_candidate, on_output = _activations(node, int(directions))

    def swapped(items: Sequence[object]) -> list[object]:
        return [items[1], items[0], *items[2:]] if batch_first else list(items)

    steps, samples = x.shape[1::-1] if batch_first else x.shape[:2]
    length = f"bounded({lengths.at(['i2'])}, {steps + 1})" if lengths else str(steps)
    step = f"where({backward}, {length} - 1 - i0, i0)"
    drive = f"sum[k](({x.at(swapped([step, 'i2', 'k']))} ?? 0) * {w.at(['i1', 'i3', 'k'])})"
    if bias:
        drive += f" + {bias.at(['i1', 'i3'])} + {bias.at(['i1', f'i3 + {4 * units}'])}"
    outer, wide = (steps, directions, samples), 4 * units
    inflow = node.local("drive", (*outer, wide)).define(drive)
    h = node.local("h", (*outer, units))
    gate, c = (node.values.beside(h, hint) for hint in ("gate", "c"))

    def earlier(name: str, unit: str, time: str = "i0") -> str:
        first = first_h if name == h.name else first_c
        start = first.at(swapped(["i1", "i2", unit])) if first else "0"
        return f"({name}[{time} - 1, i1, i2, {unit}] ?? {start})"

    here, old = "i0, i1, i2, i3", earlier(c, "i3")

    def opened(n: int, cell: str) -> str:
        peep = f" + {peepholes.at(['i1', f'{n * units} + i3'])} * {cell}" if peepholes else ""
        return on_gate.format(f"{gate}[i0, i1, i2, {n * units} + i3]{peep}")

    fresh = on_candidate.format(f"{gate}[i0, i1, i2, {3 * units} + i3]")
    cell = f"{c}[{here}]"
    own = f"i0, i1 < {directions}, i2 < {samples}, i3 <"
    recurrent = f"sum[k < {units}]({earlier(h.name, 'k')} * {r.at(['i1', 'i3', 'k'])})"
    h.lines += [
        f"scan i0 < {steps} {{",
        f"    {gate}[{own} {wide}] = {inflow.name}[{here}] + {recurrent}",
        f"    {c}[{own} {units}] = {opened(2, old)} * {old} + {opened(0, old)} * {fresh}",
        f"    {h.name}[{own} {units}] = {opened(1, cell)} * {on_output.format(cell)}",
        "}",
    ]
    every = node.local("every", (*outer, units))
    every.define(f"where(i0 < {length}, {h.at([step, 'i1', 'i2', 'i3'])}, 0)")
    node.give(0, every.at(["i1", "i2", "i0", "i3"] if batch_first else indices(4)))
    for position, name in enumerate([h.name, c], 1):
        last = node.local("last", (1, directions, samples, units)).define(
            earlier(name, "i3", length)
        )
        node.give(position, last.at([0, *swapped(indices(3))]))


def _likelihood(node: Node) -> str:
    x, labels, ignored = node.x, node[1], node.get("ignore_index")
    own = indices(labels.rank)
    label = labels.at(own)
    counted = "true" if ignored is None else f"{label} != {literal(ignored)}"
    weight = given.at([label]) if (given := node.optional(2)) else "1"
    loss = f"where({counted}, -{x.at([own[0], label, *own[1:]])} * {weight}, 0)"
    total, weights = (
        reduced("sum", ranges(own, labels.shape), term)
        for term in (loss, f"where({counted}, {weight}, 0)")
    )
    return str(
        node.choice("reduction", {"none": loss, "sum": total, "mean": f"{total} / {weights}"})
    )


RULES: dict[str, Rule] = {
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LSTM": _lstm,
    "MatMul": _matmul,
    "NegativeLogLikelihoodLoss": _likelihood,
}
