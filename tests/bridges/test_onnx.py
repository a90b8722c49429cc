import functools
import re
import warnings
import zlib

import numpy as np
import pytest
from support import ROOT, close, normal, same

import einsmith as es

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

SAMPLE = 30
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero))")
# These graphs take the log of a sum that has rounded to 1. No faithful evaluation gives the digits
# that their cases expect, so ONNX's reference evaluator says what is right.
BEYOND_THEIR_GRAPHS = re.compile(r"test_logsoftmax_small_log_probability.*expanded")
# These expect a softmax that rounds each step to f16, and ours rounds once.
ROUNDED_MORE_OFTEN = re.compile(r"test_attention_4d_causal_fp16")


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case):
    model = es.onnx.prepare(case.model)
    for inputs, outputs in case.data_sets:
        if BEYOND_THEIR_GRAPHS.match(case.name):
            from onnx.reference import ReferenceEvaluator

            feed = {value.name: x for value, x in zip(case.model.graph.input, inputs)}
            outputs = ReferenceEvaluator(case.model).run(None, feed)
        for found, expected in zip(model.run(inputs), map(array, outputs), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
            if ROUNDED_MORE_OFTEN.match(case.name):
                np.testing.assert_array_max_ulp(found, expected, 2)
            elif found.dtype.name == "bfloat16":  # as in ONNX's own runner
                both = found.astype("f4"), expected.astype("f4")
                np.testing.assert_allclose(*both, 2**-6, case.atol, err_msg=case.name)
            elif not RANDOM.match(case.name):
                np.testing.assert_allclose(found, expected, case.rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize(
    "part", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, SAMPLE))]
)
def test_node_cases_pass_or_are_refused_by_name(part):
    """Those in `onnx_passing.txt` must pass. Later releases of ONNX may add cases, or drop them."""
    pinned, passed = set((ROOT / "tests/bridges/onnx_passing.txt").read_text().split()), 0
    for case in cases():
        if zlib.crc32(case.name.encode()) % SAMPLE == part:
            try:
                check(case)
                passed += case.name in pinned
            except es.onnx.UnsupportedError as error:
                assert case.name not in pinned, error
                graph = case.model.graph
                names = [n.op_type for n in graph.node] + [
                    v.name for v in (*graph.input, *graph.output)
                ]
                assert any(name in str(error) for name in names), case.name
    assert passed


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')


def network():
    model = parsed("""
        net (double[N, 4] x) => (double[N, 3] y) {
            h = Gemm<transB = 1>(x, w)
            y = Softmax(h)
        }""")
    # A name is text, whatever it holds.
    model.graph.node[0].input[1] = name = 'layer.0/wéight"] # op'
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(3, 4), name))
    return model, name


def test_a_model_is_differentiable_and_prints_as_source():
    (proto, name), x, seed = network(), normal(5, 4), normal(5, 3)
    model = es.onnx.prepare(proto)
    outputs, pull = model.vjp({"x": x})
    y, gradients = outputs["y"], pull(seed)
    d_h = y * (seed - (y * seed).sum(1, keepdims=True))
    close(gradients["x"], d_h @ normal(3, 4))
    close(gradients[name], d_h.T @ x)
    same(es.compile(model.source(x)).model(normal(3, 4), x), model.run(x)[0])
    assert model.run(normal(9, 4))[0].shape == (9, 3)


def test_an_input_that_decides_a_shape_is_followed():
    model = es.onnx.prepare(
        parsed("g (float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }")
    )
    x = np.arange(6, dtype="f4")
    for shape in ([2, 3], [3, 2], [2, 3]):
        same(model.run([x, np.array(shape)])[0], x.reshape(shape))
    with pytest.raises(es.ShapeError):
        model.run([x, np.array([4, 2])])


