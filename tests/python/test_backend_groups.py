"""Groups on the tensorway backend: their options, their start and end, and workers that die."""

import gc
import os
import signal
import socket
import threading
import time
import weakref

import pytest
import torch
from backend import join
from harness import PATIENCE, PROCESSES, echo, run_script, run_workers, started, until
from torch.distributed import autograd, rpc

import tensorway
from tensorway.torch_backend import BackendOptions

alive = weakref.WeakSet()
kept = []


def agent():
    return rpc.api._get_current_rpc_agent()


def test_options_have_tensorpipes_keywords_and_our_settings():
    options = BackendOptions(rpc_timeout=5, device_maps={"a": {0: 1}}, _transports=["uv"], channels=["basic"])
    options.set_device_map("a", {"cpu": "cuda:0"})
    options.set_devices([0])
    cuda = [torch.device("cuda", index) for index in range(2)]
    assert isinstance(options, rpc.RpcBackendOptions)
    with pytest.raises(AttributeError, match="settings"):
        options.interface = "lo"
    assert (options.rpc_timeout, options.init_method, options.num_worker_threads) == (5, "env://", 16)
    assert options.device_maps == {"a": {cuda[0]: cuda[1], torch.device("cpu"): cuda[0]}}
    assert (options.devices, options.settings) == ([cuda[0]], {"channels": ["basic"]})
    with pytest.raises(ValueError, match="1-to-1"):
        options.set_device_map("a", {2: 1})
    made = rpc.backend_registry.construct_rpc_backend_options(rpc.BackendType.TENSORWAY, num_worker_threads=3)
    assert isinstance(made, BackendOptions) and made.num_worker_threads == 3


def test_tensorpipes_options_work_and_ours_imply_the_backend(tmp_path):
    run_workers(mixed_options, 2, tmp_path)


def mixed_options(rank, folder):
    os.environ["TENSORWAY_INTERFACE"] = "lo"
    keywords = {"init_method": f"file://{folder}/store", "num_worker_threads": 3, "rpc_timeout": 77}
    if rank == 0:
        rpc.init_rpc("w0", rpc.BackendType.TENSORWAY, 0, 2, rpc.TensorPipeRpcBackendOptions(**keywords))
    else:
        rpc.init_rpc("w1", rank=1, world_size=2, rpc_backend_options=BackendOptions(**keywords))
    assert agent().get_debug_info()["agent.thread_pool_size"] == "3"
    assert rpc.rpc_sync(1 - rank, echo, (rpc.get_rpc_timeout(),)) == 77
    rpc.shutdown()


def test_a_mistake_is_named_and_init_can_be_tried_again(tmp_path):
    run_workers(mistakes, 2, tmp_path)


def mistakes(rank, folder):
    for text, more in [
        ("nosuchif0", {"interface": "nosuchif0"}),
        ("chanels", {"chanels": "basic"}),
        ("is not unique", {"name": "twin"}),
        ("no such worker", {"device_maps": {"nobody": {"cpu": "cpu"}}}),
    ]:
        (folder / text).mkdir(exist_ok=True)
        with pytest.raises(tensorway.Error, match=text):
            join(rank, 2, folder / text, **more)
    join(rank, 2, folder)
    assert rpc.rpc_sync(1 - rank, echo, (1,)) == 1
    rpc.shutdown()


class Value:
    def __init__(self):
        alive.add(self)


def count_alive():
    return len(alive)


def fetch(rref):
    return rref.to_here()


def test_references_work_in_each_of_a_series_of_groups_and_nothing_leaks(tmp_path):
    run_workers(series, 3, tmp_path)


def series(rank, folder):
    held = []
    for turn in range(4):
        join(rank, 3, folder)
        if rank == 0:
            assert rpc.rpc_sync("w2", fetch, (rpc.remote("w1", echo, (turn,)),)) == turn
            rpc.remote("w1", Value).to_here()
            until(lambda: rpc.rpc_sync("w1", count_alive) == 0)
        rpc.shutdown()
        held.append((len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))))
    assert held[-1][0] <= held[1][0]
    # A thread that has been joined may still be listed for a moment.
    until(lambda: len(os.listdir("/proc/self/task")) <= held[1][1])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_peer_fails_its_calls_and_references_and_the_shutdown_ends(tmp_path, how):
    run_workers(lose_one, 3, tmp_path, how, may_fail=[1])


