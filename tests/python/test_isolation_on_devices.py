"""Calls with tensors on a device leave the program's contexts, streams and graph captures alone."""

import contextlib
import os
import signal

import pytest
import torch
from device_calls import COUNT, full, slowly_filled, values
from devices import capturing, has_context, stalled
from harness import echo, freeze

import tensorway
from tensorway import autograd, rpc


def test_a_peer_killed_in_mid_transfer_fails_the_call_and_leaves_the_device_usable(on_pair):
    on_pair(check_killed_peer, may_fail=[1])


def check_killed_peer(gpus):
    pid = rpc.rpc_sync("w1", os.getpid)
    tensor = full(1, gpus[0], 16 * COUNT)
    rpc.rpc_sync("w1", echo, (tensor,))
    futures = [rpc.rpc_async("w1", echo, (tensor,)) for _ in range(8)]
    futures[0].wait()
    freeze(pid)
    last = rpc.rpc_async("w1", echo, (tensor,))
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(tensorway.PeerLost, match="w1"):
        last.wait()
    for future in futures:
        with contextlib.suppress(tensorway.PeerLost):
            assert values(future.wait()) == [1]
    assert values(tensor + 1) == [2]


def test_a_worker_makes_contexts_only_on_its_own_devices(on_pair):
    on_pair(check_contexts)


def contexts(gpus):
    return [index for index in range(gpus.module.device_count()) if has_context(index)]


def check_contexts(gpus):
    assert contexts(gpus) == []
    assert values(rpc.rpc_sync("w1", slowly_filled, (gpus, gpus[1], 1))) == [1]
    assert values(rpc.rpc_sync("w1", torch.add, (full(1, gpus[0]), 1))) == [2]
    leaf = full(0, gpus[0]).requires_grad_()
    with autograd.context() as context:
        far = rpc.rpc_sync("w1", torch.clone, (leaf,))
        autograd.backward(context, [far.cpu().mul(torch.ones(COUNT)).sum()])
        assert values(autograd.get_gradients(context)[leaf]) == [1]
    assert contexts(gpus) == [0]
    assert rpc.rpc_sync("w1", contexts, (gpus,)) == [gpus[1].index]


def test_no_stream_of_ours_is_one_of_torchs_pool(on_pair):
    on_pair(check_pool)


def current_handle(device):
    return torch.accelerator.current_stream(device).native_handle


def pool_of(device):
    return [torch.Stream(device) for _ in range(32)]


def handles_of_pool(device):
    return {stream.native_handle for stream in pool_of(device)}


def check_pool(gpus):
    rpc.rpc_sync("w1", full, (0, gpus[1]))
    with contextlib.ExitStack() as collectives:
        for stream in pool_of(gpus[0]):
            with stream:
                collectives.enter_context(stalled(gpus[0]))
        arrived = rpc.rpc_sync("w1", full, (1, gpus[1]), timeout=10)
    assert values(arrived) == [1]
    handlers = {rpc.rpc_sync("w1", current_handle, (gpus[1],)) for _ in range(16)}
    assert handlers.isdisjoint(rpc.rpc_sync("w1", handles_of_pool, (gpus[1],)))


def test_calls_go_on_while_both_ends_capture_a_graph(on_pair):
    on_pair(check_capture)


CAPTURE = contextlib.ExitStack()


def begin_capture(gpus, device):
    CAPTURE.enter_context(capturing(gpus, device))


def end_capture():
    CAPTURE.close()


def check_capture(gpus):
    with torch.Stream(gpus[0]):
        tensor = full(1, gpus[0])
        rpc.rpc_sync("w1", begin_capture, (gpus, gpus[1]))
        with capturing(gpus, gpus[0]):
            gpus.slow_kernel(gpus[0])
            # Both ends poll events and allocate, and so does the function.
            result = rpc.rpc_sync("w1", torch.add, (tensor, 1))
        rpc.rpc_sync("w1", end_capture)
        assert values(result) == [2]
