"""Ops on `DTensor`s in real processes: values, gradients, placements and collectives."""

import contextlib
import sys

import pytest
from support import in_processes, op

import einsmith as es

torch = pytest.importorskip("torch")

from tensors import OPS, gated, leaf, native_gated  # noqa: E402
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor  # noqa: E402
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402

F, std = torch.nn.functional, es.std
R, S0, S1, P = Replicate(), Shard(0), Shard(1), Partial()
X, W = leaf(5, 6), leaf(4, 6)
IDS = torch.tensor([3, 0, 0, 2, 1])


def silu(x, w):
    return gated(x, w).y


def product(x, w):
    return std.fully_connected(x, w)


def norm(x, gain):
    return F.rms_norm(x, (6,), gain, 1e-5)


# The op, its twin, and its inputs. Then their placements, that of the output, those of the
# gradients, and the number of collectives in the forward pass.
ONE_DIMENSION = [
    (silu, native_gated, (X, W), (S0, R), S0, (S0, P), 0),
    (product, F.linear, (X, W), (R, S0), S1, (P, S0), 0),
    (product, F.linear, (X, W), (S1, S1), P, (S1, S1), 0),
    (product, F.linear, (X, W), (S1, R), P, (S1, R), 0),
    (product, F.linear, (X, W), (S0, S0), S0, (S0, S0), 1),
    (product, F.linear, (X, W), (R, R), R, (R, R), 0),
    (silu, native_gated, (X, W), (S1, S1), R, (S1, S1), 2),
    (std.rms_norm, norm, (X, W[0]), (S0, R), S0, (S0, P), 0),
    (std.softmax, lambda x: x.softmax(-1), (X,), (S1,), R, (S1,), 1),
    (lambda x: std.mean(x, axis=0), lambda x: x.mean(0), (X,), (S0,), P, (S0,), 0),
    (lambda x: std.multiply(x, 2.5), lambda x: x * 2.5, (X,), (S1,), S1, (S1,), 0),
    (OPS.differences, torch.diff, (X[0],), (S0,), R, (S0,), 1),
    (std.embedding, lambda w, ids: w[ids], (W, IDS), (R, S0), S0, (P,), 0),
    (lambda x: std.dropout(x, 3), lambda x: std.dropout(x, 3), (X,), (S0,), R, (S0,), 1),
]
TWO_DIMENSIONS = [
    (product, F.linear, (X, W), ((S0, S1), (R, S1)), (S0, P), ((S0, S1), (P, S1)), 0),
    (OPS.cube, lambda x: x**3, (X,), ((S0, S0),), (S0, S0), ((S0, S0),), 0),
]


def listed(placements):
    return placements if isinstance(placements, tuple) else (placements,)


def check(mesh, ours, theirs, inputs, placements, output, gradients, collectives):
    counting = contextlib.nullcontext if collectives is None else CommDebugMode
    whole = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    parts = [distribute_tensor(x, mesh, listed(p)) for x, p in zip(whole, placements)]
    with counting() as counter:
        y = ours(*parts)
    expected = theirs(*whole)
    if collectives is not None:
        assert (y.placements, counter.get_total_counts()) == (listed(output), collectives)
    torch.testing.assert_close(y.full_tensor(), expected)
    seed = expected.detach().cos()
    cut = distribute_tensor(seed, mesh, [R if p == P else p for p in y.placements])
    trained, count = [x for x in parts if x.requires_grad], len(gradients)
    with counting() as counter:
        found = torch.autograd.grad(y, trained, cut)
    if collectives is not None:
        assert [g.placements for g in found] == list(map(listed, gradients))
        # A gradient moves only to get back from where its input had to move.
        moved = collectives or any(p == R == g for p, g in zip(placements, gradients))
        assert moved or counter.get_total_counts() == 0
    wanted = torch.autograd.grad(expected, whole[:count], seed)
    torch.testing.assert_close([g.full_tensor() for g in found], list(wanted))


def worker(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    for mesh, cases in ((line, ONE_DIMENSION), (square, TWO_DIMENSIONS)):
        for case in cases:
            check(mesh, *case)
    # A partial result is summed before a function that is not linear takes it.
    chain = (lambda x, w: OPS.cube(product(x, w))), (lambda x, w: F.linear(x, w) ** 3)
    check(line, *chain, (X, W), (S1, S1), R, (S1, S1), 1)
    # The op does not read `w`, but its `grad` block gives it a gradient.
    f = op("op f(x: T[N], w: T[N]) -> y { y = x }\ngrad f { d.w[n] = 2 * d.y[n] }")
    twin = lambda x, w: x.detach() + 0 * x + 2 * (w - w.detach())  # noqa: E731
    for placements in ((S0, S0), (S0, R)):
        check(line, f, twin, (X[0], W[0]), placements, None, (0, 0), None)
    compiled = torch.compile(silu, fullgraph=True, backend="aot_eager")
    check(square, compiled, native_gated, (leaf(4, 6), W), ((S0, R), (R, R)), None, (0, 0), None)
    x = distribute_tensor(X.detach(), line, [S0])
    with torch.inference_mode():
        torch.testing.assert_close(OPS.cube(x).full_tensor(), X.detach() ** 3)
    with pytest.raises(es.ShapeError, match="not a DTensor"):
        product(x, W)
    torch.distributed.destroy_process_group()


def test_four_processes_with_uneven_shards_equal_one(tmp_path):
    in_processes(__file__, 4, tmp_path)


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
