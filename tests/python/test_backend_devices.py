"""The backend with tensors on a device: on real GPUs if there are any, else on the stand-in."""

import pytest
import torch
from backend import join
from device_calls import describe, full, slowly_filled, values
from devices import Gpus
from harness import run_workers
from torch.distributed import autograd, rpc

import tensorway


@pytest.fixture
def on_pair(kind, tmp_path):
    """Runs `check(gpus)` on w0, which maps `source`, or else its first device, to the second of w1."""
    return lambda check, source=None: run_workers(pair_main, 2, kind, tmp_path, check, source)


def pair_main(rank, kind, folder, check, source):
    gpus = Gpus(kind)
    join(rank, 2, folder, device_maps={"w1": {source or gpus[0]: gpus[1]}} if rank == 0 else {})
    if rank == 0:
        check(gpus)
    rpc.shutdown()


def test_tensors_go_by_the_map_in_order_with_the_streams(on_pair):
    on_pair(check_calls)


def check_calls(gpus):
    with torch.Stream(gpus[0]):
        assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 1),)) == (gpus[1], [1])
    assert describe(rpc.rpc_sync("w1", slowly_filled, (gpus, gpus[1], 2))) == (gpus[0], [2])
    assert describe(rpc.remote("w1", slowly_filled, (gpus, gpus[1], 3)).to_here()) == (gpus[0], [3])
    assert describe(rpc.rpc_async("w1", torch.add, (full(1, gpus[0]), full(3, gpus[0]))).wait()) == (
        gpus[0],
        [4],
    )
    chained = rpc.rpc_async("w1", full, (0, gpus[1])).then(lambda _: slowly_filled(gpus, gpus[0], 5))
    assert values(chained.wait()) == [5]
    with pytest.raises(tensorway.InvalidArgument, match="no device map says where it goes"):
        rpc.rpc_sync("w0", describe, (full(1, gpus[0]),))


def test_gradients_go_back_by_the_inverse_map(on_pair, kind):
    if kind == "standin":
        pytest.skip("torch's distributed autograd calls CUDA's runtime for a tensor on any device")
    on_pair(check_gradients, "cpu")


def doubled(tensor):
    assert tensor.device.type != "cpu"
    return tensor + tensor


def check_gradients(gpus):
    leaf = torch.ones(8, requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync("w1", doubled, (leaf,)).sum()])
        assert describe(autograd.get_gradients(context)[leaf]) == (torch.device("cpu"), [2])
