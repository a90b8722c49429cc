"""What the language's operators and functions mean, for the oracle.

Floats are PyTorch's, with the samples of `samples.py`. Integers are NumPy's.
"""

import math
import operator

import draws
import numpy as np
import torch
from samples import (
    SURE,
    Whole,
    data,
    doubt,
    doubt_gradient,
    either_zero,
    exact,
    finite,
    room,
    round_to,
)

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
_ON_INTEGERS = {"+": np.add, "-": np.subtract, "*": np.multiply, "//": np.floor_divide, "%": np.mod}
_ON_INTEGERS |= {"&": np.bitwise_and, "|": np.bitwise_or, "^": np.bitwise_xor, "neg": np.negative}
_ON_INTEGERS |= {"<<": np.left_shift, ">>": np.right_shift, "**": np.power, "abs": np.abs}
_ON_INTEGERS |= {"maximum": np.maximum, "minimum": np.minimum, "sign": np.sign}
_MAY_OVERFLOW = {op: _ON_INTEGERS[op] for op in ("+", "-", "*", "neg", "**", "abs")}
_MAY_OVERFLOW["<<"] = lambda a, b: a * 2**b


def _to_integer(x):
    return abs(x - np.rint(x))


def _to_pole(x):
    return np.where(x > 0, x, _to_integer(x))


def _to_cut(z):
    return np.where(z.real < 0, abs(z.imag), abs(z))


_EDGES = dict.fromkeys(("sqrt", "rsqrt", "log", "log2", "sign"), abs)
_EDGES |= dict.fromkeys(("asin", "acos", "atanh", "erfinv", "acosh"), lambda x: abs(abs(x) - 1))
_EDGES |= dict.fromkeys(("floor", "ceil", "trunc"), _to_integer)
_EDGES |= {"log1p": lambda x: abs(x + 1), "tan": lambda x: abs(np.cos(x))}
_EDGES |= {"round": lambda x: _to_integer(x + 0.5), "lgamma": _to_pole, "digamma": _to_pole}
"""How far an argument is from a jump, a pole or the end of the domain."""
_STEPS = ("floor", "ceil", "trunc", "round", "sign")
_TRIGAMMA_ERROR = 1e-9
"""PyTorch's derivative of `digamma` is no better."""


def _near(x, distance):
    samples = data(x)
    reach = room(samples)
    return (distance(samples[..., 0]) <= reach) & ((reach > 0) | x.is_complex())


def _shape(x):
    return x.values.shape if isinstance(x, Whole) else tuple(x.shape[:-1])


