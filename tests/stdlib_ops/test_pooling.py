import numpy as np
import pytest
from support import close, normal, same

import einsmith as es


@pytest.mark.parametrize("spatial", [(), (13,), (7, 5), (2, 3, 4)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_global_avg_pool(on, spatial, channels_last):
    x = normal(*((3, *spatial, 10) if channels_last else (3, 10, *spatial)), dtype=np.float32)
    axes = tuple(n + 2 - channels_last for n in range(len(spatial)))
    y, pull = on(es.std.global_avg_pool).vjp(x, channels_last=channels_last)
    close(y, x.astype(float).mean(axes, keepdims=True))
    close(pull(y)["x"], np.broadcast_to(y, x.shape) / np.prod(spatial))


@pytest.mark.parametrize(
    ("spatial", "window", "stride", "pad", "ceil_mode"),
    [
        ((41,), 2, 2, 1, True),
        ((9, 38), 3, 2, 1, False),
        ((9, 38), (4, 5), (3, 1), (2, 0), True),
        ((4, 5, 6), 2, 2, 0, True),
    ],
)
def test_max_pool(on, spatial, window, stride, pad, ceil_mode):
    torch = pytest.importorskip("torch")
    x = -abs(normal(2, 3, *spatial)).round(1) - 1
    y, pull = on(es.std.max_pool).vjp(x, window=window, stride=stride, pad=pad, ceil_mode=ceil_mode)
    tensor, pool = torch.tensor(x, requires_grad=True), f"max_pool{len(spatial)}d"
    expected = getattr(torch.nn.functional, pool)(tensor, window, stride, pad, ceil_mode=ceil_mode)
    expected.backward(torch.tensor(dy := normal(*y.shape)))
    same(y, expected.detach().numpy())
    close(pull(dy)["x"], tensor.grad.numpy())


def test_max_pool_keeps_an_integer_type(on):
    y = on(es.std.max_pool)(np.int8([[[-128, -128, -3, -7]]]), window=2, stride=2, pad=1)
    same(y, [[[-128, -3, -7]]], np.int8)


@pytest.mark.parametrize(
    "attributes", [{"window": 9}, {"window": 0}, {"window": 2, "pad": 2}, {"window": (2, 2, 2)}, {}]
)
def test_max_pool_refuses_a_bad_window(attributes):
    with pytest.raises(es.ShapeError):
        es.std.max_pool(normal(1, 1, 4, 4), **attributes)


@pytest.mark.pitfall
def test_a_window_that_overhangs_averages_what_it_covers(on):
    same(on(es.std.avg_pool)([[[2.0, 4, 6, 8]]], window=3, stride=2, ceil_mode=True), [[[4, 7]]])
