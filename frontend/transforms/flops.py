"""Counts the floating-point operations of a program's contractions, as PyTorch's counter does.

    c[m, n] = sum(a[m, k] * b[k, n])   ->   2 * M * N * K
    y[m] = sum(c[m, n] * c[m, n])      ->   0

Each term of a contraction counts as a multiplication and an addition, and nothing else counts. A
sum of products is a contraction if it uses the elements of its operands more than once. The second
line does not, and PyTorch would compute it with an element-wise product and a plain sum.

The count is that of the rectangle around a sum, whatever its guard leaves out. That is PyTorch's
count for causal attention and for padding. The gradient of a convolution by its input, though,
counts a window for each position of the input, where PyTorch counts one for each of the output.
A sum of a single term has simplified to a product, and neither a range from data nor a scan that
stops early has a known length, so none of them counts.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, Apply, Expr, Poly, Reduce, Var, any_ragged, product


def contraction_flops(program: ir.Program) -> Expr:
    """The count for the statements that the outputs need, in terms of the program's sizes."""
    total, stopping = ZERO, {scan.index for scan, _ in ir.stopping_scans(program.body)}
    for term, indices, summed in _sums(program):
        if not any_ragged(indices) and not any(i.measures or i in stopping for i in indices):
            contractions = sum(_is_contraction(factors, summed) for factors in _products(term))
            total = total + 2 * contractions * product(index.extent for index in indices)
    return total


def _sums(program: ir.Program) -> Iterator[tuple[Expr, Collection[Var], Collection[Var]]]:
    """The term of each sum, the indices that it runs over, and those of them that are summed."""
    stages = list(ir.stages(ir.prune(program.body, program.outputs)))
    for e in rewrite.walk(*(e for stage in stages for e in stage.expressions)):
        if isinstance(e, Reduce) and e.reducer is reducers.SUM:
            yield e.body, e.free.union(e.axes), e.axes
    for stage in stages:
        if isinstance(stage, ir.Scatter) and stage.reducer is reducers.SUM:
            for update in stage.updates:
                yield update.value, update.axes, [a for a in update.axes if a not in update.indices]


def _is_contraction(factors: Collection[Expr], summed: Collection[Var]) -> bool:
    """Whether the sum of the product of `factors` is one.

    In a matrix product no operand has all the indices. If one has, this is a product of a matrix
    and a vector, or a depthwise convolution, as long as there are no further factors. With more,
    it is a weighted sum, like `sum(d_y[b, k] * gamma[k] * x[b, k])` in the gradient of a norm.
    """
    data = [factor for factor in factors if factor.reads_memory]
    operands = [factor.free for factor in data if not factor.free.isdisjoint(summed)]
    if len(operands) < 2:
        return False
    if frozenset[Var]().union(*operands) not in operands:
        return True
    return len(data) == 2 and operands[0] != operands[1]


def _products(term: Expr) -> Iterator[list[Expr]]:
    """The factors of each product in a sum of products."""
    for summand in _leaves(term, _summands):
        if isinstance(summand, Poly):
            yield from (list(monomial) for monomial in summand.terms)
        else:
            yield _leaves(summand, _factors)


def _leaves(root: Expr, operands: Callable[[Expr], tuple[Expr, ...]]) -> list[Expr]:
    """Each distinct node at which taking `root` apart with `operands` ends."""
    seen, pending = {root: None}, [root]
    while pending:
        new = [operand for operand in operands(pending.pop()) if operand not in seen]
        seen.update(dict.fromkeys(new))
        pending += new
    return [e for e in seen if not operands(e)]


def _summands(e: Expr) -> tuple[Expr, ...]:
    return e.args if isinstance(e, Apply) and e.op in ("add", "sub") else _unwrapped(e)


def _factors(e: Expr) -> tuple[Expr, ...]:
    is_product = isinstance(e, Apply) and e.op in ("mul", "mul_no_nan", "div")
    return e.args if is_product else _unwrapped(e)


def _unwrapped(e: Expr) -> tuple[Expr, ...]:
    """The operand that `e` merely converts, negates or masks, if any."""
    if build.is_masked(e):
        return (e.args[1],)
    passes = isinstance(e, Apply) and e.op in ("cast", "neg", "stop_gradient")
    return e.args[-1:] if passes else ()
