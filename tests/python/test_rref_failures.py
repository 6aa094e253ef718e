"""Remote references when workers die, restart or shut down, and across languages."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from harness import echo, group, join, run_workers, until
from test_rrefs import ALIVE, KEPT, Box, keep

import tensorway
from tensorway import autograd, rpc


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill(worker):
    with pytest.raises(tensorway.PeerLost):
        rpc.rpc_sync(worker, die)


def on_first(rank, size, folder, check):
    join(rank, size, folder)
    if rank == 0:
        check()
    with pytest.raises(tensorway.PeerLost):
        rpc.shutdown()


def test_a_dead_users_values_are_freed_and_a_dead_owners_raise(tmp_path):
    run_workers(on_first, 3, 3, tmp_path, check_death, may_fail=[1])


def check_death():
    rpc.rpc_sync("w1", keep, (rpc.RRef(Box()),))
    handed_on = rpc.rpc_sync("w1", rpc.remote, ("w2", echo, (7,)))
    orphan = rpc.remote("w1", Box)
    assert len(ALIVE) == 1
    kill("w1")
    until(lambda: not ALIVE)
    assert handed_on.to_here() == 7
    for use in orphan.to_here, orphan.rpc_sync().add, lambda: rpc.rpc_sync("w2", rpc.RRef.to_here, (orphan,)):
        with pytest.raises(tensorway.PeerLost, match="peer lost"):
            use()
    assert rpc.collect_cycles() == 0


class DiesInBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda *_: die())


def through_w1(x):
    return rpc.rpc_sync("w1", DiesInBackward.apply, (x,))


def test_a_worker_that_dies_in_backward_raises(tmp_path):
    run_workers(on_first, 3, 3, tmp_path, check_backward, may_fail=[1])


def check_backward():
    with autograd.context() as context:
        loss = rpc.rpc_sync("w2", through_w1, (torch.ones(2, requires_grad=True),)).sum()
        with pytest.raises(tensorway.PeerLost, match="w1"):
            autograd.backward(context, [loss])


def test_a_restarted_owner_never_answers_for_the_old_one(tmp_path):
    run_workers(restart_main, 2, tmp_path)


def restart_main(rank, folder):
    if rank == 1:
        for life in range(2):
            until((folder / f"start {life}").exists)
            join(1, None, folder)
            rpc.rpc_sync("w0", keep, (rpc.RRef(life),))
            (folder / f"up {life}").touch()
            until((folder / f"start {life + 1}").exists)
            rpc.shutdown(graceful=False)
        return
    join(0, None, folder)
    rrefs = []
    for life in range(2):
        (folder / f"start {life}").touch()
        until((folder / f"up {life}").exists)
        rrefs += [KEPT[0], rpc.remote("w1", echo, (life,))]
        assert [rref.to_here() for rref in rrefs[-2:]] == [life, life]
    for old in rrefs[:2]:
        with pytest.raises(tensorway.PeerLost, match="peer lost"):
            old.to_here()
    (folder / "start 2").touch()
    rpc.shutdown()


def test_shutdown_frees_cycles_in_silence_and_leaves_owners_their_values(tmp_path, capfd):
    with group(2, tmp_path):
        kept, alone, joined = rpc.RRef(Box(1)), rpc.RRef(Box()), rpc.RRef(Box())
        alone.local_value().add(alone)
        joined.local_value().add(rpc.remote("w1", Box, (joined,)))
        used = rpc.remote("w1", Box)
        del alone, joined
    assert list(ALIVE) == [kept.local_value()]
    with pytest.raises((tensorway.Closed, tensorway.PeerLost)):
        used.to_here(timeout=1)
    assert capfd.readouterr().err == ""
    with group(1, tmp_path), pytest.raises(tensorway.InvalidArgument, match="earlier group"):
        rpc.rpc_sync("w0", echo, (kept,))


def describe(rref):
    return {"sum": rref.to_here().sum(), "ü": (None, [1.5])}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_python_and_cpp_workers_call_each_other():
    program = Path(tensorway.__file__).parents[2] / "bin" / "example_functions"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([program, "tcp://127.0.0.1:0"], **pipes) as server:
        options = rpc.BackendOptions(init_method="worker+" + server.stdout.readline().strip())
        rpc.init_rpc("client", rank=1, rpc_backend_options=options)
        try:
            check_cpp_worker()
        finally:
            rpc.shutdown()
    assert server.returncode == 0


def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def check_cpp_worker():
    x = torch.arange(3.0, requires_grad=True)
    cubes = rpc.remote("server", "cube", (rpc.RRef(x),))
    assert cubes.to_here().tolist() == [0, 1, 8]
    answer = rpc.rpc_sync("server", "relay", ("client", f"{__name__}.describe", cubes))
    assert answer == {"sum": 9, "ü": (None, [1.5])}
    script = torch.jit.script(halve)
    assert rpc.rpc_sync("server", "relay", ("client", script.qualified_name, cubes)).tolist() == [0, 0.5, 4]
    assert rpc.rpc_sync("client", script, (cubes,)).tolist() == [0, 0.5, 4]
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync("server", "cube", (x,)).sum()])
        assert autograd.get_gradients(context)[x].tolist() == [0, 3, 12]
    with pytest.raises(tensorway.RemoteError, match="it has no Python"):
        rpc.rpc_sync("server", echo, (1,))
    with pytest.raises(tensorway.RemoteError, match="ValueError"):
        rpc.rpc_sync("server", "relay", ("client", "math.sqrt", -1))
