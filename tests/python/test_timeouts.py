"""Time-outs hold, and what has failed has no later effect."""

import os
import signal
import threading
import weakref
from contextlib import ExitStack

import backend
import numpy as np
import pytest
import torch
from harness import PATIENCE, echo, extremes, frozen, group, join, run_workers, until
from torch.distributed import rpc as torch_rpc

import tensorway
from tensorway import rpc

MIB = 1 << 20
state = {}
gate = threading.Event()


def expose(size):
    state["array"] = np.ones(size, np.uint8)
    state["exposure"] = rpc.get_context().expose(state["array"], writable=True)
    return state["exposure"].handle


def exposed():
    return extremes(state["array"])


def stall_midway(pid, out, start):
    """Freezes the sender between two bytes of a transfer, which is tried until it is caught there."""
    while True:
        out.fill(0)
        future = start()
        while not out[0] and not future.done():
            pass
        stack = ExitStack()
        stack.enter_context(frozen(pid))
        try:
            future.wait(PATIENCE)
        except tensorway.TimedOut as error:
            if out[0] and not isinstance(error, tensorway.NotReady):
                return stack
        stack.close()


def check_stalled_transfers(rank, folder, channel):
    join(rank, 2, folder, channels=[channel], peer_timeout_s=2 * PATIENCE)
    if rank == 0:
        pid, out = rpc.rpc_sync("w1", os.getpid), np.zeros(128 * MIB, np.uint8)
        get = rpc.get_context().prepare_get(rpc.rpc_sync("w1", expose, (out.size,)), out).wait()
        kept = rpc.remote("w1", echo, (5,))
        for start in (
            lambda: rpc.rpc_async("w1", np.ones, (out.size, np.uint8), timeout=0.5, out=out),
            lambda: get.post(timeout=0.5),
        ):
            with stall_midway(pid, out, start):
                out.fill(7)
            # The same pipes go on, behind the rest of that transfer.
            again = np.zeros_like(out)
            rpc.get_context().prepare_get(rpc.rpc_sync("w1", handle), again).wait().post().wait()
            assert extremes(again) == extremes(rpc.rpc_sync("w1", np.ones, (out.size, np.uint8))) == (1, 1)
            assert extremes(out) == (7, 7) and kept.to_here() == 5
        assert rpc.get_context().metrics()["w1"]["pipes_lost"] == 0
    rpc.shutdown()


def handle():
    return state["exposure"].handle


@pytest.mark.parametrize("channel", ["basic", "shm"])
def test_a_transfer_in_place_keeps_its_time_out_and_its_pipe(tmp_path, channel):
    run_workers(check_stalled_transfers, 2, tmp_path, channel)


def check_late_puts(rank, folder):
    join(rank, 2, folder, secret="a test's", channels=["basic"], peer_timeout_s=PATIENCE)
    for size in (8, MIB) if rank == 0 else ():
        pid, target = rpc.rpc_sync("w1", os.getpid), rpc.rpc_sync("w1", expose, (size,))
        for error in tensorway.TimedOut, tensorway.PeerLost, tensorway.Closed:
            patience = 0.3 if error is tensorway.PeerLost else PATIENCE
            with tensorway.Context(secret="a test's", channels=["basic"], peer_timeout_s=patience) as context:
                source = np.ones(size, np.uint8)
                put = context.prepare_put(target, source).wait()
                put.post().wait()
                source.fill(2)
                with frozen(pid):
                    posted = put.post(timeout=0.05 if error is tensorway.TimedOut else None)
                    if error is tensorway.Closed:
                        context.close()
                    with pytest.raises(error):
                        posted.wait()
                # By now the owner has read what lay in its sockets.
                until(lambda: rpc.rpc_sync("w1", exposed) and rpc.rpc_sync("w1", is_idle))
                assert rpc.rpc_sync("w1", exposed) == (1, 1), (size, error)
        # One that is merely slow to be read is sent again.
        put = rpc.get_context().prepare_put(target, np.full(size, 3, np.uint8)).wait()
        with frozen(pid):
            posted = put.post()
            with pytest.raises(tensorway.NotReady):
                posted.wait(0.6)
        posted.wait()
        assert rpc.rpc_sync("w1", exposed) == (3, 3)
    rpc.shutdown()


def is_idle():
    peers = rpc.get_context().metrics()
    return all(peer["receive_queue_depth"] == 0 for peer in peers.values())


def test_a_put_that_has_raised_never_lands(tmp_path):
    run_workers(check_late_puts, 2, tmp_path)


