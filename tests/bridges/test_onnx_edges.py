"""ONNX operators at the edges of their definitions, and in their oldest versions."""

import numpy as np
import pytest
from support import close, normal, same

import einsmith as es

onnx = pytest.importorskip("onnx")
torch = pytest.importorskip("torch")


def prepared(text, opset, feed, functions=""):
    """A model of the nodes `text`, from the arrays `feed` to `y`, which has the type of the first."""
    codes = {k: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for k, x in feed.items()}
    types = {k: onnx.TensorProto.DataType.Name(code).lower() for k, code in codes.items()}
    inputs = ", ".join(f"{types[k]}{list(x.shape)} {k}" for k, x in feed.items())
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    graph = f"g ({inputs}) => ({types['x']}[?] y) {{ {text} }}"
    return es.onnx.prepare(onnx.parser.parse_model(header + graph + functions))


def run(text, opset=21, functions="", **feed):
    return prepared(text, opset, feed, functions).run(feed)[0]


def with_gradient(text, x):
    (y,), pull = prepared(text, 13, {"x": x}).vjp([x])
    return y, pull(np.ones_like(y))["x"]


def test_complex_tensors_are_moved_whole():
    x, filler = np.complex64([[1 + 2j, 3j]]), np.complex64([-1 - 1j])
    model = prepared("t = Transpose(x) y = Concat<axis = 0>(t, p)", 21, {"x": x, "p": filler[None]})
    same(model.run([x, filler[None]])[0], np.complex64([[1 + 2j], [3j], filler]))
    node = onnx.helper.make_node("Constant", [], ["y"], value=onnx.numpy_helper.from_array(filler))
    y = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.COMPLEX64, [1])
    constant = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [y]))
    same(es.onnx.run_model(constant, [])[0], filler)


BIG = 2**53 + 1


@pytest.mark.parametrize(
    ("text", "x", "p", "expected"),
    [
        (
            "Pow(x, p)",
            [3, -7, 16, 2, 1],
            np.float32([39, 11, 0.5, -1, 99]),
            [3**39, -(7**11), 4, 0, 1],
        ),
        ("Pow(x, p)", np.int32([3]), np.float16([19]), [3**19]),
        ("Pow(x, p)", np.float32([-1, 2]), [2**24 + 1, -2], [-1, 0.25]),
        ("ReduceMean(x, p)", [[BIG, BIG, BIG], [-1, -2, -2]], [1], [[BIG], [-1]]),
        ("ReduceL2(x, p)", [3 * 10000001, 4 * 10000001], [0], [5 * 10000001]),
        ("ReduceLogSumExp(x, p)", [2**30 + 1, 0], [0], [2**30 + 1]),
        ("Gemm<alpha = 2.0>(x, p)", [[BIG]], [[3]], [[6 * BIG]]),
        ("Gemm<alpha = 0.5>(x, p)", [[2**30 + 1]], [[2]], [[2**30 + 1]]),
        ("Shrink<bias = 2.0, lambd = 1.5>(x)", [BIG, 1, -BIG], [0], [BIG - 2, 0, 2 - BIG]),
    ],
)
def test_integers_keep_their_digits(text, x, p, expected):
    x = np.asarray(x)
    same(run(f"y = {text}", 18, x=x, p=np.asarray(p)), expected, x.dtype)


@pytest.mark.parametrize(("dtype", "edge"), [("f4", 89.4), ("f8", 710.4)])
@pytest.mark.parametrize(("name", "slope"), [("Sinh", np.cosh), ("Cosh", np.sinh)])
def test_hyperbolic_functions_are_finite_wherever_they_fit(name, slope, dtype, edge):
    x = np.array([edge, -edge, 20.5, -19.5, 0.5, 0, np.inf, -np.inf], dtype)
    y, gradient = with_gradient(f"y = {name}(x)", x)
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(y, getattr(np, name.lower())(x.astype("f8")), tolerance)
    np.testing.assert_allclose(gradient[:6], slope(x[:6].astype("f8")), tolerance)


