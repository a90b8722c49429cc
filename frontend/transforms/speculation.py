"""Finds the tensors of a scan that may be read at a step that has not run.

    scan t { h[t] = x[t] + sum[s < L if s < t](w[t, s] * h[s]) }

The program uses `h[s]` only where `s < t`, but a contraction drops that guard and multiplies by a
masked operand instead. Zero times what fresh memory holds can be NaN, so the scheduler clears such
a tensor before its scan, and `materialize` keeps the guard on what it computes from one. A tensor
that is read only a fixed number of steps back, as in most recurrences, needs neither.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir import algebra
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Read, Tensor


def read_ahead(scan: ir.Scan) -> set[Tensor]:
    """Of the tensors that an outermost scan defines. Its scatters are always cleared."""
    located = list(ir.stages_in_scans([scan]))
    writers = {
        stage.tensor: (position, stage, scans)
        for position, (stage, scans) in enumerate(located)
        if isinstance(stage, ir.Define)
    }
    found = set()
    for position, (reader, around) in enumerate(located):
        for read in ir.reads(reader):
            if read.tensor in writers:
                written_at, writer, scans = writers[read.tensor]
                lags = [_lag(read, writer, shared) for shared in scans if shared in around]
                if not _has_run(lags, defined_above=written_at < position):
                    found.add(read.tensor)
    return found


def _lag(read: Read, writer: ir.Define, scan: ir.Scan) -> Expr:
    """How many steps of `scan` ago the element was written."""
    lag = scan.index.value - read.args[writer.axes.index(scan.index)]
    return -lag if scan.reverse else lag


def _has_run(lags: Sequence[Expr], defined_above: bool) -> bool:
    """Nested scans run in lexicographic order, so the outermost lag that is not zero decides."""
    for lag in lags:
        if algebra.proves(lag - 1):
            return True
        if not algebra.proves(lag):
            return False
    return defined_above
