"""Arithmetic in PyTorch's `f64` that also finds how far rounding can move each result.

This is Monte Carlo arithmetic (Parker, 1997). A float is a tensor whose last axis holds samples.
Sample 0 is the plain result. In the others, each operation makes a random error of the size that
the compiled one may, and so does each step of its derivative, through a hook. How far the samples
spread is then the conditioning of that one element: `sin(1e6 * x)` gets a million times the room
of `sin(x)`, and a value that is only moved gets none.

Where the manual allows several results that are not close, the samples are made to disagree. That
is a *doubt*: a `floor` within rounding of an integer, the gradient at a tie within rounding, or a
NaN that a mask may drop. Arithmetic spreads it to just the elements that depend on it.

An integer or a bool has no samples. It is a NumPy array, with a mask of where it is unsure.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

SAMPLES = 8
MARGIN = 16
"""The room of an element, over the greatest distance of its samples from the first."""
_POOL = 1 << 16
_NOISE = np.random.default_rng(0).uniform(-1, 1, (2 * _POOL, SAMPLES)) * (np.arange(SAMPLES) > 0)
_DOUBT = np.array([1, np.nan, 0, *[1] * (SAMPLES - 3)])
SURE = np.False_


class Whole(NamedTuple):
    """Integers or bools."""

    values: Any
    unsure: Any = SURE


def data(x):
    """The samples in NumPy. Changing them changes no gradient."""
    return x.numpy(force=True)


def exact(values):
    values = np.asarray(values)
    wide = values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)
    return torch.from_numpy(np.repeat(wide[..., None], SAMPLES, -1))


def room(samples):
    """How far from sample 0 a right result may be. It is infinite where there is a doubt."""
    first = samples[..., :1]
    distance = abs(samples - first)
    if not math.isfinite(distance.sum()):
        same = (samples == first) | (np.isnan(samples) & np.isnan(first))
        distance = np.where(same, 0, np.where(np.isnan(distance), np.inf, distance))
    return MARGIN * distance.max(-1)


def finite(samples):
    return np.isfinite(samples).all(-1)


def _at(x, mask):
    samples = data(x)
    return samples, np.broadcast_to(mask, samples.shape[:-1])


def doubt(x, mask):
    """`x`, which nothing else refers to, may be anything at `mask`."""
    if np.any(mask):
        samples, mask = _at(x, mask)
        samples[mask, 1:3] = _DOUBT[1:3]
    return x


def _is_in_doubt(samples):
    return np.isinf(room(samples)) & np.isfinite(samples).any(-1)


def _doubt_cotangent(g, mask):
    """As a product, so that a tangent which goes back through it is in doubt too."""
    if not np.any(mask):
        return g
    # PyTorch has a tensor of zeros with no memory, and only a clone of that can be changed.
    return doubt(g.clone() * torch.from_numpy(np.where(mask[..., None], _DOUBT, 1)), mask)


def doubt_gradient(x, mask):
    """`x`, whose gradient may be anything at `mask`."""
    if x.requires_grad and np.any(mask):
        x = x.view_as(x)
        x.register_hook(lambda g: g if g is None else _doubt_cotangent(g, np.asarray(mask)))
    return x


def doubt_unless_finite(x):
    """`x`, whose gradient may be anything where it is not finite."""
    if x.requires_grad:
        x.register_hook(lambda g: g if g is None else doubt(g.clone(), ~finite(data(g))))
    return x


def _cancels(cotangent, *operands):
    """Where the cotangents add up to zero along the axes in which a value only repeats.

    Such a value may be computed once. Its cotangent is then that zero, which wins over a NaN.
    """
    axes = tuple(
        n
        for n in range(cotangent.ndim - 1)
        if all(
            np.array_equal(x[..., 0], np.roll(x[..., 0], 1, n), equal_nan=True) for x in operands
        )
    )
    total = cotangent.sum(axes, keepdims=True)
    return finite(total) & (abs(total[..., 0]) <= room(total))


def either_zero(x, mask=True):
    """A zero of `x` may have either sign, at `mask`."""
    samples = data(x)
    if not samples.all():
        zero = (samples[..., 0] == 0) & mask
        samples[zero & (samples[..., 1] == 0), 1] = 0.0
        samples[zero & (samples[..., 2] == 0), 2] = -0.0
    return x


def has_either_sign(samples):
    signs = np.signbit(samples.real)
    return signs.any(-1) & ~signs.all(-1)


def either_infinity(x):
    """An infinity of `x` may be a NaN, and the converse."""
    samples = data(x)
    samples[(~np.isfinite(samples)).all(-1), 1:4] = np.nan, np.inf, -np.inf
    return x


def round_to(values, dtype):
    """To the nearest value of a float type, with a single rounding."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant
    nearest = np.ldexp(np.rint(np.ldexp(values, -exponent)), exponent)
    return np.where(abs(nearest) > float(info.max), np.copysign(np.inf, values), nearest)


