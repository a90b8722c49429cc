"""The ways to cut a pass among devices, and the choice among them for given shardings.

A factor is one of the op's partitioning rules, restated for the operands and results of a pass.
For `y[m, n] = sum(a[m, k] * b[k, n])` and its backward pass:

          a     b     y        |  a     b     d_y   d_a      d_b
    m:    0     None  0        |  0     None  0     0        partial
    k:    1     0     partial  |  1     0     None  1        0

The right half follows from the left by the convention in `frontend.transforms.sharding`, so both
passes are always cut in the same ways.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from einsmith._dispatch.partitioning import Rule, rules
from einsmith.frontend.transforms.sharding import Placement
from einsmith.jax import _shapes
from einsmith.jax._passes import Call, Pass, Shape, Shapes, is_float

_Way = TypeVar("_Way", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Factor:
    rule: Rule
    extent: int
    operands: tuple[int | None, ...]
    results: tuple[Placement, ...]


def factors(pass_: Pass, shapes: Shapes) -> list[Factor]:
    """They leave out the workspace and the tangents."""
    return [_factor(pass_, rule, shapes) for rule in _rules(pass_.call, shapes)]


@functools.lru_cache(maxsize=256)
def _rules(call: Call, shapes: Shapes) -> list[Rule]:
    return rules(call.op.definition, *call.op.binder.bind((), call.arguments(shapes)))


def _factor(pass_: Pass, rule: Rule, shapes: Shapes) -> Factor:
    outputs, absent = list(rule.outputs.values()), dict(pass_.absent)
    operands = [axis for name, axis in rule.inputs.items() if name not in absent]
    for position in (*pass_.outputs, *pass_.cotangents):
        operands.append(axis if isinstance(axis := outputs[position], int) else None)
    results: list[Placement] = outputs
    if pass_.kind == "backward":
        results = [
            "partial"
            if rule.inputs[name] is None and name not in rule.unread
            else rule.inputs[name]
            for name in pass_.wanted
        ]
    elif pass_.kind == "tangent":
        types = _shapes.outputs(pass_.call, shapes)
        results = [axis for axis, output in zip(outputs, types) if is_float(output)]
    name, cut = rule.cut
    return Factor(rule, shapes[pass_.call.names.index(name)][cut], tuple(operands), tuple(results))


def choose(
    candidates: Sequence[Factor],
    tensors: Sequence[Any],
    way: Callable[[int, int], _Way | None],
    fit: Callable[[Mapping[Factor, _Way]], bool],
) -> dict[Factor, _Way]:
    """How to cut each factor, so that as many elements as possible stay where they are.

    `tensors` are the operands, and then the results if their shardings are known. `way(n, axis)`
    says how an axis of the `n`th is now spread over the devices, or is None if it is not cut.
    `fit` says whether some cuts can be made together.
    """
    votes: dict[tuple[Factor, _Way], int] = {}
    for factor in candidates:
        for n, (tensor, axis) in enumerate(zip(tensors, (*factor.operands, *factor.results))):
            if isinstance(axis, int) and (found := way(n, axis)) is not None:
                votes[factor, found] = votes.get((factor, found), 0) + math.prod(tensor.shape)
    chosen: dict[Factor, _Way] = {}
    for factor, found in sorted(votes, key=lambda pair: -votes[pair]):
        if factor not in chosen and fit({**chosen, factor: found}):
            chosen[factor] = found
    return chosen


def shard(pass_: Pass, shapes: Shapes, tiles: Mapping[Factor, int]) -> Pass:
    """What one device runs, where each factor is cut into that many tiles."""
    if not tiles:
        return replace(pass_, devices=1)
    cuts = tuple(sorted(factor.rule.cut for factor in tiles))
    call = pass_.call.derive("shard", tuple(zip(pass_.call.names, shapes)), cuts)
    absent = tuple((name, tile(name, shape, tiles)) for name, shape in pass_.absent)
    # To a device's program a partial output is its own share, but the operand is the total.
    placements = [list(factor.rule.outputs.values()) for factor in tiles]
    outputs = tuple(n for n in pass_.outputs if all(own[n] != "partial" for own in placements))
    return replace(pass_, call=call, absent=absent, outputs=outputs, devices=1, cuts=())


def tile(name: str, shape: Shape, tiles: Mapping[Factor, int]) -> Shape:
    """The shape of one device's part of an input."""
    counts = {factor.rule.inputs[name]: count for factor, count in tiles.items()}
    return tuple(
        size // counts[axis] if axis in counts else size for axis, size in enumerate(shape)
    )


def dropped(pass_: Pass, own: Pass, operands: int) -> list[int]:
    """The numbers of the operands that `own`, a device's part of the pass, does not take."""
    outputs = pass_.operands(range(operands)).outputs
    return [n for position, n in outputs.items() if position not in own.outputs]


def unread(pass_: Pass, chosen: Mapping[Factor, Any]) -> list[int]:
    """The operands of which `shard` takes any part, as only their global shapes matter."""
    names = next(iter(chosen)).rule.unread if chosen else ()
    given = [name for name in pass_.call.names if name not in dict(pass_.absent)]
    return [n for n, name in enumerate(given) if name in names]