def describe_loss(rref):
    with pytest.raises(tensorway.PeerLost) as raised:
        rref.to_here()
    return str(raised.value)


def lose_one(rank, folder, how):
    join(rank, 3, folder, peer_timeout_s=2, rpc_timeout=0)
    if rank == 0:
        pid, rref = rpc.rpc_sync("w1", os.getpid), rpc.remote("w1", echo, (1,))
        # The value may overtake the answer to `remote`. If that is lost, torch will not send the reference.
        until(rref.confirmed_by_owner)
        assert rref.to_here() == 1
        pending = rpc.rpc_async("w1", time.sleep, (PATIENCE,))
        unmade = rpc.remote("w1", time.sleep, (PATIENCE,))
        proxied = unmade.rpc_async().method()
        os.kill(pid, how)
        for future in pending, unmade._get_future():
            with pytest.raises(tensorway.PeerLost, match="w1"):
                future.wait()
        for failing in unmade.to_here, proxied.wait:
            with pytest.raises(RuntimeError):
                failing()
        if how == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)
        assert "w1" in rpc.rpc_sync("w2", describe_loss, (rref,))
        del rref, unmade
        until(lambda: rpc._rref_context_get_debug_info()["num_pending_futures"] == "0")
    with pytest.raises(tensorway.PeerLost, match="w1"):
        rpc.shutdown()
    with pytest.raises(RuntimeError, match="RPC has not been initialized"):
        rpc.get_worker_info()


def test_a_shutdowns_time_out_does_not_wait_for_a_stuck_function(tmp_path):
    run_workers(stuck, 1, tmp_path)


def stuck(rank, folder):
    join(rank, 1, folder)
    rpc.rpc_async("w0", time.sleep, (2 * PATIENCE,), timeout=0)
    until(lambda: agent().get_debug_info()["agent.server_active_calls"] == "1")
    with pytest.raises(tensorway.TimedOut):
        rpc.shutdown(timeout=0.05)


def test_ctrl_c_interrupts_rpc_sync_and_to_here(tmp_path):
    run_workers(interrupted, 2, tmp_path)


release = threading.Event()


def interrupt_and_wait(pid):
    os.kill(pid, signal.SIGINT)
    release.wait()


def set_release():
    release.set()


def interrupted(rank, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    join(rank, 2, folder, rpc_timeout=0)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            rpc.rpc_sync("w1", interrupt_and_wait, (os.getpid(),))
        with pytest.raises(KeyboardInterrupt):
            rpc.remote("w1", interrupt_and_wait, (os.getpid(),)).to_here()
        rpc.rpc_sync("w1", set_release)
    rpc.shutdown()


@pytest.mark.parametrize("size", [None, 2])
def test_a_restarted_worker_gets_neither_values_nor_gradients_of_the_dead_one(tmp_path, size):
    with started(host, [0], tmp_path, size):
        for turn in 1, 2:
            with started(visitor, [1], tmp_path, size, turn, may_fail=[1] if turn == 1 else []):
                pass


weight = torch.ones(1, requires_grad=True)


def weigh(factor):
    return weight * factor


def gradient(context):
    return autograd.get_gradients(context)[weight].item()


def host(rank, folder, size=None):
    join(rank, size, folder)
    if size:
        with pytest.raises(tensorway.PeerLost):
            rpc.shutdown()
        join(rank, size, folder)
    assert release.wait(PATIENCE)
    rpc.shutdown()


def visitor(rank, folder, size, turn):
    join(rank, size, folder)
    until(lambda: len(agent().get_worker_infos()) == 2)
    kept.append(rpc.remote("w0", echo, (turn,)))
    assert kept[0].to_here() == turn
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync("w0", weigh, (turn,)).sum()])
        assert rpc.rpc_sync("w0", gradient, (context,)) == turn
        if turn == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    rpc.rpc_sync("w0", set_release)
    rpc.shutdown()


def test_a_worker_leaves_an_open_group_once_its_calls_have_ended_and_comes_back(tmp_path):
    with started(host, [0], tmp_path), started(commuter, [1], tmp_path):
        pass