def wait_at_gate(*_):
    assert gate.wait(PATIENCE)


def send_and_freeze(url):
    pipe = state["pipe"] = rpc.get_context().connect(url)
    state["sent"] = [pipe.send(np.ones(64 * MIB, np.uint8)) for _ in range(2)]


def check_interrupted_receive(rank, folder):
    join(rank, 2, folder, channels=["shm"], peer_timeout_s=PATIENCE)
    if rank == 0:
        listener, out = rpc.get_context().listen(), np.zeros(64 * MIB, np.uint8)
        rpc.rpc_sync("w1", send_and_freeze, (listener.url,))
        pipe = listener.accept().wait()
        until(lambda: rpc.get_context().metrics()["w1"]["receive_queue_depth"] == 2)
        with frozen(rpc.rpc_sync("w1", os.getpid)):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            with pytest.raises(KeyboardInterrupt):
                pipe.receive(out=out)
        assert np.asarray(pipe.receive().arrays).all() and not out.any()
    rpc.shutdown()


def test_ctrl_c_stops_the_writes_of_a_receive(tmp_path):
    run_workers(check_interrupted_receive, 2, tmp_path)


def open_gate_when(name):
    def run():
        until(lambda: os.path.exists(name))
        gate.set()

    gate.clear()
    threading.Thread(target=run).start()


@pytest.mark.parametrize("started", [False, True])
def test_a_creation_that_times_out_does_so_for_every_user(tmp_path, started):
    with group(3, tmp_path, num_worker_threads=1):
        rpc.rpc_sync("w1", open_gate_when, (tmp_path / "go",))
        busy = None if started else rpc.rpc_async("w1", wait_at_gate)
        late = rpc.remote("w1", wait_at_gate, timeout=0.2)
        uses = [
            rpc.rpc_async("w2", rpc.RRef.to_here, (late,)),
            rpc.rpc_async("w1", rpc.RRef.local_value, (late,)),
            rpc.rpc_async("w2", torch.neg, (late,)),
            late.rpc_async().copy(),
        ]
        with pytest.raises(tensorway.TimedOut):
            late.to_here(timeout=0.4)
        # This comes back behind the news of the time-out.
        rpc.rpc_async("w1", int).cancel()
        (tmp_path / "go").touch()
        for use in uses:
            with pytest.raises(tensorway.TimedOut, match="time-out"):
                use.wait()
        assert busy is None or busy.wait() is None


alive = weakref.WeakSet()


class Value:
    def __init__(self, *_):
        alive.add(self)


def count_alive():
    return len(alive)


def script_use(reference: torch_rpc.RRef[torch.Tensor]) -> torch.Tensor:
    return reference.to_here()


def owned():
    return int(torch._C._distributed_rpc._rref_context_get_debug_info()["num_owner_rrefs"])


def note(*_):
    state["ran"] = True


def has_run():
    return state.get("ran", False)


def check_expired_backend_calls(rank, folder):
    scripted = torch.jit.script(script_use)
    backend.join(rank, 3, folder, num_worker_threads=1)
    if rank == 0:
        torch_rpc.rpc_sync("w1", open_gate_when, (folder / "go",))
        references = [torch_rpc.RRef(Value()), torch_rpc.remote("w2", Value)]
        tensor = torch_rpc.remote("w2", torch.neg, (torch.ones(1),))
        references[1].to_here(), tensor.to_here()
        busy, large = torch_rpc.rpc_async("w1", wait_at_gate), torch.ones(20 * MIB)
        made = [
            torch_rpc.remote("w1", Value, (references, large), timeout=0.1),
            torch_rpc.remote("w1", torch.neg, (large[:1],), timeout=0.1),
            torch_rpc.remote("w1", scripted, (tensor,), timeout=0.1),
        ]
        for function, args in (note, ()), (note, (references, large)), (scripted, (tensor,)):
            with pytest.raises(tensorway.TimedOut):
                torch_rpc.rpc_sync("w1", function, args, timeout=0.1)
        (folder / "go").touch()
        busy.wait()
        del references, tensor, made, args
        assert not torch_rpc.rpc_sync("w1", has_run)
        until(lambda: all(torch_rpc.rpc_sync(to, owned) == 0 for to in range(3)))
        assert not torch_rpc.rpc_sync("w1", has_run) and torch_rpc.rpc_sync("w1", count_alive) == 0
    torch_rpc.shutdown()


def test_the_backend_drops_an_expired_call_and_keeps_none_of_its_references(tmp_path):
    run_workers(check_expired_backend_calls, 3, tmp_path)
