"""What the examples share: the digit images, and the Adam optimiser written as an op."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

import einsmith as es

Array = NDArray[Any]

_OPS = es.compile("""
op adam(w: T[N], g: T[N], m: T[N], v: T[N]; rate = 0.01, step = 1.0) -> (new_w, new_m, new_v) {
    new_m[i] = 0.9 * m[i] + 0.1 * g[i]
    new_v[i] = 0.999 * v[i] + 0.001 * g[i] ** 2
    spread[i] = sqrt(new_v[i] / (1 - 0.999 ** step)) + 1e-8
    new_w[i] = w[i] - rate * new_m[i] / (1 - 0.9 ** step) / spread[i]
}
""")


def digits(random: np.random.Generator) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Images and labels to train on, and a fifth of all that are held out.

    These are the UCI handwritten digits (E. Alpaydin and C. Kaynak), as scikit-learn ships them.
    """
    data = load_digits()
    images, order = (data.images / 8 - 1).astype(np.float32), random.permutation(len(data.target))
    held_out, rest = np.split(order, [len(order) // 5])
    return (images[rest], data.target[rest]), (images[held_out], data.target[held_out])


class Adam:
    """Updates `weights` in place."""

    def __init__(self, weights: dict[str, Array]) -> None:
        self._weights, self._steps = weights, 0
        self._moments = {name: np.zeros((2, w.size), w.dtype) for name, w in weights.items()}

    def update(self, gradients: dict[str, Array], rate: float) -> None:
        self._steps += 1
        for name, gradient in gradients.items():
            w, (m, v) = self._weights[name].ravel(), self._moments[name]
            _OPS.adam(w, gradient.ravel(), m, v, rate=rate, step=self._steps, out=(w, m, v))
