"""Random programs that are valid by construction, over the whole language.

Decisions (conditions, positions, integers) are made only from indices and inputs. A decision on a
computed float could go either way with the rounding, and then no two backends need agree.
"""

import math
import re

import numpy as np

SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 9, 13, 15, 16, 17, 31, 33, 65)
MAX_POINTS = 20_000
INTEGERS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4")
HELPERS = """
fn blend(p, q) {
    share = sigmoid(q)
    share * p + (1 - share) * q
}
fn folded(p, q) {
    once = where(q, sin(p), p / 2)
    twice = where(q, once, 0) + where(not q, cos(once), 0)
    thrice = where(q, twice * twice, twice)
    where(q, thrice / 2, sin(thrice))
}
op damp(x: T[*S]) -> y { y[*s] = tanh(x[*s]) }
grad damp { d.x[*s] = d.y[*s] * (1 - tanh(x[*s]) ** 2) }
op centred(x: T[*A, K @ axis, *B]; axis = -1) -> y {
    y[*a, k, *b] = x[*a, k, *b] - sum(x[*a, r, *b]) / (K + 1)
}
op moments(x: T[~B, K], w: U[~B, K]) -> (product, total) {
    require K >= 0, "a size is never negative"
    product[*b, k] = x[*b, k] * w[*b, k]
    total[*b] = sum(product[*b, k]) / (size(B) + rank(B) + 1)
}
op blended(x: T[*S], h: U[*S]) -> y { y[*s] = T(sin(h[*s]) / 2 + x[*s]) }
op halved(x: T[K]) -> y: T[K] { y[k // 2] += sin(x[k]) / 2 }
op halved_rows(x: T[*B, K]) -> y { y[*b, :] = halved(x[*b, :]) }
"""
STACK = "stack[m < 3, r < 5, s < 4] = sum[n < 10](sin((a[m + n, r] ?? 1) + (b[r, s + n] ?? 0) + s))"


def listed(items):
    return ", ".join(items)


def ranged(indices):
    return [f"{index} < {index.upper()}" for index in indices]


