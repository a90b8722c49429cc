"""The backward pass of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einsmith._dispatch.destinations import Destinations, by_name
from einsmith._dispatch.outputs import Names
from einsmith._dispatch.plan import Plan
from einsmith.backends.cuda.arrays import AnyArray
from einsmith.dsl.diagnostics import ShapeError, count

_REQUESTS = ("write", "add", "null")


class Pull:
    """Takes a cotangent for each output, and gives the gradients by the names of the inputs.

    A cotangent that is None or left out is zero. `out` holds arrays to put gradients in, and `req`
    says for each input whether to "write" its gradient, "add" it to its `out`, or skip it ("null").
    """

    def __init__(
        self, plan: Plan, wrt: Names, inputs: Sequence[AnyArray], outputs: Sequence[AnyArray]
    ) -> None:
        self._plan, self._wrt, self._inputs, self._outputs = plan, wrt, inputs, outputs

    def __call__(
        self,
        *cotangents: Any,
        out: Mapping[str, Any] | None = None,
        req: Mapping[str, str] | str | None = None,
    ) -> dict[str, Any]:
        plan, wrt = self._plan, self._wrt
        seeds = self._cotangents(cotangents)
        given = [seed is not None for seed in seeds]
        arrays = (*self._inputs, *self._outputs, *(seed for seed in seeds if seed is not None))
        if wrt and out is None and req is None:
            kernel = plan.backward(wrt, wrt, given, [False] * len(wrt))
            gradients = kernel.allocate()
            kernel.launch((*arrays, *gradients))
            return dict(zip(wrt, gradients))
        requests = self._requests(req)
        wanted = tuple(name for name in wrt if requests[name] != "null")
        # An `out` for an input that has no gradient here is left alone, like one under "null".
        names = tuple(dict.fromkeys([*wrt, *(n for n in requests if requests[n] == "null")]))
        outs = dict(zip(names, by_name("`out`", out, names, plan.span)))
        if not wanted:
            return {}
        adds = [requests[name] == "add" for name in wanted]
        for name, add in zip(wanted, adds):
            if add and outs[name] is None:
                note = f'pass `out={{"{name}": array}}`'
                raise ShapeError(f"there is nothing to add `{name}`'s gradient to", note=note)
        targets = Destinations([outs[name] for name in wanted], wanted, arrays, plan)
        flags = [add and direct for add, direct in zip(adds, targets.direct)]
        gradients = targets.run(plan.backward(wrt, wanted, given, flags))
        return dict(zip(wanted, targets.deliver(gradients, adds)))

    def _cotangents(self, given: Sequence[Any]) -> list[AnyArray | None]:
        """One for each float output."""
        plan, names = self._plan, self._plan.output_names
        if len(given) == 1 and len(names) > 1 and isinstance(given[0], tuple | Mapping):
            given = by_name("the cotangents", given[0], names, plan.span)
        if len(given) > len(names):
            message = f"`{plan.definition.name}` has {count(len(names), 'output')}"
            raise ShapeError(f"{message}, but got {len(given)} cotangents", plan.span)
        padded = [*given, *[None] * (len(names) - len(given))]
        return [
            None if seed is None else plan.seed(f"the cotangent of `{name}`", seed, y.shape, t)
            for name, seed, y, t in zip(names, padded, self._outputs, plan.output_types)
            if t.is_float
        ]

    def _requests(self, req: Mapping[str, str] | str | None) -> dict[str, str]:
        plan = self._plan
        requests = dict.fromkeys(self._wrt, req if isinstance(req, str) else "write")
        if req is not None and not isinstance(req, str):
            by_name("`req`", req, plan.definition.inputs(plan.floats), plan.span)
            requests |= req
        for name, request in requests.items():
            if request not in _REQUESTS:
                choices = '"write", "add" or "null"'
                raise ShapeError(f"the request for `{name}` must be {choices}, not {request!r}")
            if request != "null" and name not in self._wrt:
                note = f"this pass has the gradients of {', '.join(self._wrt) or 'no input'}"
                raise ShapeError(f"there is no gradient of `{name}` to {request}", note=note)
        return requests
