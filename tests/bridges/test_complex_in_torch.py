"""Complex tensors in PyTorch, against the same formula in PyTorch's own operators."""

import pytest

import einsmith as es

torch = pytest.importorskip("torch")

SOURCE = """
op f(z: T[N], w: T[N], x: R[N]) -> (y, size) {
    y[i] = z[i] * conj(w[i]) * x[i] + exp(z[i])
    size = sum(abs(z[i]))
}
op same(x: T[N]) -> y { y[i] = x[i] }
"""
ops = es.compile(SOURCE)


def plain(z, w, x):
    return z * w.conj() * x + z.exp(), z.abs().sum()


def inputs(dtype=torch.complex128, shape=(5,)):
    generator = torch.Generator().manual_seed(0)
    types = dtype, dtype, dtype.to_real()
    return tuple(
        torch.randn(shape, dtype=t, generator=generator, requires_grad=True) for t in types
    )


def loss(function):
    def total(z, w, x):
        y, size = function(z, w, x)
        # The cotangent of `y` reaches the op lazily conjugated.
        return (y.conj() * w.detach()).imag.sum() + size

    return total


def test_autograd_gives_pytorchs_gradients():
    given = inputs(torch.complex64)
    for _ in range(2):
        found, wanted = (torch.autograd.grad(loss(f)(*given), given) for f in (ops.f, plain))
        torch.testing.assert_close(found, wanted)


def test_lazy_conjugates_and_negations_are_read_as_their_values():
    z = inputs(torch.complex64, (6,))[0].detach()
    # Each view follows one of the same layout, whose kernel must not be taken for it.
    for view in (z, z.conj(), z.imag, z.conj().imag, z[::2], z[::2].conj(), torch._neg_view(z)):
        for _ in range(2):
            assert torch.equal(ops.same(view), view)
    for _ in range(2):
        assert torch.equal(ops.same.map([z, z])[1], z)
        assert torch.equal(ops.same.map([z, z.conj()])[1], z.conj())
    out = torch.zeros_like(z).conj()
    ops.same(z, out=out)
    assert torch.equal(out, z)


@pytest.mark.full
@pytest.mark.parametrize("check", ["gradcheck", "gradgradcheck"])
def test_pytorchs_own_checks_pass(check):
    options = {"check_forward_ad": True} if check == "gradcheck" else {}
    assert getattr(torch.autograd, check)(ops.f, inputs(shape=(2,)), **options)


@pytest.mark.full
def test_transforms_agree():
    given, batch = inputs(), inputs(shape=(3, 5))

    def results(f):
        pushed = torch.func.jvp(lambda *a: tuple(f(*a)), given, tuple(t.flip(0) for t in given))
        return pushed, torch.vmap(torch.func.grad(loss(f), (0, 1, 2)))(*batch)

    torch.testing.assert_close(results(ops.f), results(plain))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_graphs_agree(backend):
    given = inputs(torch.complex64)

    def conjugating(f):
        return lambda z, w, x: loss(f)(z.conj(), w, x)

    compiled = torch.compile(conjugating(ops.f), backend=backend, fullgraph=True)
    found, wanted = compiled(*given), conjugating(plain)(*given)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, given) for y in (found, wanted)))


@pytest.mark.full
def test_exported_graphs_agree():
    class Model(torch.nn.Module):
        def forward(self, z, w, x):
            return tuple(ops.f(z, w.conj(), x))

    z, w, x = given = tuple(t.detach() for t in inputs(torch.complex64))
    found = torch.export.export(Model(), given).module()(*given)
    torch.testing.assert_close(found, plain(z, w.conj(), x))


def test_autocast_leaves_complex_tensors_alone():
    given = inputs(torch.complex64)
    with torch.autocast("cpu"):
        found = tuple(ops.f(*given))
    torch.testing.assert_close(found, plain(*given))


def test_a_python_complex_number_takes_the_type_of_the_tensors():
    z = inputs(torch.complex64)[0]
    torch.testing.assert_close(es.std.multiply(z, 2j), z * 2j)
    with pytest.raises(es.ShapeError, match="cannot hold complex numbers"):
        es.std.multiply(z.real, 2j)
