"""Signatures, statements and expressions."""

import numpy as np
import pytest
from support import close, integers, normal, op, same

import einsmith as es


def test_functions_and_imports(on, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "layers.ein").write_text(
        "fn smoothstep(x) {\n u = minimum(maximum(x, 0), 1)\n u * u * (3 - 2 * u)\n}\n"
        "op both(x: T[N]) -> (a, b) { a[i] = smoothstep(x[i])\n b = sum(x[i]) }\n"
    )
    (tmp_path / "main.ein").write_text(
        'use "lib/layers.ein" as layers\n'
        "op f(x: T[N]) -> y {\n (a, b) = layers.both(x)\n y[i] = a[i] + b + layers.smoothstep(0.5)\n}"
    )
    x = normal(11)
    u = x.clip(0, 1)
    close(on(es.load(tmp_path / "main.ein").f)(x), u * u * (3 - 2 * u) + x.sum() + 0.5)


def test_keywords_and_builtins_are_contextual(on):
    f = op(
        "op sum(grad: T[N], mean: T[N], scan: T[]) -> max { max = mean(grad[i] * mean[i]) + scan }"
    )
    close(on(f)(normal(5), normal(5, seed=1), 2), (normal(5) * normal(5, seed=1)).mean() + 2)


def test_broadcast_packs_sum_their_gradient_back(on):
    a, b, dy = normal(3, 1, 5), normal(4, 1), normal(3, 4, 5)
    y, pull = on(op("op f(a: T[~S], b: T[~S]) -> y { y[*s] = a[*s] * b[*s] }")).vjp(a, b)
    close(y, a * b)
    close(pull(dy)["a"], (dy * b).sum(1, keepdims=True))
    close(pull(dy)["b"], (dy * a).sum((0, 2))[:, None])


def test_size_expressions_optional_inputs_and_branches(on):
    f = on(
        op("""
        op f(x: T[2 * H], gain?: T[H]; mode = "low") -> y {
            require mode == "low" or mode == "high", "no such mode"
            const H2 = size(x) // 2
            if mode == "low" { half[i < H2] = x[i] }
            else { half[i < H2] = x[H2 + i] }
            if has(gain) { y[i] = half[i] * gain[i] } else { y = half }
        }""")
    )
    x, gain = normal(6), normal(3)
    close(f(x, gain), x[:3] * gain)
    close(f(x, gain=gain, mode="high"), x[3:] * gain)
    with pytest.raises(es.ShapeError, match="no such mode"):
        f(x, gain, mode="middle")
    with pytest.raises(es.ShapeError, match="must have size 4, not 6"):
        f(x, normal(2))


@pytest.mark.parametrize("perm", [(0, 1, 2), (2, 0, 1), (0, 2, 1), (-1, 1, 0)])
def test_transpose_for_any_rank(on, perm):
    f = op("op f(x: T[*S]; perm: ints) -> y { y[*i < S[perm]] = x[*(i[inverse(perm)])] }")
    x = normal(9, 17, 20, dtype=np.float32)
    y, pull = on(f).vjp(x, perm=perm)
    same(y, x.transpose(perm))
    same(pull(y)["x"], x)


def test_reshape_through_ravel(on):
    f = op("op f(x: T[*S]; shape: ints) -> y { y[*i < shape] = x[*(unravel(ravel(i, shape), S))] }")
    x = normal(4, 3, 10)
    y, pull = on(f).vjp(x, shape=(6, 20))
    same(y, x.reshape(6, 20))
    same(pull(y)["x"], x)


def test_a_sum_over_any_axes(on):
    f = op("""
        op f(x: T[*S]; axes: ints) -> y {
            const summed = range(rank(S)) in axes
            y[*i < where(summed, 1, S)] = sum[*r < where(summed, S, 1)](x[*(i + r)])
        }""")
    close(on(f)(normal(5, 4, 13), axes=(0, 2)), normal(5, 4, 13).sum((0, 2), keepdims=True))


def test_a_negative_size_is_a_shape_error(on):
    f = on(op("op f(x: T[N]) -> y { y[i < N - 2] = x[i + 2] - x[i] }"))
    same(f(np.arange(5.0)), [2, 2, 2])
    assert f(normal(2)).shape == (0,)
    with pytest.raises(es.ShapeError, match="negative"):
        f(normal(1))


def test_a_scatter_into_an_empty_output_is_out_of_range(on):
    f = on(op("op f(x: T[N], ids: i64[N]; S: int) -> y: T[S] { y[ids[n]] += x[n] }"))
    assert f(np.ones(0), np.zeros(0, int), S=0).shape == (0,)
    with pytest.raises(es.BoundsError):
        f(np.ones(2), np.zeros(2, int), S=0)


