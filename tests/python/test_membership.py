"""Open groups, and peers that freeze, die and come back."""

import ctypes
import os
import queue
import resource
import signal
from pathlib import Path

import pytest
import torch
from harness import PATIENCE, PROCESSES, echo, freeze, join, options, run_workers, started, until

import tensorway
from tensorway import rpc

IMPATIENT = {"peer_timeout_s": 1}
memory = []


def remember(value):
    memory.append(value)
    return memory


def enter(name, rank, folder, **more):
    rpc.init_rpc(name, rank=rank, rpc_backend_options=options(folder, **more))


def names():
    return [info.name for info in rpc.get_worker_infos()]


entered = []


def has_entered():
    return bool(entered)


def wait_until_entered(name):
    """A worker answers calls before it has finished with the store's file, which it locks meanwhile."""
    until(lambda: rpc.rpc_sync(name, has_entered))


def member(rank, folder, dismissed):
    enter(f"w{rank}", rank, folder, **IMPATIENT)
    entered.append(rank)
    until(lambda: dismissed.value)
    rpc.shutdown()


class News(queue.SimpleQueue):
    def next(self):
        self.last = self.get(timeout=PATIENCE)
        return f"{self.last.worker.name} {self.last.change} {self.last.epoch}"


@pytest.fixture
def news(tmp_path):
    """This process is w0 of an open group."""
    events = News()
    enter("w0", 0, tmp_path, on_member_change=events.put, **IMPATIENT)
    yield events
    rpc.shutdown(timeout=PATIENCE)


@pytest.fixture
def dismissed():
    # An Event would stay locked if a worker were killed while looking at it.
    return PROCESSES.RawValue("b", False)


def test_workers_come_and_go(tmp_path, news, dismissed):
    assert names() == ["w0"]
    with started(member, [1, 7], tmp_path, dismissed):
        assert {news.next(), news.next()} == {"w1 joined 1", "w7 joined 1"}
        assert names() == ["w0", "w1", "w7"]
        until(lambda: rpc.rpc_sync("w1", names) == ["w0", "w1", "w7"])
        assert rpc.rpc_sync("w1", rpc.rpc_sync, (7, torch.neg, (torch.ones(1),))).item() == -1
        with pytest.raises(tensorway.InvalidArgument, match="has no barrier"):
            rpc.sync_rpc()
        dismissed.value = True
        assert {news.next(), news.next()} == {"w1 left 1", "w7 left 1"}
    assert names() == ["w0"]
    with pytest.raises(tensorway.PeerLost, match='"w7" has left'):
        rpc.rpc_sync("w7", echo, (1,))


def test_killed_worker_restarts_under_its_name(tmp_path, news, dismissed):
    with started(member, [1], tmp_path, dismissed, may_fail=[1]):
        assert news.next() == "w1 joined 1"
        first = news.last.incarnation
        assert rpc.rpc_sync("w1", remember, ("old",)) == ["old"]
        wait_until_entered("w1")
        with pytest.raises(tensorway.PeerLost, match=r'peer lost.*"w1"'):
            rpc.rpc_sync("w1", signal.raise_signal, (signal.SIGKILL,))
    assert news.next() == "w1 lost 1"
    assert "w1" in news.last.reason
    with started(member, [1], tmp_path, dismissed):
        assert news.next() == "w1 restarted 2"
        assert news.last.incarnation != first
        assert rpc.rpc_sync("w1", remember, ("new",)) == ["new"]
        dismissed.value = True


def freeze_worker(name):
    wait_until_entered(name)
    pid = rpc.rpc_sync(name, os.getpid)
    freeze(pid)
    return pid


def test_frozen_worker_returns_in_a_new_epoch_and_meets_newcomers(tmp_path, news, dismissed):
    with started(member, [1], tmp_path, dismissed):
        assert news.next() == "w1 joined 1"
        first = news.last.incarnation
        rpc.rpc_sync("w1", remember, ("before",))
        pid = freeze_worker("w1")
        with pytest.raises(tensorway.PeerLost, match=r'peer lost.*"w1"'):
            rpc.rpc_sync("w1", echo, (torch.ones(1 << 20),), timeout=0)
        assert news.next() == "w1 lost 1"

        with started(member, [2], tmp_path, dismissed):
            assert news.next() == "w2 joined 1"
            wait_until_entered("w2")
            assert rpc.rpc_sync("w2", directory).count(b"://") == 2, "it has struck w1's address out"
            os.kill(pid, signal.SIGCONT)
            assert news.next() == "w1 returned 2"
            assert news.last.incarnation == first
            assert rpc.rpc_sync("w1", remember, ("after",)) == ["before", "after"]
            until(lambda: rpc.rpc_sync("w1", names) == ["w0", "w1", "w2"])
            dismissed.value = True