class Arithmetic:
    def __init__(self, epsilon, operand_type=None):
        """A product may round its operands to `operand_type`, as tensor cores do."""
        self.epsilon, self.operand_type = epsilon, operand_type
        self.huge = 1e18 if epsilon > 1e-8 else 1e150
        """Beyond this and its reciprocal, one more product could overflow or underflow."""
        self.tiny = 1 / self.huge
        if operand_type == np.float16:
            self.huge = 6e4
        self.scaled_infinity = False
        """Whether a product has met an infinity. Moving a factor may then change it into a NaN."""
        self.spreads_nan = False
        """Whether a gradient's matrix product has met a NaN or an infinity. It multiplies by zero
        what a mask or a range leaves out, so any element of a gradient may then be NaN."""
        self.spreads_nan_forward = False
        """The same for a matrix product of the op itself, and the tangents that are zero."""
        self.hides_nan = False
        """Whether a masked term has become NaN. That need not reach every gradient."""
        self.first_order = True
        self._rng = np.random.default_rng(1)

    def noise(self, shape, is_complex=False):
        """Half of it is shared by all elements, as equal operands make equal errors."""
        count, (start, shared) = math.prod(shape[:-1]), self._rng.integers(_POOL, size=2)
        own = _NOISE[start : start + count] if count <= _POOL else np.resize(_NOISE, shape)
        noise = (own + _NOISE[shared]).reshape(shape)
        return noise + 1j * self.noise(shape) if is_complex else noise

    def jitter(self, x, size):
        """`x` with relative errors of about `size`, in its derivative too."""
        if x.is_complex():
            # The product below turns an infinite part of a cotangent into NaN in both parts.
            x = doubt_unless_finite(x.view_as(x))
        return x * torch.from_numpy(1 + size * self.noise(x.shape, x.is_complex()))

    def shake(self, x, size):
        """Adds absolute errors to `x`, which nothing else refers to."""
        data(x)[...] += np.asarray(size)[..., None] * self.noise(x.shape, x.is_complex())
        return x

    def sum_error(self, count):
        """Equal terms that are added one by one can all round the same way."""
        return self.epsilon * (1 + count / 32)

    def copied(self, x, uses):
        """`x` is a new copy of elements that have `uses` each, whose cotangents are summed."""
        if x.requires_grad:
            size = np.asarray(self.sum_error(uses))[..., None]
            x.register_hook(lambda g: g if g is None else self.jitter(g, size))
        return x

    def broadcast(self, x, shape, points):
        """`points` is how many times the expression around `x` is evaluated in all."""
        if x.shape[:-1] == shape:
            return x
        return self.copied(x.expand(*shape, SAMPLES), points * SAMPLES / max(x.numel(), 1))

    def rounded(self, x, ulps=1):
        x = self.jitter(x, ulps * self.epsilon)
        samples = data(x)
        size = abs(samples[..., 0])
        if not (size.max(initial=1) < self.huge and size.min(initial=1) > self.tiny):
            samples[(size > 0) & (size < self.tiny), 1] = 0
            doubt(x, (size > self.huge) & (size < np.inf))
        return x

    def convert(self, x, dtype):
        """A cast to a float type that is narrower than `f64`."""
        x, info = x.clone(), ml_dtypes.finfo(dtype)
        samples = data(x)
        first, reach = samples[..., 0], room(samples)
        low, high = (round_to(first + side * reach, dtype) for side in (-1, 1))
        samples[...] = round_to(samples, dtype)
        # Both neighbours must be among the samples, wherever either is right.
        between = (low != high) & np.isfinite(reach) & ~np.isnan(first)
        step = np.where(between, (high - low) / 4, 0)
        samples[...] = np.where(between[..., None], data(self.shake(x.clone(), step)), samples)
        doubt(x, np.isinf(step))
        if x.requires_grad:
            x.register_hook(lambda g: g if g is None else self._narrowed(g, info))
        return x

    def _narrowed(self, x, info):
        """`x`, which may have been rounded to a type, or not."""
        x = self.jitter(x, float(info.eps) / 4)
        # A zero stays as it is: that of a doubt must still win over a NaN, and its sign counts.
        samples, error = data(x), float(info.smallest_subnormal) * self.noise(x.shape)
        np.add(samples, error, out=samples, where=samples != 0)
        return doubt(x, (abs(data(x)[..., 0]) > float(info.max) / 2) & finite(data(x)))

    def multiply(self, a, b, contracts, may_drop):
        """Of one shape. With `contracts`, it may be part of a matrix product.

        With `may_drop`, a zero may come from a mask, and the compiler may drop the product.
        """
        info = self.operand_type and ml_dtypes.finfo(self.operand_type)
        factors = [self._narrowed(x, info) if info else x.view_as(x) for x in (a, b)]
        y = self.rounded(factors[0] * factors[1])
        left, right = data(a), data(b)
        # Two zeros of either sign have the same signs in each sample, so their product has one.
        either_zero(y, has_either_sign(left) & has_either_sign(right))
        if not np.isfinite(data(y)).all():
            self.spreads_nan_forward |= contracts
            self.scaled_infinity |= bool(np.isinf(left).any() or np.isinf(right).any())
            has_zero = (left[..., 0] == 0) | (right[..., 0] == 0)
            # An infinity would turn the zero that marks a doubt into NaN, like its other samples.
            is_open = _is_in_doubt(left) | _is_in_doubt(right)
            doubt(y, ~finite(data(y)) & (has_zero & may_drop | is_open | y.is_complex()))

        def doubts(other):
            def at(g, is_zero):
                is_regular = finite(g)
                self.spreads_nan |= contracts and not (is_regular.all() and finite(other).all())
                is_open = (other[..., 0] == 0) & ~is_regular
                if finite(other).all():
                    return is_open
                return is_open | (~finite(other) & ~is_zero & _cancels(g, left, right))

            return at

        self._differentiated(y, factors, [doubts(right), doubts(left)])
        if info and y.requires_grad:
            y = y.view_as(y)
            y.register_hook(lambda g: g if g is None else self._narrowed(g, info))
        return y

    def masked_sum(self, y, a, b):
        """`y` is `a + b` or `a - b`. A `-inf` in `a` may be a mask's, which hides a NaN in `b`."""
        hidden = (data(a)[..., 0] == -np.inf) & ~(data(y) == -np.inf).all(-1)
        self.hides_nan |= bool(hidden.any())
        # If `b` is -inf too, this is the softmax of a row that is masked whole, which is NaN.
        return doubt(y, hidden & np.isnan(data(b)).any(-1))

    def function(self, f, operands, ulps=1, edge=SURE, cancels=0):
        """`f` of operands that have one shape. At an `edge`, rounding may change it utterly.

        Its derivative may have an absolute error of `cancels`, as `1 - tanh(x) ** 2` has.
        """
        operands = [x.view_as(x) for x in operands]
        y = self.rounded(f(*operands), ulps)
        singular = edge
        if not all(np.isfinite(data(x)).all() for x in (y, *operands)):
            self.scaled_infinity |= f is torch.div
            for samples in map(data, operands):
                edge = edge | np.isinf(room(samples)) | (y.is_complex() & ~finite(samples))
                singular = singular | np.isnan(samples).any(-1)
            edge = edge | (y.is_complex() & ~finite(data(y)))
            singular = singular | edge | ~finite(data(y))
        doubt(y, edge)

        def doubts(g, is_zero):
            return ~is_zero & (singular | ~finite(g))

        self._differentiated(y, operands, [doubts] * len(operands), cancels, is_smooth=True)
        return y

    def _differentiated(self, y, operands, doubts, cancels=0, is_smooth=False):
        """Gives the step from `y` back to its operands the language's rules for zeros and NaN."""
        if not y.requires_grad:
            return
        arrived = [None]
        y.register_hook(lambda g: arrived.__setitem__(0, g))

        def hook(doubted, pulled):
            if pulled is None or (g := arrived[0]) is None or not self.first_order:
                return None
            cotangent, samples = data(g), data(pulled)
            is_zero = ~cotangent.any(-1)
            mask = doubted(cotangent, is_zero)
            if not abs(samples).max(initial=0) < self.huge:
                wins = (cotangent == 0) & ~np.isfinite(samples)
                pulled = torch.where(torch.from_numpy(wins), 0, pulled)
                size = abs(data(pulled)[..., 0])
                mask = mask | ((size > self.huge) & (size < np.inf))
                mask = mask | (~finite(data(pulled)) & (is_smooth or pulled.is_complex()))
            if pulled.is_complex():
                # No error in `z` shows in the gradient of `angle(z * w)`, whose parts may cancel.
                pulled = self.jitter(pulled, self.epsilon)
            if cancels:
                pulled = pulled + g * torch.from_numpy(cancels * self.noise(g.shape))
            return _doubt_cotangent(pulled, np.asarray(mask))

        for x, doubted in zip(operands, doubts):
            if x.requires_grad:
                x.register_hook(lambda pulled, doubted=doubted: hook(doubted, pulled))

    def pick(self, terms, groups, ranks, descending, ties_are_open=False):
        """For each group, the position and the value of its term of that rank.

        `terms` has one axis, and `groups` numbers each term's group, or is -1. A group that has no
        such term gets the position -1. The position is unsure if rounding could change it.
        """
        is_float = isinstance(terms, torch.Tensor)
        if is_float:
            keys, reach = data(terms)[:, 0], room(data(terms))
        else:
            keys, reach = terms.values, np.where(terms.unsure, np.inf, np.zeros(len(groups)))
        ordered = (-keys if is_float else ~keys) if descending else keys
        order = np.lexsort((np.where(keys == keys, ordered, 0), keys == keys, groups))
        counts = np.bincount(groups + 1, minlength=len(ranks) + 1)
        exists = (ranks >= 0) & (ranks < counts[1:])
        places = np.where(exists, np.cumsum(counts)[:-1] + ranks, len(order))
        winners = np.append(order, -1)[places]
        chosen = np.append(winners, -1)[groups]
        slack, gap = reach + reach[chosen], abs(keys.astype(float) - keys[chosen])
        gap = np.where(gap == gap, gap, np.where(keys == keys[chosen], 0, np.inf))
        is_other = (chosen >= 0) & (chosen != np.arange(len(groups)))
        rivals = is_other & (gap <= slack) & (slack > 0)
        contested = np.bincount(groups[rivals], minlength=len(ranks)) > 0
        error = np.zeros(len(ranks))
        np.maximum.at(error, groups[rivals], slack[rivals])
        if not is_float:
            values = Whole(np.append(keys, keys.dtype.type(0))[winners], contested)
            values = values._replace(unsure=contested | (np.append(reach, 0)[winners] > 0))
            return Whole(winners, contested), values
        if ties_are_open:
            rivals = rivals | (is_other & ((gap == 0) | np.isnan(keys[chosen])))
            rivals = rivals | ((chosen >= 0) & np.isnan(keys))
        # Among infinities, the first may be a mask's, and the compiler may drop that one.
        rivals = rivals | (is_other & (gap == 0) & np.isinf(keys))
        rivals[chosen[rivals]] = True
        terms = torch.cat([doubt_gradient(terms, rivals), exact([0])])
        values = terms[torch.from_numpy(winners)]
        self.shake(values, np.where(np.isfinite(error), error / MARGIN, 0))
        return Whole(winners, contested), doubt(either_zero(values), np.isinf(error))
