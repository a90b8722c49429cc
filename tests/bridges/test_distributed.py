import copy
import sys

import pytest
from support import in_processes

import einsmith as es

torch = pytest.importorskip("torch")
distributed = torch.distributed


def model(norm):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), norm(3), torch.nn.Tanh()).double()


def batch():
    random = torch.Generator().manual_seed(1)
    return (torch.randn(7, n, m, m, generator=random).double() + 3 for n, m in ((2, 5), (3, 4)))


def step(network, x, seed):
    y = network(x := x.clone().requires_grad_())
    y.backward(seed)
    return [y.detach(), x.grad], [*(p.grad for p in network.parameters()), *network.buffers()]


def worker(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for cut in (2, 7):
        own = slice(0, cut) if rank == 0 else slice(cut, None)
        network = torch.nn.parallel.DistributedDataParallel(model(es.torch.SyncBatchNorm))
        rows, shared = step(network, *(tensor[own] for tensor in batch()))
        whole_rows, whole = step(model(torch.nn.BatchNorm2d), *batch())
        torch.testing.assert_close(rows, [tensor[own] for tensor in whole_rows])
        # DistributedDataParallel averages the four gradients.
        torch.testing.assert_close([*(2 * g for g in shared[:4]), *shared[4:]], whole)
    distributed.destroy_process_group()


def test_two_processes_with_unequal_batches_equal_one(tmp_path):
    in_processes(__file__, 2, tmp_path)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_too_small_for_a_statistic_leaves_it_alone(rows):
    norm = es.torch.SyncBatchNorm(2)
    norm(torch.full((rows, 2), 5.0))
    assert norm.running_mean.tolist() == [0.5 * rows] * 2 and norm.running_var.tolist() == [1, 1]


@pytest.mark.parametrize(
    "options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}]
)
def test_alone_it_is_batch_norm(options):
    from einsmith.torch import SyncBatchNorm

    ours, theirs = (norm(2, **options).double() for norm in (SyncBatchNorm, torch.nn.BatchNorm2d))
    x, _ = batch()
    for training in (True, True, False):
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))
        ours, x = copy.deepcopy(ours), x * 2
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


if __name__ == "__main__":
    worker(int(sys.argv[1]), sys.argv[2])
