"""What a group costs as it grows, and what members of an open group hear of those that they never call."""

import os
import signal
import time
from contextlib import ExitStack
from urllib.parse import parse_qsl, urlparse

import backend
import pytest
import torch.distributed as dist
from harness import PATIENCE, PROCESSES, echo, frozen, join, run_workers, started, until
from test_membership import IMPATIENT, News, enter, names

import tensorway
from tensorway import rpc

MOST_OPERATIONS_EACH = 30


class CountingStore(dist.Store):
    """Counts each key that an operation names."""

    def __init__(self, path):
        super().__init__()
        self.inner, self.count = dist.FileStore(path), 0

    def _counted(name):
        def operation(self, keys, *more):
            self.count += len(keys) if isinstance(keys, list) else 1
            return getattr(self.inner, name)(keys, *more)

        return operation

    set, get, add, check, wait, append, compare_set, multi_get = map(
        _counted, ["set", "get", "add", "check", "wait", "append", "compare_set", "multi_get"]
    )


def count_operations(rank, folder, front_end, size, fixed, counts, first):
    store = CountingStore(str(folder / "store"))

    def handler(url, **_):
        fields = dict(parse_qsl(urlparse(url).query))
        yield store, int(fields["rank"]), int(fields["world_size"])

    dist.register_rendezvous_handler("counted", handler)
    if rank == size - 1:
        # Whoever polled the store would go on counting meanwhile.
        assert first.acquire(timeout=PATIENCE)
        time.sleep(1)
    first.release()
    (join if front_end == "native" else backend.join)(
        rank, size if fixed else None, folder, init_method="counted://"
    )
    counts[rank] = store.count
    until(lambda: all(counts))
    (rpc if front_end == "native" else dist.rpc).shutdown()


@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "open"])
@pytest.mark.parametrize("front_end", ["native", "backend"])
def test_joining_takes_each_worker_a_bounded_number_of_store_operations(tmp_path, front_end, fixed):
    size = 12
    counts = PROCESSES.RawArray("i", size)
    run_workers(count_operations, size, tmp_path, front_end, size, fixed, counts, PROCESSES.Semaphore(0))
    assert sum(counts) <= MOST_OPERATIONS_EACH * size
    # Only the last to post in each of the two steps reads everybody's record.
    assert sorted(counts)[-3] <= MOST_OPERATIONS_EACH


def idle_member(rank, folder, dismissed):
    enter(f"w{rank}", rank, folder, **IMPATIENT)
    (folder / f"pid{rank}.new").write_text(str(os.getpid()))
    (folder / f"pid{rank}.new").rename(folder / f"pid{rank}")
    until(lambda: dismissed.value)
    rpc.shutdown()


def pid_of(folder, rank):
    until((folder / f"pid{rank}").exists)
    return int((folder / f"pid{rank}").read_text())


@pytest.fixture
def bystander(tmp_path):
    """This process is w9 of an open group that w0 leads and w1 would lead next. It has a pipe only to w0."""
    dismissed, news = PROCESSES.RawValue("b", False), News()
    with ExitStack() as stack:
        for rank in range(3):
            stack.enter_context(started(idle_member, [rank], tmp_path, dismissed, may_fail=[rank]))
            pid_of(tmp_path, rank)
        stack.callback(setattr, dismissed, "value", True)
        enter("w9", 9, tmp_path, on_member_change=news.put, **IMPATIENT)
        stack.callback(rpc.shutdown, timeout=PATIENCE)
        assert [news.next() for _ in range(3)] == ["w0 joined 1", "w1 joined 1", "w2 joined 1"]
        assert [rpc.get_route(rank) is not None for rank in range(3)] == [True, False, False]
        yield news


def test_a_member_hears_of_the_death_of_one_that_it_never_called(tmp_path, bystander):
    os.kill(pid_of(tmp_path, 2), signal.SIGKILL)
    assert bystander.next() == "w2 lost 1"
    assert "w2" in bystander.last.reason
    assert names() == ["w0", "w1", "w9"]
    with pytest.raises(tensorway.PeerLost, match="w2"):
        rpc.rpc_sync("w2", echo, (1,))


def test_a_member_hears_of_the_freezing_and_return_of_one_that_it_never_called(tmp_path, bystander):
    with frozen(pid_of(tmp_path, 2)):
        assert bystander.next() == "w2 lost 1"
    assert bystander.next() == "w2 returned 2"
    assert rpc.rpc_sync("w2", echo, (1,)) == 1


def test_a_death_is_noticed_although_the_leader_dies_too(tmp_path, bystander):
    with frozen(pid_of(tmp_path, 0)):
        os.kill(pid_of(tmp_path, 2), signal.SIGKILL)
        assert {bystander.next(), bystander.next()} == {"w0 lost 1", "w2 lost 1"}
        assert names() == ["w1", "w9"]
    assert bystander.next() == "w0 returned 2"
    assert names() == ["w0", "w1", "w9"]


def fetch(rref):
    return rref.to_here()


def test_a_reference_passes_between_members_that_have_no_pipe_yet(bystander):
    assert rpc.rpc_sync("w2", fetch, (rpc.remote("w1", echo, (5,)),)) == 5