@pytest.mark.parametrize(
    ("opset", "text", "shapes"),
    [
        (11, "y = Softmax<axis = 1>(a)", [(2, 3, 4)]),
        (11, "y = LogSoftmax(a)", [(2, 3, 4)]),
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [0, 2]>(a)", [(3, 2, 5)]),
        (9, 'y = Pad<pads = [1, 0, 2, 3], mode = "reflect">(a)', [(4, 5)]),
        (9, "y = Clip<min = 0.25>(a)", [(7,)]),
        (
            21,
            "y = Conv<group = 2, pads = [0, 1, 2, 0], strides = [2, 1]>(a, b)",
            [(2, 4, 7, 6), (6, 2, 3, 2)],
        ),
        (
            21,
            "y = ConvTranspose<group = 2, pads = [1, 0], strides = [3], output_padding = [2]>(a, b)",
            [(2, 4, 5), (4, 3, 2)],
        ),
        (
            21,
            "y = AveragePool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1>(a)",
            [(1, 2, 6)],
        ),
        (
            21,
            'n = Constant<value = int32[3] {4, 1, 2}>()\n y, h, c = LSTM<hidden_size = 2, direction = "bidirectional">(a, b, d, , n)',
            [(4, 3, 5), (2, 8, 5), (2, 8, 2)],
        ),
    ],
)
def test_what_the_node_cases_leave_out_matches_onnx_runtime(opset, text, shapes):
    feed = {name: normal(*shape, dtype="f4") for name, shape in zip("abd", shapes)}
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
    model = onnx.shape_inference.infer_shapes(
        parsed(f"g ({inputs}) => (float[] y) {{ {text} }}", opset)
    )
    expected = runtime.InferenceSession(model.SerializeToString()).run(None, feed)[0]
    close(es.onnx.run_model(model, feed)[0], expected)


def test_random_operators_follow_their_seeds_and_distributions():
    model = es.onnx.prepare(
        parsed("""
        g (float[1, 2] p) => (float[9000] a, float[9000] b, int32[1, 9000] c) {
            a = RandomNormal<shape = [9000], mean = 3.0, scale = 2.0>()
            b = RandomUniform<shape = [9000], low = 1.0, high = 2.0, seed = 5.0>()
            c = Multinomial<sample_size = 9000>(p)
        }""")
    )
    np.random.seed(0)
    (a, b, c), again = (model.run(np.log([[1, 3]], dtype="f4")) for _ in range(2))
    np.testing.assert_allclose([a.mean(), a.std(), b.mean(), c.mean()], [3, 2, 1.5, 0.75], 0.03)
    assert np.array_equal(b, again[1]) and not np.array_equal(a, again[0])


def test_unsupported_operators_are_named_before_anything_runs():
    model = parsed("g (float[2, 2] x) => (float y) { a = Hardmax(x)\n b = Relu(a)\n y = Det(b) }")
    assert not es.onnx.is_compatible(model) and es.onnx.supports_device("CPU")
    with pytest.raises(es.onnx.UnsupportedError, match="not supported: Det, Hardmax"):
        es.onnx.prepare(model)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "takes 1 input, not 0"),
        ({"xx": normal(2, 4)}, "did you mean `x`"),
        (normal(2, 5), r"`x` must be float64\[-1, 4\], not float64\[2, 5\]"),
        (normal(2, 4, dtype="f4"), "not float32"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(es.ShapeError, match=message):
        es.onnx.run_model(network()[0], inputs)


def test_files(tmp_path):
    onnx.save(network()[0], tmp_path / "modèle.onnx")
    assert es.onnx.run_model(tmp_path / "modèle.onnx", normal(2, 4))[0].shape == (2, 3)
    (tmp_path / "text.onnx").write_text("not a model")
    for name in ("text.onnx", "missing.onnx"):
        with pytest.raises(es.CompileError, match="not a valid ONNX model"):
            es.onnx.prepare(tmp_path / name)


@pytest.mark.full
def test_resnet_18_matches_onnx_runtime():
    pytest.importorskip("onnxscript")
    from resnet import exported

    x = normal(1, 3, 64, 64, dtype="f4")
    model = exported(x)
    session = runtime.InferenceSession(model.SerializeToString())
    close(es.onnx.run_model(model, x)[0], session.run(None, {model.graph.input[0].name: x})[0])


def test_the_manual_lists_every_operator():
    from einsmith.onnx._graph import EXPANDED, RULES

    assert {*RULES, *EXPANDED} <= set(
        re.findall(r"\w+", (ROOT / "docs/onnx.md").read_text("utf-8"))
    )
