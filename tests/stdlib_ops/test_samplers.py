"""Seeded tests of each sampler's distribution, against SciPy."""

import numpy as np
import pytest
from scipy import sparse, stats
from support import close, normal, same

import einsmith as es

std = es.std
DRAWS = 40_000
LEAST_P = 1e-3

CONTINUOUS = [
    ("random_normal", (2.0, 3.0), stats.norm(2, 3)),
    ("random_exponential", (1e-3,), stats.expon(scale=1e-3)),
    ("random_exponential", (1e6,), stats.expon(scale=1e6)),
    *(("random_gamma", (a, 2.0), stats.gamma(a, scale=2)) for a in (0.05, 0.9, 1.0, 7.5, 1e9)),
]
COUNTS = [
    *(("random_poisson", (m,), stats.poisson(m)) for m in (0.02, 3.0, 9.99, 10.0, 900.0, 1e12)),
    *(
        ("random_negative_binomial", (k, p), stats.nbinom(k, p))
        for k, p in ((0.5, 0.9), (3.0, 0.4), (1e6, 1e-3))
    ),
    ("random_generalized_negative_binomial", (4.0, 0.5), stats.nbinom(2, 1 / 3)),
    ("random_generalized_negative_binomial", (1e7, 0.1), stats.nbinom(10, 1 / (1 + 1e6))),
    ("random_generalized_negative_binomial", (4.0, 0.0), stats.poisson(4)),
]


def fits(counts, distribution):
    """Spreading each count over its share of [0, 1] makes a discrete sample uniform."""
    low, high = distribution.cdf(counts - 1), distribution.cdf(counts)
    spread = low + np.random.default_rng(0).random(counts.shape) * (high - low)
    return stats.kstest(spread, "uniform").pvalue > LEAST_P


@pytest.mark.parametrize(("name", "parameters", "distribution"), CONTINUOUS)
def test_continuous(name, parameters, distribution):
    draws = std[name](*map(np.float64, parameters), 5, shape=DRAWS)
    assert stats.kstest(draws, distribution.cdf).pvalue > LEAST_P


@pytest.mark.parametrize(("name", "parameters", "distribution"), COUNTS)
def test_counts(name, parameters, distribution):
    draws = std[name](*map(np.float64, parameters), 5, shape=DRAWS)
    assert draws.dtype == np.int64
    assert fits(draws, distribution)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("name", "parameters", "_"), [CONTINUOUS[0], CONTINUOUS[4], COUNTS[1], COUNTS[4], COUNTS[7]]
)
def test_every_backend_draws_the_same(on, name, parameters, _):
    inputs = [np.full((3, 1), value) for value in parameters]
    draws = on(std[name])(*inputs, 5, shape=(2, 19))
    assert draws.shape == (3, 1, 2, 19)
    close(draws.astype(np.float64), std[name].on("reference")(*inputs, 5, shape=(2, 19)))


@pytest.mark.parametrize("dtype", ["f16", "f32", "f64"])
def test_uniform_and_randn(dtype):
    draws = std.random_uniform(1, shape=DRAWS, low=-1, high=3, dtype=dtype)
    assert draws.min() >= -1 and draws.max() < 3
    assert stats.kstest(draws.astype(float), stats.uniform(-1, 4).cdf).pvalue > LEAST_P
    assert (
        stats.kstest(std.random_randn(1, shape=DRAWS, dtype=dtype).astype(float), "norm").pvalue
        > LEAST_P
    )


@pytest.mark.parametrize(("low", "high"), [(-2, 5), (2**40, 2**41 + 7), (-(2**62), 2**63 - 1)])
def test_randint_is_unbiased(low, high):
    draws = std.random_randint(3, shape=DRAWS, low=low, high=high)
    assert low <= draws.min() and draws.max() < high
    bins = np.bincount([(int(n) - low) * 7 // (high - low) for n in draws])
    assert stats.chisquare(bins).pvalue > LEAST_P


def test_multinomial():
    weights = np.array([[1, 0, 3, 4], [0, 5, 5, 0]], np.float32)
    shares = weights / weights.sum(1, keepdims=True)
    samples, log_likelihood = std.random_multinomial(weights, 2, shape=DRAWS)
    for row, share in zip(samples, shares.astype(float)):
        assert fits(row, stats.rv_discrete(values=(range(4), share)))
    close(log_likelihood, np.log(np.take_along_axis(shares, samples, 1)))


def test_multinomial_draws_the_same_with_its_guide_table(on):
    """Many draws use the table and a few do not. The first draws have the same random numbers."""
    f, peaked = on(std.random_multinomial), np.exp(8 * normal(50))
    for weights in (peaked, peaked * (normal(50, seed=1) > 0), peaked * 0, peaked * np.nan):
        same(f(weights, 3, shape=40)[0][:16], f(weights, 3, shape=16)[0])


def test_a_million_draws_from_a_million_categories():
    """A search from the first category for each would take minutes."""
    samples, _ = std.random_multinomial(np.arange(10.0**6) % 2, 1, shape=10**6)
    assert np.all(samples % 2 == 1) and abs(samples.mean() - 500_000) < 2000


def test_shuffle_gives_every_order_alike(on):
    x = normal(37, 3)
    y, pull = on(std.shuffle).vjp(x, 4)
    same(y[np.argsort(y[:, 0])], x[np.argsort(x[:, 0])])
    same(pull(y)["x"], x)
    orders = [std.shuffle(np.arange(4), seed) @ 4 ** np.arange(4) for seed in range(1200)]
    _, counts = np.unique(orders, return_counts=True)
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > LEAST_P


def test_rrelu_draws_a_slope_for_each_negative_element():
    x = -np.ones(DRAWS)
    y, pull = std.rrelu.vjp(x, 1, training=True, lower=0.1, upper=0.3)
    assert stats.kstest(-y, stats.uniform(0.1, 0.2).cdf).pvalue > LEAST_P
    close(pull(1.0)["x"], -y)


def test_draws_are_differentiable_by_their_parameters():
    y, pull = std.random_normal.vjp(np.float64(2), np.float64(3), 1, shape=50)
    close(pull(1.0)["scale"], (y - 2).sum() / 3)


def test_scipy_takes_the_sparse_form():
    x = normal(9, 7) * (normal(9, 7, seed=1) > 0)
    same(sparse.csr_array(tuple(std.to_csr(x)), shape=x.shape).toarray(), x)
