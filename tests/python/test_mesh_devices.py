"""A mesh on real GPUs. The stand-in driver cannot run torch's CUDA kernels, so these skip without one."""

import pytest
import torch
from meshes import fail_where, fetch, fetch_all, numbers

from tensorway import mesh

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() == 0, reason="torch sees no GPU")]


@pytest.fixture
def gpus(world):
    """NCCL wants a GPU for each rank, so with only one its groups have one rank."""
    with mesh.active_mesh(ranks := world(host=0, gpu=slice(min(2, torch.cuda.device_count())))):
        yield ranks


def slowly(tensor):
    """The same, once the stream has worked for a while."""
    work = torch.zeros(4096, 4096, device="cuda")
    for _ in range(50):
        work = work @ work
    return tensor + work[0, 0]


def test_a_module_runs_backward(world):
    layer = torch.nn.Linear(4, 2, device="cuda")
    layer(torch.ones(3, 4).cuda()).sum().backward()
    assert layer.weight.grad.is_cuda
    assert fetch_all(layer.weight.grad) == [[[3] * 4] * 2] * 4


def test_reductions_follow_the_stream(gpus):
    size = gpus.size()
    tensor = slowly(numbers(gpus).cuda() + 1)
    assert fetch_all(tensor.reduce("gpu")) == [size * (size + 1) / 2] * size
    assert fetch_all(tensor.reduce("gpu", "stack")) == [list(range(1, size + 1))] * size
    with pytest.raises(mesh.RemoteException, match="as asked"):
        fetch(fail_where(numbers(gpus) == 0, tensor).reduce("gpu"))
    assert fetch_all(tensor.reduce("gpu", "max")) == [size] * size


def test_a_transfer_follows_the_stream(world):
    tensor = slowly(numbers(world).cuda().expand(1 << 20))
    moved = tensor.slice_mesh(host=1).to_mesh(world)
    tensor.zero_()
    assert moved.is_cuda
    assert fetch_all(moved.min()) == [2, 3, 2, 3]


def test_a_borrow_orders_the_streams(world):
    side = mesh.Stream("side")
    owned = slowly(torch.ones(2, device="cuda"))
    borrowed = side.borrow(owned, mutable=True)
    with mesh.active_stream(side):
        borrowed.add_(slowly(borrowed * 2))
    borrowed.drop()
    assert fetch_all(owned) == [[3, 3]] * 4
