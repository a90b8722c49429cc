"""Random expressions that are valid by construction.

Each method takes `bound`, the indices that are in scope. An input is made when a read needs one.
"""

import math

from trees import (
    WRAPS,
    Node,
    Spelling,
    Tensor,
    apply,
    cast,
    kind_of,
    lift,
    ranged,
    read,
    reduce,
    size_of,
    spelled,
    where,
)

MAX_POINTS = 6000
MAX_INPUTS = 4
INTEGERS = ("i8", "i16", "i32", "i64", "u8", "u16", "u32")
_ANYWHERE = ("tanh", "sin", "cos", "sigmoid", "exp", "abs", "neg", "erf", "erfc", "atan", "asinh")
_ANYWHERE += ("sinh", "cosh", "exp2", "expm1", "tan", "tanh", "exp", "abs", "stop_gradient")
_POSITIVE = ("log", "log1p", "log2", "sqrt", "rsqrt", "lgamma", "digamma", "acosh", "sqrt", "log")
_WITHIN_ONE = ("asin", "acos", "atanh", "erfinv")


def _blend(p, q):
    share = apply("sigmoid", q)
    return share * p + (1 - share) * q


def _folded(p, q):
    once = where(q, p * p, p / 2)
    return where(q, once, 0) + where(apply("not", q), 3 * once, 0)


