"""From stages of the IR back to the lines that a user wrote.

A stage keeps the span of its statement through every pass, but a statement that is inlined leaves
no stage. `Lines` finds those in the program as it was elaborated: a kernel also computes whatever
its stages read there, as far back as the tensors that still exist.

A gradient's stage has the span of the tensor whose cotangent it is. The code in it, though, is the
derivative of the statements that read that tensor, whose cotangents it reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from einsmith._debug.names import copied, is_library, statement_at, user_name
from einsmith.dsl.diagnostics import Source, Span
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.marks import calls_of, is_gradient
from einsmith.frontend.ir.nodes import Tensor
from einsmith.frontend.transforms.materialize import materialize


class Line(NamedTuple):
    source: Source
    number: int
    text: str
    """The whole statement."""
    is_derivative: bool


class Lines:
    def __init__(self, elaborated: ir.Program, final: ir.Program) -> None:
        """`final` is what the passes made of `elaborated`, or of one of its two halves."""
        # A reduction often stays a stage where the rest of its statement is inlined.
        body = materialize(elaborated.body)
        located = [(stage, bool(scans)) for stage, scans in ir.stages_in_scans(body)]
        self._stages = {stage.tensor: stage for stage, _ in located}
        self._in_scans = {stage.tensor for stage, in_scan in located if in_scan}
        self._by_span: defaultdict[Span, list[ir.Stage]] = defaultdict(list)
        for stage in self._stages.values():
            self._by_span[stage.span].append(stage)
        # A copy into an output stands at the signature, as does the gradient of an input.
        self._statements = {
            s.span for s in self._stages.values() if _is_written(s) and not copied(s)
        }
        # Those that a user wrote are shown for a kernel that does nothing else.
        inner = (s for s in self._stages.values() if s.tensor not in elaborated.outputs)
        self._copies = {s.span for s in inner if _is_written(s) and copied(s)}
        saved = {tensor.name for tensor in final.inputs}
        self._existing = {s.tensor for own in ir.stages(final.body) for s in self._origins(own)}
        self._existing |= {tensor for tensor in self._stages if tensor.name in saved}
        self._leaves: dict[Tensor, set[str]] = {}
        """For each stage, the names of the existing tensors that its inlined form reads."""
        for tensor, stage in self._stages.items():
            self._leaves[tensor] = set[str]().union(*map(self._inlined_reads, ir.sources(stage)))

    def _inlined_reads(self, tensor: Tensor) -> set[str]:
        is_inlined = tensor in self._leaves and tensor not in self._existing
        return self._leaves[tensor] if is_inlined else {user_name(tensor)}

    def _origins(self, stage: ir.Stage) -> list[ir.Stage]:
        """The elaborated stages that `stage` may come from: those at its span most like it."""
        found, name = self._by_span[stage.span], stage.tensor.name
        return (
            [own for own in found if own.tensor.name == name]
            or [own for own in found if user_name(own.tensor) == user_name(stage.tensor)]
            or [own for own in found if is_gradient(own) == is_gradient(stage)]
        )

    def of(self, statements: Iterable[ir.Statement]) -> list[Line]:
        """In the order of the source, with each callee's line after its call."""
        stages = list(ir.stages(statements))
        pending = [origin for stage in stages for origin in self._origins(stage)]
        computed = {stage.tensor: stage for stage in pending}
        touched = {user_name(t) for stage in stages for t in (stage.tensor, *ir.sources(stage))}
        while pending:
            for tensor in ir.sources(pending.pop()) - self._existing - computed.keys():
                # A statement may be split among kernels. This one has the part whose data it reads.
                leaves = self._leaves.get(tensor)
                if (stage := self._stages.get(tensor)) and (not leaves or leaves & touched):
                    computed[tensor] = stage
                    pending.append(stage)
        places = {place for stage in computed.values() for place in self._places(stage)}
        places = (
            {place for place in places if place[0] in self._statements}
            or {(stage.span, False) for stage in computed.values() if stage.span in self._copies}
            or {(stage.span, is_gradient(stage)) for stage in stages}
        )
        chains = [([*reversed(calls_of(span)), span], derived) for span, derived in places]
        chains.sort(key=lambda chain: (chain[1], [span.start for span in chain[0]]))
        lines = (
            Line(span.source, span.line, statement_at(span), derived)
            for spans, derived in chains
            for span in spans
            if is_library(spans[0]) or not is_library(span)
        )
        return list(dict.fromkeys(lines))

    def _places(self, stage: ir.Stage) -> Iterator[tuple[Span, bool]]:
        if _is_written(stage):
            yield from [] if copied(stage) else [(stage.span, False)]
            return
        for source in (self._stages[t] for t in ir.sources(stage) if t in self._stages):
            # A cotangent may be a sum of parts, which have its name and its span.
            is_part = (source.tensor.name, source.span) == (stage.tensor.name, stage.span)
            if not _is_written(source) and (not is_part or source.tensor in self._in_scans):
                yield source.span, True


def _is_written(stage: ir.Stage) -> bool:
    """Whether the source has it, in an op or in a `grad` block."""
    return not is_gradient(stage) or stage.tensor.name.startswith("d.")
