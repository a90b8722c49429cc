"""The two passes that give subexpressions tensors of their own, which equal ones share.

`materialize_reductions` takes the reductions. `materialize_expensive` also takes each operation
that costs more than storing and loading its result:

    y[i] = exp(x[i]) + 1        y'[i] = exp(x[i])
    z[i] = exp(x[i]) * 2   ->   y[i] = y'[i] + 1
                                z[i] = y'[i] * 2

It takes them whether or not they repeat. Inlining then puts back those that gained nothing.
`frontend/transforms/materialize.py` does the work, and says what cannot be moved.
"""

from __future__ import annotations

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr
from einsmith.frontend.transforms.materialize import is_reduction, materialize
from einsmith.lowering import cost


def materialize_reductions(program: ir.Program) -> ir.Program:
    return program.with_body(materialize(program.body))


def materialize_expensive(program: ir.Program) -> ir.Program:
    def wanted(e: Expr) -> bool:
        return is_reduction(e) or (cost.is_expensive(e) and (bool(e.free) or e.reads_memory))

    return program.with_body(materialize(program.body, wanted))