def commuter(rank, folder):
    for turn in range(2):
        join(rank, None, folder)
        until(lambda: len(agent().get_worker_infos()) == 2)
        rref = rpc.remote("w0", echo, (turn,))
        late = rpc.rpc_async("w0", time.sleep, (0.1,)).then(lambda _, rref=rref: rref.to_here())
        if turn == 1:
            late.then(lambda _: rpc.rpc_sync("w0", set_release))
        rpc.shutdown()
        assert late.wait() == turn


def test_an_open_group_may_follow_a_fixed_one_but_not_mix_with_it(tmp_path):
    with started(fixed_then_open, [0], tmp_path, joined := PROCESSES.Event(), refused := PROCESSES.Event()):
        assert joined.wait(PATIENCE)
        with started(intruder, [1], tmp_path):
            pass
        refused.set()


def intruder(rank, folder):
    with pytest.raises(RuntimeError, match="mixes statically and dynamically"):
        join(rank, None, folder)


def fixed_then_open(rank, folder, joined, refused):
    join(rank, 1, folder)
    joined.set()
    assert refused.wait(PATIENCE)
    rpc.shutdown()
    join(rank, None, folder)
    rpc.shutdown()


def test_ddp_works_under_distributed_autograd_and_its_group_outlives_its_reducer(tmp_path):
    run_workers(data_parallel, 2, tmp_path)


def data_parallel(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join(rank, 2, folder)
    torch.distributed.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with autograd.context() as context:
        autograd.backward(context, [model(rpc.rpc_sync(1 - rank, torch.full, ([1], 2.0 * rank))).sum()])
        assert autograd.get_gradients(context)[model.module.weight].item() == 1
    ends = []
    weakref.finalize(model.process_group, ends.append, "group")
    weakref.finalize(model.reducer, ends.append, "reducer")
    torch.distributed.destroy_process_group()
    del model
    gc.collect()
    assert ends[0] == "reducer"
    rpc.shutdown()


def test_a_health_check_does_no_harm(tmp_path):
    run_workers(probed, 1, tmp_path)


def probed(rank, folder):
    join(rank, 1, folder)
    port = int(agent()._worker.url().rpartition(":")[2])
    with (
        socket.create_connection(("127.0.0.1", port)) as probe,
        socket.create_connection(("127.0.0.1", port)),
    ):
        probe.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert rpc.rpc_sync("w0", echo, (1,)) == 1
    rpc.shutdown()


def test_a_program_may_import_the_enum_first_fork_and_exit_without_a_shutdown(tmp_path):
    run = run_script(
        """
        import os, sys, threading, time
        from torch.distributed import rpc
        from torch.distributed.rpc import BackendType
        stock = BackendType.TENSORPIPE
        from tensorway.torch_backend import BackendOptions
        assert isinstance(stock, rpc.BackendType) and BackendType["TENSORWAY"] in list(BackendType)

        options = BackendOptions(init_method=sys.argv[1], interface="lo")
        rpc.init_rpc("w0", BackendType.TENSORWAY, 0, 1, options)
        rref = rpc.remote("w0", os.getpid)
        assert rref.to_here() == os.getpid()
        if (child := os.fork()) == 0:
            try:
                rpc.rpc_sync("w0", os.getpid)
            except RuntimeError as error:
                print(error, flush=True)
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        assert rpc.rpc_sync("w0", os.getpid) == os.getpid()

        class Finalizer:
            # Wakes the function while the interpreter is torn down, and gives it time to do harm.

            def __del__(self, sleep=time.sleep):
                self.lock.release()
                sleep(0.2)

        def stuck():
            entered.set()
            sys.stuck_on.acquire()

        entered, finalizer = threading.Event(), Finalizer()
        finalizer.lock = sys.stuck_on = threading.Lock()
        sys.stuck_on.acquire()
        sys.finalizer = finalizer
        del finalizer
        rpc.rpc_async("w0", stuck)
        entered.wait()
        """,
        f"file://{tmp_path}/store",
    )
    assert run.returncode == 0, run.stderr
    assert "inherited through fork" in run.stdout
