"""Arguments, results and recompiling."""

import inspect
import pickle

import numpy as np
import pytest
from support import ROOT, TOUR, close, elementwise, normal, op, same

import einsmith as es

SCALE = "op f(x: T[M, N], w: T[N]; gain = 1.0) -> (y, total) {\n y[m, n] = x[m, N - 1 - n] * w[n] * gain\n total = sum(x[m, n]) }"


def unaligned(x):
    copy = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def field_of_a_record(x):
    records = np.zeros(x.shape, [("pad", "u1", 3), ("x", x.dtype)])
    records["x"] = x
    return records["x"]


class Foreign:
    def __init__(self, x):
        self.x, self.__dlpack_device__ = x, x.__dlpack_device__

    def __dlpack__(self, **options):
        return self.x.__dlpack__(**options)


VIEWS = {
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "sliced": lambda x: np.repeat(x, 3, 1)[:, ::3],
    "unaligned": unaligned,
    "read-only": read_only,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "record": field_of_a_record,
    "list": np.ndarray.tolist,
    "dlpack": Foreign,
}


@pytest.mark.pitfall
def test_views_give_what_a_plain_copy_gives(on):
    f, x, w = on(op(SCALE)), normal(13, 21), normal(21)
    for name, view in {"plain": np.copy, **VIEWS}.items():
        (y, total), pull = f.vjp(view(x), w)
        close(y, x[:, ::-1] * w)
        close(total, x.sum())
        assert np.allclose(pull(view(x))["w"], (x * x[:, ::-1]).sum(0)), name
    close(
        f(np.broadcast_to(x[0], x.shape), np.broadcast_to(2.0, 21)).y,
        np.tile(2 * x[0, ::-1], (13, 1)),
    )


def test_lists_and_scalars_adopt_a_type():
    add = op("op f(a: T[~S], b: T[~S]) -> y: T[*S] { y[*s] = a[*s] + b[*s] }")
    same(add(np.float16([1, 2]), 1), [2, 3], np.float16)
    same(add([1, 2], np.array(0.1)), [1.1, 2.1], np.float64)
    same(add([1, 2], 0.5), [1.5, 2.5], np.float32)
    same(add([1, 2], True), [2, 3], np.int64)
    for misfit in (0.5, 256, -1):
        with pytest.raises(es.ShapeError, match="`b` must be u8"):
            add(np.uint8([1]), misfit)


def test_out(on):
    f, x, w = on(op(SCALE)), normal(13, 21), normal(21)
    y, total = np.empty_like(x), np.empty(())
    assert f(x, w, out=(y, total)).total is total
    close(y, x[:, ::-1] * w)
    for out in (np.asfortranarray(x), unaligned(x), VIEWS["big-endian"](x)):
        assert f(x, w, out={"y": out}).y is out
        same(out.astype(float), y)
    overlapping = x.copy()
    same(f(overlapping, w, out=(overlapping, None)).total, total)
    same(overlapping, y)


def test_gradients_into_overlapping_arrays(on):
    a, b, dy = (normal(9, 9, seed=n) for n in range(3))
    _, pull = on(es.std.batch_dot).vjp(a, b)
    shared, seed = np.ones((9, 9)), dy.copy()
    pull(dy, out={"a": shared, "b": shared}, req="add")
    close(shared, 1 + dy @ b.T + a.T @ dy)
    close(pull(seed, out={"a": seed}, req={"a": "add"})["b"], a.T @ dy)
    close(seed, dy + dy @ b.T)


def test_missing_cotangents_are_zero(on):
    x, w = normal(3, 4), normal(4)
    _, pull = on(op(SCALE)).vjp(x, w)
    same(pull(None, 2.0)["x"], np.full((3, 4), 2))
    same(pull((None, 2.0))["w"], np.zeros(4))
    same(pull()["x"], np.zeros((3, 4)))


