"""Barriers, shutdown, lost peers, signals, forks and exits."""

import os
import queue
import signal
import threading

import pytest
import torch
from harness import PATIENCE, echo, freeze, join, run_script, run_workers, until

import tensorway
from tensorway import rpc
from tensorway.rpc import _session as rpc_session

log = []
gate = threading.Event()


def pass_on(hops):
    log.append(hops)
    if hops:
        rpc.rpc_async((rpc.get_worker_info().id + 1) % 3, pass_on, (hops - 1,))


def wait_at_gate():
    log.append("waiting")
    assert gate.wait(PATIENCE)


def open_gate():
    gate.set()


def barriers(rank, folder):
    join(rank, 3, folder)
    with pytest.raises(RuntimeError, match="already initialized"):
        join(rank, 3, folder)
    pass_on(30)
    rpc.sync_rpc()
    assert sorted(log) == list(range(31))
    log.clear()
    rpc.sync_rpc()
    pass_on(30)
    rpc.join_rpc()
    assert sorted(log) == list(range(31))
    rpc.join_rpc()
    for late in lambda: rpc.rpc_sync(0, echo, (1,)), rpc.sync_rpc, rpc.shutdown, rpc.get_worker_info:
        with pytest.raises(RuntimeError, match=r"^RPC has not been initialized"):
            late()


def test_barriers_wait_for_calls_that_nobody_waits_for(tmp_path):
    run_workers(barriers, 3, tmp_path)


def held():
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def rounds(rank, folder):
    for turn in range(6):
        join(rank, 2, folder)
        future = rpc.rpc_async(1 - rank, echo, (torch.full((1 << 18,), turn),))
        rpc.shutdown()
        assert future.then(lambda done: done.wait()[-1]).wait() == turn
        if turn == 0:
            descriptors, threads = held()
    until(lambda: held()[0] <= descriptors and held()[1] <= threads)


def test_starting_again_leaves_nothing_behind(tmp_path):
    run_workers(rounds, 2, tmp_path)