@pytest.mark.parametrize(
    ("kind", "ufunc", "start"),
    [("+", np.add, 0), ("max", np.maximum, -np.inf), ("min", np.minimum, np.inf)],
)
def test_scatters_with_ranges_and_guards(on, kind, ufunc, start):
    f = op(f"""
        op f(x: T[N, D], ids: I[N]) -> y: T[9, D] {{
            y[ids[n] + r, d] {kind}= x[n, d] * (r + 1) for r < 2 if ids[n] >= 0
            y[8, d] {kind}= x[0, d]
        }}""")
    x, ids = normal(30, 11), integers(7, 30) - 2
    expected = np.full((9, 11), float(start))
    for r in range(2):
        ufunc.at(expected, ids[ids >= 0] + r, x[ids >= 0] * (r + 1))
    expected[8] = x[0]
    close(on(f)(x, ids), expected)
    es.check_grads(on(f), x, ids)


@pytest.mark.parametrize("bad", [-1, 5, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "body", ["y[i] = x[ids[i]]", "let z: T[N]\n z[ids[i]] += x[0]\n y = z", "y = sum(x[ids[i]])"]
)
def test_an_id_out_of_range_raises(on, body, bad):
    f, ids = on(op(f"op f(x: T[N], ids: I[M]) -> y {{ {body} }}")), integers(5, 21)
    x, wrong = normal(5), np.where(np.arange(21) == 19, bad, ids)
    expected = f(x, ids)
    with pytest.raises(es.BoundsError, match=f"index {bad} is out of range for axis 0") as caught:
        f(x, wrong)
    assert isinstance(caught.value, IndexError) and "size 5" in str(caught.value)
    same(x, normal(5))
    same(f(x, ids), expected)


def test_what_is_not_taken_raises_nothing(on):
    f = op("""
        op f(x: T[N], ids: I[M]) -> (a, b, c) {
            a[i] = where(ids[i] >= 0 and ids[i] < N, x[ids[i]], -1)
            b[i] = x[ids[i]] ?? -1
            c[i] = ids[i] < 0 or ids[i] >= N or x[ids[i]] > 0
        }""")
    x, ids = normal(5), integers(9, 21) - 2
    expected = np.array([x[i] if 0 <= i < 5 else -1 for i in ids])
    a, b, c = on(f)(x, ids)
    same(a, expected)
    same(b, expected)
    same(c, (expected == -1) | (expected > 0))


def test_a_fallback_does_not_cover_a_read_in_its_subscript(on):
    f = op("op f(x: T[N], ids: I[M]) -> y { y[i < M] = x[ids[i + 1]] ?? 0 }")
    with pytest.raises(es.BoundsError, match="`ids`"):
        on(f)(normal(5), integers(5, 4))


def test_an_id_is_checked_even_where_its_value_does_not_matter(on):
    f = on(op("op f(x: T[N], ids: I[M]) -> y { y[i] = x[ids[i]] }"))
    for x in (np.broadcast_to(1.0, 4), np.ones(1), np.ones(0)):
        with pytest.raises(es.BoundsError):
            f(x, np.array([0, 7]))


def test_a_gradient_block_overrides_the_rule(on):
    f = op("""
        op inner(x: T[N], w: T[N]; gain = 3.0) -> y { y[i] = x[i] * w[i] }
        grad inner { d.x[i] = gain * d.y[i] + y[i] }
        op f(x: T[N], w: T[N]) -> z {
            y = inner(x, w)
            z[i] = 2 * y[i] + x[i] + w[i]
        }""")
    x, w, dz = (normal(7, seed=n) for n in range(3))
    found = on(f).vjp(x, w)[1](dz)
    close(found["x"], 6 * dz + x * w + dz)
    close(found["w"], dz)
    with pytest.raises(es.CompileError, match="`grad` block"):
        on(f).jvp((x, w), (x, None))


def test_a_file_may_define_the_names_of_later_builtins():
    f = op("fn bounded(x) = minimum(x, 1)\nop f(x: T[N]) -> y { y[i] = bounded(x[i]) }")
    close(f(normal(9)), np.minimum(normal(9), 1))


def test_a_tuple_takes_an_index_from_data(on):
    f = on(op("op f(x: i64[N]; table = (5, 7, 11)) -> y { y[i] = table[x[i]] }"))
    same(f([2, 0, 1, 2]), [11, 5, 7, 11])
    with pytest.raises(es.BoundsError, match=r"`x\[i\]` is 3"):
        f([2, 0, 3, 2])
