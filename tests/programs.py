"""Random programs that are valid by construction."""

import random

import numpy as np

_SIZES = (1, 2, 3, 5, 8, 13, 16, 19, 33, 40)
_MOST_POINTS = 40_000


class Generator:
    """Index `i` has the size `I`, and likewise `j`, `k` and `l`."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        while True:
            self.sizes = {index: rng.choice(_SIZES) for index in "ijkl"}
            if np.prod(list(self.sizes.values())) <= _MOST_POINTS:
                break
        self.inputs = {
            "a": "ij",
            "b": "kl",
            "c": self.indices(3),
            "e": self.indices(2),
            "g": self.indices(1),
        }
        self.tensors = dict(self.inputs)
        body = [self.statement(f"t{n}") for n in range(rng.randint(1, 5))]
        outputs = sorted({f"t{len(body) - 1}", f"t{rng.randrange(len(body))}"})
        floats = ", ".join(
            f"{name}: T[{', '.join(axes.upper())}]" for name, axes in self.inputs.items()
        )
        self.source = (
            f"op f({floats}, ids: i64[I]) -> ({', '.join(outputs)}) {{\n" + "\n".join(body) + "\n}"
        )

    def arguments(self, seed, grown=0):
        rng, sizes = np.random.default_rng(seed), {i: n + grown for i, n in self.sizes.items()}
        arrays = [rng.standard_normal([sizes[i] for i in axes]) for axes in self.inputs.values()]
        views = [np.ascontiguousarray, np.ascontiguousarray, np.asfortranarray, np.flip]
        pick = random.Random(seed).choice
        return [*(pick(views)(a) for a in arrays), rng.integers(0, sizes["j"], sizes["i"])]

    def indices(self, most, among="ijkl"):
        return "".join(self.rng.sample(among, self.rng.randint(1, min(most, len(among)))))

    def read(self, bound):
        rng = self.rng
        fitting = [name for name, axes in self.tensors.items() if set(axes) <= set(bound)]
        recent = fitting[-2:] if rng.random() < 0.5 else fitting
        name = rng.choice(recent if fitting and rng.random() < 0.9 else list(self.tensors))
        subscripts, odd = [], False
        for index in self.tensors[name]:
            if index in bound and rng.random() < 0.87:
                subscripts.append(index)
                continue
            i, j, odd = rng.choice(bound), rng.choice(bound), True
            forms = [
                f"{i} + 1",
                f"{i} - 2",
                f"2 * {i} + {j} - 1",
                f"{i} // 2",
                f"{i} % 3",
                f"{index.upper()} - 1 - {i}",
                i + " + 0",
            ]
            subscripts.append(rng.choice(forms + ["ids[i]"] * ("i" in bound)))
        text = f"{name}[{', '.join(subscripts)}]"
        return f"({text} ?? {rng.choice([0, 0, 0.5])})" if odd else text

    def value(self, bound, depth):
        rng = self.rng
        if depth == 0:
            return self.read(bound)
        a, b = self.value(bound, depth - 1), self.value(bound, rng.randrange(depth))
        i, j = rng.choice(bound), rng.choice(bound)
        forms = [
            f"({a} + {b})",
            f"({a} - {b})",
            f"{a} * {b}",
            f"{a} * {b}",
            f"tanh({a})",
            f"sin({a})",
        ]
        forms += [
            f"{a} / (2 + sigmoid({b}))",
            f"where({i} <= {j}, {a}, {b})",
            f"maximum({a}, 0.123)",
        ]
        return rng.choice(forms)

    def reduction(self, bound):
        rng, free = self.rng, [index for index in "ijkl" if index not in bound]
        if not free:
            return self.value(bound, 2)
        own = self.indices(2, free)
        ranges = [f"{index} < {index.upper()}" for index in own]
        kind = rng.choice(["sum"] * 5 + ["max", "min", "mean", "logsumexp"])
        if kind == "sum" and rng.random() < 0.25:
            stop = rng.choice([f"{bound[0]} + 1", *["ids[i]"] * ("i" in bound)])
            ranges[0] = f"{own[0]} in {rng.randint(0, 1)}..minimum({stop}, {own[0].upper()})"
        inner = bound + own
        body = (
            f"{self.read(inner)} * {self.read(inner)}"
            if rng.random() < 0.5
            else self.value(inner, 1)
        )
        return f"{kind}[{', '.join(ranges)}]({body})"

    def statement(self, name):
        rng, axes = self.rng, self.indices(3)
        value = rng.choice([self.reduction(axes), self.reduction(axes), self.value(axes, 2)])
        if rng.random() < 0.3:
            value = f"tanh({value}) * {self.read(axes)}"
        left = [f"{index} < {index.upper()}" for index in axes]
        text = f"{name}[{', '.join(left)}] = {value}"
        if (form := rng.random()) < 0.2:
            step, lag = rng.choice(axes), rng.choice([1, 1, 2, -1])
            left = [index if index == step else f"{index} < {index.upper()}" for index in axes]
            before = [
                f"{i} - {lag}" if i == step else rng.choice([i, i, i, f"{i} + 1"]) for i in axes
            ]
            update = (
                f"{name}[{', '.join(left)}] = {value} + sin({name}[{', '.join(before)}] ?? 1) / 2"
            )
            text = f"scan {step} < {step.upper()} {'reversed' * (lag < 0)} {{ {update} }}"
        elif form < 0.35 and "i" in axes and "j" not in axes:
            value, target = self.value(axes, 1), ", ".join(axes).replace("i", "ids[i]")
            axes = axes.replace("i", "j")
            text = f"let {name}: T[{', '.join(axes.upper())}]\n{name}[{target}] += {value} for {', '.join(left)}"
        self.tensors[name] = axes
        return text