def directory():
    return rpc._session.current().directory.store.get("tensorway/member_urls")


def test_frozen_worker_is_replaced(tmp_path, news, dismissed):
    with started(member, [1], tmp_path, dismissed, may_fail=[1]):
        assert news.next() == "w1 joined 1"
        pid = freeze_worker("w1")
        with started(member, [1], tmp_path, dismissed):
            assert [news.next(), news.next()] == ["w1 lost 1", "w1 restarted 2"]
            # Until then the newcomer also dials the old address, where a living namesake would refuse it.
            wait_until_entered("w1")
            os.kill(pid, signal.SIGCONT)
            assert rpc.rpc_sync("w1", os.getpid) != pid
            os.kill(pid, signal.SIGKILL)
            dismissed.value = True


def double(rank, folder):
    with pytest.raises(tensorway.InvalidArgument, match='name "w0" is not unique'):
        enter("w0", rank, folder)
    with pytest.raises(tensorway.InvalidArgument, match="id 0 is not unique"):
        enter("other", 0, folder)
    enter("other", rank, folder)
    rpc.shutdown()


def test_living_worker_keeps_its_name_and_rank(tmp_path, news):
    with started(double, [1], tmp_path):
        assert [news.next(), news.next()] == ["other joined 1", "other left 1"]


def hold_the_gil(seconds):
    return ctypes.PyDLL(None).sleep(seconds)


def busy(rank, folder):
    join(rank, 2, folder, num_worker_threads=1, **IMPATIENT)
    if rank == 0:
        queued = [rpc.rpc_async(1, hold_the_gil, (3,)), rpc.rpc_async(1, echo, (torch.ones(1 << 22),))]
        assert queued[0].wait() == 0
        assert queued[1].wait().sum() == 1 << 22
    rpc.shutdown()


def test_peer_that_holds_the_gil_is_not_given_up(tmp_path):
    run_workers(busy, 2, tmp_path)


def with_one_frozen(rank, folder, victim):
    join(rank, 3, folder, **IMPATIENT)
    entered.append(rank)
    witness, other = sorted({0, 1, 2} - {victim})
    pid = freeze_worker(victim) if rank == witness else None
    try:
        if rank == witness:
            stuck = rpc.rpc_async(victim, echo, (1,))
            while not stuck.done():
                assert rpc.rpc_sync(other, echo, (1,)) == 1
        with pytest.raises(tensorway.PeerLost, match=f"w{victim}"):
            rpc.shutdown()
    finally:
        if pid:
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("victim", [0, 2])
def test_shutdown_ends_while_a_peer_is_frozen(tmp_path, victim):
    run_workers(with_one_frozen, 3, tmp_path, victim, may_fail=[victim])


def holdings():
    shared = [line for line in Path("/proc/self/maps").read_text().splitlines() if "tensorway" in line]
    mapped = [line for line in shared if "memfd:" in line or "/dev/shm" in line]
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), len(mapped)


def under_a_descriptor_limit(rank, folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for turn in range(3):
        join(rank, 8, folder, channels=["shm", "basic"])
        calls = [rpc.rpc_async(i % 8, echo, (torch.full((1 << 16,), i),)) for i in range(200)]
        assert [call.wait()[-1] for call in calls] == list(range(200))
        assert holdings()[2] > 0
        rpc.shutdown()
        if turn == 0:
            first = holdings()
    until(lambda: all(now <= then for now, then in zip(holdings(), (*first[:2], 0), strict=True)))


def test_group_runs_under_1024_descriptors_and_leaves_nothing(tmp_path):
    run_workers(under_a_descriptor_limit, 8, tmp_path)


def one_of_many(rank, folder, size):
    join(rank, size, folder, channels=["shm"])
    assert rpc.rpc_sync(0, torch.sum, (torch.ones(1 << 16),)) == 1 << 16
    rpc.rpc_sync(0, torch.ones, (1 << 16,))
    rpc.sync_rpc()
    if rank == 0:
        descriptors, threads, _ = holdings()
        assert descriptors <= 8 * size
        assert threads < size / 2
    rpc.shutdown()


def test_server_holds_few_descriptors_and_no_thread_for_each_client(tmp_path):
    run_workers(one_of_many, 65, tmp_path, 65)
