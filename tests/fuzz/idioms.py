"""The forms that the compiler has special passes for, which random statements seldom have.

Each is varied at random, and is mixed with other statements like any of them.
"""

import itertools
import math

from statements import Statements
from trees import (
    Node,
    Spelling,
    apply,
    cast,
    lift,
    listed,
    ranged,
    read,
    reduce,
    size_of,
    spelled,
    where,
)

_PRODUCT_POINTS = 40_000
_SHIFT = Spelling("{}", lambda peak: apply("stop_gradient", peak))
"""The gradient through a softmax's peak is zero. In the oracle it would also cancel the rounding
error in the largest weight's cotangent, which a kernel may compute twice and round in two ways."""


class Idioms(Statements):
    def factor(self, *axes):
        """An operand of a product, perhaps transposed, computed or padded."""
        if self.chance(0.3):
            axes = (*axes[:-2], *reversed(axes[-2:]))
        x = self.operand(axes)
        return self.pick(
            *[x] * 9,
            lambda: apply("maximum", x, 0),
            lambda: x * self.operand(axes[-1:]),
            lambda: where(self.condition(axes, 0), x, 0),
            lambda: self.read(axes),
        )

    def sides(self, count):
        return self.fresh((), count, "ijkl", _PRODUCT_POINTS)

    def product(self):
        *batch, row, column, term = self.sides(self.pick(3, 3, 3, 4))
        a, b = self.factor(*batch, row, term), self.factor(*batch[: self.pick(0, 1)], term, column)
        name, body = self.pick(
            *[("sum", a * b)] * 7,
            ("sum", a * b * "scale"),
            lambda: ("sum", where(self.mask(self.pick(row, column), term), a * b, 0)),
            lambda: ("sum", where(self.mask(row, term), a, 0) * b),
            (self.pick("max", "min", "logsumexp"), a + b),
            ("sum", (a - b) ** 2),
        )
        axes = (*batch, row, column)
        value = reduce(name, self.ranges([term], axes), body, implicit=True)
        if name != "sum" and self.is_tame:
            value = where(apply("isfinite", value), value, 0)
        return [self.defined(axes, self.finished(value, axes))[0]]

    def chain(self):
        """Three factors or more, which may be contracted in pairs."""
        first, *inner, last = self.sides(4)
        path = [first, *inner, self.pick(last, last, first)]
        body, *others = (self.factor(*pair) for pair in itertools.pairwise(path))
        body = math.prod(others, start=body)
        axes = tuple(dict.fromkeys([first, path[-1]]))
        return [self.defined(axes, reduce("sum", inner, body, implicit=True))[0]]

    def integer_product(self):
        row, column, term = self.sides(3)

        def operand(*axes):
            x = self.operand(axes, self.pick("i8", "i8", "u8", "u8", "i16"))
            return self.pick(x, x, x, x - 3, x - 128, apply("&", x, 15) - 8, apply(">>", x, 4))

        total = reduce(
            "sum", [term], operand(row, term) * operand(*self.pick((term, column), (column, term)))
        )
        value = self.pick(total, total, lambda: self.operand((column,)) * total / 4096)
        return [self.defined((row, column), value)[0]]

    def convolution(self):
        out, channel, *places = self.fresh((), self.pick(3, 3, 4), "ijkl", 3000)
        offsets = ("r", "r2")[: len(places)] if "r" not in (out, channel, *places) else ()
        stride, spacing, padding = self.pick(1, 1, 2), self.pick(1, 1, 2), self.pick(0, 1, "shift")
        image = self.new_input((channel, *places))
        if not (image and offsets):
            return self.plain()
        at = [lift(i) * stride + lift(r) * spacing - padding for i, r in zip(places, offsets)]
        window = apply("??", read(image, channel, *at), 0)
        axes, value = self.pick(
            *[
                lambda: (
                    (out, *places),
                    reduce(
                        "sum", (channel, *offsets), window * self.operand((out, channel, *offsets))
                    ),
                )
            ]
            * 3,
            lambda: (
                (channel, *places),
                reduce("sum", offsets, window * self.operand((channel, *offsets))),
            ),
            lambda: ((channel, *places), reduce(self.pick("max", "mean"), offsets, window)),
            lambda: ((channel, *places), reduce("min", offsets, window, 1)),
        )
        return [self.defined(axes, self.finished(value, axes))[0]]

    def attention(self):
        *batch, row, column, width = self.sides(self.pick(3, 3, 3, 4))
        q, k = self.operand((*batch, row, width)), self.operand((*batch, column, width))
        pairs, rows = (*batch, row, column), (*batch, row)
        score = reduce("sum", [width], q * k) * self.pick(0.25, "scale")
        score = self.pick(score, score, apply("tanh", score) * 3, lambda: score + self.read(pairs))
        mask = self.mask(row, column) if self.chance(0.7) else None
        if self.is_tame or self.chance(0.25):
            weight = apply(self.pick("sigmoid", "tanh"), score)
            statement, weight = self.defined(pairs, where(mask, weight, 0) if mask else weight)
            statements = [statement]
        else:
            scores, score = self.defined(pairs, where(mask, score, -math.inf) if mask else score)
            peak = reduce("max", [column], score)
            peak = self.pick(spelled(_SHIFT, peak), *[apply("stop_gradient", peak)] * 3)
            peaks, peak = self.defined(rows, peak)
            weights, weight = self.defined(pairs, apply("exp", score - peak))
            totals, total = self.defined(rows, reduce("sum", [column], weight))
            statements, weight = [scores, peaks, weights, totals], weight / total
        del self.locals[-len(statements) :]
        mixed = reduce("sum", [column], weight * self.operand((*batch, column, width)))
        return [*statements, self.defined((*rows, width), mixed)[0]]

    def normalization(self):
        axes = self.fresh((), self.pick(1, 2, 2, 3), "ijkl")
        x, along = self.operand(axes), self.rng.choice(axes)
        rest = [index for index in axes if index != along]
        means, mean = self.defined(rest, reduce("mean", [along], x))
        variances, variance = self.defined(rest, reduce("mean", [along], (x - mean) ** 2))
        del self.locals[-2:]
        value = (x - mean) * apply("rsqrt", variance + 0.125)
        value = self.pick(value, lambda: value * self.operand((along,)))
        return [means, variances, self.defined(axes, value)[0]]

    def band(self):
        row, column = self.sides(2)
        x = self.value((row, column), self.pick(0, 1))
        name, hidden = self.pick(
            ("sum", 0), ("sum", 0), ("max", -math.inf), ("logsumexp", -math.inf)
        )
        name, hidden = ("sum", 0) if self.is_tame else (name, hidden)
        kept, along = self.pick((row, column), (row, column), (column, row))
        term = where(self.mask(row, column), x * self.operand((column,)), hidden)
        return [self.defined((kept,), reduce(name, [along], term))[0]]

    def experts(self):
        """A product with a matrix that data chooses, or a scatter of outer products."""
        row, column, term, expert = self.sides(4)
        chosen, x = self.ids(row, expert), self.operand((row, term))
        if self.chance(0.3):
            tensor = self.local((expert, column, term), dtype="T")
            guard = (chosen >= 0) & (chosen < size_of(expert))
            parts = listed(*map(ranged, (row, column, term))), listed(chosen, column, term)
            update = Node("update", "update", (*parts, self.operand((row, column)) * x, guard))
            self.locals.append(tensor)
            return [Node("scatter", "statement", (update,), (tensor, "+="))]
        if not (weights := self.new_input((expert, column, term))):
            return self.plain()
        matrix = read(weights, chosen, column, term)
        is_safe = self.program.size(size_of(expert)) > 0 and not self.is_tame and self.chance(0.6)
        body = (matrix if is_safe else self.defaulted(matrix)) * x
        return [self.defined((row, column), reduce("sum", [term], body))[0]]

    def pairs(self):
        """A local over all pairs, which its readers may compute again, search, or barely read."""
        row, column, term = self.sides(3)
        a, b = self.operand((row, term)), self.operand((column, term))
        value = reduce("sum", [term], self.pick(a * b, (a - b) ** 2))
        value = self.pick(value, apply("exp", -value / size_of(term)), value)
        if self.is_tame:
            value = apply("tanh", reduce("sum", [term], a * b))
        first, g = self.defined((row, column), value)
        tensor = self.locals.pop()
        readers = [
            lambda: reduce("sum", [column], g * self.operand((column,))),
            lambda: reduce(self.pick("argmin", "argmax"), [column], g),
            *[lambda: reduce("sum", [column], where(self.mask(row, column), g, 0))] * 3,
            lambda: self.defaulted(read(tensor, row, self.ids(row, column))),
            *[lambda: reduce(self.pick("min", "max"), [column], g)] * (not self.is_tame),
        ]
        return [
            first,
            *(self.defined((row,), self.pick(*readers))[0] for _ in range(self.pick(1, 2, 2))),
        ]

    def order(self):
        """The first few of a row, or all of it in order."""
        (column,) = self.fresh((), 1, "ijkl")
        (rank,) = self.fresh((column,), 1, self.pick("r", "r", column[0], "ijkl"), 20_000)
        rows = self.fresh((column, rank), self.pick(0, 1), "ijkl", 20_000)
        keys = self.operand((*rows, column), self.pick("T", "T", "T", "i32", "u8"))
        name, exists = self.pick("max", "min"), lift(rank) < size_of(column)
        statements = []
        for each in self.pick([name], [f"arg{name}"], [name, f"arg{name}"]):
            value = reduce(each, [column], cast("i32", keys) if keys.kind == "int" else keys, rank)
            value = value if rank[0] == column[0] or self.is_strict else where(exists, value, 0)
            statements.append(self.defined((*rows, rank), value)[0])
        return statements
