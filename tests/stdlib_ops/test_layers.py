import numpy as np
import pytest
from support import close, normal, same

import einsmith as es
from einsmith._definition.units import standard_unit
from einsmith.frontend.sema.check import check


def test_the_library_passes_the_checks_that_users_files_get():
    check(standard_unit())
    assert all(name.endswith("_output") for name in standard_unit().gradients)
    assert all(standard_unit().operator(name).doc for name in es.std)


def test_dropout(on):
    f, x = on(es.std.dropout), normal(50, 41, dtype=np.float32)
    y, pull = f.vjp(x, 11, p=0.3)
    assert abs((y == 0).mean() - 0.3) < 0.04
    close(y, np.where(y == 0, 0, x / 0.7))
    close(pull(x)["x"], y)
    same(y == 0, es.std.dropout.on("reference")(x, 11, p=0.3) == 0)
    assert ((f(x, 12, p=0.3) == 0) != (y == 0)).mean() > 0.3
    same(f(x, 11, p=0), x)
    y, pull = f.vjp(x, 11, p=1)
    same(y, np.zeros_like(x))
    same(pull(x)["x"], np.zeros_like(x))
    with pytest.raises(es.ShapeError, match="from 0 to 1"):
        f(x, 11, p=1.5)


@pytest.mark.parametrize("bias_and_state", [False, True])
def test_lstm(on, bias_and_state):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.LSTM(5, 11, bias=bias_and_state).double()
    x, *state = (
        torch.randn(n, 13, size).double().requires_grad_() for n, size in ((6, 5), (1, 11), (1, 11))
    )
    state = state if bias_and_state else []
    output, (h, c) = layer(x, state or None)
    tensors = [x, *layer.parameters(), *state]
    arrays = [t.detach().squeeze(0).numpy() for t in tensors]
    results, pull = on(es.std.lstm).vjp(*arrays)
    seeds = [normal(*result.shape, seed=n) for n, result in enumerate(results)]
    expected = torch.autograd.grad([output, h[0], c[0]], tensors, list(map(torch.tensor, seeds)))
    for found, wanted in zip(
        [*results, *pull(*seeds).values()], [output, h, c, *expected], strict=True
    ):
        close(found, wanted.detach().squeeze(0).numpy())
