"""Calls with tensors on a device: snapshots, and memory that is neither freed nor reused too early."""

import contextlib
import threading

import torch
from device_calls import COUNT, describe, full, slowly_filled, values
from devices import free_memory, stalled, use_expandable_segments
from harness import echo, until

from tensorway import rpc
from tensorway.rpc import _native


def test_the_sender_may_free_after_the_call_and_overwrite_after_the_result(on_pair):
    on_pair(check_senders_memory)


def check_senders_memory(gpus):
    futures = []
    for value in range(20):
        futures.append(rpc.rpc_async("w1", describe, (full(value, gpus[0]),)))
        full(-1, gpus[0])
    assert [future.wait()[1] for future in futures] == [[value] for value in range(20)]

    tensor = full(0, gpus[0])
    for value in range(20):
        returned = rpc.rpc_sync("w1", echo, (tensor.fill_(value),))
        tensor.fill_(-1)
        assert values(returned) == [value]


def test_arguments_and_results_keep_the_values_that_they_had(on_pair):
    on_pair(check_snapshots)


def return_and_overwrite(device, value):
    """The stream stands still until the response has been announced, and the write is in it too."""
    tensor, stream = full(value, device), torch.accelerator.current_stream(device)
    stall = contextlib.ExitStack()
    stall.enter_context(stalled(device))

    def messages_sent():
        return rpc.get_context().metrics()["w0"]["messages_sent"]

    def overwrite(before):
        until(lambda: messages_sent() > before)
        with stall, stream:
            tensor.fill_(-1)

    threading.Thread(target=overwrite, args=(messages_sent(),)).start()
    return tensor


def check_snapshots(gpus):
    assert values(rpc.rpc_sync("w1", full, (0, gpus[1]))) == [0]
    assert values(rpc.rpc_sync("w1", return_and_overwrite, (gpus[1], 4))) == [4]
    with torch.Stream(gpus[0]):
        tensor = full(0, gpus[0])
        rpc.rpc_sync("w1", describe, (tensor.clone(),))
        with stalled(gpus[0]):
            # No byte can leave before the writes that follow are in the stream.
            calls = [rpc.rpc_async("w1", describe, (tensor.fill_(value),)) for value in range(3)]
            made = rpc.remote("w1", echo, (tensor.fill_(3)[: COUNT // 2],))
            tensor.fill_(-1)
        assert [call.wait()[1] for call in calls] == [[0], [1], [2]]
        assert values(made.to_here()) == [3]


def test_a_snapshots_source_outlives_the_copy(on_pair):
    on_pair(check_dropped_source)


def check_dropped_source(gpus):
    source = full(1, gpus[0])
    assert rpc.rpc_sync("w1", describe, (source,))[1] == [1]
    with torch.Stream(gpus[0]):
        gpus.slow_kernel(gpus[0])
        future = rpc.rpc_async("w1", describe, (source,))
    del source
    full(-1, gpus[0])
    assert future.wait()[1] == [1]


def test_an_optimizers_step_follows_a_snapshot_on_another_stream(on_pair):
    on_pair(check_step_behind_snapshot)


def check_step_behind_snapshot(gpus):
    parameter = full(1, gpus[0]).requires_grad_()
    assert rpc.rpc_sync("w1", describe, (parameter,))[1] == [1]
    with torch.Stream(gpus[0]):
        gpus.slow_kernel(gpus[0])
        future = rpc.rpc_async("w1", describe, (parameter,))
    with _native.ParameterUpdate([parameter]), torch.no_grad():
        parameter.fill_(-1)
    assert future.wait()[1] == [1]


def test_a_packed_views_base_outlives_the_packing(on_pair):
    on_pair(check_packing)


def check_packing(gpus):
    rpc.rpc_sync("w1", describe, (full(0, gpus[0])[::64],))
    base = full(1, gpus[0])
    values(base)
    with torch.Stream(gpus[0]):
        gpus.slow_kernel(gpus[0])
        future = rpc.rpc_async("w1", describe, (base[::64],))
    del base
    full(-1, gpus[0])
    assert future.wait()[1] == [1]


KEPT = []


def keep_slow_copy(gpus, tensor):
    gpus.slow_kernel(tensor.device)
    KEPT.append((tensor.clone(), torch.accelerator.current_stream(tensor.device)))


def kept_values():
    for _, stream in KEPT:
        stream.synchronize()
    return [values(copy) for copy, _ in KEPT]


def test_arrivals_are_not_recycled_while_a_stream_has_work_for_them(on_pair):
    on_pair(check_arrivals)


def check_arrivals(gpus):
    # The function's stream, and then the waiter's.
    for value in range(3):
        rpc.rpc_sync("w1", keep_slow_copy, (gpus, full(value, gpus[0])))
    assert rpc.rpc_sync("w1", kept_values) == [[0], [1], [2]]
    for value in range(3):
        with torch.Stream(gpus[0]):
            keep_slow_copy(gpus, rpc.rpc_sync("w1", full, (value, gpus[1])))
    assert kept_values() == [[0], [1], [2]]


def test_each_waiter_keeps_a_result_for_its_own_stream(on_pair):
    on_pair(check_waiters)


def check_waiters(gpus):
    for value in range(3):
        future = rpc.rpc_async("w1", full, (value, gpus[1]))
        future.wait()
        with torch.Stream(gpus[0]):
            keep_slow_copy(gpus, future.wait())
        del future
        rpc.rpc_sync("w1", full, (-1, gpus[1]))
        rpc.rpc_sync("w1", full, (-1, gpus[1]))
    assert kept_values() == [[0], [1], [2]]


def test_expandable_segments_stay_on_the_device(on_pair):
    on_pair(check_staging, prepare=use_expandable_segments)


def check_staging(gpus):
    assert values(rpc.rpc_sync("w1", echo, (slowly_filled(gpus, gpus[0], 7),))) == [7]
    route = rpc.get_route("w1")
    assert route.bytes_sent["cuda_ipc"] == 4 * COUNT
    assert route.bytes_sent["cuda_staged"] == 0


def test_empty_cache_gets_sent_memory_back(on_pair):
    on_pair(check_empty_cache)


def check_empty_cache(gpus):
    size = 128 << 20
    base = torch.empty(size, dtype=torch.uint8, device=gpus[0])
    assert rpc.rpc_sync("w1", describe, (base[:16].fill_(1),))[1] == [1]
    before = free_memory(gpus[0])
    del base

    def is_back():
        gpus.module.empty_cache()
        return free_memory(gpus[0]) >= before + size // 2

    until(is_back)
