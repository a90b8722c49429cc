import numpy as np
import pytest
from support import op

import einsmith as es
from einsmith._debug import explain

F = op("op f(x: T[N]) -> y {\n a[i] = x[i] - 1\n _top = argmax[i](a[i])\n y[i] = sqrt(a[i])\n}")


@pytest.fixture(params=["torch", "jax"])
def array(request):
    framework = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda values: framework.tensor(values, requires_grad=True)
    return framework.numpy.array


def test_the_tools_take_a_frameworks_arrays(array, monkeypatch):
    monkeypatch.setattr(explain, "_SECONDS", 0)
    monkeypatch.setattr(explain, "_EFFORT", 1 / 1024)
    x = array([5.0, 10.0])
    tensors = F.locals(x)
    assert {type(tensor) for tensor in tensors.values()} == {type(x)}
    assert [np.asarray(tensors[name]).tolist() for name in ("a", "_top", "y")] == [
        [4, 9],
        1,
        [2, 3],
    ]
    assert F.find_nan(x) is None
    with pytest.raises(es.NumericError, match=r"the derivative of `sqrt\(a\[i\]\)`"):
        F.find_nan(array([5.0, 1.0]))
    assert "<table>" in F.explain(x, wrt="x")._repr_html_()


def test_a_traced_array_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(es.Error):
        jax.jit(F.find_nan)(np.ones(2, np.float32))
