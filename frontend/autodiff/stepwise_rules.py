"""Gradient rules of the calls in a scan, which run at each step of the reversed scan.

Such a rule's statements have the scan's index among their axes. With `d.x = clip(d.y)` for `f`:

    scan t {                              scan t reversed {
        x[t] = y[t - 1]                       d_y[t] = g[t] + d_x[t + 1]
        y[t] = stop_gradient(f(x[t]))  ->     d.x[t] = clip(d_y[t])
    }                                         d_x[t] = d.x[t]
                                          }

A rule names copies of the call's inputs, which stand above its outputs in the same scan. So its
body goes after the cotangent of its first output, and before those of its inputs.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, MutableMapping
from dataclasses import replace

from einsmith.frontend.autodiff.rules import Instances, renamed
from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor
from einsmith.frontend.transforms.activity import differentiable_reads


def reached(
    rules: Mapping[Tensor, ir.GradientRule],
    stages: Mapping[Tensor, ir.Stage],
    seeded: Container[Tensor],
) -> dict[Tensor, ir.Stage]:
    """Those of a scan's `stages` that a cotangent reaches. `rules` are by output.

    The rules of the others must not run, as a rule need not give zero for a cotangent of zero.
    """
    found: set[Tensor] = set()
    pending = [tensor for tensor in stages if tensor in seeded]
    while pending:
        if (tensor := pending.pop()) in stages and tensor not in found:
            found.add(tensor)
            pending += differentiable_reads(*stages[tensor].expressions)
            if rule := rules.get(tensor):
                pending += (*rule.outputs, *(x for x, _ in rule.gradients))
    return {tensor: stage for tensor, stage in stages.items() if tensor in found}


def apply(
    rule: ir.GradientRule,
    instances: Instances,
    totals: MutableMapping[Tensor, ir.Define],
    following: MutableMapping[Tensor, list[ir.Statement]],
) -> list[ir.Statement]:
    """Put `rule` into a reversed scan, and give the statements that must run before that scan.

    `totals` defines the cotangent of each tensor of the scan, and `following` has the statements
    that come right after each of those.
    """
    names = instances.names(rule, [totals[y].tensor for y in rule.outputs])
    # A rule also has the assertions of whatever only it reads, which may stand outside the scan.
    before = [s for s in rule.body if isinstance(s, ir.Assert) and s.sources.isdisjoint(names)]
    following[rule.outputs[0]] += renamed([s for s in rule.body if s not in before], names)
    for tensor, gradient in rule.gradients:
        if total := totals.get(tensor):
            term = build.read(names[gradient], (axis.value for axis in total.axes))
            totals[tensor] = replace(total, value=total.value + term)
    return list(renamed(before, names))
