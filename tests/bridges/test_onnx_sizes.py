"""A model is translated and compiled at most three times, whatever the sizes of its inputs."""

import numpy as np
import pytest
from support import normal

import einsmith as es

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

WIDTH, POSITIONS = 8, 40
ENCODER = """
encoder (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 8] y)
<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, int64[1] rest = {-1},
 int64[2] heads = {2, 4}, int64[2] middle = {1, 2}, int64[1] ones = {1}, float low = {-1e4}> {
    shape = Shape(ids)
    batch = Gather(shape, zero)
    length = Gather(shape, one)
    b = Unsqueeze(batch, first)
    n = Unsqueeze(length, first)
    steps = Range(zero, length, one)
    wanted = Concat<axis = 0>(b, rest)
    filled = ConstantOfShape<value = int64[1] {1}>(heads_rank)
    minus = Mul(filled, rest)
    is_open = Equal(wanted, minus)
    target = Where(is_open, filled, wanted)
    positions = Expand(steps, target)
    sliced = Slice(kinds, first, n, first)
    words = Gather(vocabulary, ids)
    places = Gather(table, positions)
    x = Sum(words, places, sliced)
    h = LayerNormalization(x, gain)
    apart = Concat<axis = 0>(b, n, heads)
    projected = MatMul(h, w)
    q = Reshape(projected, apart)
    queries = Transpose<perm = [0, 2, 1, 3]>(q)
    keys = Transpose<perm = [0, 2, 3, 1]>(q)
    scores = MatMul(queries, keys)
    wide = Unsqueeze(mask, middle)
    square = Concat<axis = 0>(b, ones, n, n)
    spread = Expand(wide, square)
    kept = Cast<to = 9>(spread)
    masked = Where(kept, scores, low)
    weights = Softmax(masked)
    mixed = MatMul(weights, queries)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    together = Concat<axis = 0>(b, n, rest)
    y = Reshape(back, together)
}"""


def parsed(text, opset=21, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def encoder():
    shapes = {"vocabulary": (11, WIDTH), "table": (POSITIONS, WIDTH), "kinds": (POSITIONS, WIDTH)}
    shapes |= {"gain": (WIDTH,), "w": (WIDTH, WIDTH)}
    weights = {k: normal(*shape, dtype="f4", seed=n) for n, (k, shape) in enumerate(shapes.items())}
    return parsed(ENCODER, heads_rank=np.array([2]), **weights)


def sentences(batch, length):
    """They are cut from longer ones, so their strides vary too."""
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) <= rng.integers(0, length, (batch, 1))
    return {"ids": rng.integers(0, 11, (batch, 50))[:, :length], "mask": mask.astype(np.int64)}


def translations(proto, feeds, backend="cpu"):
    """How many it takes to agree with ONNX Runtime on each feed."""
    model, session = es.onnx.prepare(proto), runtime.InferenceSession(proto.SerializeToString())
    model._backend = backend
    for feed in feeds:
        for found, expected in zip(model.run(feed), session.run(None, feed), strict=True):
            assert found.shape == expected.shape
            np.testing.assert_allclose(found, expected, 2e-4, 2e-5)
    return len({model.source(feed) for feed in feeds}), model


def compiles():
    return es.stats().compiles + es.stats().cache_hits


def test_an_encoder_compiles_three_times_for_all_lengths_and_batches():
    sizes = [(1, 7), (1, 9), *((b, n) for b in (3, 1, 2, 17) for n in range(1, POSITIONS + 1))]
    before, feeds = compiles(), [sentences(*size) for size in sizes]
    _, model = translations(encoder(), feeds)
    assert compiles() - before == 3
    with pytest.raises(es.ShapeError, match="do not fit"):
        model.run(sentences(1, POSITIONS + 1))


@pytest.mark.parametrize("start", [[(1, 1), (1, 2)], [(2, 2), (1, 1)], [(4, 4), (5, 5), (5, 4)]])
def test_the_order_of_the_sizes_does_not_matter(start):
    sizes = [*start, *((b, n) for b in (1, 2, 3) for n in (1, 2, 3, POSITIONS))]
    assert translations(encoder(), [sentences(*size) for size in sizes], "reference")[0] <= 3


