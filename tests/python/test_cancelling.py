"""Waiting with a limit, awaiting, and cancelling. The callee runs one function at a time."""

import asyncio
import concurrent.futures
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import PATIENCE, echo, group, until

import tensorway
from tensorway import rpc

ran = []


@pytest.fixture(scope="module", autouse=True)
def pair(tmp_path_factory):
    with group(2, tmp_path_factory.mktemp("group"), num_worker_threads=1):
        yield


def block(folder):
    Path(folder, "started").touch()
    until(Path(folder, "go").exists)
    return "done"


def note(*values):
    ran.append(len(values))


def count_notes():
    return len(ran)


@contextmanager
def busy(folder):
    """Nothing that is called inside may ever run."""
    blocked = rpc.rpc_async("w1", block, (folder,))
    until((folder / "started").exists)
    try:
        yield blocked
        # This comes back behind whatever the callee was told before.
        assert not blocked.cancel()
    finally:
        (folder / "go").touch()
    assert blocked.wait() == "done"
    assert rpc.rpc_sync("w1", count_notes) == 0


@pytest.mark.parametrize("size", [1, 1 << 22])
def test_a_cancelled_call_never_runs(tmp_path, size):
    with busy(tmp_path):
        queued = rpc.rpc_async("w1", note, (torch.ones(size), rpc.RRef(1)))
        following = queued.then(lambda future: future.wait())
        assert queued.cancel() and queued.done() and queued.cancel()
        with pytest.raises(tensorway.Cancelled, match="before it started"):
            queued.wait()
        with pytest.raises(concurrent.futures.CancelledError):
            following.wait(PATIENCE)


def test_an_expired_call_never_runs(tmp_path):
    with busy(tmp_path):
        with pytest.raises(tensorway.TimedOut):
            rpc.rpc_sync("w1", note, timeout=0.01)
        with pytest.raises(tensorway.TimedOut):
            rpc.rpc_async("w1", note, timeout=0.01).wait()


def test_a_wait_can_give_up_and_leave_the_call_be(tmp_path):
    with busy(tmp_path) as blocked:
        for future in blocked, blocked.then(lambda future: future.wait()):
            for seconds in 0, 0.01:
                with pytest.raises(TimeoutError, match="has not ended"):
                    future.wait(timeout=seconds)
    assert blocked.wait(0) == future.wait(float("inf")) == "done"
    assert not blocked.cancel()


def test_awaiting(tmp_path):
    async def main():
        with busy(tmp_path), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(rpc.rpc_async("w1", note), 0.01)
        with pytest.raises(ZeroDivisionError):
            await rpc.rpc_async("w1", divmod, (1, 0))
        chained = rpc.rpc_async("w1", echo, (50,)).then(lambda future: future.wait() * 2)
        return await asyncio.gather(*(rpc.rpc_async("w1", echo, (number,)) for number in range(100)), chained)

    assert asyncio.run(main()) == list(range(101))
