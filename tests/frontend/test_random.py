import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from scipy import stats
from support import close, op, same

import einsmith as es
from einsmith.frontend.ir import semantics
from einsmith.frontend.ir.dtypes import U64

DRAWS = op("""
    op draws(seed: i64[]; n: int) -> (u, z, bits, wide) {
        u[i < n] = uniform(seed, i)
        z[i < n] = normal(seed, i)
        bits[i < n] = random_bits(seed, i)
        wide[i < n] = f64(1) * uniform(seed, i)
    }""")


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x99BA4EFE_6B200159),
        (2**64 - 1, 2**64 - 1, 0xBB002BE7_1CB996FC),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x483DF7A0_C4923A9C),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(key, counter, expected):
    assert semantics.compute("threefry", U64, np.uint64(key), np.uint64(counter)) == expected


def test_every_backend_draws_the_same(on):
    found, expected = on(DRAWS)(-7, n=1003), DRAWS.on("reference")(-7, n=1003)
    for name in ("u", "bits", "wide"):
        same(getattr(found, name), getattr(expected, name))
    close(found.z, expected.z)
    assert (found.u.dtype, found.z.dtype, found.wide.dtype) == ("float32", "float32", "float64")


def test_distributions_and_independence():
    u, z, bits, wide = DRAWS(1, n=200_000)
    assert u.min() >= 0 and u.max() < 1 and abs(u - wide).max() < 2**-24
    assert stats.kstest(u, "uniform").pvalue > 0.01 and stats.kstest(z, "norm").pvalue > 0.01
    assert abs(np.unpackbits(bits.view(np.uint8)).reshape(-1, 64).mean(0) - 0.5).max() < 0.005
    streams = [u, np.roll(u, 1), z, abs(z), bits.astype(float), DRAWS(2, n=200_000).u]
    assert abs(np.corrcoef(streams) - np.eye(6)).max() < 0.01


def test_argument_lists_do_not_collide():
    f = op("""
        op f(seed: i64[]) -> (a, b) {
            a[i < 40, j < 40] = random_bits(seed, i, j)
            b[i < 40] = random_bits(seed, i)
        }""")
    drawn = np.concatenate([part.ravel() for seed in range(3) for part in f(seed)])
    assert len(set(drawn)) == len(drawn)


@pytest.mark.parametrize("n", [1, 2, 7, 1000])
def test_permuted_is_a_bijection(on, n):
    f = op("op f(seed: i64[]; n: int) -> p { p[i < n] = permuted(seed, i, n) }")
    found = on(f)(3, n=n)
    same(np.sort(found), range(n))
    same(found, f.on("reference")(3, n=n))
    assert n < 1000 or (found == np.arange(n)).sum() < 8


def test_a_rejection_sampler(on):
    f = op("""
        op tail(seed: i64[]) -> x {
            attempt[i < 3000] = first[k < 1000000000](uniform(seed, i, k) > 0.9)
            x[i] = uniform(seed, i, attempt[i])
        }""")
    assert stats.kstest(on(f)(5), "uniform", (0.9, 0.1)).pvalue > 0.01


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(
    "rest",
    [
        "y { y[i < N] = T(uniform(seed, i)) }",
        "y: T[N] { y[i] = uniform(seed, i) }",
        "y: T[N] { y[i] += uniform(seed, i) }",
        "y: T[N] { y[i] = f64(uniform(seed, i)) }",
        "y: T[N] { y[i] = where(i < 0, 0, uniform(seed, i)) }",
        "y { y[i] = ones[i] * uniform(seed, i) }",
        "y { y[i] = where(ones[i] > 0, uniform(seed, i), ones[i]) }",
        "y { u[i < N] = uniform(seed, i)\n y = std.cast(u, dtype = T) }",
    ],
)
@pytest.mark.pitfall
def test_a_uniform_draw_stays_below_one_in_a_short_float(on, rest, dtype):
    single = DRAWS(1, n=20_000).u
    assert single.astype(dtype).max() == 1
    found = on(op(f"op f(ones: T[N], seed: i64[]) -> {rest}"))(np.ones(20_000, dtype), 1)
    assert found.dtype == dtype and found.max() == 1 - float(finfo(dtype).epsneg)
    close(found, single)


def test_a_uniform_f64_stays_below_one_in_f32(on):
    f = op("""
        op f(at: i64[]) -> (wide, short: f32[]) {
            wide = f64(uniform(1, at))
            short = wide
        }""")
    wide, short = on(f)(2501644)  # One draw in 2^25 is so large.
    assert np.float32(wide) == 1 and short == 1 - 2.0**-24


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 0.7), (100, 101)])
def test_random_uniform_never_reaches_its_upper_end(on, dtype, low, high):
    found = on(es.std.random_uniform)(1, shape=20_000, low=low, high=high, dtype=dtype)
    assert low <= found.astype(float).min() and found.astype(float).max() < high
