"""Every standard op against PyTorch: values and gradients, on each backend and in each float type.

Without PyTorch, the reference backend stands in for it.
"""

import ml_dtypes
import numpy as np
import pytest
from support import assemble, close, normal, same
from table import CASES, HAS_ORACLES, torch

import einsmith as es

NAMES = [f"{case.op}-{[c.op for c in CASES[:n]].count(case.op)}" for n, case in enumerate(CASES)]
each_case = pytest.mark.parametrize("case", CASES, ids=NAMES)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def inputs_of(case, dtype):
    return [x.astype(dtype) if x.dtype == np.float64 else x for x in case.inputs]


def check(op, case, dtype):
    (against_pytorch if HAS_ORACLES else against_the_reference)(op, case, dtype)


def against_the_reference(op, case, dtype):
    """This shares the front end with what it checks, so it finds only the faults of a backend."""
    inputs = inputs_of(case, dtype)
    exact = [x.astype(np.float64) if x.dtype == dtype else x for x in inputs]
    results, pull = op.vjp(*inputs, **case.attributes)
    expected, exact_pull = op.on("reference").vjp(*exact, **case.attributes)
    seeds = [
        normal(*y.shape, dtype=dtype, seed=7) if y.dtype == dtype else None for y in listed(results)
    ]
    found = [*listed(results), *pull(*seeds).values()]
    for ours, wanted in zip(found, [*listed(expected), *exact_pull(*seeds).values()], strict=True):
        (close if wanted.dtype.kind == "f" else same)(ours, wanted)


def against_pytorch(op, case, dtype):
    inputs = inputs_of(case, dtype)
    tensors = [
        torch.tensor(x.astype(np.float64), requires_grad=True)
        if x.dtype == dtype
        else torch.tensor(x)
        for x in inputs
    ]
    floats = [t for t in tensors if t.requires_grad]
    results, pull = op.vjp(*inputs, **case.attributes)
    pairs = list(zip(listed(results), listed(case.oracle(*tensors)), strict=True))
    for found, wanted in pairs:
        values = wanted.detach().numpy()
        assert found.dtype == (dtype if wanted.requires_grad else values.dtype)
        (close if wanted.is_floating_point() else same)(found, values)
    seeds = [normal(*y.shape, dtype=dtype, seed=7) if t.requires_grad else None for y, t in pairs]
    if used := [
        (t, torch.tensor(s.astype(np.float64))) for (_, t), s in zip(pairs, seeds) if s is not None
    ]:
        outputs, cotangents = zip(*used)
        expected = torch.autograd.grad(outputs, floats, cotangents, materialize_grads=True)
        for found, wanted in zip(pull(*seeds).values(), expected, strict=True):
            close(found, wanted.numpy())


def test_every_op_has_a_case_or_is_a_sampler():
    untested = set(es.std) - {case.op for case in CASES}
    assert {name for name in untested if not name.startswith("random_")} == {"dropout", "shuffle"}


@each_case
def test_on_the_cpu(case):
    check(es.std[case.op], case, np.float32)


@pytest.mark.sampled(40)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@each_case
def test_everywhere(on, case, dtype):
    check(on(es.std[case.op]), case, dtype)


@pytest.mark.sampled(10)
@each_case
def test_the_ptx_assembles(case):
    lowered = es.std[case.op].on("cuda").lower(*inputs_of(case, np.float16), **case.attributes)
    assert "error" not in assemble(lowered.text("ptx", "sm_90"), "sm_90")