def from_many_threads(rank, folder):
    join(rank, 2, folder)
    ended = []
    threads = [threading.Thread(target=lambda: ended.append(rpc.join_rpc())) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ended == [None] * 4


def test_several_threads_shut_down_at_once(tmp_path):
    run_workers(from_many_threads, 2, tmp_path)


def leave_early(rank, folder):
    join(rank, 2, folder, rpc_timeout=0)
    if rank == 0:
        pending = rpc.rpc_async("w1", wait_at_gate)
        until(lambda: rpc.rpc_sync("w1", read_log))
        rpc.shutdown(graceful=False)
        with pytest.raises(tensorway.Closed):
            pending.wait()
    else:
        until(lambda: log)
        with pytest.raises(tensorway.PeerLost, match="w0"):
            while True:
                rpc.rpc_sync("w0", echo, (1,))
        gate.set()
        with pytest.raises(tensorway.PeerLost):
            rpc.shutdown()
        rpc.join_rpc()


def read_log():
    return log


def test_local_shutdown_fails_calls_on_both_sides(tmp_path):
    run_workers(leave_early, 2, tmp_path)


def told_to_stop(rank, folder):
    join(rank, 1, folder)
    rpc.rpc_async(0, lambda: (rpc.shutdown(graceful=False), open_gate()))
    assert gate.wait(PATIENCE)
    with pytest.raises(RuntimeError, match="not been initialized"):
        rpc.get_worker_info()


def test_called_function_may_shut_its_worker_down(tmp_path):
    run_workers(told_to_stop, 1, tmp_path)


def lose_a_peer(rank, folder):
    join(rank, 3, folder)
    rpc.sync_rpc()
    if rank == 0:
        assert rpc.rpc_sync("w1", echo, (1,)) == rpc.rpc_sync("w2", echo, (1,))
        pending = rpc.rpc_async("w1", wait_at_gate, timeout=0)
        os.kill(rpc.rpc_sync("w1", os.getpid), signal.SIGKILL)
        for wait in pending.wait, lambda: rpc.rpc_sync("w1", os.getpid):
            with pytest.raises(tensorway.PeerLost, match="w1"):
                wait()
        assert rpc.rpc_sync("w2", echo, (2,)) == 2
        rpc.rpc_async("w2", open_gate)
    else:
        assert gate.wait(PATIENCE)
    with pytest.raises(tensorway.PeerLost):
        rpc.shutdown()


def test_killed_peer_fails_its_calls_and_the_shutdown(tmp_path):
    run_workers(lose_a_peer, 3, tmp_path, may_fail={1})


def time_out(rank, folder):
    join(rank, 2, folder, rpc_timeout=0.05)
    assert rpc.get_rpc_timeout() == 0.05
    if rank == 0:
        with pytest.raises(tensorway.TimedOut):
            rpc.rpc_sync("w1", wait_at_gate)
        rpc.rpc_sync("w1", open_gate, timeout=PATIENCE)
    rpc.shutdown()


def test_default_timeout_applies(tmp_path):
    run_workers(time_out, 2, tmp_path)


def assert_interruptible(wait):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        wait()


def interrupted(rank, folder):
    if rank == 0:
        assert_interruptible(lambda: join(0, 2, folder, init_method=f"file://{folder}/alone"))
    join(rank, 2, folder, rpc_timeout=0)
    if rank == 0:
        future = rpc.rpc_async("w1", wait_at_gate)
        assert_interruptible(lambda: rpc.rpc_sync("w1", wait_at_gate))
        assert_interruptible(future.wait)
        assert_interruptible(future.then(lambda _: None).wait)
        assert_interruptible(rpc.shutdown)
        rpc.rpc_sync("w1", open_gate)
        future.wait()
    rpc.shutdown()


def test_ctrl_c_ends_each_wait_and_nothing_else(tmp_path):
    run_workers(interrupted, 2, tmp_path)


def crowded(rank, folder):
    join(rank, 2, folder, max_queued_messages=4, num_worker_threads=1)
    futures = [rpc.rpc_async(1 - rank, echo, (torch.full((50_000,), number),)) for number in range(200)]
    assert [future.wait()[-1] for future in futures] == list(range(200))
    rpc.shutdown()


def test_caller_waits_for_room_without_the_gil(tmp_path):
    run_workers(crowded, 2, tmp_path)


ALONE = """
import os, sys, threading, time, torch
from tensorway import rpc

def join(name):
    options = rpc.BackendOptions(init_method=f"file://{sys.argv[1]}/{name}", interface="lo")
    rpc.init_rpc(name, rank=0, world_size=1, rpc_backend_options=options)

started = threading.Semaphore(0)

def sleep():
    started.release()
    time.sleep(1000)

def repeat(step, *args):
    started.release()
    while True:
        step(*args)

def call_quietly():
    try:
        rpc.rpc_sync(0, abs, (1,))
    except RuntimeError:
        time.sleep(0.001)

join("parent")
"""

ENDINGS = {
    "idle": "kept = rpc.rpc_async(0, torch.ones, (10**6,)).then(lambda done: done.wait()); kept.wait()",
    "calls in flight": "kept = [rpc.rpc_async(0, abs, (n,)).then(lambda _: 1) for n in range(2000)]",
    "stuck handlers": """
rpc.rpc_async(0, sleep)
rpc.rpc_async(0, repeat, (time.sleep, 0.001))
rpc.rpc_async(0, repeat, (torch.mm, torch.ones(50, 50), torch.ones(50, 50)))
threading.Thread(target=repeat, args=(call_quietly,), daemon=True).start()
for _ in range(4):
    started.acquire()
""",
    "a stuck handler and pipes with callbacks": """
import tensorway
context = tensorway.Context()
listeners = [each.listen() for each in (context, rpc.get_context())]
for listener in listeners:
    listener.accept().add_done_callback(lambda _: sleep())
rpc.rpc_async(0, sleep)
started.acquire()
""",
    "fork": """
def hold():
    started.acquire()

pending = rpc.rpc_async(0, hold)
if (child := os.fork()) == 0:
    try:
        rpc.rpc_sync(0, os.getpid)
        sys.exit("the child used its parent's worker")
    except RuntimeError:
        join("child")
        sys.exit(rpc.rpc_sync(0, os.getpid) != os.getpid())
assert os.waitpid(child, 0)[1] == 0
started.release()
assert rpc.rpc_sync(0, os.getpid) == os.getpid()
""",
}


@pytest.mark.parametrize("case", ENDINGS)
def test_exit_without_shutdown_is_clean(tmp_path, case):
    run = run_script(f"{ALONE}\n{ENDINGS[case]}\nsys.exit(7)", tmp_path)
    assert run.returncode == 7, run.stderr


def record_values(tensor):
    log.append(tensor.unique().tolist())


def write_after_timeout(rank, folder, channel):
    join(rank, 2, folder, channels=[channel, "basic"])
    if rank == 0:
        weights = torch.ones(1 << 21)
        pid = rpc.rpc_sync("w1", os.getpid)
        rpc.rpc_sync("w1", record_values, (weights,))
        freeze(pid)
        with pytest.raises(tensorway.TimedOut):
            rpc.rpc_sync("w1", record_values, (weights,), timeout=0.05)
        weights[:1000] = 7
        os.kill(pid, signal.SIGCONT)
    rpc.shutdown()
    assert log == ([[1]] if rank == 1 else [])


@pytest.mark.parametrize("channel", ["cma", "shm"])
def test_callee_never_sees_what_was_written_after_a_timeout(tmp_path, channel):
    run_workers(write_after_timeout, 2, tmp_path, channel)


def leave_a_stuck_function(rank, folder):
    join(rank, 1, folder)
    rpc.rpc_async(0, wait_at_gate)
    until(lambda: log)
    with pytest.raises(tensorway.TimedOut):
        rpc.shutdown(timeout=0.05)
    gate.set()


def test_shutdown_keeps_its_timeout_while_a_function_is_stuck(tmp_path):
    run_workers(leave_a_stuck_function, 1, tmp_path)


def signal_during_shutdown(rank, folder):
    def on_alarm(*_):
        if rpc_session.active and rpc_session.active.in_barrier:
            signal.setitimer(signal.ITIMER_REAL, 0)
            rpc.join_rpc()
            gate.set()

    join(rank, 1, folder)
    rpc.rpc_async(0, wait_at_gate)
    signal.signal(signal.SIGALRM, on_alarm)
    # More often than a wait looks at signals, which must not keep it from looking.
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    rpc.shutdown()
    assert gate.is_set()


def test_signal_handler_may_repeat_the_shutdown(tmp_path):
    run_workers(signal_during_shutdown, 1, tmp_path)


def shut_down_in_a_pipes_callback(rank, folder):
    join(rank, 1, folder)
    errors = queue.SimpleQueue()

    def shut_down(_):
        try:
            rpc.shutdown()
        except RuntimeError as error:
            errors.put(str(error))

    with rpc.get_context().listen() as listener:
        listener.accept().add_done_callback(shut_down)
        with rpc.get_context().connect(listener.url):
            assert "callback" in errors.get(timeout=PATIENCE)
    rpc.shutdown()


def test_a_callback_of_the_workers_own_pipe_cannot_wait_for_the_shutdown(tmp_path):
    run_workers(shut_down_in_a_pipes_callback, 1, tmp_path)
