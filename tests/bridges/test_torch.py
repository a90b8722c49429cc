import copy

import numpy as np
import pytest
from support import TOUR, close, op

import einsmith as es

torch = pytest.importorskip("torch")
F = torch.nn.functional

SOURCE = """
    op gated(x: T[*B, K], w: T[N, K], bias?: T[N]; scale = 1.0) -> (y, best) {
        z[*b, n] = scale * sum(x[*b, k] * w[n, k]) + where(has(bias), bias[n], 0)
        y[*b, n] = z[*b, n] * sigmoid(z[*b, n])
        best[*b] = argmax(z[*b, n])
    }"""
gated = op(SOURCE)


def leaf(*shape, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (lambda x, w, b: gated(x, w, bias=b, scale=0.5).y, (leaf(2, 3, 4), leaf(5, 4), leaf(5))),
        (lambda x: es.std.softmax(x.T, axis=0), (leaf(3, 4),)),
        (lambda x: es.std.multiply(es.std.dropout(x, 7, p=0.3), 2), (leaf(3, 4),)),
        (lambda x: es.std.ctc_loss(x, [[1, 2], [2, -1]]), (leaf(2, 4, 3),)),
        (lambda a, b: es.einsum("ij,kj->ik", a, b), (leaf(3, 4), leaf(2, 4))),
    ],
)
@pytest.mark.sampled(2)
def test_gradients_of_both_orders(f, inputs):
    assert torch.autograd.gradcheck(f, inputs)
    assert torch.autograd.gradgradcheck(f, inputs)


def test_the_custom_op_passes_opcheck():
    from einsmith.torch import _compiled

    text = _compiled._text(gated, ["x", "w"], {"scale": 2.0})
    torch.library.opcheck(torch.ops.einsmith.call, ([leaf(6, 4), leaf(5, 4)], text))


def test_a_whole_graph_compiles_once_for_many_sizes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module = es.compile(SOURCE)

    def f(x, w):
        y, best = module.gated(x.tanh(), w, scale=0.5)
        return es.std.max_pool(y[None, None], window=2, stride=2).sum() + best.sum()

    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend=backend)
    for rows in (7, 9, 30):
        x, w = leaf(rows, 4), leaf(6, 4)
        found, expected = compiled(x, w), f(x, w)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, (x, w)) for y in (found, expected)))
    assert len(graphs) == 1


@pytest.mark.full
def test_inductor_takes_it():
    def f(x, w):
        return gated(x.T + 1, w).y.T * 2

    x, w = leaf(4, 7), leaf(6, 4)
    both = torch.compile(f, fullgraph=True)(x, w), f(x, w)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in both))


def test_shapes_alone():
    y, best = gated(torch.empty(7, 4, device="meta"), torch.empty(5, 4, device="meta"))
    assert (y.shape, y.is_meta, best.shape, best.dtype) == ((7, 5), True, (7,), torch.int64)


def test_a_model_trains_step_for_step_with_its_twin():
    torch.manual_seed(0)
    ours = torch.nn.ModuleList([torch.nn.Linear(6, 8), torch.nn.Linear(8, 5)]).double()
    theirs, x, labels = copy.deepcopy(ours), leaf(4, 12, 6).detach(), torch.randint(1, 5, (4, 3))

    def our_loss():
        return es.std.ctc_loss(ours[1](gated(x, ours[0].weight, ours[0].bias).y), labels).mean()

    def their_loss():
        logp = theirs[1](F.silu(theirs[0](x))).log_softmax(2).transpose(0, 1)
        return F.ctc_loss(logp, labels, [12] * 4, [3] * 4, reduction="none").mean()

    histories = []
    for model, loss in ((ours, our_loss), (theirs, their_loss)):
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
        for _ in range(15):
            optimizer.zero_grad()
            (value := loss()).backward()
            optimizer.step()
            losses.append(value.item())
        histories.append(losses)
    close(np.array(histories[0]), histories[1])
    assert histories[0][-1] < histories[0][0] / 1.5


def test_changing_what_was_saved_is_caught_and_other_outputs_are_free():
    x, w = leaf(3, 4) * 1, leaf(5, 4)
    y = es.std.fully_connected(x, w).relu_()
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), w) for z in (y, (x @ w.T).relu())))
    y = es.std.fully_connected(x, w)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_saved_tensors_may_be_moved_or_recomputed():
    x = leaf(5, 4)
    expected = torch.autograd.grad(x.T.softmax(1)[0, 0], x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        moved = es.std.softmax(x.T)
    again = torch.utils.checkpoint.checkpoint(es.std.softmax, x.T, use_reentrant=False)
    for y in (moved, again):
        torch.testing.assert_close(torch.autograd.grad(y[0, 0], x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_types_are_kept(dtype):
    x = leaf(9, 20, dtype=dtype)
    y = TOUR.softmax(x)
    torch.testing.assert_close(y, x.softmax(-1))
    assert torch.autograd.grad(y, x, y)[0].dtype is dtype


def test_a_broadcast_tensor_is_not_copied():
    huge = torch.arange(3.0).expand(2**40, 3)
    assert es.std.slice(huge, start=-1).tolist() == [[0, 1, 2]]


def test_out_and_vjp_take_and_give_tensors():
    w, g = leaf(8), torch.ones(8, dtype=torch.float64)
    expected, version = w.detach() - 0.5, w._version
    with pytest.raises(es.ShapeError, match="no_grad"):
        es.std.sgd_update(w, g, lr=0.5, out=w)
    with torch.no_grad():
        assert es.std.sgd_update(w, g, lr=0.5, out=w) is w
    assert torch.equal(w, expected) and w._version > version
    y, pull = es.std.exp.vjp(w)
    assert pull(g, out={"x": g}, req="add")["x"] is g
    torch.testing.assert_close(g, y + 1)


@pytest.mark.parametrize(
    "tensor", [torch.ones(2, dtype=torch.complex64), torch.ones(2).to_sparse()]
)
def test_other_tensors_are_refused(tensor):
    with pytest.raises(es.ShapeError, match="dense tensors of"):
        es.std.exp(tensor)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
@pytest.mark.parametrize("own_stream", [False, True])
def test_cuda_tensors_stay_on_the_gpu(own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        x = leaf(300, 70).cuda() * 2
        both = es.std.softmax(x), x.softmax(-1)
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in both))