X, W = normal(3, 4), normal(4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda f: f(X), "`w` is missing"),
        (lambda f: f(X, W, 2.0), "takes 2 inputs, not 3"),
        (lambda f: f(X, W, gian=2), "did you mean `gain`"),
        (lambda f: f(X, W, x=X), "given twice"),
        (lambda f: f(X, W, gain="2"), "must be a number"),
        (lambda f: f(X, W, gain={}), "of type dict"),
        (lambda f: f(W, W), "must have 2 axes"),
        (lambda f: f(X, W[:3]), "`N` has two different sizes"),
        (lambda f: f(X, W.astype("f")), "`T` has two different types"),
        (lambda f: f(X, W.astype("m8[s]")), "timedelta64"),
        (lambda f: f(X, "text"), "`w` has elements"),
        (lambda f: f([[1], [2, 3]], W), "`x` is not an array"),
        (lambda f: f(np.ma.masked_less(X, 0), W), "mask"),
        (lambda f: f(X, W, out=(X.T.copy(),)), r"must be f64\[3, 4\]"),
        (lambda f: f(X, W, out=(read_only(X),)), "writeable"),
        (lambda f: f(X, W, out={"z": X}), "`z`"),
        (lambda f: f.vjp(X, W, wrt=["v"]), "no input `v`"),
        (lambda f: f.vjp(X, W)[1](W), r"cotangent of `y` must have the shape \[3, 4\]"),
        (lambda f: f.vjp(X, W)[1](X, req={"x": "sum"}), '"write", "add" or "null"'),
        (lambda f: f.vjp(X, W)[1](X, req={"x": "add"}), "nothing to add"),
        (lambda f: f.vjp(X, W, wrt="x")[1](X, req={"w": "write"}), "no gradient of `w`"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(es.ShapeError, match=words) as caught:
        call(op(SCALE))
    assert isinstance(caught.value, ValueError)


def test_unknown_ops_backends_and_stages():
    with pytest.raises(es.Error, match="did you mean `softmax`"):
        _ = es.std.sofmax
    assert not hasattr(es.std, "sofmax") and "softmax" in dir(es.std)
    with pytest.raises(es.BackendError, match="unknown backend"):
        es.std.softmax.on("tpu")
    with pytest.raises(es.BackendError, match="ir, loops, llvm, asm"):
        es.std.softmax.lower(X).text("ptx")


def test_each_stage_as_text():
    lowered = elementwise("größe * 2", "größe").lower(normal(100))
    assert "größe[" in lowered.text("ir") and "lane" in lowered.text("loops")
    assert "x double>" in lowered.text("llvm") and lowered.text("llvm").isascii()
    assert "run:" in lowered.text("asm")


def kernels():
    return es.stats().compiles + es.stats().cache_hits


def test_a_float_attribute_does_not_recompile_unless_it_flips_an_if():
    f = op("op f(x: T[N]; a = 1.0) -> y { if a > 5 { y = x } else { y[i] = a * x[i] } }")
    f(W)
    before = kernels()
    for a in (2.0, 3, -0.5, np.float32(4)):
        close(f(W, a=a), a * W)
    assert kernels() <= before + 1
    before = kernels()
    same(f(W, a=6.0), W)
    assert kernels() == before + 1


def test_sizes_that_vary_soon_stop_recompiling():
    f, before = (
        op(
            "op f(a: T[M, K], b: T[K, N]; shift = 0) -> c { c[m, n] = sum(a[m, k] * b[k, n]) + shift }"
        ),
        kernels(),
    )
    for m, k in np.random.default_rng(0).integers(2, 300, (60, 2)):
        a, b = normal(m, k), normal(k, 24)
        y, pull = f.vjp(a, b, shift=k + 7)
        close(y, a @ b + k + 7)
        close(pull(y)["b"], a.T @ y)
    assert kernels() - before <= 6


def test_write_and_add_share_a_kernel():
    _, pull = op(SCALE).vjp(X, W)
    out, before = pull(X), kernels()
    pull(X, out=out, req={"x": "add"})
    assert kernels() == before


def test_pickles_of_the_first_release_load():
    stored = pickle.loads((ROOT / "tests/api/released/491a15e.pickle").read_bytes())
    assert stored["op"] is stored["module"].f and stored["softmax"] is stored["std"].softmax
    assert stored["outputs"].y.tolist() == [1, 4] and stored["outputs"].total == 3
    close(stored["op"](W).y, W * W)
    close(stored["gradient"](W, W, 1.0), 2 * W * W + 1)
    close(stored["second"](W, W, 1.0, W).d_x, 2 * W * W)
    assert "reference" in repr(stored["gradient"])


def test_the_signature_is_that_of_the_source():
    f = op('op f(x: T[N], w?: T[N]; k: int, axes = (0, -1), mode = "a", t = f32) -> y { y = x }')
    assert (
        str(inspect.signature(f)) == "(x, w=None, *, k, axes=(0, -1), mode='a', t='f32', out=None)"
    )
    assert list(inspect.signature(f.grad()).parameters)[:3] == ["x", "w", "d_y"]
    reserved = op("op f(class: T[], x: T[]; lambda = 0.5) -> y { y = class * x * lambda }")
    assert str(inspect.signature(reserved)) == "(class_, /, x, *, out=None, **others)"


def test_ops_results_and_errors_pickle(tmp_path):
    (tmp_path / "lib.ein").write_text("fn g(x) = x * x")
    (tmp_path / "main.ein").write_text(
        'use "lib.ein" as lib\nop f(x: T[N]) -> y { y[i] = lib.g(x[i]) }'
    )
    stored = pickle.dumps(
        [es.load(tmp_path / "main.ein").f.grad().on("reference"), es.std.softmax, op(SCALE)(X, W)]
    )
    (tmp_path / "lib.ein").unlink()
    back, softmax, result = pickle.loads(stored)
    close(back(W, W), 2 * W * W)
    assert softmax is es.std.softmax and "reference" in repr(back)
    close(result.total, X.sum())
    with pytest.raises(es.BoundsError) as caught:
        TOUR.embedding(X, [3])
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
