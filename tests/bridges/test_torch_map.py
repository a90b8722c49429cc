"""`op.map` on tensors."""

import numpy as np
import pytest

import einsmith as es
from einsmith.backends.cpu import batch

torch = pytest.importorskip("torch")

from einsmith.torch._native import native  # noqa: E402

OPS = es.compile("""
op axpy(x: T[*S], y: T[*S]; a = 2.0) -> z { z[*s] = a * x[*s] + y[*s] }
op both(x: T[*S], y: T[*S]) -> (total, product) {
    total[*s] = x[*s] + y[*s]
    product[*s] = x[*s] * y[*s]
}
""")
SHAPES = [(5,), (3, 7)]


def tensors(shapes=SHAPES, **options):
    return [torch.randn(shape, **options) for shape in shapes]


def test_adam_in_place_on_pytorchs_threads(monkeypatch):
    callers, run = [], batch.run
    monkeypatch.setattr(batch, "run", lambda *given: callers.append(given[-1]) or run(*given))
    ours = [t.requires_grad_() for t in tensors([*SHAPES, (), (0,), (300, 400)])]
    theirs = [t.detach().double().requires_grad_() for t in ours]
    m, v = ([torch.zeros_like(t) for t in ours] for _ in range(2))
    optimizer = torch.optim.Adam(theirs)
    for step in range(1, 4):
        gradients, versions = [torch.randn_like(t) for t in ours], [t._version for t in ours + m]
        for parameter, gradient in zip(theirs, gradients):
            parameter.grad = gradient.double()
        optimizer.param_groups[0]["lr"] = 0.1 / step
        optimizer.step()
        with torch.no_grad():
            es.std.adam_update.map(ours, gradients, m, v, step, lr=0.1 / step, out=(ours, m, v))
        assert all(t._version > version for t, version in zip(ours + m, versions))
    torch.testing.assert_close(ours, [t.float() for t in theirs])
    assert callers == [native().caller] * 3


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim", "reference"])
def test_results_are_tensors_and_outs_are_written_last(backend):
    op, xs, ys = OPS.both.on(backend), tensors([(9,)] * 2), tensors([(9,)] * 2)
    expected = [x + y for x, y in zip(xs, ys)], [x * y for x, y in zip(xs, ys)]
    torch.testing.assert_close(tuple(op.map(xs, ys)), expected)
    array = np.zeros(9, "f4")
    op.map(xs, ys, out=(xs[::-1], [array, ys[0]]))
    torch.testing.assert_close((xs[::-1], [torch.from_numpy(array), ys[0]]), expected)


def test_tensors_that_are_lazy_strided_or_narrow():
    x, y = tensors([(4, 6)] * 2)
    for odd in (torch._neg_view(x), x.T.contiguous().T, torch._efficientzerotensor(4, 6)):
        torch.testing.assert_close(OPS.axpy.map([x, odd], y), [2 * x + y, 2 * odd + y])
    halves, expected = [x.bfloat16()], [(3 * x.bfloat16().float()).bfloat16()]
    OPS.axpy.map(halves, halves, out=halves)
    torch.testing.assert_close(halves, expected)


def test_gradients():
    xs, ys = tensors(requires_grad=True), tensors()
    with torch.no_grad():
        assert not OPS.both.map(xs, ys).product[0].requires_grad
    sum(t.sum() for t in OPS.both.map(xs, ys).product).backward()
    torch.testing.assert_close([x.grad for x in xs], ys)
    with pytest.raises(es.ShapeError, match="no gradient"):
        OPS.axpy.map(xs, ys, out=ys)
    with pytest.raises(es.ShapeError, match="no gradient"):
        OPS.axpy.map(ys, ys, out=xs)


def test_autograd_notices_a_saved_tensor_that_was_overwritten():
    xs = tensors(requires_grad=True)
    loss = (xs[1] * xs[1]).sum()
    with torch.no_grad():
        OPS.axpy.map(xs, xs, out=xs)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_transforms_and_meta_tensors():
    xs = tensors([(2, 5), (2, 3)])
    torch.testing.assert_close(torch.vmap(lambda x: OPS.axpy.map(x, x))(xs), [3 * x for x in xs])
    metas = tensors(device="meta")
    assert [t.shape for t in OPS.axpy.map(metas, metas)] == SHAPES


@pytest.mark.full
def test_compile():
    def step(xs, ys):
        found = OPS.both.map(xs, ys)
        OPS.axpy.map(found.total, found.product, a=3.0, out=xs)

    xs, ys = tensors(), tensors()
    expected = [3 * (x + y) + x * y for x, y in zip(xs, ys)]
    torch.compile(step, fullgraph=True, backend="aot_eager")(xs, ys)
    torch.testing.assert_close(xs, expected)


def test_errors_name_the_item():
    xs = tensors()
    for odd in (xs[0], xs[1].to_sparse(), xs[1].to(torch.float8_e5m2)):
        with pytest.raises(es.ShapeError, match="in item 1 of"):
            OPS.axpy.map(xs, [xs[0], odd])