@pytest.mark.parametrize(
    ("text", "p"),
    [
        ("ReduceL2<axes = [2]>", 2),
        ("LpPool<kernel_shape = [2], p = 1>", 1),
        ("LpPool<kernel_shape = [2]>", 2),
        ("LpPool<kernel_shape = [2], p = 5>", 5),
    ],
)
def test_norms_and_their_gradients_at_zero_and_at_the_ends_of_the_range(text, p):
    x = np.float32([[[0, 0], [3, -4], [0, 2], [3e30, 4e30], [3e-30, 4e-30]]])
    wide = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = torch.linalg.vector_norm(wide, p, dim=2, keepdim=True)
    expected.sum().backward()
    y, gradient = with_gradient(f"y = {text}(x)", x)
    np.testing.assert_allclose(y, expected.detach(), 1e-6)
    np.testing.assert_allclose(gradient, wide.grad, 2e-6)


@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_norms_of_the_other_types(dtype):
    large = float(np.finfo(dtype).max) / 8
    y, gradient = with_gradient(
        "y = ReduceL2<axes = [1]>(x)", np.array([[0, 0], [3 * large, 4 * large]], dtype)
    )
    close(y, [[0], [5 * large]])
    close(gradient, [[0, 0], [0.6, 0.8]])


def test_lp_normalization_of_zero_and_of_large_elements():
    y, gradient = with_gradient("y = LpNormalization(x)", np.float32([[0, 0], [3e30, 4e30]]))
    close(y, [[0, 0], [0.6, 0.8]])
    close(gradient, [[0, 0], [0.16 / 5e30, -0.12 / 5e30]])


@pytest.mark.parametrize("opset", [9, 13, 29])
@pytest.mark.parametrize(("given", "axes"), [("", (0, 2, 3)), ("<axes = [-1, 1]>", (1, 3))])
def test_mean_variance_normalization(opset, given, axes):
    x = normal(2, 3, 2, 4) + 1e4 * np.arange(1, 4).reshape(3, 1, 1)
    expected = (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-9)
    close(run(f"y = MeanVarianceNormalization{given}(x)", opset, x=x), expected)


@pytest.mark.parametrize(
    ("attributes", "w", "expected"),
    [
        ('"SAME_UPPER", output_padding = [1]', [1, 10, 100], [10, 102, 20, 200]),
        ('"SAME_LOWER", output_padding = [1]', [1, 10], [10, 2, 20, 0]),
        ('"SAME_UPPER", output_padding = [1]', [1, 10], [1, 10, 2, 20]),
        ('"SAME_UPPER"', [1], [1, 0, 2]),  # As in ONNX Runtime, no padding is negative.
    ],
)
def test_a_same_transposed_convolution_multiplies_the_size_by_the_stride(attributes, w, expected):
    text = f"y = ConvTranspose<strides = [2], auto_pad = {attributes}>(x, w)"
    same(run(text, x=np.float32([[[1, 2]]]), w=np.float32([[w]])), [[expected]])


@pytest.mark.parametrize("opset", [18, 22])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y = MaxPool<{}, pads = [1, 1]>(x)", [1, 3, 5]),
        ("m, i = MaxPool<{}, pads = [1, 1]>(x)\n y = Cast<to = 1>(i)", [0, 2, 4]),
        ("y = AveragePool<{}, pads = [1, 1], count_include_pad = 1>(x)", [0.5, 2.5, 4.5]),
        ("y = LpPool<{}, pads = [1, 1], p = 1>(x)", [1, 5, 9]),
        ('y = MaxPool<{}, auto_pad = "SAME_LOWER">(x)', [1, 3, 5]),
        ("y = MaxPool<kernel_shape = [1], strides = [3], ceil_mode = 1>(x)", [1, 4]),
    ],
)
def test_no_window_starts_in_the_far_padding(opset, text, expected):
    text = text.format("kernel_shape = [2], strides = [2], ceil_mode = 1")
    same(run(text, opset, x=np.float32([[[1, 2, 3, 4, 5]]])), [[expected]])