class Program:
    """Index `i` has the size `I`, and likewise `j`, `k` and `l`. `ids` holds values of `j`.

    The input `e` may have a wider type than the others.
    """

    def __init__(self, rng):
        self.rng, self.sizes = rng, {}
        # A few programs are full of what the others have little of.
        self.ragged, self.awkward = rng.choice([(0.2, 0.13)] * 3 + [(0.7, 0.4)])
        for index in rng.sample("ijkl", 4):
            room = (
                MAX_POINTS
                // math.prod(n + 3 for n in self.sizes.values())
                // 4 ** (3 - len(self.sizes))
            )
            self.sizes[index] = rng.choice([n for n in SIZES if n + 3 <= max(room, 4)])
        self.inputs = {
            "a": "ij",
            "b": "kl",
            "c": self.indices(3),
            "e": self.indices(2),
            "g": self.indices(1),
        }
        self.tensors = dict(self.inputs)
        body = [self.statement(f"t{n}") for n in range(rng.randint(1, 4))]
        outputs = sorted({f"t{len(body) - 1}", f"t{rng.randrange(len(body))}"})
        if self.chance(0.25):
            outputs.append("whole")
            axes = self.indices(2)
            body.append(f"whole[{listed(ranged(axes))}] = {self.integer(axes, 3)}")
        if any("stack[" in statement for statement in body):
            body.insert(0, STACK)
        floats = listed(
            f"{name}: {type_}[{listed(axes.upper())}]"
            for type_, (name, axes) in zip("TTTUT", self.inputs.items())
        )
        head = f"op f({floats}, ids: N[I], bias?: T[]; scale = 0.5, shift = 1, flag = false)"
        self.source = f"{head} -> ({listed(outputs)}) {{\n" + "\n".join(body) + "\n}"
        helpers = ("blend", "folded", "damp", "centred", "moments", "halved")
        if any(name in self.source for name in helpers):
            self.source = HELPERS + self.source

    def arguments(self, seed, dtype=np.float64, grown=0):
        """The inputs, in various layouts, and the attributes."""
        rng, sizes = np.random.default_rng(seed), {i: n + grown for i, n in self.sizes.items()}

        def laid_out(shape):
            x = rng.standard_normal([2 * n for n in shape]).astype(dtype)
            corner = x[tuple(map(slice, shape))]
            every_other = x[(slice(None, None, 2),) * len(shape)]
            repeated = np.broadcast_to(corner[:1], shape)
            layouts = [
                np.asfortranarray(corner),
                np.flip(corner.copy()),
                corner,
                every_other,
                repeated,
            ]
            return layouts[n] if (n := rng.integers(10)) < len(layouts) else corner.copy()

        layout = np.random.default_rng(seed)
        arrays = [laid_out([sizes[i] for i in axes]) for axes in self.inputs.values()]
        if layout.integers(4) == 0:
            arrays[3] = arrays[3].astype("f4" if arrays[3].itemsize < 4 else "f8")
        ids = rng.integers(0, max(sizes["j"], 1), sizes["i"]).astype(layout.choice(INTEGERS))
        bias = [np.asarray(0.25, dtype)] * layout.integers(2)
        attributes = {"shift": int(layout.integers(3)) + grown, "flag": bool(layout.integers(2))}
        return [*arrays, ids, *bias], attributes | {"scale": rng.uniform(0.5, 1)}

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *forms):
        """Only the chosen form is generated."""
        form = self.rng.choice(forms)
        return form() if callable(form) else form

    def indices(self, most, among="ijkl"):
        return "".join(self.rng.sample(among, self.rng.randint(1, min(most, len(among)))))

    def subscript(self, index, bound):
        i, j, n = self.rng.choice(bound), self.rng.choice(bound), index.upper()
        return self.pick(
            *(f"{i} + 1", f"{i} - 2", f"2 * {i} + {j} - 1", f"{i} // 2", f"{i} % 3", f"{i} + 0"),
            *(f"{n} - 1 - {i}", f"{i} - shift", f"({i} - {j}) % {n}", f"minimum({i}, {j}) + 0"),
            *(f"({i} - 4) // 3", f"unravel({i}, (3, 4))[1]", "0", f"permuted(3, {i}, {i.upper()})"),
            *(
                f"ravel(({i}, {j}), ({i.upper()}, {j.upper()})) % 5",
                f"bounded({i}, {i.upper()}) + 0",
            ),
            *(f"{i} % {n}", f"shift * {i} + {j}", f"{i} // (shift + 1)", f"3 * {i}"),
            *["ids[i]"] * 3 * ("i" in bound),
        )

    def read(self, bound, tensors=None):
        tensors = tensors or self.tensors
        fitting = [name for name, axes in tensors.items() if set(axes) <= set(bound)]
        recent = fitting[-2:] if self.chance(0.5) else fitting
        name = self.rng.choice(recent if fitting and self.chance(0.9) else list(tensors))
        axes = tensors[name]
        subscripts = [
            self.subscript(i, bound) if i not in bound or self.chance(self.awkward) else i
            for i in axes
        ]
        text = f"{name}[{listed(subscripts)}]"
        return text if subscripts == list(axes) else f"({text} ?? {self.pick(0, 0, 0.5)})"

    def condition(self, bound):
        i, j = self.rng.choice(bound), self.rng.choice(bound)
        return self.pick(
            *(
                f"{i} <= {j}",
                f"{i} % 2 == 1",
                f"{i} < 5",
                f"1 <= {i} < {j} + shift",
                f"{i} in (0, 2, 3)",
                "flag",
            ),
            f"f32(uniform(7, {i}, {j})) < 0.6",
            lambda: f"{self.read(bound, self.inputs)} > 0.25",
            lambda: f"not isnan(sqrt({self.read(bound, self.inputs)}))",
            lambda: (
                f"({self.condition(bound)} {self.pick('and', 'or', 'and not')} {self.condition(bound)})"
            ),
        )

    def integer(self, bound, depth):
        if depth == 0:
            return self.pick(
                *bound,
                "shift",
                "3",
                "-2",
                "J",
                f"i64(random_bits(5, {listed(bound)}) % 11)",
                *["ids[i]"] * ("i" in bound),
                lambda: f"i64({self.read(bound, self.inputs)} * 8)",
            )

        def operand():
            return self.integer(bound, self.rng.randrange(depth))

        def search(inner):
            own, x = self.ranges(inner[-1], bound)[0], self.read(inner, self.inputs)
            return self.pick(
                *(f"{kind}[{own}]({x})" for kind in ("argmax", "argmin")),
                lambda: self.ranked(self.pick("argmax", "argmin"), [own], x, bound),
                lambda: (
                    f"i64({self.pick('first', 'any', 'all', 'sum')}[{own}]({self.condition(inner)}))"
                ),
                lambda: (
                    f"{self.pick('sum', 'max', 'min', 'prod')}[{own}]({self.integer(inner, 1)})"
                ),
            )

        free = [index for index in "ijkl" if index not in bound]
        return self.pick(
            *[lambda: f"({operand()} {self.pick(*'+-*%&|^', '//')} {operand()})"] * 4,
            lambda: f"({operand()} {self.pick('<<', '>>')} {self.rng.randrange(5)})",
            lambda: f"{self.pick('minimum', 'maximum')}({operand()}, {operand()})",
            lambda: f"i64({self.pick('abs', 'sign', 'u8', 'i8', 'i32', 'bool')}({operand()}))",
            lambda: f"where({self.condition(bound)}, {operand()}, {operand()})",
            *[lambda: search(bound + self.rng.choice(free))] * 2 * bool(free),
        )

    def stepped(self, bound):
        """A function of an input that has jumps."""
        x = self.read(bound, self.inputs)
        return self.pick(
            *(f"{name}(4 * {x})" for name in ("floor", "ceil", "round", "trunc", "sign")),
            *(f"({x} % 0.75)", f"({x} // -0.5)", f"stop_gradient(floor({x}))"),
        )

    def value(self, bound, depth):
        if depth == 0:
            return self.read(bound)
        a = self.value(bound, depth - 1)

        def other():
            return self.value(bound, self.rng.randrange(depth))

        unary = self.pick(
            *(f"{name}({a})" for name in ("tanh", "sin", "cos", "sigmoid", "erf", "abs")),
            *(
                f"{name}(1.5 + sin({a}))"
                for name in ("log", "log1p", "sqrt", "rsqrt", "exp", "expm1", "lgamma")
            ),
            f"{self.pick('atan', 'asinh', 'erfc')}({a})",
            f"{self.pick('tan', 'asin', 'acos', 'atanh', 'erfinv')}(0.8 * sin({a}))",
            f"{self.pick('sinh', 'cosh', 'acosh', 'exp2', 'log2', 'digamma')}(2.5 + sin({a}))",
            *(f"maximum({a}, 0.123)", f"(-{a})", f"({a}) ** 2", f"scale * {a}", f"T({a})"),
            f"({a} + where(has(bias), bias, 1))",
            f"({a} + normal(1, {listed(bound)}))",
        )
        return self.pick(
            *[unary] * 3,
            *[lambda: f"({a} {self.pick(*'+-**')} {other()})"] * 5,
            lambda: f"{a} / (2 + sigmoid({other()}))",
            lambda: f"{self.pick('logaddexp', 'blend')}({a}, {other()})",
            lambda: f"atan2({a}, 1.5 + cos({other()}))",
            lambda: f"({a} + popcount({self.integer(bound, 1)}) / 64)",
            lambda: f"{self.pick('real', 'imag')}({self.complex(a, other(), bound)})",
            lambda: f"folded({a}, {self.condition(bound)})",
            lambda: f"(1.5 + sin({a})) ** cos({other()})",
            lambda: f"{a} * ({self.integer(bound, 2)} % 3)",
            lambda: f"({a} + {self.stepped(bound)} / pi)",
            *[lambda: f"where({self.condition(bound)}, {a}, {self.pick(other, '0')})"] * 2,
        )

    def complex(self, a, b, bound):
        """A complex value, which stays clear of zero and of the branch cuts."""
        z, w = f"complex(1.5 + sin({a}), {b})", f"complex({self.read(bound)}, 0.5)"
        return self.pick(
            *(f"{name}({z})" for name in ("sqrt", "log", "abs", "angle", "conj", "rsqrt")),
            *(f"{z} {operator} {w}" for operator in "+-**"),
            f"{w} / {z}",
            f"exp({w} / {z} / 4)",
            f"{z} ** {self.pick('-2', '0.3', f'complex(0.2, sin({self.read(bound)}))')}",
            f"{self.read(bound)} * {z}",
            lambda: f"where({self.condition(bound)}, {z}, {self.pick(w, 0)})",
        )

    def ranges(self, own, bound=""):
        """Each may depend on the indices before it and on the data, and is within its size."""

        def uneven(index, outer):
            def data():
                return self.pick(
                    *["ids[i]"] * 2 * ("i" in outer),
                    lambda: f"i64(abs({self.read(outer, self.inputs)}) * 8)",
                )

            other = self.rng.choice(outer)
            start = self.pick(0, 0, 1, f"maximum({other} - 2, 0)", lambda: f"{data()} // 4")
            return (
                f"{index} in {start}..minimum({self.pick(f'{other} + 1', data)}, {index.upper()})"
            )

        return [
            uneven(index, outer)
            if (outer := bound + own[:n]) and self.chance(self.ragged)
            else even
            for n, (index, even) in enumerate(zip(own, ranged(own)))
        ]

    def reduction(self, bound):
        rng, free = self.rng, [index for index in "ijkl" if index not in bound]
        if not free:
            return self.value(bound, 2)
        own = self.indices(2, free)
        ranges, inner = self.ranges(own, bound), bound + own
        body = self.pick(
            *[lambda: f"{self.read(inner)} * {self.read(inner)}"] * 3,
            lambda: " * ".join(self.read(inner) for _ in range(self.rng.randint(3, 4))),
            *[lambda: self.gathered(inner)] * ("i" in inner),
            *[lambda: self.value(inner, 1)] * 3,
            lambda: f"{self.read(inner)} * tanh({self.reduction(inner)})",
            lambda: f"folded({self.reduction(inner)}, {self.condition(inner)})",
        )
        if self.chance(0.15):
            return self.ranked(self.pick("max", "min"), ranges, body, bound)
        kind = rng.choice(["sum"] * 6 + ["max", "min", "mean", "logsumexp", "prod"])
        text = f"{kind}[{listed(ranges)}]({f'1 + sin({body}) / 16' if kind == 'prod' else body})"
        # An empty one is not finite.
        some = f"any[{listed(ranges)}](true)"
        finite = {"max": f"maximum({text}, -7.7)", "min": f"minimum({text}, 7.7)"}
        return text if kind in ("sum", "prod") else finite.get(kind, f"where({some}, {text}, 0)")

    def gathered(self, bound):
        """A product with a matrix that `ids` chooses, if `bound` has the indices for one."""
        rows, columns = self.rng.choice(bound), self.rng.choice(bound)
        matrix = f"({self.pick('a', 'b')}[{self.pick('ids[i]', 'ids[i] - 1')}, {columns}] ?? 0)"
        if len(others := [index for index in bound if index != "i"]) > 1:
            rows, columns = self.rng.sample(others, 2)
            matrix = f"(stack[{self.pick('ids[i]', 'ids[i] - 1')}, {rows}, {columns}] ?? 0)"
        return f"{matrix} * (a[i, {rows}] ?? 0)"

    def ranked(self, kind, ranges, body, bound):
        """An order statistic, or 0 where its rank is out of range."""
        # A range that may start anywhere has no greatest length.
        ranges = listed(
            re.sub(r" in (.*?)\.\.", r" in maximum(\1, 0)..", r, count=1) for r in ranges
        )
        count = f"sum[{ranges}](1)"
        rank = self.pick("0", "1", "2", f"{count} // 2", *bound, *["ids[i]"] * ("i" in bound))
        return f"where({rank} >= 0 and {rank} < {count}, {kind}[{ranges}]({body}, {rank}), 0)"

    def expression(self, axes):
        value = self.reduction(axes) if self.chance(0.6) else self.value(axes, 2)
        return f"tanh({value}) * {self.read(axes)}" if self.chance(0.3) else value

    def statement(self, name):
        form = self.rng.choice(
            [self.plain] * 6
            + [self.scan, self.scatter] * 2
            + [self.call, self.packed, self.shaped, self.paired]
            + [self.sliced] * 2
        )
        text, self.tensors[name] = form(name, self.indices(3))
        return text

    def plain(self, name, axes):
        def text():
            return f"{name}[{listed(ranged(axes))}] = {self.expression(axes)}"

        return self.pick(
            *[text] * 6,
            lambda: (
                f"if {self.pick('flag', 'I > J', 'has(bias)', 'K % 2 == 0')} {{\n{text()}\n}} else {{\n{text()}\n}}"
            ),
            lambda: f"let {name}: T[{listed(axes.upper())}]\n{text()}",
        ), axes

    def in_scans(self, text, steps):
        """`steps` has the innermost first. A scan stops on inputs alone, which do not round."""
        for n, (step, lag) in enumerate(steps.items()):
            if self.chance(0.35):
                condition = self.condition("".join(list(steps)[n:]))
                text += f"\nstop if ({condition}) and {step} % {self.pick(1, 2, 3)} == 0"
            text = f"scan {step} < {step.upper()} {'reversed' * (lag < 0)} {{\n{text}\n}}"
        return text

    def scan(self, name, axes):
        steps = {index: self.pick(1, 1, 2, -1) for index in self.indices(self.pick(1, 1, 2), axes)}
        left = listed(index if index in steps else ranged(index)[0] for index in axes)

        def earlier(tensor):
            step = self.rng.choice(list(steps))
            shifts = {i: "" if i in steps else self.pick("", "", "", " + 1") for i in axes}
            shifts[step] = f" - {steps[step]}"
            return f"sin({tensor}[{listed(i + shifts[i] for i in axes)}] ?? 1) / 2"

        text = f"{name}[{left}] = {self.expression(axes)} + {earlier(name)}"
        if len(steps) == 1 and self.chance(0.5):
            # Steps that compose, so that the scan may run in blocks.
            ((step, lag),) = steps.items()
            at = listed(f"{i} - {1 if lag > 0 else -1}" if i == step else i for i in axes)
            state, term = f"({name}[{at}] ?? {self.pick(0, 1)})", self.expression(axes)
            value = self.pick(
                f"{term} + {state}",
                f"tanh({self.value(axes, 1)}) * {state} + {term}",
                f"where({step} % 3 == 1, 0, {state} / 2) + {term}",
            )
            header = f"scan {step} < {step.upper()} {'reversed' * (lag < 0)}"
            return f"{header} {{\n{name}[{left}] = {value}\n}}", axes
        if self.chance(0.4):
            step, lag = self.rng.choice(list(steps.items()))
            past = f"0..{step}" if lag > 0 else f"{step} + 1..{step.upper()}"
            read = f"{name}[{listed('past' if i == step else i for i in axes)}]"
            weight = f"cos({step} + 3 * past) / (2 * {step.upper()})"
            text += f" + sum[past in {past}]({read} * ({weight}))"
        if self.chance(0.3):
            # With a factor above 1, each step would magnify the rounding of the one before.
            factor = f"tanh({self.value(axes, 1)})"
            text = f"{name}u[{left}] = {factor} * {earlier(name)}\n{text} + {name}u[{listed(axes)}]"
        text = self.in_scans(text, steps)
        return text, axes

    def scatter(self, name, axes):
        combine, lines = self.pick("+=", "+=", "max=", "min="), []
        for _ in range(self.rng.randint(1, 2)):
            own = self.indices(3)
            at = [i if i in own and self.chance(0.6) else self.subscript(i, own) for i in axes]
            guards = [f"0 <= {s} < {i.upper()}" for s, i in zip(at, axes) if s != i]
            guards += [self.condition(own)] * self.chance(0.3)
            guard = f" if {' and '.join(guards)}" * bool(guards)
            lines.append(
                f"{name}s[{listed(at)}] {combine} {self.value(own, 1)} for {listed(self.ranges(own))}{guard}"
            )
        result = f"{name}[{listed(axes)}] = minimum(maximum({name}s[{listed(axes)}], -7.7), 7.7)"
        return "\n".join([f"let {name}s: T[{listed(axes.upper())}]", *lines, result]), axes

    def paired(self, name, axes):
        """Complex tensors, in a reduction, a scan or a scatter."""
        own, z = self.indices(3), f"{name}z"
        left, at, step = listed(ranged(axes)), listed(axes), self.rng.choice(axes)

        def value(bound):
            return f"{self.complex(self.read(bound), self.read(bound), bound)} + complex(0, 0.5)"

        def reduced():
            free = "".join(index for index in own if index not in axes)
            ranges, inner = listed(self.ranges(free, axes)), axes + free
            term = self.read(inner, {f"{name}w": own})
            if not free:
                return f"{z}[{left}] = {term} * ({value(axes)})"
            if self.chance(0.3):
                return f"{z}[{left}] = prod[{ranges}](1 + {term} / (1 + abs({term} + 9)) / 16)"
            return f"{z}[{left}] = sum[{ranges}]({term} * ({value(free + axes[:1])}))"

        def scanned():
            state = f"({z}[{listed(i + ' - 1' * (i == step) for i in axes)}] ?? 1)"
            indices = listed(i if i == step else ranged(i)[0] for i in axes)
            turn = f"exp(complex(-0.5, {self.read(axes)}))"
            return f"scan {step} < {step.upper()} {{\n{z}[{indices}] = {turn} * {state} + {value(axes)}\n}}"

        def scattered():
            places = [i if i in own else self.subscript(i, own) for i in axes]
            guard = " and ".join(f"0 <= {s} < {i.upper()}" for s, i in zip(places, axes))
            return (
                f"const {name}C = type(complex(T(0), U(0)))\nlet {z}: {name}C[{listed(axes.upper())}]\n"
                f"{z}[{listed(places)}] += {name}w[{listed(own)}] for {listed(self.ranges(own))} if {guard}"
            )

        lines = [
            f"{name}w[{listed(ranged(own))}] = {value(own)}",
            self.pick(reduced, reduced, scanned, scattered),
            f"{name}[{left}] = real({z}[{at}]) - imag({z}[{at}]) / 2",
        ]
        return "\n".join(lines), axes

    def call(self, name, _):
        source, axes = self.rng.choice(list(self.tensors.items()))
        op = self.pick(
            "std.softmax", "std.log_softmax", "std.cumsum", "std.flip", "centred", "damp"
        )
        axis = f", axis = {self.rng.randrange(-len(axes), len(axes))}" * (op != "damp")
        return f"{name} = {op}({source}{axis})", axes

    def sliced(self, name, _):
        """A call on slices, perhaps in scans, whose earlier steps it then reads."""
        source, axes = self.rng.choice(list(self.tensors.items()))
        own = self.rng.sample(axes, self.rng.randrange(len(axes)))
        steps = {index: self.pick(1, 1, 2, -1) for index in own if self.chance(0.6)}
        dots = self.chance(0.5)

        def at(**subscripts):
            text = listed(subscripts.get(i, i) if i in own else ":" for i in axes)
            return text.replace(":", "...", 1) if dots else text

        argument = f"{source}[{at()}]"
        if own and self.chance(0.4):
            moved = at(**{own[0]: self.subscript(own[0], "".join(own))})
            argument = f"{source}[{moved}] ?? {self.pick(0.5, argument)}"
        for step, lag in steps.items():
            earlier = f"{name}[{at(**{step: f'{step} - {lag}'})}] ?? {source}[{at()}]"
            argument = f"blended({argument}, {earlier})"
        op = self.pick("std.softmax", "std.flip", "centred", "damp", "halved_rows", "std.cumsum")
        if op == "std.cumsum" and steps:
            op, argument = "damp", f"std.cumsum({argument}, axis = 0)"
        axis = ", axis = -1" * (op not in ("damp", "halved_rows"))
        left = at(**{i: ranged(i)[0] for i in own if i not in steps})
        text = f"{name}[{left}] = {op}({argument}{axis})"
        text = self.in_scans(text, steps)
        return text, axes

    def shaped(self, name, _):
        """Calls that permute or broadcast whole tensors."""
        source, axes = self.rng.choice(list(self.tensors.items()))
        order = self.rng.sample(range(len(axes)), len(axes))
        if self.chance(0.3):
            turned = "".join(axes[n] for n in order)
            return f"{name} = std.transpose({source}, axes = {tuple(order)})", turned
        kept = axes[order[0] :]
        left = [f"{i} < {i.upper() if i == axes[-1] or self.chance(0.5) else 1}" for i in kept]
        lines = [
            f"{name}w[{listed(left)}] = {self.read(axes[-1])} + sin({' + '.join(kept)})",
            f"({name}p, {name}t) = moments({source}, {name}w)",
            f"{name}[*s, z] = sin({name}p[*s, z] + {name}t[*s])",
        ]
        return "\n".join(lines), axes

    def packed(self, name, _):
        source, axes = self.rng.choice(list(self.tensors.items()))
        window = (
            f"{self.pick('sum', 'max')}[*r < {self.pick(1, 2, 3)}]({source}[*(s + r - shift)] ?? 0)"
        )
        return f"const {name}S = ({listed(axes.upper())},)\n{name}[*s < {name}S] = {window}", axes