BLEND = Spelling(
    "blend({}, {})",
    _blend,
    "fn blend(p, q) {\n    share = sigmoid(q)\n    share * p + (1 - share) * q\n}",
)
FOLDED = Spelling(
    "folded({}, {})",
    _folded,
    "fn folded(p, q) {\n    once = where(q, p * p, p / 2)\n"
    "    where(q, once, 0) + where(not q, 3 * once, 0)\n}",
)
AMONG = Spelling("({} in (0, 2, 3))", lambda n: equal(n, 0) | equal(n, 2) | equal(n, 3))
BETWEEN = Spelling("({} <= {} < {})", lambda low, n, high: (low <= n) & (n < high))
CHOICE = Spelling("(2, 0, 1)[{} % 3]", lambda n: (n % 3 + 2) % 3)
TAPS = 2, 0, 1
"""The value of the tuple attribute."""
TAP = Spelling("taps[{} % 3]", CHOICE.meaning)
UNRAVEL = Spelling("unravel({} % 12, (3, 4))[0]", lambda n: n % 12 // 4)
RAVEL = Spelling("ravel(({} % 2, {} % 3), (2, 3))", lambda m, n: m % 2 * 3 + n % 3)
BOUNDED = Spelling("bounded({} % 5, 5)", lambda n: n % 5)
PI = Spelling("pi", lambda: lift(math.pi))
MANTISSA = Spelling(
    "bitcast(i32({} & 255 | 1065353216), f32)",
    lambda n: cast("f32", 1 + apply("&", n, 255) * 2.0**-23),
)


def equal(a, b):
    return apply("==", a, b)


class Expressions:
    def __init__(self, rng, program, is_tame, is_strict=False, parameters=None):
        """`program` has only sizes and types so far. A callee has `parameters`, and gets no more.

        A tame program keeps each function to its domain. A strict one leaves out some `??`.
        """
        self.rng, self.program, self.is_tame, self.is_strict = rng, program, is_tame, is_strict
        self.is_main = parameters is None
        self.inputs, self.locals = list(parameters or ()), []
        # A few programs are full of what the others have little of.
        self.ragged, self.awkward = rng.choice([(0.15, 0.1)] * 3 + [(0.6, 0.35)])
        self.awkward = max(self.awkward, 0.3 * is_strict)
        self.other_type = "T"

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *forms):
        """Only the chosen form is generated."""
        form = self.rng.choice(forms)
        return form() if callable(form) else form

    def wild(self, *forms):
        """Forms that a tame program does not have."""
        return () if self.is_tame else forms

    @property
    def has_complex(self):
        return self.program.float_type in ("f32", "f64")

    # Indices.

    def points(self, indices):
        return math.prod(max(n, 1) for n in self.program.shape(indices))

    def fresh(self, bound, count=1, letters="iijjkkllrh", most=MAX_POINTS):
        """New indices, with which there are at most `most` points if that is possible."""
        taken = tuple(bound)
        for _ in range(count):
            fitting = [x for x in letters if self.points((*taken, x)) <= most] or ["r"]
            unused = [x for x in fitting if x not in taken]
            letter = self.rng.choice(unused if unused and self.chance(0.8) else fitting)
            taken += (next(x for n in ("", *"2345678") if (x := letter + n) not in taken),)
        return taken[len(bound) :]

    def some(self, indices, most=3):
        """Mostly in their order."""
        chosen = self.rng.sample(indices, self.rng.randint(1, min(most, len(indices))))
        return tuple(chosen if self.chance(0.3) else sorted(chosen, key=indices.index))

    def ranges(self, own, bound):
        """Each may depend on the indices before it and on the data, and is within its size."""
        found = []
        for n, index in enumerate(own):
            outer = (*bound, *own[:n])
            is_ragged = outer and self.chance(self.ragged)
            found.append(ranged(index, *(self.limits(index, outer) if is_ragged else ())))
        return found

    def limits(self, index, outer):
        other = lift(self.rng.choice(outer))

        def position():
            return self.ids(self.rng.choice(outer), index)

        low = self.pick(0, 0, 1, other - 2, other - "shift", other, lambda: position() // 2)
        high = self.pick(other + 1, other, other + 3, position, position, size_of(index))
        low = low if isinstance(low, int) else apply("maximum", low, 0)
        return low, high if isinstance(high, str) else apply("minimum", high, size_of(index))

    # Reads.

    def new_input(self, axes, dtype="T", prefix=None):
        """None in a callee. The name says what values it gets."""
        if not self.is_main or any(index[0] == "h" for index in axes):
            return None
        count = sum(len(tensor.name) == 1 for tensor in self.inputs)
        name = f"{prefix}{len(self.inputs)}" if prefix else "abcefgmnpquvwxyz"[count % 16]
        if any(tensor.name == name for tensor in self.inputs):
            return None
        self.inputs.append(Tensor(name, kind_of(dtype), tuple(axes), dtype))
        return self.inputs[-1]

    def ids(self, index, into, is_u64=False):
        """A position along `into` that comes from data. It may be out of range."""
        prefix = f"to{size_of(into)}{'u' * is_u64}_"
        types = ["u64"] if is_u64 else INTEGERS
        known = [t for t in self.inputs if t.name.startswith(prefix) and t.axes[0][0] == index[0]]
        tensor = known[0] if known else self.new_input([index], self.pick(*types), prefix)
        return read(tensor, index) if tensor else lift(index) * 2 % 5

    def subscript(self, axis, bound):
        i, j = (lift(self.rng.choice(bound) if bound else 1) for _ in range(2))
        n = lift(size_of(axis))
        if self.is_strict and axis in bound and self.chance(0.5):
            # Each is out of range at just one end.
            return self.pick(lift(axis) + 1, lift(axis) - 1, n - axis)
        return self.pick(
            *(i + 1, i - 1, i - 2, 2 * i + j - 1, i + j, i - j, i // 2, i % 3, i + 0, 2 * i + 1),
            *(n - 1 - i, i - "shift", (i - j) % n, apply("minimum", i, j) + 0, (i - 4) // 3),
            *(lift(0), n - 1, i % n, "shift" * i + j, i // (lift("shift") + 1), (i + j) // 2),
            lambda: spelled(self.pick(CHOICE, UNRAVEL, BOUNDED), i),
            spelled(RAVEL, i, j),
            lambda: self.integer(bound, 1) % 7,
            *[lambda: self.ids(self.rng.choice(bound), axis)] * 5 * bool(bound),
            *self.wild(lambda: self.ids(self.rng.choice(bound), axis, True)) * bool(bound),
            *self.wild(spelled(TAP, i)),
        )

    def defaulted(self, node):
        if self.is_strict and self.chance(0.5):
            return node
        choices = {"bool": [False, True], "int": [0, 0, 3, -1], "u64": [0, 3]}
        return apply("??", node, self.rng.choice(choices.get(node.kind, [0, 0, 0, 0.5, -1.5])))

    def read_of(self, tensor, bound):
        subscripts, is_plain = [], True
        for axis in tensor.axes:
            alike = [index for index in bound if index[0] == axis[0]]
            unused = [index for index in alike if index not in subscripts] or alike
            if alike and not self.chance(self.awkward):
                subscripts.append(axis if axis in unused else self.rng.choice(unused))
            else:
                subscripts.append(self.subscript(axis, bound))
                is_plain = False
        node = read(tensor, *subscripts)
        return node if is_plain else self.defaulted(node)

    def fitting(self, tensors, bound):
        return [t for t in tensors if {axis[0] for axis in t.axes} <= {i[0] for i in bound}]

    def operand(self, axes, dtype="T"):
        """A read that depends on just `axes`, mostly of a tensor that has their shape."""
        shape, kind = [index[0] for index in axes], kind_of(dtype)
        alike = [t for t in (*self.inputs, *self.locals) if [i[0] for i in t.axes] == shape]
        alike = [t for t in alike if t.kind == kind and t.name != "bias"]
        if alike and self.chance(0.3 if alike[-1] in self.inputs else 0.8):
            return read(alike[-1], *axes)
        tensor = self.new_input(axes, dtype)
        return read(tensor) if tensor else self.read(axes, kind)

    def read(self, bound, kind="float", only_inputs=False):
        inputs = [t for t in self.inputs if t.kind == kind and t.name != "bias"]
        recent = [] if only_inputs else [t for t in self.locals if t.kind == kind][-2:]
        fits = self.fitting(inputs, bound)
        if recent and self.chance(0.55 if self.fitting(recent, bound) else 0.25):
            return self.read_of(self.rng.choice(self.fitting(recent, bound) or recent), bound)
        if not inputs or (len(self.inputs) < MAX_INPUTS and self.chance(0.45 if fits else 0.9)):
            usable = [index for index in bound if index[0] != "h"]
            axes = self.some(usable) if usable else self.fresh((), 1, "ijkl")
            if usable and self.chance(0.5):
                axes = tuple(usable[-3:])
            dtypes = {"float": ["T"] * 3 + [self.other_type], "complex": ["C"], "int": INTEGERS}
            made = self.new_input(axes * self.chance(0.96), self.pick(*dtypes.get(kind, [kind])))
            fits = [made] if made else fits
        if not (fits or inputs):
            return cast({"float": "T", "complex": "C", "int": "i64"}.get(kind, kind), 1)
        return self.read_of(self.rng.choice(fits or inputs), bound)

    # Bools and integers.

    def mask(self, row, column):
        """A condition of the kind that leaves out work."""
        i, j, width = lift(row), lift(column), self.pick(1, 2, 3, 5, "shift")
        return self.pick(
            *(j <= i, j <= i, j < i, j > i, i + width >= j, equal(i, j), equal(i // 4, j // 4)),
            *[apply("abs", i - j) <= width] * 2,
            *[(j <= i) & (i - j < width)] * 2,
            (apply("abs", i - j) <= 8) & equal((i - j) % self.pick(2, 4), 0),
            (j <= i) & ((j < 2) | (i - j < width)),
            lambda: self.ids(row, column) <= j,
            lambda: j < self.ids(row, column),
            lambda: equal(self.ids(row, "r"), self.ids(column, "r")),
        )

    def condition(self, bound, depth=1):
        i, j = (self.rng.choice(bound) if bound else "shift" for _ in range(2))
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        simple = [equal(lift(i) % 2, 1), lift(i) < 5, lift("flag"), spelled(AMONG, i)]
        simple += [spelled(BETWEEN, 1, i, lift(j) + "shift"), lambda: self.read(bound, "bool")]
        simple += [lambda: self.mask(*self.rng.sample(bound, 2))] * 4 * (len(bound) > 1)
        simple += [lambda: apply(relation, self.read(bound), self.pick(0, 0.25, -0.5))] * 3
        simple += self.wild(lift(WRAPS))
        if depth == 0:
            return self.pick(*simple)
        return self.pick(
            *simple,
            lambda: apply(relation, self.value(bound, 1), self.read(bound)),
            lambda: apply(relation, self.integer(bound, 1), self.integer(bound, 0)),
            lambda: apply(relation, self.unsigned(bound), self.integer(bound, 0)),
            lambda: apply(self.pick("isnan", "isinf", "isfinite"), self.value(bound, 1)),
            lambda: cast("T", apply("uniform", 7, i, j)) < 0.6,
            lambda: cast("bool", self.integer(bound, 0)),
            lambda: apply("not", self.condition(bound, 0)),
            *[lambda: apply(self.pick("and", "or"), *(self.condition(bound, 0) for _ in "ab"))] * 3,
        )

    def unsigned(self, bound):
        u = self.pick(
            lambda: apply("random_bits", 5, *bound[:2]),
            *[lambda: cast("u64", self.integer(bound, 0))] * 3,
            *self.wild(lambda: self.read(bound, "u64")) * 4,
        )
        other = cast("u64", self.integer(bound, 0))
        return self.pick(
            u,
            apply(self.pick(*"+-*%&|^", "//", "minimum", "maximum"), u, other),
            apply(self.pick("<<", ">>"), u, self.pick(1, 7, 33, 63)),
            *self.wild(lambda: apply(self.pick(*"+-*&|^"), u, self.integer(bound, 0))),
        )

    def integer(self, bound, depth):
        if depth == 0:
            return self.pick(
                *map(lift, (*bound, *bound, "shift", 3, -2, "J")),
                *[lambda: self.read(bound, "int")] * 4,
                lambda: cast(self.pick("i64", "i32", "u8", "i8"), self.read(bound) * 8),
            )

        def operand():
            return self.integer(bound, self.rng.randrange(depth))

        def permuted():
            index = self.rng.choice(bound)
            return apply("permuted", 3, index, size_of(index))

        return self.pick(
            *[lambda: apply(self.pick(*"++--**%&|^", "//"), operand(), operand())] * 7,
            *[lambda: apply(self.pick("//", "%"), operand(), self.pick(2, 3, 4, -3, 8))] * 2,
            lambda: apply(self.pick("<<", ">>"), operand(), self.rng.randrange(5)),
            *[lambda: apply(self.pick("minimum", "maximum"), operand(), operand())] * 2,
            lambda: apply(self.pick("abs", "sign", "neg"), operand()),
            lambda: operand() ** self.pick(2, 3),
            *[lambda: cast(self.pick(*INTEGERS), operand())] * 2,
            lambda: cast("i64", self.condition(bound, 0)),
            lambda: cast("i64", self.unsigned(bound)) % 11,
            lambda: Node("popcount", "int", (operand(),), self.pick(*INTEGERS, "u64")),
            lambda: apply(">>", apply("bitcast", self.read(bound, only_inputs=True)), 20),
            *[lambda: where(self.condition(bound, 0), operand(), operand())] * 2,
            *[lambda: self.search(bound)] * 5,
            *[permuted] * bool(bound and self.chance(0.3)),
        )

    def search(self, bound):
        """A reduction that gives an integer."""
        own = self.fresh(bound)
        ranges, inner = self.ranges(own, bound), (*bound, *own)
        position = self.pick("argmax", "argmin")
        return self.pick(
            *[lambda: reduce(position, ranges, self.value(inner, self.pick(0, 0, 1)))] * 3,
            lambda: reduce(position, ranges, self.integer(inner, 0)),
            lambda: self.ranked(position, ranges, self.read(inner), bound),
            lambda: self.ranked(self.pick("max", "min"), ranges, self.integer(inner, 0), bound),
            *[lambda: reduce(self.pick("first", "sum"), ranges, self.condition(inner))] * 2,
            lambda: cast("i64", reduce(self.pick("any", "all"), ranges, self.condition(inner))),
            *[lambda: reduce(self.pick("sum", "max", "min"), ranges, self.integer(inner, 1))] * 2,
            lambda: reduce("prod", ranges, self.integer(inner, 0) % 3 + 1),
        )

    def ranked(self, name, ranges, term, bound):
        """An order statistic, or 0 where its rank is out of range."""
        count = reduce("sum", ranges, lift(1))
        if not any(each.args for each in ranges):
            count = math.prod((lift(size_of(each.data)) for each in ranges), start=lift(1))
        rank = self.pick(*map(lift, (0, 1, 2, *bound)), count // 2, count - 1)
        node = reduce(name, ranges, term, rank)
        return node if self.is_strict else where((rank >= 0) & (rank < count), node, 0)

    # Floats.

    def positive(self, x):
        if not self.is_tame and self.chance(0.25):
            return x
        return self.pick(apply("abs", x) + 1.25, x * x + 1.5)

    def function(self, x):
        def within_one():
            return x if not self.is_tame and self.chance(0.3) else x / (apply("abs", x) + 1.5)

        name = self.rng.choice([*_ANYWHERE, *_POSITIVE, *_WITHIN_ONE])
        if self.is_tame and name in ("exp", "sinh", "cosh", "exp2", "expm1", "tan"):
            return apply(name, within_one())
        if name in _ANYWHERE:
            return apply(name, x)
        return apply(name, self.positive(x) if name in _POSITIVE else within_one())

    def stepped(self, x):
        return self.pick(
            *(apply(name, x * 4) for name in ("floor", "ceil", "round", "trunc", "sign")),
            *(x % 0.75, x // -0.5, cast("T", cast(self.pick("f16", "bf16", "f32", "short"), x))),
        )

    def value(self, bound, depth):
        if depth == 0:
            return self.read(bound)
        a = self.value(bound, depth - 1)

        def other():
            return self.value(bound, self.rng.randrange(depth))

        def biased():
            if not any(tensor.name == "bias" for tensor in self.inputs):
                self.inputs.append(Tensor("bias", "float", (), "T"))
            given = Node("name", "bool", (), "has(bias)")
            return a + where(given, Node("read", "float", (), "bias"), 1)

        rare = [
            lambda: apply("logaddexp", a, other()),
            lambda: spelled(BLEND, a, other()),
            lambda: spelled(FOLDED, a, self.condition(bound, 0)),
            lambda: apply("atan2", a, other()),
            lambda: self.positive(a) ** apply("tanh", other()),
            lambda: self.positive(a) ** self.pick(-1, 0.5, -0.5, 1.5, -2),
            lambda: a + apply(self.pick("normal", "uniform"), 1, *bound[:2]),
            lambda: a * cast("T", spelled(MANTISSA, self.integer(bound, 0))),
            lambda: a + cast("T", self.unsigned(bound) % 5),
            lambda: a / spelled(PI),
            *self.wild(lambda: a + cast("T", cast("f32", self.unsigned(bound)) / 2.0**64)),
            lambda: cast("T", a),
            *[lambda: other() + self.stepped(a)] * 3 * (not self.is_tame),
            *[biased] * self.is_main,
            *[lambda: self.real(self.complex(bound, a))] * 3 * self.has_complex,
        ]
        return self.pick(
            *[lambda: self.function(a)] * 5,
            *[lambda: apply(self.pick(*"+-**"), a, other())] * 7,
            lambda: apply(self.pick(*"+-*/"), a, self.pick(2, 0.5, 0.3, -1, "scale", "scale", 1)),
            lambda: a / self.positive(other()),
            lambda: a ** self.pick(2, 2, 3),
            lambda: apply(self.pick("maximum", "minimum"), a, self.pick(0, 0.25, other, other)),
            lambda: a * (self.integer(bound, 1) % 3),
            *[lambda: where(self.condition(bound), a, self.pick(other, 0))] * 3,
            *[lambda: self.pick(*rare)] * 4,
        )

    def real(self, z):
        return apply(self.pick("real", "imag", "real", "imag", "abs", "angle"), z)

    def complex(self, bound, part=None):
        def plain(part=None):
            if part is None and not self.is_tame and self.chance(0.6):
                return self.read(bound, "complex")
            return apply(
                "complex", part or self.read(bound), self.pick(0.5, lambda: self.read(bound))
            )

        z = plain(part)
        return self.pick(
            z,
            *[lambda: apply(self.pick("sqrt", "log", "exp", "conj", "rsqrt", "neg"), z)] * 3,
            *[lambda: apply(self.pick(*"+-**/"), z, plain())] * 4,
            lambda: z ** self.pick(2, -2, 0.3, 0.5, plain),
            lambda: self.read(bound) * z,
            lambda: where(self.condition(bound, 0), z, self.pick(plain, 0)),
        )

    def reduction(self, bound, depth=1):
        own = self.fresh(bound, self.pick(1, 1, 1, 2))
        ranges, inner = self.ranges(own, bound), (*bound, *own)
        term = self.pick(
            *[lambda: self.read(inner) * self.read(inner)] * 3,
            lambda: self.read(inner),
            *[lambda: self.value(inner, 1)] * 4,
            lambda: self.value(inner, 2),
            *[lambda: self.read(inner) * self.reduction(inner, 0)] * depth,
        )
        if self.chance(0.1):
            return self.ranked(self.pick("max", "min"), ranges, term, bound)
        name = self.pick(*["sum"] * 6, "max", "max", "min", "mean", "logsumexp", "prod")
        if name == "prod" and (self.is_tame or self.chance(0.6)):
            term = 1 + apply("tanh", term) / 4
        node = reduce(name, ranges, term, implicit=self.chance(0.5))
        if name in ("sum", "prod") or not (self.is_tame or self.chance(0.5)):
            return node
        # An empty one is not finite.
        return where(reduce("any", ranges, lift(True)), node, 0)

    def expression(self, bound):
        value = (
            self.reduction(bound) if self.chance(0.55) else self.value(bound, self.pick(1, 2, 2))
        )
        return self.finished(value, bound)

    def finished(self, value, bound):
        """Perhaps with some element-wise work after it."""
        return self.pick(
            *[value] * 6,
            lambda: value + self.read(bound),
            lambda: apply("tanh", value) * self.read(bound),
            lambda: apply("maximum", value, 0),
            lambda: value * "scale",
        )