@pytest.mark.parametrize(
    "names", ["Sigmoid Tanh Tanh Sigmoid Tanh Tanh", "sigmoid Relu Softsign Softsign Tanh Softplus"]
)
def test_lstm_activations(names):
    runtime = pytest.importorskip("onnxruntime")
    listed = ", ".join(f'"{name}"' for name in names.split())
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 14]>
        g (float[3, 1, 2] x, float[2, 8, 2] w, float[2, 8, 2] r) => (float[3, 2, 1, 2] y) {{
            y = LSTM<hidden_size = 2, direction = "bidirectional", activations = [{listed}]>(x, w, r)
        }}""")
    x, w, r = normal(3, 1, 2, dtype="f4"), *normal(2, 2, 8, 2, dtype="f4")
    feed = {"x": x, "w": w, "r": r}
    expected = runtime.InferenceSession(model.SerializeToString()).run(None, feed)[0]
    close(es.onnx.run_model(model, feed)[0], expected)


FUNCTIONS = """
<domain: "own", opset_import: ["": 21]>
Leak<slope: float = 0.5>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
<domain: "own", opset_import: ["own": 1]>
Passes<s>(a) => (b) { b = own.Leak<slope: float = @s>(a) }
<domain: "own", opset_import: ["own": 1]>
Twice<s: float = 0.25>(a) => (c) { b = own.Passes<s: float = @s>(a)\n c = own.Leak(b) }
"""


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("Leak", 0.5),
        ("Leak<slope = 2.0>", 2),
        ("Passes", 0.5),
        ("Twice", 0.125),
        ("Twice<s = 3.0>", 1.5),
    ],
)
def test_a_function_has_its_default_attributes(call, slope):
    same(run(f"y = own.{call}(x)", 21, FUNCTIONS, x=np.float32([-1, 1])), [-slope, 1])


X, B = normal(3, 3, 3, dtype="f4"), normal(3, dtype="f4")


@pytest.mark.parametrize(
    ("opset", "text", "expected"),
    [
        (6, "Add(x, x)", X + X),
        (6, "Sub<broadcast = 1>(x, b)", X - B),
        (6, "Mul<broadcast = 1, axis = 1>(x, b)", X * B[:, None]),
        (1, "Div<broadcast = 1, axis = 0, consumed_inputs = [0]>(x, b)", X / B[:, None, None]),
        (6, "PRelu(x, b)", np.where(X > 0, X, X * B[:, None])),
        (6, "Dropout<is_test = 1>(x)", X),
        (
            6,
            "Abs(b)\n y = BatchNormalization<is_test = 1, epsilon = 0.0>(x, b, b, b, t)",
            (X - B[:, None]) * (B / abs(B) ** 0.5)[:, None] + B[:, None],
        ),
        (
            4,
            "Reshape<shape = [9, 3]>(x)\n y = Gemm<transA = 1, broadcast = 1>(t, t, b)",
            X.reshape(9, 3).T @ X.reshape(9, 3) + B,
        ),
        (1, "Concat(x, x)", np.concatenate([X, X], 1)),
        (1, "Clip<min = 0.0>(x)", np.maximum(X, 0)),
        (1, 'Cast<to = "DOUBLE">(x)', X),
        (1, "LpPool<kernel_shape = [3], p = 1.0>(x)", abs(X).sum(2, keepdims=True)),
    ],
)
def test_operator_sets_before_7(opset, text, expected):
    close(run(f"{'t' if 'y =' in text else 'y'} = {text}", opset, x=X, b=B), expected)


@pytest.mark.parametrize(
    ("opset", "text", "words"),
    [
        (6, "Dropout(x)", "Dropout in training mode"),
        (1, "Pad<paddings = [0, 0, 0, 1, 1, 1]>(x)", "Pad is not supported in operator set 1"),
        (6, "Add<broadcast = 1, axis = 3>(x, b)", "cannot broadcast"),
        (
            21,
            'LSTM<hidden_size = 1, activations = ["Elu", "Tanh", "Tanh"]>(x, x, x)',
            "activations = ",
        ),
    ],
)
def test_what_has_no_translation_is_refused(opset, text, words):
    with pytest.raises(es.Error, match=words):
        run(f"y = {text}", opset, x=X, b=B)


@pytest.mark.parametrize(
    ("name", "expected"), [("GreaterOrEqual", X >= B), ("LessOrEqual", X <= B)]
)
def test_versions_without_shape_inference(name, expected):
    same(run(f"t = {name}(x, b)\n y = Cast<to = 1>(t)", 12, x=X, b=B), expected)


def test_many_tensors_are_split_stacked_and_joined():
    x, parts = normal(2, 20), [f"p{n}" for n in range(10)]
    text = f"{', '.join(parts)} = Split<axis = 1>(x) "
    text += "one = Constant<value_ints = [1]>() "
    text += " ".join(f"u{part} = Unsqueeze({part}, one)" for part in parts)
    text += f" s = Concat<axis = 1>({', '.join(f'u{part}' for part in parts[::-1])}) y = Mul(s, s)"
    y, gradient = with_gradient(text, x)
    close(y, np.stack(np.split(x, 10, 1)[::-1], 1) ** 2)
    close(gradient, 2 * x)