def test_gradients_with_symbolic_sizes():
    model = es.onnx.prepare(encoder())
    model._backend = "reference"
    for size in [(2, 3), (2, 4), (1, 5), (3, 1)]:
        fresh = es.onnx.prepare(encoder())
        fresh._backend = "reference"
        seed = normal(*size, WIDTH, dtype="f4")
        found, expected = (m.vjp(sentences(*size))[1](seed) for m in (model, fresh))
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], 1e-4, 1e-5)


def ints(name, *numbers):
    return f"{name} = Constant<value_ints = {list(numbers)}>()\n"


OPERATORS = [
    ("y = Conv<pads = [1, 2], strides = [2], dilations = [2]>(x, w)", 3),
    ("y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 0]>(x)", 3),
    ("y = GlobalAveragePool(x)", 3),
    ("y = Flatten<axis = 2>(x)", 3),
    ("t = Transpose<perm = [0, 2, 1]>(x)\n y = MatMul(t, x)", 3),
    ('y = Einsum<equation = "bcn,dcm->bdnm">(x, x)', None),
    ("y = Concat<axis = -1>(x, x)", 3),
    (ints("p", 0, 0, 1, 1, 0, 2) + "y = Pad(x, p)", 3),
    (ints("r", 2, 1, 3) + "y = Tile(x, r)", 3),
    (ints("r", 0, -1) + "y = Reshape(x, r)", 3),
    (ints("a", 1) + ints("b", 2**63 - 1) + ints("c", 2) + "y = Slice(x, a, b, c, c)", 3),
    (ints("a", -1) + ints("b", 1 - 2**63) + "y = Slice(x, a, b, a, a)", 3),
    (ints("a", -3) + ints("b", 5) + ints("c", 2) + "y = Slice(x, a, b, c)", None),
    ("s = Size(x)\n f = Cast<to = 1>(s)\n y = Div(x, f)", 3),
    ("f = Flatten<axis = 2>(x)\n y = Gemm<transA = 1>(f, f)", 3),
    ("a = Constant<value_int = 2>()\n y = CumSum<reverse = 1>(x, a)", 3),
    (ints("k", 1) + "y, at = TopK(x, k)", 3),
    (
        ints("r", 2, 1, 1) + ints("s", 1, 8, 2) + "u = Tile(w, r)\n v = Reshape(u, s)\n"
        "t = Transpose<perm = [2, 0, 1]>(x)\n y = LSTM<hidden_size = 2>(t, v, v)",
        3,
    ),
    ("y = Squeeze(x)", None),
    ("y = ConvTranspose<strides = [2]>(x, w)", None),
    ("y = AveragePool<kernel_shape = [1], strides = [2], ceil_mode = 1>(x)", None),
    # A shape that takes floats to work out is only known for fixed sizes.
    (
        "s = Shape(x)\n f = Cast<to = 1>(s)\n r = Sqrt(f)\n n = Cast<to = 7>(r)\n y = ConstantOfShape(n)",
        None,
    ),
]


@pytest.mark.parametrize(("text", "most"), OPERATORS)
def test_operators_follow_their_sizes(text, most):
    proto = parsed(
        f"g (float[B, 2, N] x) => (float[?] y) {{ {text} }}", w=normal(2, 2, 2, dtype="f4")
    )
    sizes = [(2, 6), (2, 7), (2, 2), (3, 4), (1, 9), (4, 1), (1, 1), (2, 3), (5, 5)]
    count, _ = translations(
        proto, [{"x": normal(b, 2, n, dtype="f4")} for b, n in sizes], "reference"
    )
    assert most is None or count <= most


def test_sizes_that_broadcast_or_fit_only_in_some_runs():
    proto = parsed("g (float[A, 2] a, float[B, 2] b) => (float[?, 2] y) { y = Add(a, b) }")
    sizes = [(3, 3), (4, 4), (1, 1), (1, 5), (6, 1), (5, 5), (1, 2), (0, 1), (0, 0), (7, 1)]
    feeds = [{k: normal(n, 2, dtype="f4") for k, n in zip("ab", size)} for size in sizes]
    _, model = translations(proto, feeds, "reference")
    with pytest.raises(es.ShapeError, match="do not fit"):
        model.run([normal(n, 2, dtype="f4") for n in (2, 3)])
    product = es.onnx.prepare(
        parsed("g (float[A] a, float[B] b) => (float y) { y = MatMul(a, b) }")
    )
    for n in (2, 3, 1):
        assert product.run([np.ones(n, "f4")] * 2)[0] == n
    with pytest.raises(es.ShapeError, match="do not fit"):
        product.run([np.ones(n, "f4") for n in (2, 3)])
