"""Calls with tensors on a device: where device maps put them, and which maps are refused."""

import numpy as np
import pytest
import torch
from device_calls import COUNT, describe, full, slowly_filled, values
from devices import Gpus
from harness import echo, join, run_workers

import tensorway
from tensorway import rpc


def test_tensors_go_by_the_map_and_return_by_its_inverse(on_pair):
    on_pair(check_placement)


def check_placement(gpus):
    assert rpc.rpc_sync("w1", describe, (full(3, gpus[0]),)) == (gpus[1], [3])
    assert rpc.rpc_sync("w1", describe, (full(4, "cpu"),)) == (torch.device("cpu"), [4])
    assert describe(rpc.rpc_sync("w1", full, (5, gpus[1]))) == (gpus[0], [5])
    assert describe(rpc.rpc_sync("w1", torch.add, (full(1, gpus[0]), full(2, gpus[0])))) == (gpus[0], [3])
    route = rpc.get_route("w1")
    assert route.bytes_sent["cuda_ipc"] == 3 * 4 * COUNT
    assert route.bytes_sent["cuda_staged"] == 0
    assert route.bytes_staged == {}


@pytest.mark.parametrize("channels", ["cuda_ipc,shm", "cuda_staged,basic"])
def test_empty_tensors_views_and_aliases_arrive_equal(on_pair, channels):
    on_pair(check_shapes, channels=channels)


def check_shapes(gpus):
    plain = torch.arange(512 * 512).view(512, 512)
    base = plain.to(gpus[0])
    for cut in (lambda x: x[:0], lambda x: x[3, 5], lambda x: x[7:9], lambda x: x[:, 1], lambda x: x.t()):
        returned = rpc.rpc_sync("w1", echo, (cut(base),))
        assert returned.device == gpus[0]
        assert torch.equal(returned.cpu(), cut(plain))
    whole, row = rpc.rpc_sync("w1", echo, ((base, base[1]),))
    row.fill_(-1)
    assert values(whole[1]) == [-1]
    assert rpc.rpc_sync("w1", describe, (torch.empty(0, device=gpus[0]),)) == (gpus[1], [])


def test_an_unmapped_tensor_names_the_device_and_the_fix(on_pair):
    on_pair(check_unmapped, device_maps={})


def check_unmapped(gpus):
    with pytest.raises(tensorway.InvalidArgument, match=r'cuda:0 to worker "w1".*set_device_map'):
        rpc.rpc_sync("w1", echo, (full(1, gpus[0]),))
    with pytest.raises(tensorway.RemoteError, match=r"cuda:0.*set_device_map"):
        rpc.rpc_sync("w1", full, (1, gpus[0]))
    assert rpc.rpc_sync("w1", echo, (1,)) == 1


def test_a_map_may_join_the_cpu_and_a_device_and_serve_calls_to_oneself(kind, tmp_path):
    run_workers(other_maps_main, 2, kind, tmp_path)


def other_maps_main(rank, kind, folder):
    gpus = Gpus(kind)
    join(rank, 2, folder, device_maps={"w1": {"cpu": gpus[0]}, "w0": {gpus[0]: gpus[1]}} if rank == 0 else {})
    if rank == 0:
        assert rpc.rpc_sync("w1", describe, (full(1, "cpu"),)) == (gpus[0], [1])
        assert describe(rpc.rpc_sync("w1", torch.add, (full(1, "cpu"), 1))) == (torch.device("cpu"), [2])
        # Large arrays and bytes travel as tensors do, but have no device to go to.
        array, text = rpc.rpc_sync("w1", echo, ((np.arange(COUNT), b"x" * 4 * COUNT),))
        assert np.array_equal(array, np.arange(COUNT))
        assert text == b"x" * 4 * COUNT
        assert rpc.rpc_sync("w0", describe, (slowly_filled(gpus, gpus[0], 3),)) == (gpus[1], [3])
    rpc.shutdown()


def test_every_worker_hears_of_a_map_to_a_missing_device(kind, tmp_path):
    run_workers(missing_device_main, 2, kind, tmp_path)


def missing_device_main(rank, kind, folder):
    maps = {"w1": {Gpus(kind)[0]: f"{kind}:99"}}
    with pytest.raises(tensorway.Error, match=rf'"w1" cannot use {kind}:99.*device map of "w0"'):
        join(rank, 2, folder, device_maps=maps if rank == 0 else {})


def test_maps_are_checked_as_they_are_set():
    options = rpc.BackendOptions(device_maps={"w1": {"cuda:0": "cuda:1"}})
    options.set_device_map("w1", {torch.device("cuda:1"): "cpu"})
    expected = {torch.device("cuda:0"): torch.device("cuda:1"), torch.device("cuda:1"): torch.device("cpu")}
    for wrong, problem in [
        ({"cuda:2": "cuda:1"}, "both cuda:0 and cuda:2 to cuda:1"),
        ({"cuda:0": "cuda:3"}, "cuda:0 to both cuda:1 and cuda:3"),
        ({"cuda": "cuda:3"}, "needs an index"),
        ({"abacus": "cpu"}, "names no device"),
    ]:
        with pytest.raises(tensorway.InvalidArgument, match=problem):
            options.set_device_map("w1", wrong)
    assert options.device_maps == {"w1": expected}
    with pytest.raises(TypeError, match="must be a list"):
        options.set_devices("cuda:0")
