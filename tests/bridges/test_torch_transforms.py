"""`torch.func`, forward mode and batched cotangents, against PyTorch's own ops."""

import pytest

import einsmith as es

torch = pytest.importorskip("torch")

from tensors import OPS, gated, leaf, native_gated  # noqa: E402
from torch import func  # noqa: E402
from torch.autograd import forward_ad, functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402


def ours(x, w):
    return gated(x, w, scale=0.5).y


def theirs(x, w):
    return native_gated(x, w, scale=0.5)


def total(f):
    return lambda x, w: f(x, w).sin().sum()


def tangent(f, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w)).tangent


def forward_over_reverse(f, x, w):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(x.requires_grad_(), x.detach().cos())
        return forward_ad.unpack_dual(torch.autograd.grad(total(f)(x, w), x)[0]).tangent


def dual_cotangent(f, x, w):
    y = f(x.requires_grad_(), w)
    with forward_ad.dual_level():
        seed = forward_ad.make_dual(y.detach(), y.detach().cos())
        return forward_ad.unpack_dual(torch.autograd.grad(y, x, seed)[0]).tangent


def cotangents_under_vmap(f, x, w):
    y = f(x.requires_grad_(), w)
    return func.vmap(lambda seed: torch.autograd.grad(y, x, seed)[0])(leaf(2, 3, 5).detach())


def autograd_outside(f, x, w):
    return torch.autograd.grad(func.vmap(total(f), (0, None))(x, w.requires_grad_()).sum(), w)


TRANSFORMS = {
    "grad": lambda f, x, w: func.grad(total(f), (0, 1))(x, w),
    "vmap": lambda f, x, w: func.vmap(f, (1, None), 1)(torch.stack([x, 2 * x], 1), w),
    "nested vmap": lambda f, x, w: func.vmap(func.vmap(f, (0, None)), (None, 0))(x, w[None]),
    "per-example gradients": lambda f, x, w: func.vmap(func.grad(total(f), 1), (0, None))(x, w),
    "jvp": lambda f, x, w: func.jvp(f, (x, w), (x.cos(), w.sin())),
    "jacrev": lambda f, x, w: func.jacrev(f, 1)(x, w),
    "jacfwd": lambda f, x, w: func.jacfwd(f)(x, w),
    "hessian": lambda f, x, w: func.hessian(total(f))(x, w),
    "forward twice": lambda f, x, w: func.jacfwd(func.jacfwd(total(f)))(x, w),
    "reverse over forward": lambda f, x, w: func.jacrev(func.jacfwd(total(f)))(x, w),
    "functionalize": lambda f, x, w: func.functionalize(lambda x: f(x.clone().mul_(2), w))(x),
    "captured": lambda f, x, w: func.grad(lambda k: (k * f(x, w)).sum())(x[0, 0]),
    "autograd outside vmap": autograd_outside,
    "dual": tangent,
    "forward over reverse": forward_over_reverse,
    "dual cotangent": dual_cotangent,
    "cotangents under vmap": cotangents_under_vmap,
    "vectorised": lambda f, x, w: functional.jacobian(f, (x, w), vectorize=True),
    "vectorised forward": lambda f, x, w: functional.jacobian(
        f, (x, w), vectorize=True, strategy="forward-mode"
    ),
    "vectorised hessian": lambda f, x, w: functional.hessian(total(f), (x, w), vectorize=True),
}


def smooth(x, w):
    """PyTorch's own `silu` lacks some derivatives in forward mode."""
    z = 0.5 * x @ w.mT
    return z * z.sigmoid()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_gives_what_it_gives_for_native_ops(name):
    found, expected = (
        TRANSFORMS[name](f, leaf(3, 4).detach(), leaf(5, 4).detach()) for f in (ours, smooth)
    )
    assert_close(found, expected)


def test_a_vectorised_jacobian_has_a_gradient():
    x, w = leaf(3, 4), leaf(5, 4)
    jacobians = (
        functional.jacobian(f, (x, w), create_graph=True, vectorize=True) for f in (ours, theirs)
    )
    assert_close(*(torch.autograd.grad(j[0].square().sum(), w) for j in jacobians))


def test_vmap_is_one_kernel():
    f, before = es.compile("op f(x: T[N]) -> y { y = sum(x[n] ** 2) }").f, es.stats()
    with torch.profiler.profile() as profile:
        assert_close(func.vmap(f)(x := leaf(9, 4).detach()), x.square().sum(1))
    assert [event.name for event in profile.events()].count("f.vmap") <= 2
    assert es.stats().compiles + es.stats().cache_hits == before.compiles + before.cache_hits + 1


def test_a_grad_block_rules_in_reverse_and_refuses_forward_mode():
    x = leaf(2, 3).detach()
    assert_close(func.vmap(func.grad(lambda x: OPS.rounded(x).sum()))(x), torch.ones_like(x))
    with pytest.raises(es.CompileError, match="no forward derivative"):
        func.jvp(OPS.rounded, (x,), (x,))


def test_vjp_refuses_a_tensor_inside_a_transform():
    with pytest.raises(es.BackendError, match="being traced"):
        func.vmap(lambda x: OPS.cube.vjp(x)[0])(torch.ones(2, 3))
