import contextlib
import copy
import sys

import numpy as np
import pytest
from support import TOUR, close, python

import einsmith as es

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tensors import OPS, gated, leaf, native_gated  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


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
    "tensor", [torch.ones(2, dtype=torch.float8_e5m2), torch.ones(2).to_sparse()]
)
def test_other_tensors_are_refused(tensor):
    with pytest.raises(es.ShapeError, match="dense tensors of"):
        es.std.exp(tensor)


def saved_by(f, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        f(*inputs)
    return [next((n for n, x in enumerate(inputs) if x is t), t.dtype) for t in saved]


@pytest.mark.parametrize(
    "watcher", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)]
)
def test_only_what_the_gradient_needs_is_saved(watcher):
    x, w, bias = leaf(3, 4), leaf(5, 4), leaf(5)
    with watcher():
        assert saved_by(es.std.add, x, x * 2) == []
        assert saved_by(es.std.fully_connected, x, w, bias) == [0, 1]
        assert saved_by(es.std.fully_connected, x, w.detach(), bias) == [1]
        assert saved_by(es.std.embedding, w, torch.tensor([1, 2])) == [1]
        assert saved_by(gated, x, w) == [0, 1, torch.uint8]


def test_an_input_that_was_not_saved_may_change_even_for_the_second_order():
    x, w, bias = leaf(3, 4), leaf(5, 4), leaf(5) * 1
    ours, theirs = es.std.fully_connected(x, w, bias), F.linear(x, w, bias)
    bias.add_(1)
    firsts = [torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0] for y in (ours, theirs)]
    torch.testing.assert_close(*(torch.autograd.grad(g.square().sum(), (x, w)) for g in firsts))


def python_frames(f):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        f()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_a_repeated_call_runs_no_python_of_the_dispatcher():
    x, w = leaf(3, 4).detach(), leaf(5, 4).detach()
    assert "plan" in python_frames(lambda: gated(x, w, scale=3.0))
    assert set(python_frames(lambda: gated(x, w, scale=3.0))) <= FRAMES_OF_EVERY_CALL


FRAMES_OF_EVERY_CALL = {
    "__call__",
    "is_dynamo_tracing",
    "is_dynamo_compiling",
    "is_tracing",
    "is_scripting",
}


def test_a_call_is_never_mistaken_for_an_earlier_one():
    base = leaf(4, 4).detach()
    negated = torch.complex(base, base).conj().imag
    unaligned = torch.frombuffer(bytearray(132), dtype=torch.float64, offset=4).view(4, 4)
    views = [base, base.T, base[:2], base[::2], base.float(), base[0].expand(4, 4), base[:0]]
    for _ in range(2):
        for x in [*views, negated, unaligned.copy_(base), base.long()]:
            assert torch.equal(OPS.times(x, x), x * x)
            assert torch.equal(es.std.subtract(b=x, a=x * 3), x * 3 - x)
        for factor in (0.0, -0.0, 2, 2.5):
            y = OPS.scaled(base[0], factor=factor), OPS.gain(base[0], factor)
            expected = base[0] * float(factor)
            assert all(torch.equal(z.view(torch.int64), expected.view(torch.int64)) for z in y)
        for axis in (0, 1, (0, 1), [1]):
            torch.testing.assert_close(es.std.sum(base, axis=axis), base.sum(axis))
        for dtype in ("f32", "f16", np.int32, torch.int64):
            assert es.std.cast(base, dtype=dtype).numpy().dtype.name[-2:] in str(dtype)


def test_numbers_that_change_from_call_to_call():
    x = leaf(50).detach()
    for seed in (1, 2, 2**63 + 5, 1):
        assert np.array_equal(es.std.dropout(x, seed), es.std.dropout(x.numpy(), seed))
    small = torch.ones(2, dtype=torch.uint8)
    assert OPS.gain(small, 3).tolist() == [3, 3]
    with pytest.raises(es.ShapeError, match="cannot hold"):
        OPS.gain(small, 300)


def test_the_cotangent_of_a_sign_is_a_zero_without_memory():
    for size in (3, 64, 64):
        x = leaf(size)
        torch.sgn(OPS.cube(x)).sum().backward()
        assert torch.equal(x.grad, torch.zeros_like(x))


def test_a_numpy_operand_is_taken_by_value():
    x, buffer = leaf(3), np.array([1.0, 2, 3])
    y = OPS.times(x, buffer)
    buffer[:] = 50
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 2, 3]
    with torch.no_grad():
        torch.testing.assert_close(OPS.times(x, np.array([1.0, 2, 3])[::-1]), x * x.new([3, 2, 1]))


