"""A mesh whose CUDA workers run on the stand-in.

Torch cannot go back once the stand-in is its "cuda", so the checks run in an interpreter of their own.
"""

import os
import signal
from pathlib import Path

import pytest
import torch
from devices import STANDIN, has_context
from harness import run_script
from meshes import fail_where, fetch, fetch_all, is_real, numbers, process_id, remote

from tensorway import mesh

HERE = Path(__file__).parent


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the stand-in cannot run beside the real driver")
@pytest.mark.skipif(not STANDIN.exists(), reason="the stand-in needs the CUDA toolkit's headers")
@pytest.mark.skipif(torch.version.cuda is None, reason="this torch was built without CUDA")
def test_cuda_workers_run_on_the_standin():
    folders = [HERE.parent / "standin/as_cuda", HERE, os.environ.get("PYTHONPATH", "")]
    outcome = run_script(
        "import test_mesh_standin; test_mesh_standin.main()",
        PYTHONPATH=os.pathsep.join(map(str, folders)),
        LD_LIBRARY_PATH=str(STANDIN.parent),
        STANDIN_AS_CUDA=str(STANDIN),
        STANDIN_DEVICES="4",
    )
    assert outcome.returncode == 0, outcome.stderr


def main():
    context = mesh.Context()
    world = mesh.world_mesh(context, context.request_hosts(2), gpu_per_host=2)
    with mesh.active_mesh(world):
        check_operators(world)
        check_reductions(world)
        check_transfers(world)
        check_borrowing()
        check_own_gpu_and_streams()
        check_loss_in_a_collective(world)
    context.shutdown(timeout=0)


@remote
def slowly(tensor):
    """The same, in memory that holds something else until the stream has worked for a while."""
    result = torch.empty_like(tensor).fill_(-1)
    if is_real(tensor):
        torch.ops.standin.sleep(tensor.device, 0.1)
    return result.copy_(tensor)


@remote
def gpus_with_a_context():
    probe = torch.zeros(4, dtype=torch.int64)
    return torch.tensor([int(has_context(index)) for index in range(4)]) if is_real(probe) else probe


@remote
def runs_on_a_stream_of_torchs_pool(tensor):
    return torch.tensor(is_real(tensor) and torch.ops.standin.is_pool_current(tensor.device))


def check_operators(world):
    tensor = slowly(numbers(world).cuda()) + torch.ones((), dtype=torch.int64, device="cuda")
    assert tensor.is_cuda
    assert fetch_all(tensor) == [1, 2, 3, 4]


def check_reductions(world):
    tensor = slowly(numbers(world).cuda())
    assert fetch_all(tensor.reduce("gpu")) == [1, 1, 5, 5]
    assert fetch_all(tensor.reduce("host", "stack")) == [[0, 2], [1, 3]] * 2
    with pytest.raises(mesh.RemoteException, match="as asked"):
        fetch(fail_where(numbers(world) == 0, tensor).reduce("gpu"), host=0, gpu=1)
    assert fetch_all(tensor.reduce("gpu", "max")) == [1, 1, 3, 3]


def check_transfers(world):
    """The last GPU has no peer access, so both channels take part."""
    tensor = slowly(numbers(world).cuda().expand(1 << 16))
    moved = tensor.slice_mesh(host=1).to_mesh(world)
    tensor.fill_(-1)
    assert moved.is_cuda
    assert fetch_all(moved.cpu().min()) == fetch_all(moved.cpu().max()) == [2, 3, 2, 3]


def check_borrowing():
    side = mesh.Stream("side")
    owned = slowly(torch.ones(2, device="cuda"))
    borrowed = side.borrow(owned, mutable=True)
    with mesh.active_stream(side):
        borrowed.copy_(slowly(borrowed + borrowed))
    borrowed.drop()
    assert fetch_all(owned) == [[2, 2]] * 4


def check_own_gpu_and_streams():
    assert fetch_all(gpus_with_a_context()) == [[int(gpu == rank) for gpu in range(4)] for rank in range(4)]
    assert fetch_all(runs_on_a_stream_of_torchs_pool(torch.ones(1, device="cuda"))) == [False] * 4


def check_loss_in_a_collective(world):
    tensor = numbers(world).cuda()
    os.kill(fetch_all(process_id())[1], signal.SIGKILL)
    with pytest.raises(mesh.RemoteException, match="lost"):
        fetch(tensor.reduce("gpu"), host=0, gpu=0)
    with mesh.active_mesh(survivors := world(host=1)):
        assert fetch_all(numbers(survivors).cuda().reduce("gpu")) == [1, 1]
