"""Random statements. Each method gives a list of them, and adds what they define to `locals`."""

import itertools

from expressions import BETWEEN, INTEGERS, Expressions, equal
from trees import (
    WRAPS,
    Node,
    Signature,
    Tensor,
    apply,
    define,
    lift,
    listed,
    operator,
    ranged,
    read,
    reduce,
    scan,
    size_of,
    spelled,
    where,
)

MAX_STEPS = 40
MAX_SLICES = 12
"""The oracle runs steps and slices one by one."""


class Statements(Expressions):
    def __init__(self, *arguments, numbers=None, **named):
        super().__init__(*arguments, **named)
        self.numbers = numbers or itertools.count()

    def local(self, axes, kind="float", dtype=None):
        style = self.pick("", "", "implicit", "implicit", "packed")
        return Tensor(f"t{next(self.numbers)}", kind, tuple(axes), dtype, style)

    def defined(self, axes, value, dtype=None):
        """The statement, and a read of its tensor."""
        self.locals.append(tensor := self.local(axes, value.kind, dtype))
        return define(tensor, value), read(tensor)

    def axes(self):
        """Often those of the statement before, so that the two can fuse."""
        if self.locals and self.chance(0.6):
            axes = self.locals[-1].axes
            if axes and self.points(axes) <= 2000:
                return axes if self.chance(0.6) else self.some(axes)
        return self.fresh((), self.pick(0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3), most=1500)

    def plain(self):
        axes = self.axes()
        dtype = self.pick(*[None] * 7, "T", self.other_type)
        if not self.chance(0.07):
            return [self.defined(axes, self.expression(axes), dtype)[0]]
        values = [self.expression(axes), self.value(axes, 1)]
        self.locals.append(tensor := self.local(axes, dtype=dtype))
        condition = self.pick(
            lift("flag"), lift("I") > "J", equal(lift("K") % 2, 0), *self.wild(lift(WRAPS))
        )
        return [Node("if", "statement", (condition, *(listed(define(tensor, x)) for x in values)))]

    def integers(self):
        axes = self.axes()
        if self.chance(0.2):
            return [self.defined(axes, self.condition(axes))[0]]
        if not self.is_tame and self.chance(0.15):
            return [self.defined(axes, self.words(axes))[0]]
        dtype = self.pick(None, None, self.rng.choice(INTEGERS))
        return [self.defined(axes, self.integer(axes, self.pick(1, 2, 2, 3)), dtype)[0]]

    def words(self, axes):
        """A `u64`, or the position of an extreme one."""
        own = self.fresh(axes)
        name = self.pick(None, "max", "min", "argmax", "argmin")
        if not name:
            return self.unsigned(axes)
        return reduce(name, self.ranges(own, axes), self.unsigned((*axes, *own)))

    def paired(self):
        """Complex tensors."""
        if not self.has_complex:
            return self.plain()
        axes = self.axes()
        own = self.fresh(axes)
        inner, ranges = (*axes, *own), self.ranges(own, axes)
        value = self.pick(
            lambda: self.complex(axes),
            lambda: reduce("sum", ranges, self.complex(inner) * self.complex(own)),
            lambda: reduce("sum", ranges, self.complex(inner)),
            lambda: reduce("prod", ranges, 1 + self.complex(inner) / 16),
        )
        first, z = self.defined(axes, value)
        if self.is_tame or self.chance(0.6):
            return [first, self.defined(axes, self.real(z))[0]]
        return [first]

    def scatter(self):
        axes = self.axes() or self.fresh(())
        kind = self.pick(*["float"] * 8, "int", "complex" if self.has_complex else "int")
        combine = self.pick("+=", "+=", "+=", "max=", "min=") if kind != "complex" else "+="
        updates = []
        for _ in range(self.pick(1, 1, 2)):
            own = self.some(axes) if self.chance(0.6) else ()
            own += self.fresh(own, self.pick(0, 1, 1) if own else self.pick(1, 2))
            at = [i if i in own and self.chance(0.7) else self.subscript(i, own) for i in axes]
            guards = [spelled(BETWEEN, 0, s, size_of(i)) for s, i in zip(at, axes) if s is not i]
            guards = [guard for guard in guards if not (self.is_strict and self.chance(0.5))]
            guards += [self.condition(own, 0)] * self.chance(0.25)
            guard = guards.pop() if guards else lift(True)
            for other in guards:
                guard &= other
            value = {"float": self.value, "int": self.integer}.get(kind)
            value = value(own, self.pick(0, 1)) if value else self.complex(own)
            parts = listed(*self.ranges(own, ())), listed(*at), value, guard
            updates.append(Node("update", "update", parts))
        dtype = {"float": "T", "complex": "C", "int": self.pick("i64", "i64", "i32", "u8")}[kind]
        self.locals.append(tensor := self.local(axes, kind, dtype))
        statements = [Node("scatter", "statement", tuple(updates), (tensor, combine))]
        if kind == "complex" and self.is_tame:
            statements.append(self.defined(axes, apply("imag", read(tensor)))[0])
        elif kind == "float" and combine != "+=" and (self.is_tame or self.chance(0.5)):
            limited = apply("minimum", apply("maximum", read(tensor), -7.5), 7.5)
            statements.append(self.defined(axes, limited)[0])
        return statements

    # Scans.

    def stepping(self, count, most=MAX_STEPS):
        """Axes, and for some of them how far back a step looks, which is negative if reversed."""
        steps = self.fresh((), count, most=most)
        axes = [*steps, *self.fresh(steps, self.pick(0, 1, 1, 2), most=800)]
        if self.chance(0.5):
            self.rng.shuffle(axes)
        return tuple(axes), {step: self.pick(1, 1, 1, 2, -1) for step in steps}

    def in_scans(self, statements, steps, may_stop=0.25):
        """`steps` has the innermost first."""
        for n, (step, lag) in enumerate(steps.items()):
            stop, bound = False, tuple(steps)[n:]
            if self.chance(may_stop):
                stop = self.pick(
                    lift(step) >= self.pick(1, 3, "shift"),
                    lambda bound=bound: self.read(bound, only_inputs=True) > 0.75,
                )
                last = statements[-1]
                if last.op == "define" and last.data.kind == "float" and self.chance(0.4):
                    rest = [index for index in last.data.axes if index not in bound]
                    state = read(last.data)
                    stop = (reduce("max", rest, state) if rest else state) > 1.3
            statements = [scan(step, statements, lag < 0, stop)]
        return statements

    def earlier(self, tensor, step, lag, default, moved=()):
        at = [lift(i) - lag if i == step else lift(i) + 1 if i in moved else i for i in tensor.axes]
        return apply("??", read(tensor, *at), default)

    def scan(self):
        axes, steps = self.stepping(self.pick(1, 1, 1, 2))
        tensor = self.local(axes, dtype=self.pick(None, None, None, "T"))
        others = [index for index in axes if index not in steps]

        def state():
            step, lag = self.rng.choice(list(steps.items()))
            moved = [index for index in others if self.chance(0.2)]
            return self.earlier(tensor, step, lag, self.pick(0, 1), moved)

        def history():
            step, lag = self.rng.choice(list(steps.items()))
            (past,) = self.fresh(axes, 1, step[0], most=10**6)
            limits = (0, step) if lag > 0 else (lift(step) + 1, size_of(step))
            term = read(tensor, *(past if i == step else i for i in axes))
            term *= self.operand((step, past)) / size_of(step)
            return reduce("sum", [ranged(past, *limits)], term)

        def mixed():
            (step, lag), (unit,) = (
                next(iter(steps.items())),
                self.fresh(axes, 1, others[-1][0], 10**6),
            )
            at = [lift(i) - lag if i == step else unit if i == others[-1] else i for i in axes]
            term = apply("??", read(tensor, *at), 0) * self.operand((unit, others[-1]))
            return apply("tanh", reduce("sum", [unit], term) / size_of(unit))

        def scattered():
            moved, along = self.local(axes, dtype="T"), others[-1]
            to = self.subscript(along, axes)
            at = listed(*(to if i == along else i for i in axes))
            guard = spelled(BETWEEN, 0, to, size_of(along))
            parts = listed(*self.ranges(others, tuple(steps))), at, apply("sin", state()), guard
            update, combine = Node("update", "update", parts), self.pick("+=", "+=", "max=")
            statements.append(Node("scatter", "statement", (update,), (moved, combine)))
            return apply("tanh", apply("maximum", read(moved), -7.5) / 2)

        statements = []
        recurrence = self.pick(
            *self.wild(scattered) * bool(others),
            lambda: apply(self.pick("sin", "tanh"), state()) / 2,
            lambda: apply(self.pick("maximum", "logaddexp"), state(), state() - 1) / 2,
            *[history] * (self.points(axes) <= 400),
            *[mixed] * 2 * bool(others and self.points(axes) <= 400),
        )
        if self.chance(0.3):
            gate, recurrence = self.defined(axes, apply("tanh", self.read(axes)) * recurrence)
            statements.append(gate)
            self.locals.pop()
        term = self.expression(axes) if self.chance(0.25) else self.value(axes, self.pick(0, 0, 1))
        statements.append(define(tensor, term + recurrence))
        self.locals.append(tensor)
        return self.in_scans(statements, steps) + self.after_scan(tensor, steps)

    def linear_scan(self):
        """Its steps compose, so that it may run in blocks."""
        axes, steps = self.stepping(1, self.pick(MAX_STEPS, MAX_STEPS, 140))
        ((step, lag),) = steps.items()
        steps[step] = lag = -1 if lag < 0 else 1
        kind = self.pick(*["float"] * 8, "int", "complex" if self.has_complex else "float")
        tensor = self.local(axes, kind)
        state = self.earlier(tensor, step, lag, self.pick(0, 0, 1))
        if kind == "int":
            value = apply(self.pick("+", "maximum", "minimum"), state, self.read(axes, "int") + 0)
        elif kind == "complex":
            value = apply("exp", apply("complex", -0.5, self.read(axes))) * state + self.read(axes)
        else:
            term = self.value(axes, self.pick(0, 0, 1))
            value = self.pick(
                term + state,
                apply(self.pick("maximum", "minimum"), state, term),
                *[lambda: apply("tanh", self.read(axes)) * state + term] * 2,
                state * 0.75 - term,
                lambda: where(self.condition(axes, 0), 0, state) + term,
            )
        self.locals.append(tensor)
        statements = self.in_scans([define(tensor, value)], steps, may_stop=0.1)
        if kind == "complex":
            return [*statements, self.defined(axes, apply("real", read(tensor)))[0]]
        return statements + self.after_scan(tensor, steps)

    def after_scan(self, tensor, steps):
        """The readers for which a scan need not keep its history."""
        step, lag = next(iter(steps.items()))
        others = [index for index in tensor.axes if index not in steps]
        if tensor.kind != "float" or self.chance(0.5):
            return []
        if others and self.chance(0.5):
            term = read(tensor) * self.operand((step, others[-1]))
            kept = [index for index in tensor.axes if index != others[-1]]
            return [self.defined(kept, reduce("sum", others[-1:], term))[0]]
        last = lift(size_of(step)) - 1 if lag > 0 else 0
        value = apply("??", read(tensor, *(last if i == step else i for i in tensor.axes)), 0)
        return [self.defined([index for index in tensor.axes if index != step], value)[0]]

    # Calls.

    def source(self):
        """A float tensor with some axes, to give to an op."""
        usable = [t for t in self.locals if t.kind == "float" and t.axes]
        usable = [t for t in usable if self.points(t.axes) <= 1500 and len(t.axes) < 4]
        if usable and self.chance(0.7):
            return usable[-1]
        axes = self.fresh((), self.pick(1, 2, 2, 3), "ijkl", 1500)
        return self.new_input(axes) or self.inputs[0]

    def call(self):
        """Of a random op or of the standard library, perhaps on slices and perhaps in a scan."""
        source = self.source()
        sliced = [index for index in source.axes if self.chance(0.5)]
        while self.points(sliced) > MAX_SLICES:
            sliced.pop(self.rng.randrange(len(sliced)))
        whole = tuple(index for index in source.axes if index not in sliced)
        steps = {index: self.pick(1, 1, 2, -1) for index in sliced if self.chance(0.4)}

        def slice_of(tensor, **moved):
            at = (lift(moved.get(i, i)) if i in sliced else _whole(i) for i in tensor.axes)
            return Node("read", "float", tuple(at), tensor.name)

        arguments = [slice_of(source)]
        if sliced and self.chance(0.3):
            moved = slice_of(source, **{sliced[0]: self.subscript(sliced[0], sliced)})
            arguments = [apply("??", moved, self.pick(0.5, arguments[0]))]
        parameters = [Tensor("x0", "float", whole)]
        if whole and not steps and self.chance(0.45):
            callee, shapes = self.standard(parameters[0])
        else:
            if shared := whole and self.chance(0.4) and self.new_input(self.some(whole)):
                parameters.append(Tensor("x1", "float", shared.axes))
                arguments.append(slice_of(shared))
            parameters += [Tensor("x2", "float", whole)] * bool(steps)
            callee, shapes = self.callee(parameters, keeps_shape=bool(steps))
        results = []
        for kind, axes in shapes:
            is_alike = axes == whole
            results.append(self.local(source.axes if is_alike else (*sliced, *axes), kind))
        if steps:
            results[0] = results[0]._replace(dtype="T")
            step, lag = next(iter(steps.items()))
            before = slice_of(results[0], **{step: lift(step) - lag})
            arguments.append(apply("??", before, self.pick(0, slice_of(source))))
        self.locals += results
        data = tuple(results), tuple(index for index in source.axes if index in sliced)
        return self.in_scans([Node("call", "statement", (callee, *arguments), data)], steps, 0.15)

    def broadcast(self):
        """A call of an op whose inputs are packs that broadcast. It rounds to their type."""
        source = self.source()
        if self.other_type != "T" or not source.axes:
            return self.plain()
        if not (other := self.new_input(source.axes[self.pick(0, -1, -1) :])):
            return self.plain()
        name, symbol = self.pick(("add", "+"), ("multiply", "*"))
        inputs = Tensor("x0", "float", source.axes), Tensor("x1", "float", other.axes)
        meaning = define(Tensor("y", "float", source.axes, "T"), apply(symbol, *map(read, inputs)))
        callee = operator(Signature(f"std.{name}", inputs, ("y",), ""), [meaning])
        arguments = (read(tensor, *map(_whole, tensor.axes)) for tensor in (source, other))
        self.locals.append(result := self.local(source.axes))
        return [Node("call", "statement", (callee, *arguments), ((result,), ()))]

    def callee(self, parameters, keeps_shape):
        """A random op, and the kind and the axes of its results."""
        inner = type(self)(
            self.rng, self.program, self.is_tame, parameters=parameters, numbers=self.numbers
        )
        x, name = parameters[0], f"g{next(self.numbers)}"
        has_rule = self.chance(0.3)
        body = self.pick(list, list, inner.plain, inner.scatter, inner.linear_scan)
        axes = x.axes if has_rule or keeps_shape else self.pick(x.axes, x.axes, x.axes[1:])
        rest = [index for index in x.axes if index not in axes]
        last = inner.read_of(inner.locals[-1], x.axes) if body else read(x)
        value = inner.value(x.axes, self.pick(0, 1)) + (
            inner.real(last) if last.kind == "complex" else last
        )
        value = reduce("sum", rest, value) if rest else value
        if parameters[-1].name == "x2":
            value += apply("sin", read(parameters[-1])) / 2
        statement, y = inner.defined(axes, value)
        body.append(statement)
        outputs, rule = [inner.locals[-1]], []
        if has_rule:
            cotangent = read(outputs[0]._replace(name=f"d.{y.data}"))
            clipped = apply("maximum", apply("minimum", cotangent, 0.5), -0.5)
            gradient = self.pick(clipped, cotangent * read(x), 2 * cotangent * apply("cos", y))
            rule = [define(x._replace(name="d.x0"), gradient)]
        elif self.chance(0.25):
            body.append(inner.defined((), reduce("sum", axes, y) if axes else y * 2)[0])
            outputs.append(inner.locals[-1])
        signature = Signature(name, tuple(parameters), tuple(t.name for t in outputs))
        return operator(signature, body, rule), [(t.kind, t.axes) for t in outputs]

    def standard(self, x):
        """An op of the standard library, with a body that says what it means."""
        position = self.rng.randrange(len(x.axes))
        index, attributes = x.axes[position], f", axis = {position - len(x.axes) * self.pick(0, 1)}"
        other, axes = f"{index[0]}9", x.axes

        def at(subscript):
            return read(x, *(subscript if i == index else i for i in x.axes))

        shifted = read(x) - apply("stop_gradient", reduce("max", [other], at(other)))
        peak = apply("stop_gradient", reduce("max", [f"{index[0]}8"], at(f"{index[0]}8")))
        total = reduce("sum", [other], apply("exp", at(other) - peak))
        name, value = self.pick(
            ("softmax", apply("exp", shifted) / total),
            ("softmax", apply("exp", shifted) / total),
            ("log_softmax", shifted - apply("log", total)),
            ("cumsum", reduce("sum", [ranged(other, 0, lift(index) + 1)], at(other))),
            ("flip", at(size_of(index) - lift(index) - 1)),
            ("sort", reduce("max", [other], at(other), index)),
            ("argsort", reduce("argmax", [other], at(other), index)),
            ("transpose", read(x)),
        )
        if self.points((*x.axes, index, index)) > 100_000 or name == "transpose":
            order = self.rng.sample(range(len(axes)), len(axes))
            name, value, attributes = "transpose", read(x), f", axes = {tuple(order)}"
            axes = tuple(axes[n] for n in order)
        attributes += ", descending = true" * ("sort" in name)
        y = Tensor("y", value.kind, axes)
        signature = Signature(f"std.{name}", (x,), ("y",), attributes)
        return operator(signature, [define(y, value)]), [(y.kind, axes)]


def _whole(index):
    return Node("whole", "int", (), index)
