"""Calls with tensors on a device: on real GPUs if there are any, else on the stand-in."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest
import torch
from devices import Gpus, capturing, free_memory, has_context, stalled, use_expandable_segments
from harness import echo, join, run_workers, until

import tensorway
from tensorway import autograd, rpc
from tensorway.rpc import _native

COUNT = 1 << 18


@pytest.fixture
def on_pair(kind, tmp_path):
    """Runs `check(gpus)` on w0, whose first device is mapped to the second of w1."""

    def run(check, prepare=None, may_fail=(), **settings):
        run_workers(pair_main, 2, kind, tmp_path, check, prepare, bool(may_fail), settings, may_fail=may_fail)

    return run


def pair_main(rank, kind, folder, check, prepare, abrupt, settings):
    if prepare:
        prepare()
    gpus = Gpus(kind)
    maps = {"w1": {gpus[0]: gpus[1]}} if rank == 0 else {}
    join(rank, 2, folder, **{"device_maps": maps} | settings)
    if rank == 0:
        check(gpus)
    rpc.shutdown(graceful=not (abrupt and rank == 0))


def full(value, device, count=COUNT):
    return torch.empty(count, device=device).fill_(value)


def values(tensor):
    return tensor.cpu().unique().tolist()


def describe(tensor):
    return tensor.device, values(tensor)


def slowly_filled(gpus, device, value):
    tensor = full(-1, device)
    gpus.slow_kernel(device)
    return tensor.fill_(value)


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


def test_a_call_follows_a_slow_kernel_on_any_stream(on_pair):
    on_pair(check_slow_caller)


def check_slow_caller(gpus):
    rpc.rpc_sync("w1", describe, (full(0, gpus[0]),))
    assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 1),))[1] == [1]
    with torch.Stream(gpus[0]):
        assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 2),))[1] == [2]
        # A view with gaps is packed first.
        assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 3)[::64],))[1] == [3]


def test_a_result_follows_the_functions_slow_kernel(on_pair):
    on_pair(check_slow_callee)


def check_slow_callee(gpus):
    for value in range(2):
        assert values(rpc.rpc_sync("w1", slowly_filled, (gpus, gpus[1], value))) == [value]


def test_neither_the_caller_nor_other_calls_wait_for_the_stream(on_pair):
    on_pair(check_no_waiting)


def check_no_waiting(gpus):
    with torch.Stream(gpus[0]):
        tensor = full(1, gpus[0])
        rpc.rpc_sync("w1", describe, (tensor,))
        with stalled(gpus[0]):
            future = rpc.rpc_async("w1", describe, (tensor.fill_(2),))
            assert rpc.rpc_sync("w1", echo, ("overtakes",)) == "overtakes"
            with pytest.raises(tensorway.TimedOut):
                rpc.rpc_sync("w1", describe, (tensor,), timeout=0.1)
            assert not future.done()
    assert future.wait()[1] == [2]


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


def test_callbacks_have_streams_that_their_waiters_follow(on_pair):
    on_pair(check_callbacks)


def check_callbacks(gpus):
    default = torch.accelerator.current_stream(gpus[0])

    def add_slowly(future):
        assert torch.accelerator.current_stream(gpus[0]) != default
        gpus.slow_kernel(gpus[0])
        return {"sum": future.value()["sum"] + 1}

    first = rpc.rpc_async("w1", echo, ({"sum": full(1, gpus[0])},))
    with torch.Stream(gpus[0]):
        assert values(first.then(add_slowly).then(add_slowly).wait()["sum"]) == [3]
    assert values(torch.futures.wait_all([first.then(add_slowly)])[0]["sum"]) == [2]

    shared = full(0, gpus[0])
    values(shared)

    def write_slowly(_):
        gpus.slow_kernel(gpus[0])
        shared.fill_(5)

    assert first.then(write_slowly).then(lambda _: values(shared)).wait() == [5]

    def write_and_fail(_):
        gpus.slow_kernel(gpus[0])
        shared.fill_(6)
        raise KeyError

    with pytest.raises(KeyError):
        first.then(write_and_fail).wait()
    assert values(shared) == [6]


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


def test_a_peer_killed_in_mid_transfer_fails_the_call_and_leaves_the_device_usable(on_pair):
    on_pair(check_killed_peer, may_fail=[1])


def check_killed_peer(gpus):
    pid = rpc.rpc_sync("w1", os.getpid)
    tensor = full(1, gpus[0], 16 * COUNT)
    rpc.rpc_sync("w1", echo, (tensor,))
    futures = [rpc.rpc_async("w1", echo, (tensor,)) for _ in range(8)]
    futures[0].wait()
    os.kill(pid, signal.SIGSTOP)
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


def test_a_references_value_is_used_after_the_work_that_makes_it(on_pair):
    on_pair(check_references)


def check_references(gpus):
    for owner, device in ("w1", gpus[1]), ("w0", gpus[0]):
        made = rpc.remote(owner, slowly_filled, (gpus, device, 3))
        assert describe(made.to_here()) == (gpus[0], [3])
    made = rpc.remote("w1", slowly_filled, (gpus, gpus[1], 4))
    assert describe(rpc.rpc_sync("w1", torch.clone, (made,))) == (gpus[0], [4])
    mine = rpc.RRef(slowly_filled(gpus, gpus[0], 5))
    assert rpc.rpc_sync("w0", lambda rref: values(rref.local_value()), (mine,)) == [5]


def test_gradients_return_to_their_devices_after_the_work_that_makes_them(on_pair):
    on_pair(check_gradients)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, gpus, tensor, gradient):
        context.made_from = gpus, tensor.device, gradient
        return tensor.clone()

    @staticmethod
    def backward(context, incoming):
        gpus, device, gradient = context.made_from
        assert describe(incoming) == (device, [gradient - 1])
        return None, slowly_filled(gpus, device, gradient), None


def check_gradients(gpus):
    leaf = full(0, gpus[0]).requires_grad_()
    with autograd.context() as context:
        near = SlowBackward.apply(gpus, leaf, 3)
        far = rpc.rpc_sync("w1", SlowBackward.apply, (gpus, near, 2))
        autograd.backward(context, [far.cpu().mul(torch.ones(COUNT)).sum()])
        assert describe(autograd.get_gradients(context)[leaf]) == (gpus[0], [3])


def test_a_result_lands_in_place_after_the_targets_stream(on_pair):
    on_pair(check_in_place)


def check_in_place(gpus):
    out = {"device": slowly_filled(gpus, gpus[0], 1), "host": torch.zeros(2)}
    rpc.rpc_sync("w1", lambda device: {"device": full(2, device), "host": torch.ones(2)}, (gpus[1],), out=out)
    assert (values(out["device"]), values(out["host"])) == ([2], [1])
    with pytest.raises(tensorway.InvalidArgument, match="does not fit its targets"):
        rpc.rpc_sync("w1", torch.zeros, ([COUNT],), out=out["device"])
    assert values(out["device"]) == [2]