class Operators:
    def __init__(self, arithmetic):
        self.arithmetic = arithmetic

    def as_float(self, x, is_complex=False):
        """An integer or a literal may be rounded to `f32` when it meets a float."""
        if isinstance(x, Whole):
            values, unsure = np.broadcast_arrays(*x)
            wide = values.astype(float)
            inexact = (round_to(wide, np.float32) != wide) & np.isfinite(wide)
            x = exact(wide)
            if inexact.any():
                x = self.arithmetic.jitter(x, self.arithmetic.epsilon * inexact[..., None])
            x = doubt(x, unsure)
        return x.to(torch.complex128) if is_complex else x

    def aligned(self, operands, points, is_complex=False):
        shape = np.broadcast_shapes(*map(_shape, operands))
        floats = (self.as_float(x, is_complex) for x in operands)
        return [self.arithmetic.broadcast(x, shape, points) for x in floats]

    def select(self, condition, a, b, points):
        holds, unsure = condition
        if isinstance(a, Whole) and isinstance(b, Whole) and a.values.dtype.kind != "f":
            if b.values.dtype.kind != "f":
                dtype = bool if a.values.dtype == b.values.dtype == bool else np.int64
                dtype = np.uint64 if a.values.dtype == np.uint64 else dtype
                values = np.where(holds, a.values.astype(dtype), b.values.astype(dtype))
                return Whole(values, unsure | np.where(holds, a.unsure, b.unsure))
        is_complex = any(isinstance(x, torch.Tensor) and x.is_complex() for x in (a, b))
        shape = np.broadcast_shapes(np.shape(holds), np.shape(unsure), _shape(a), _shape(b))
        sides = (self.as_float(x, is_complex) for x in (a, b))
        a, b = (doubt_gradient(self.arithmetic.broadcast(x, shape, points), unsure) for x in sides)
        return doubt(torch.where(torch.tensor(holds)[..., None], a, b), unsure)

    def cast(self, x, dtype):
        if dtype.kind == "c":
            return self.arithmetic.rounded(self.as_float(x, is_complex=True))
        if dtype.kind not in "iub":
            x = self.as_float(x)
            return x if dtype == np.float64 else self.arithmetic.convert(x, dtype)
        if isinstance(x, Whole):
            return Whole(x.values.astype(dtype), x.unsure)
        if dtype.kind == "b":
            return self.compare("!=", x, Whole(np.asarray(0)))

        def saturated(values):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            inside = np.where((values > low) & (values < high), values, 0).astype(dtype)
            return np.where(values >= high, dtype.type(high), np.where(values <= low, low, inside))

        first, reach = data(x)[..., 0], room(data(x))
        unsure = np.isinf(reach) | (saturated(first - reach) != saturated(first + reach))
        return Whole(saturated(first), unsure)

    def compare(self, op, a, b):
        if all(isinstance(x, Whole) and x.values.dtype.kind != "f" for x in (a, b)):
            return Whole(np.asarray(_COMPARISONS[op](a.values, b.values)), a.unsure | b.unsure)
        a, b = (data(self.as_float(x)) for x in (a, b))
        slack, (a, b) = room(a) + room(b), (a[..., 0], b[..., 0])
        unsure = np.isinf(slack) | ((abs(a - b) <= slack) & (slack > 0))
        return Whole(np.asarray(_COMPARISONS[op](a, b)), unsure)

    def on_integers(self, node, operands):
        op, unsure = node.op, SURE
        for x in operands:
            unsure = unsure | x.unsure
        values = [x.values for x in operands]
        if op == "popcount":
            word = values[0].astype(f"u{int(node.data[1:]) // 8}")
            return Whole(np.bitwise_count(word).astype(np.int64), unsure)
        if op == "random_bits":
            return Whole(draws.bits(op, *values), unsure)
        values = [x.astype(np.uint64 if node.kind == "u64" else np.int64) for x in values]
        if op == "permuted":
            return Whole(draws.permuted(*values), unsure)
        if op in _MAY_OVERFLOW and node.kind != "u64":
            # Only a `u64` is promised to wrap.
            unsure = unsure | (abs(_MAY_OVERFLOW[op](*(x.astype(float) for x in values))) > 9.2e18)
        return Whole(np.asarray(_ON_INTEGERS[op](*values)), unsure)

    def inspect(self, op, x):
        """`isnan`, `isinf`, `isfinite`, and the bits of an `f32`."""
        if op != "bitcast":
            samples = data(self.as_float(x))
            return Whole(np.asarray(getattr(np, op)(samples[..., 0])), np.isinf(room(samples)))
        samples = data(self.cast(x, np.dtype("f4"))).astype("f4")
        words = samples.view("i4")
        return Whole(words[..., 0], (words != words[..., :1]).any(-1) | np.isnan(samples[..., 0]))

    def draw(self, op, arguments):
        word = draws.bits(op, *(x.values for x in arguments))
        arithmetic = self.arithmetic
        if op == "uniform":
            # In `f32` it has only the first 24 of these bits.
            value = arithmetic.shake(exact((word >> 11) * 2.0**-53), arithmetic.epsilon)
        else:
            size, angle = (
                exact((half & 0xFFFFFFFF) // 2 * 2.0**-31) for half in (word >> 32, word)
            )
            radius = self.smooth("sqrt", -2 * self.smooth("log", size + 2.0**-32))
            value = radius * self.smooth("cos", angle * (2 * math.pi))
        for x in arguments:
            doubt(value, x.unsure)
        return value

    def smooth(self, name, x):
        """An accurate function gives the value at an argument that is a rounding error away."""
        arithmetic, epsilon = self.arithmetic, self.arithmetic.epsilon
        x = arithmetic.jitter(x, epsilon)
        distance = _to_cut if x.is_complex() and name != "exp" else _EDGES.get(name)
        edge = _near(x, distance) if distance else SURE
        cancels = epsilon if name in ("tanh", "sigmoid", "lgamma", "expm1") else 0
        cancels = max(epsilon, _TRIGAMMA_ERROR) if name == "digamma" else cancels
        y = arithmetic.function(getattr(torch, name), [x], 2, edge, cancels)
        return arithmetic.shake(y, 4 * epsilon) if name in ("lgamma", "digamma") else y

    def on_floats(self, node, operands, scope):
        op, arithmetic = node.op, self.arithmetic
        is_complex = any(arg.kind == "complex" for arg in node.args)
        # No mask is hidden in a read of one of the program's inputs, whose names are letters.
        is_plain = scope.is_main and all(x.op == "read" and len(x.data) == 1 for x in node.args)
        if op == "*":
            is_broadcast = len({_shape(x) for x in operands} - {()}) > 1
            # It takes three indices, of which those of calls on slices are not in scope.
            has_indices = len(scope.indices) > 2 or (not scope.is_main and scope.repeats > 1)
            contracts = has_indices and (is_broadcast or scope.in_sum)
            a, b = self.aligned(operands, scope.points, is_complex)
            return arithmetic.multiply(a, b, contracts, may_drop=not is_plain)
        x, *rest = self.aligned(operands, scope.points, is_complex)
        match op:
            case "+" | "-":
                y = either_zero(arithmetic.rounded(x + rest[0] if op == "+" else x - rest[0]))
                if is_complex:
                    return doubt(y, ~finite(data(y)))
                return y if is_plain else arithmetic.masked_sum(y, x, rest[0])
            case "neg":
                return -x
            case "stop_gradient":
                return x.detach()
            case "complex":
                return torch.complex(x, rest[0])
            case "conj":
                return torch.conj_physical(x)
            case "real" | "imag":
                return either_zero(getattr(torch, op)(x).clone())
            case "abs" | "angle" if is_complex:
                edge = _near(x := arithmetic.rounded(x), abs if op == "abs" else _to_cut)
                return arithmetic.function(getattr(torch, op), [x], 2, edge | ~finite(data(x)))
            case "abs":
                return doubt_gradient(x, _near(x, abs) | np.isnan(data(x)).any(-1)).abs()
            case "maximum" | "minimum":
                return self._extreme(op, x, rest[0])
            case _ if op in _STEPS:
                samples = data(x)
                if op == "sign":
                    y = np.where(samples == 0, samples, np.sign(samples))
                else:
                    y = getattr(np, op)(samples)
                edge = _near(x, _EDGES[op]) | np.isinf(room(samples))
                return doubt(torch.from_numpy(y), edge)
        if not rest:
            return self.smooth(op, x)
        return self._binary(node, x, rest[0])

    def _extreme(self, op, a, b):
        """A tie goes to the second operand. Nothing is promised of the gradient of a NaN."""
        has_nan = np.isnan(data(a)).any(-1) | np.isnan(data(b)).any(-1)
        terms = torch.stack([doubt_gradient(x, has_nan) for x in (b, a)]).reshape(-1, a.shape[-1])
        count = len(terms) // 2
        groups, ranks = np.tile(np.arange(count), 2), np.zeros(count, int)
        return self.arithmetic.pick(terms, groups, ranks, op == "maximum")[1].reshape(a.shape)

    def _binary(self, node, a, b):
        op, arithmetic = node.op, self.arithmetic
        if op == "/":
            y = arithmetic.function(torch.div, [a, b], 2, _near(b, abs))
            # A zero from a mask may be dropped along with what it is divided by.
            return doubt(y, (data(a)[..., 0] == 0) & np.isnan(data(y)[..., 0]))
        if op in ("%", "//"):
            left, right = data(a), data(b)
            quotient = np.floor_divide(left, right)
            slack = room(left) + abs(quotient[..., 0]) * room(right)
            gap = _to_integer(left[..., 0] / right[..., 0]) * abs(right[..., 0])
            edge = ((gap <= slack) & (slack > 0)) | np.isinf(room(left))
            if op == "//":
                return doubt(either_zero(arithmetic.rounded(torch.from_numpy(quotient))), edge)
            return either_zero(arithmetic.function(torch.remainder, [a, b], 1, edge))
        is_constant = node.args[1].op == "literal"
        a, b = arithmetic.rounded(a), b if is_constant and op == "**" else arithmetic.rounded(b)
        if op == "**":
            is_product = is_constant and node.args[1].data in (2, 3)
            edge = SURE if is_product else _near(a, _to_cut if a.is_complex() else abs)
            if not a.is_complex():
                # A negative base has a power only if the exponent is, or rounds to, an integer.
                edge = edge | ((data(a)[..., 0] < 0) & _near(b, _to_integer))
            return arithmetic.function(torch.pow, [a, b], 2, edge)
        if op == "atan2":
            edge = (_near(a, abs) & (data(b)[..., 0] <= room(data(b)))) | (
                (data(a)[..., 0] == 0) & (data(b)[..., 0] == 0)
            )
            # The sign of a zero picks the side of the cut, and the samples have each that it may.
            return arithmetic.function(torch.atan2, [a, b], 2, edge)
        assert op == "logaddexp", op
        y = arithmetic.function(torch.logaddexp, [a, b], 2)
        return arithmetic.shake(y, arithmetic.epsilon)