def test_out_may_be_a_lazily_negated_view():
    x, out = torch.tensor([1.0, 2, 3]), torch.zeros(3, dtype=torch.complex64).conj().imag
    assert OPS.times(x, x, out=out) is out and out.tolist() == [1, 4, 9]
    _, pull = OPS.cube.vjp(x)
    with pytest.raises(es.ShapeError, match="writeable"):
        pull(x, out={"x": out})


@pytest.mark.parametrize("size", [5, 200_000])
def test_out_may_be_strided_or_an_input(size):
    x = leaf(size).detach()
    expected, strided = x**3, torch.zeros(size, 2, dtype=x.dtype)[:, 0]
    for inputs, out in ((x.numpy(), x.clone()), (x, strided), (x, x)):
        version = out._version
        assert OPS.cube(inputs, out=out) is out and out._version > version
        torch.testing.assert_close(out, expected)
    assert OPS.cube.grad()(x, x, out={"d_x": strided}) is strided
    torch.testing.assert_close(strided, 3 * x**3)
    for wrong in (x.float(), x[:1]):
        with pytest.raises(es.ShapeError, match="the `out` for `y` must be"):
            OPS.cube(x, out=wrong)


def test_an_error_in_a_kernel_leaves_the_op_usable():
    table = leaf(5, 4)
    for _ in range(2):
        with pytest.raises(es.BoundsError, match="index 7"):
            es.std.embedding(table, torch.tensor([1, 7]))
        assert torch.equal(es.std.embedding(table, torch.tensor([1, 4])), table[[1, 4]])


@pytest.mark.parametrize("backend", ["reference", "cuda-sim"])
def test_other_backends_keep_their_residuals_too(backend):
    x, w = leaf(3, 4), leaf(5, 4)
    ours, theirs = gated.on(backend)(x, w).y, native_gated(x, w)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (ours, theirs)))


def test_the_profiler_and_anomaly_mode_name_the_op():
    x = leaf(3)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            OPS.cube(x).sum().backward()
            OPS.times(x.detach(), x.detach())
        assert {"cube", "cubeBackward", "times"} <= {event.name for event in profile.events()}
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly():
        loss = es.std.sqrt(-x.abs()).sum()
        with pytest.raises(RuntimeError, match="'sqrtBackward' returned nan"):
            loss.backward()


def test_autocast_reconciles_types_and_loses_no_digits_otherwise():
    x, w = leaf(4, 3, dtype=torch.float32), leaf(2, 3, dtype=torch.float32)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            low = x.bfloat16()
            ours, theirs = gated(low, w).y, native_gated(low, w)
            assert OPS.times(low, x).dtype is gated(x, w).y.dtype is torch.float32
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.02)
        gradients = [torch.autograd.grad(y.sum(), w) for y in (ours, theirs)]
        torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)
    with pytest.raises(es.ShapeError, match="two different types"):
        gated(low, w)


def test_flops_are_counted_as_for_pytorch_s_own_ops():
    def flops(f, *inputs):
        with FlopCounterMode(display=False) as counter:
            f(*inputs).sum().backward()
        return counter.get_total_flops()

    a, b = leaf(2, 3, 4), leaf(2, 4, 5)
    assert flops(es.std.batch_dot, a, b) == flops(torch.bmm, a, b) == 3 * 240
    assert flops(lambda x, w: gated(x, w).y, a[0], b[0].T) == flops(native_gated, a[0], b[0].T)
    assert flops(OPS.cube, a) == 0


def test_kernels_run_on_pytorch_s_threads(tmp_path):
    script = """
import os, signal, torch
def threads():
    return len(os.listdir("/proc/self/task"))
x, started = torch.ones(600, 600), []
for count in (1, 3):
    torch.set_num_threads(count)
    before = threads()
    es.std.softmax(x), es.std.softmax(x, out=torch.empty_like(x))
    ours = threads()
    x.softmax(-1)
    started += [ours > before, threads() > ours]
if not os.fork():
    signal.alarm(30)
    os._exit(int(es.std.batch_dot(x, x)[0, 0] == 600))
from einsmith.backends.cpu.runtime import runtime
tiny = torch.full((1 << 20,), 1e-39)
print(runtime()._started, os.waitstatus_to_exitcode(os.wait()[1]), bool((tiny * 1 > 0).all()), started)"""
    assert python(script, tmp_path) == "1 1 True [False, False, True, False]"


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
@pytest.mark.parametrize("own_stream", [False, True])
def test_cuda_tensors_stay_on_the_gpu(own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        x = leaf(300, 70).cuda() * 2
        both = es.std.softmax(x), x.softmax(-1)
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in both))
