"""Ops in traced graphs: `torch.compile`, `torch.export`, `make_fx` and `torch.jit.trace`."""

import json

import pytest
from support import op, python

import einsmith as es

torch = pytest.importorskip("torch")

from functorch.compile import make_boxed_func  # noqa: E402
from tensors import OPS, SOURCE, gated, leaf, native_gated  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def graphs():
    """The forward and backward graphs that `compiled` has made."""
    torch.compiler.reset()
    return []


@pytest.fixture
def compiled(graphs):
    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    def compile(f, **options):
        return torch.compile(f, fullgraph=True, backend=aot_autograd(fw_compiler=keep), **options)

    return compile


def agree(found, expected, inputs):
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (found, expected)))


def ours(x, w):
    return gated(x, w, scale=0.5).y


def theirs(x, w):
    return native_gated(x, w, scale=0.5)


def test_one_graph_serves_many_sizes(compiled, graphs):
    module = es.compile(SOURCE)

    def f(x, w):
        y, best = module.gated(x.tanh(), w, scale=0.5)
        return es.std.max_pool(y[None, None], window=2, stride=2).sum() + best.sum()

    step = compiled(f, dynamic=True)
    f(leaf(7, 4), leaf(6, 4))
    for rows in (7, 9, 30):
        x, w = leaf(rows, 4), leaf(6, 4)
        agree(step(x, w), f(x, w), (x, w))
    assert len(graphs) == 2


def test_ops_may_be_made_inside_a_compiled_function(compiled):
    module = es.compile("op a(x: T[]) -> y { y = x * x }\nop b(x: T[N]) -> y { y = sum(x[n]) }")

    def f(x):
        return module["b"](module.a.vmap()(x)) + module.b.grad("x").on("cpu")(x, x[0])

    assert_close(compiled(f)(x := leaf(3)), x.square().sum() + x[0].expand(3))


def test_dynamo_stays_out_of_what_runs_after_a_graph_break(graphs):
    def f(y, x):
        y.backward()
        return OPS.cube.vjp(x)[1](1.0)["x"]

    x = leaf(11)
    found = torch.compile(f, backend="eager")(OPS.cube(x).sum(), x.detach())
    assert_close((x.grad, found), (3 * x**2,) * 2)


def test_a_graph_is_not_reused_for_another_op(compiled):
    step, x = compiled(lambda f, x: f(x)), leaf(3)
    assert_close([step(f, x) for f in (es.std.exp, es.std.tanh)], [x.exp(), x.tanh()])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it specialises a custom op's floats")
