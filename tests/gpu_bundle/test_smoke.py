"""One small test for each thing that a GPU adds, so that a failure names its cause."""

import ml_dtypes
import numpy as np
import pytest
from support import TOUR, close, elementwise, integers, normal, same

import einsmith as es
from einsmith.backends.cuda import arrays, driver
from einsmith.backends.cuda.guest import Guest

pytestmark = pytest.mark.gpu

DOUBLE = elementwise("2 * x")
KERNELS = {
    "shuffles": (TOUR.softmax, [normal(70, 300, dtype="f4")]),
    "shared memory": (es.std.batch_dot, [normal(130, 70, dtype="f4"), normal(70, 90, dtype="f4")]),
    "tensor cores": (es.std.batch_dot, [normal(256, 256, dtype=ml_dtypes.bfloat16)] * 2),
    "atomics": (TOUR.embedding, [normal(5, 40, dtype="f4"), integers(5, 300)]),
    "a scan": (TOUR.rnn, [normal(9, 4, 8), normal(4, 8), normal(8, 8) / 4]),
}


@pytest.fixture
def torch(request):
    torch = pytest.importorskip("torch")
    on_cpu = getattr(request.node, "callspec", None) and "cpu" in request.node.callspec.id
    if not on_cpu and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return torch


def test_a_copy_there_and_back():
    same(np.asarray(es.to_gpu(normal(1000))), normal(1000))


def test_the_simplest_kernel():
    same(DOUBLE.on("cuda")(normal(1000)), 2 * normal(1000))


@pytest.mark.parametrize("feature", KERNELS)
def test_a_kernel_and_its_gradient_with(feature):
    f, inputs = KERNELS[feature]
    y, pull = f.on("cuda").vjp(*inputs)
    expected, reference = f.on("reference").vjp(*inputs)
    pairs = [(y, expected), *zip(pull(expected).values(), reference(expected).values())]
    for actual, wanted in pairs:
        close(actual, wanted, scale=float(np.abs(wanted).max()))


def test_a_bounds_error_reaches_the_host():
    with pytest.raises(es.BoundsError, match="index 9"):
        np.asarray(TOUR.embedding(es.to_gpu(normal(5, 3)), es.to_gpu([1, 9])))


def test_the_runtime_for_tensors_without_pytorch():
    def allocate(size):
        with driver.device(0).active():
            return driver.device(0).allocate(size)

    guest = Guest(0, lambda: 0, allocate)
    table, good, bad = (arrays.uploaded(guest, np.array(x)) for x in (normal(5, 3), [1, 4], [1, 9]))
    same(np.asarray(TOUR.embedding(table, good)), normal(5, 3)[[1, 4]])
    with pytest.raises(es.BoundsError, match="index 9"):
        np.asarray(TOUR.embedding(table, bad))


@pytest.mark.parametrize("compiled", ["eager", "compiled"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_pytorch(torch, device, compiled):
    """The CPU's cases tell a fault that comes with this version of PyTorch from one of the GPU."""
    x = torch.tensor(normal(70, 300, dtype="f4"), device=device, requires_grad=True)

    def f(x):
        return TOUR.softmax(2 * x)

    if compiled == "compiled":
        f = torch.compile(f, backend="aot_eager", fullgraph=True)
    both = f(x), (2 * x).softmax(-1)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in both))


def test_a_side_stream_of_pytorch(torch):
    x = torch.zeros(1 << 26, device="cuda")
    DOUBLE(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):
            x += 1
        assert DOUBLE(x).eq(100).all()


def test_a_graph_of_pytorch(torch):
    table, ids = torch.randn(5, 40, device="cuda"), torch.tensor([1, 4], device="cuda")
    TOUR.embedding(table, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = TOUR.embedding(table, ids)
    ids -= 1
    graph.replay()
    assert torch.equal(y, table[ids])


def test_cupy():
    cupy = pytest.importorskip("cupy")
    same(cupy.asarray(DOUBLE(cupy.asarray(normal(1000)))).get(), 2 * normal(1000))


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    x = normal(1000, dtype="f4")
    same(np.asarray(DOUBLE(jax.numpy.asarray(x))), 2 * x)
