import numpy as np
import pytest
from scipy import stats
from support import close, op, same

from einsmith.frontend import semantics
from einsmith.frontend.dtypes import U64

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