def test_attributes_and_numbers_vary_without_new_graphs(compiled, graphs):
    def f(x, factor, seed):
        halves = es.std.reshape(OPS.scaled(x, factor=factor), shape=(2, x.shape[0] // 2))
        return OPS.gain(es.std.dropout(halves, seed, p=factor / 20)[0], factor)

    step = compiled(f)
    for n in range(2, 14):
        x = leaf(2 * n)
        agree(step(x, n + 0.5, 7 * n), f(x, n + 0.5, 7 * n), x)
    assert len(graphs) <= 4


def test_a_float_that_decides_a_shape_is_guarded(compiled):
    f = op("""op f(x: T[N]; share = 0.5) -> y {
        if share > 0.5 { y[n < N] = x[n] * share } else { y[n < 2] = x[n] * share }
    }""")
    step, x = compiled(lambda x, share: f(x, share=share).flip(0)), leaf(5)
    for share in (0.1, 0.2, 0.7, 0.3, 0.9):
        assert_close(step(x, share), (x if share > 0.5 else x[:2]).flip(0) * share)


def test_a_size_from_data(compiled):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        step = compiled(lambda x: es.std.softmax(OPS.cube(x[x > 0])))
        for values in ([1.0, -5, 2, 0.5], [-1.0, -5, 2, -3], [-1.0, -5, -2, -3]):
            x = torch.tensor(values, requires_grad=True)
            agree(step(x), (x[x > 0] ** 3).softmax(0), x)


def test_einsum_and_out(compiled):
    def f(a, b, c, out):
        OPS.cube.grad()(a.detach(), a.detach(), out=out)
        return es.einsum("ik,kj,jl->il", a, b, c)

    step = compiled(f, dynamic=True)
    for rows in (2, 5):
        a, b, c, out = leaf(rows, 3), leaf(3, 4), leaf(4, 6), torch.zeros(rows, 3).double()
        agree(step(a, b, c, out), a @ b @ c, (a, b, c))
        assert_close(out, 3 * a**3)


def test_transforms_and_autocast_inside_a_compiled_function(compiled):
    def per_example(f):
        return torch.func.vmap(torch.func.grad(lambda w, x: f(x, w).sum()), (None, 0))

    x, w = leaf(3, 4, dtype=torch.float32).detach(), leaf(5, 4, dtype=torch.float32).detach()
    assert_close(compiled(per_example(ours))(w, x), per_example(theirs)(w, x))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(ours)(x.bfloat16(), w), theirs(x.bfloat16(), w), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_backward_pass_does_not_recompute(compiled, dynamic, monkeypatch):
    from einsmith.torch import _backend

    monkeypatch.setattr(_backend, "gradient", None)
    step = compiled(ours, dynamic=dynamic)
    for rows in (6, 11):
        x, w = leaf(rows, 4), leaf(5, 4)
        agree(step(x, w), theirs(x, w), (x, w))


def test_a_workspace_that_another_kernel_filled_is_not_trusted():
    x, w = leaf(6, 4), leaf(5, 4)
    graph = make_fx(lambda x, w: torch.autograd.grad(ours(x, w).sum(), (x, w)))(x, w)
    (forward,) = graph.graph.find_nodes(
        op="call_function", target=torch.ops.einsmith.forward.default
    )
    expected = torch.autograd.grad(theirs(x, w).sum(), (x, w))
    for size in (forward.args[-1], 70, 0):
        forward.update_arg(5, size)
        graph.recompile()
        assert_close(graph(x.detach(), w.detach()), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(compiled, reentrant):
    def f(x, w):
        return checkpoint.checkpoint(ours, x, w, use_reentrant=reentrant)

    for step in (f, compiled(f)):
        x, w = leaf(3, 4), leaf(5, 4)
        y = step(x, w)
        # The forward pass went straight to its kernel, and its second run does not.
        with FlopCounterMode(display=False):
            y.sum().backward()
        assert_close((x.grad, w.grad), torch.autograd.grad(theirs(x, w).sum(), (x, w)))


def test_selective_checkpointing():
    def context():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.einsmith.forward.default])

    x, w = leaf(3, 4), leaf(5, 4)
    y = checkpoint.checkpoint(ours, x, w, use_reentrant=False, context_fn=context)
    agree(y, theirs(x, w), (x, w))


@pytest.mark.full
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_takes_it(dynamic):
    def f(x, w, scale):
        return es.std.add(gated(x.T + 1, w, scale=scale).y.T * 2, w.sum())

    step = torch.compile(f, fullgraph=True, dynamic=dynamic)
    for n in (7, 8, 9):
        x, w = leaf(4, n), leaf(6, 4)
        agree(step(x, w, n / 10), f(x, w, n / 10), (x, w))


class Net(torch.nn.Module):
    def forward(self, x, w):
        return ours(x, w)


TRACERS = {
    "jit": lambda *inputs: torch.jit.trace(ours, inputs, check_trace=False),
    "make_fx": lambda *inputs: make_fx(ours)(*inputs),
    "symbolic": lambda *inputs: make_fx(ours, tracing_mode="symbolic")(*inputs),
    "pre-dispatch": lambda *inputs: make_fx(ours, pre_dispatch=True)(*inputs),
    "export": lambda *inputs: torch.export.export(Net(), inputs).module(),
    "strict export": lambda *inputs: torch.export.export(Net(), inputs, strict=True).module(),
    "decomposed": lambda *inputs: torch.export.export(Net(), inputs).run_decompositions().module(),
}


@pytest.mark.parametrize("name", TRACERS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_graph_computes_the_op_anew_and_has_every_derivative(name, requires_grad):
    ours(*(examples := [leaf(n, 4).detach().requires_grad_(requires_grad) for n in (3, 5)]))
    graph, x, w = TRACERS[name](*examples), leaf(3, 4).cos(), leaf(5, 4) * 2
    agree(graph(x, w), theirs(x, w), (x, w))
    assert_close(*(torch.func.jacrev(f)(x, w) for f in (graph, theirs)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach())
        assert_close(
            *(forward_ad.unpack_dual(f(dual, w.detach())).tangent for f in (graph, theirs))
        )


def test_what_runs_outside_pytorch_is_not_baked_into_a_graph():
    with pytest.raises(es.BackendError, match="cannot be traced"):
        make_fx(lambda x: OPS.cube.vjp(x)[0])(torch.ones(3))


def test_the_custom_ops_pass_opcheck():
    x, w = leaf(6, 4), leaf(5, 4)
    for f in (lambda x, w: ours(x.detach(), w.detach()), lambda x, w: ours(x, w).sum().backward()):
        interpreter = torch.fx.Interpreter(make_fx(f)(x, w), garbage_collect_values=False)
        interpreter.run(x.detach(), w.detach())
        nodes = [n for n in interpreter.graph.nodes if str(n.target).startswith("einsmith")]
        for node in nodes:
            tensors, *others = interpreter.fetch_args_kwargs_from_env(node)[0]
            if node.target is torch.ops.einsmith.call.default:
                torch.library.opcheck(node.target, ([x, w], *others))
            else:
                checks = ["test_schema", "test_faketensor"]
                torch.library.opcheck(node.target, (list(tensors), *others), test_utils=checks)
        assert nodes


def test_an_exported_program_runs_and_trains_in_a_new_process(tmp_path):
    (tmp_path / "lib.ein").write_text("fn twice(x) = 2 * x")
    (tmp_path / "f.ein").write_text(
        'use "lib.ein" as lib\nop f(x: T[N]) -> y { y[n] = lib.twice(x[n]) }'
    )
    f = es.load(tmp_path / "f.ein").f

    class Model(torch.nn.Module):
        def forward(self, x):
            return es.std.reshape(f(es.std.multiply(x, 1.5)), shape=(x.shape[0], 1))

    free = [{0: torch.export.Dim("n", min=2, max=1000)}]
    torch.export.save(
        torch.export.export(Model(), (torch.ones(4),), dynamic_shapes=free), tmp_path / "a.pt2"
    )
    (tmp_path / "lib.ein").unlink()
    script = """
import torch, einsmith.torch
x = torch.tensor([1.0, 2, 3], requires_grad=True)
y = torch.export.load("a.pt2").module()(x)
print(y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist())"""
    assert python(script, tmp_path) == "[[3.0], [6.0], [9.0]] [3.0, 3.0, 3.0]"


def test_the_text_of_a_saved_graph_keeps_its_meaning():
    source = "op f(x: T[N]; k = 1, by = 1.0) -> y { y[n] = by * x[n] ** k }"
    steps = [["grad", ["x"]], ["vmap", [["x", 1]]]]
    recipe = {
        "version": 1,
        "sources": ["f.ein", source, []],
        "name": "f",
        "steps": steps,
        "backend": None,
    }
    fields = {"op": recipe, "tensors": ["x", "d_y"], "attributes": [["k", 0], ["by", 0.0]]}
    x = leaf(3, 2).detach()
    import einsmith.torch  # noqa: F401

    assert_close(
        torch.ops.einsmith.call([x, x[:, 0]], json.dumps(fields), [3], [0.5]),
        [1.5 * x.T**2 * x[:, 0]],
    )
    recipe["version"] = 2
    with pytest.raises(es.BackendError, match="later einsmith"):
        torch.ops.einsmith.call([x, x[:, 0]], json.dumps(fields), [3], [0.5])


def test_the_meta_device_has_gradients():
    x, w = (torch.empty(n, 4, device="meta", requires_grad=True) for n in (2**30, 5))
    assert torch.autograd.grad(ours(x, w).sum(), (x, w))[0].shape == (2**30, 4)
