"""Cuts a pass among the devices of an Explicit mesh, where types hold the operands' shardings.

While it is traced, a call chooses its cuts and moves its operands to fit them. Its other passes
inherit the cuts, which also give the shardings of the results. Lowering makes a `shard_map`:

    y = matmul(a: f32[M@rows, K@depth], b: f32[K@depth, N])
 -> y = shard_map(lambda a, b: psum(matmul.shard(a, b), "depth"))(a, b): f32[M@rows, N]

That comes last so that JAX never differentiates it, which it cannot do within another `shard_map`.
The workspace is those of all the devices, end to end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from einsmith.jax import _factors, _private, _shapes
from einsmith.jax._factors import Factor
from einsmith.jax._passes import MeshAxes, Pass, Shapes


def mesh_of(avals: Sequence[Any]) -> Any:
    """An operand that was made outside any mesh has an empty one."""
    return max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))


def resharded(array: Any, mesh: Any, spec: PartitionSpec) -> Any:
    """`spec` has an entry for each axis of `array`."""
    if mesh.explicit_axes and jax.typeof(array).sharding.spec != spec:
        return jax.reshard(array, NamedSharding(mesh, spec))
    return array


def cut(pass_: Pass, operands: Sequence[Any]) -> tuple[Pass, list[Any]]:
    """A pass of the kind "call" with the cuts that suit its operands, and those moved to fit."""
    avals = [jax.typeof(operand) for operand in operands]
    shapes = pass_.shapes(avals)

    def way(n: int, axis: int) -> MeshAxes | None:
        axes = avals[n].sharding.spec.partitions[axis]
        return axes if axes is None or isinstance(axes, tuple) else (axes,)

    def fit(cuts: Mapping[Factor, MeshAxes]) -> bool:
        used = [name for axes in cuts.values() for name in axes]
        return len(used) == len(set(used) - _private.vmapped_axes())

    is_sharded = any(any(aval.sharding.spec.partitions) for aval in avals)
    can_cut = is_sharded and not _shapes.is_symbolic(shapes)
    chosen = _factors.choose(_factors.factors(pass_, shapes) if can_cut else [], avals, way, fit)
    specs = [
        _spec(aval, {f.operands[n]: own for f, own in chosen.items()})
        for n, aval in enumerate(avals)
    ]
    cuts = tuple(sorted((factor.rule.cut, axes) for factor, axes in chosen.items()))
    mesh = mesh_of(avals)
    return replace(pass_, cuts=cuts), [resharded(x, mesh, s) for x, s in zip(operands, specs)]


def result_specs(pass_: Pass, shapes: Shapes, results: Sequence[Any]) -> list[PartitionSpec]:
    chosen = _chosen(pass_, shapes)
    specs = [
        _spec(result, {factor.results[n]: axes for factor, axes in chosen.items()})
        for n, result in enumerate(results[: len(results) - pass_.fills_workspace])
    ]
    if pass_.fills_workspace:
        specs.append(PartitionSpec(tuple(name for _, axes in pass_.cuts for name in axes) or None))
    return specs


def shard(pass_: Pass, shapes: Shapes, mesh: Any) -> tuple[Pass, Shapes, int]:
    """What one device runs, the shapes of its inputs, and the number of different shards."""
    chosen = _chosen(pass_, shapes)
    tiles = {f: math.prod(mesh.shape[name] for name in axes) for f, axes in chosen.items()}
    local = tuple(_factors.tile(*pair, tiles) for pair in zip(pass_.call.names, shapes))
    return _factors.shard(pass_, shapes, tiles), local, math.prod(tiles.values())


def mapped(
    pass_: Pass,
    operands: Sequence[Any],
    results: Sequence[Any],
    bind: Callable[[Pass, Sequence[Any], int], list[Any]],
) -> list[Any]:
    """Runs a pass that has cuts. `results` are their types, and `bind` runs a device's pass."""
    avals = [jax.typeof(operand) for operand in operands]
    mesh, shapes = mesh_of(avals), pass_.shapes(avals)
    chosen, (own, _, count) = _chosen(pass_, shapes), shard(pass_, shapes, mesh)
    room = results[-1].shape[0] // count if pass_.fills_workspace else 0
    unread, dropped = _factors.unread(pass_, chosen), _factors.dropped(pass_, own, len(operands))
    used = [n for n in range(len(operands)) if n not in dropped]

    def on_device(*shards: Any) -> list[Any]:
        # With zeros in place of an operand that is not read, nothing needs to gather it.
        given = [jnp.zeros_like(shards[n]) if n in unread else shards[n] for n in used]
        found = bind(own, given, room)
        for n in range(len(found) - pass_.fills_workspace):
            summed = [a for f, axes in chosen.items() if f.results[n] == "partial" for a in axes]
            # The sum of a packed integer is right in its lower half, which is all that is used.
            found[n] = jax.lax.psum(found[n], tuple(summed)) if summed else found[n]
        return found

    run = jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=tuple(aval.sharding.spec for aval in avals),
        out_specs=[result.sharding.spec for result in results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    return list(run(*operands))


def _chosen(pass_: Pass, shapes: Shapes) -> dict[Factor, MeshAxes]:
    cuts = dict(pass_.cuts)
    candidates = _factors.factors(pass_, shapes) if cuts else []
    return {factor: cuts[factor.rule.cut] for factor in candidates if factor.rule.cut in cuts}


def _spec(tensor: Any, cuts: Mapping[Any, MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(cuts.get(axis) for axis in range(len(tensor.shape))))
