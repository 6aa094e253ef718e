"""Remote references: their use, their lifetime, and cycles of them."""

import copy
import ctypes
import gc
import os
import random
import sys
import threading
import weakref

import pytest
import torch
from harness import echo, until

import tensorway
from tensorway import rpc

ALIVE = weakref.WeakSet()
GATE = threading.Event()
KEPT = []


class Box:
    def __init__(self, *items):
        self.items = list(items)
        ALIVE.add(self)

    def add(self, *items):
        self.items += items
        return len(self.items)

    @rpc.functions.async_execution
    def ask(self, to, value):
        return rpc.rpc_async(to, echo, (value,)).then(lambda done: done.wait() + len(self.items))


def count_alive():
    return len(ALIVE)


def boxes():
    return sum(rpc.rpc_sync(worker, count_alive) for worker in rpc.get_worker_infos())


def after_gate(function, *args):
    GATE.wait()
    return function(*args)


def set_gate(is_open):
    GATE.set() if is_open else GATE.clear()


def keep(*items):
    KEPT[:] = items


def fail(*args):
    raise KeyError(*args)


@pytest.fixture
def tidy(workers):
    """Whatever a test has made is freed once it has dropped it."""
    yield
    for rank in range(4):
        rpc.rpc_sync(rank, keep)
        rpc.rpc_sync(rank, set_gate, (False,))
    gc.collect()
    until(lambda: boxes() == 0)


def test_remote_gives_what_the_call_would(tidy):
    x = torch.arange(6.0).view(2, 3)
    for to in "w0", "w1":
        for function, args in (
            (torch.add, (x, 1)),
            (torch.max, (x, 0)),
            (torch.split, (x, 1)),
            (echo, ({1: x},)),
        ):
            value, expected = rpc.remote(to, function, args).to_here(), function(*args)
            assert type(value) is type(expected)
            torch.testing.assert_close(value, expected)
        with pytest.raises(KeyError, match="layer7"):
            rpc.remote(to, fail, ("layer7",)).to_here()
        with pytest.raises(IndexError):
            rpc.remote(to, torch.select, (x, 0, 9)).to_here()


def inspect(nested):
    return [(rref.is_owner(), rref.confirmed_by_owner(), rref.to_here()) for rref in nested["in"][0].items]


def test_references_travel_between_any_two_workers(tidy):
    rrefs = [rpc.RRef(0), rpc.remote("w1", echo, (1,)), rpc.remote("w2", echo, (2,))]
    assert rpc.rpc_sync("w1", inspect, ({"in": [Box(*rrefs)]},)) == [
        (False, True, 0),
        (True, True, 1),
        (False, True, 2),
    ]
    returned = rpc.rpc_sync("w3", echo, (rrefs,))
    assert returned == rrefs and set(returned) == set(rrefs) and copy.deepcopy(returned) == rrefs
    with pytest.raises(KeyError) as raised:
        rpc.rpc_sync("w1", fail, (rrefs[2],))
    assert raised.value.args[0].to_here() == 2


def test_a_reference_is_confirmed_once_its_value_has_come(tidy):
    for _ in range(200):
        rref = rpc.remote("w1", echo, (rpc.RRef(1),))
        rref.to_here()
        assert rref.confirmed_by_owner()


def test_nothing_waits_for_a_value_that_is_not_made_yet(tidy):
    slow = rpc.remote("w1", after_gate, (Box,))
    term = rpc.remote("w1", after_gate, (torch.ones, 2))
    threads = len(rpc.rpc_sync("w1", os.listdir, ("/proc/self/task",)))
    added = [slow.rpc_async().add(index) for index in range(600)]
    sums = [rpc.rpc_async(to, torch.add, (term, term)) for to in ("w1", "w2") for _ in range(300)]
    later = slow.remote().add()
    rpc.rpc_sync("w2", keep, (slow, later))
    # A busy host fills the pools of 16 handlers and 16 callbacks. Calls that waited would take 512 threads.
    assert len(rpc.rpc_sync("w1", os.listdir, ("/proc/self/task",))) < threads + 2 * (16 + 16)
    with pytest.raises(tensorway.TimedOut):
        slow.to_here(timeout=0.01)
    rpc.rpc_sync("w1", set_gate, (True,))
    assert max(future.wait() for future in added) == 600 >= later.to_here()
    assert all(future.wait().tolist() == [2, 2] for future in sums)


def test_operators_get_values_and_python_functions_get_references(tidy):
    x = torch.arange(4.0)
    mine, theirs, number = rpc.RRef(x), rpc.remote("w2", echo, (x,)), rpc.remote("w1", echo, (3,))
    for function, args, expected in (
        (torch.add, (mine, theirs), x + x),
        (torch.mul, (theirs, number), x * 3),
        (torch.cat, ([mine, x, theirs],), x.repeat(3)),
        ("aten::neg", (theirs,), -x),
        (torch.Tensor.neg, (theirs,), -x),
        (torch.ops.aten.len, ([theirs, mine],), 2),
        (torch.split, (x, 2), x.split(2)),
        (torch.chunk, (theirs, 2), x.chunk(2)),
    ):
        torch.testing.assert_close(rpc.rpc_sync("w1", function, args), expected)
        torch.testing.assert_close(rpc.remote("w1", function, args).to_here(), expected)
    assert rpc.rpc_sync("w1", type, (theirs,)) is rpc.RRef
    with pytest.raises(tensorway.RemoteError, match="layer7"):
        rpc.rpc_sync("w1", torch.neg, (rpc.remote("w2", fail, ("layer7",)),))
    with pytest.raises(tensorway.RemoteError, match="cannot take this Box"):
        rpc.rpc_sync("w1", torch.neg, (rpc.remote("w1", Box),))


def test_proxies_run_methods_and_follow_their_futures(tidy):
    box = rpc.remote("w1", Box, (1,))
    assert box.rpc_sync().add(2) == 2
    assert box.rpc_async().ask("w2", 10).wait() == box.remote().ask("w0", 10).to_here() == 12
    missing = box.remote().absent()
    for use in missing.to_here, lambda: box.rpc_sync().absent(), lambda: box.remote().absent():
        with pytest.raises(AttributeError, match="absent"):
            use()
    rpc.rpc_sync("w1", lambda rref: setattr(rref.local_value(), "absent", int), (box,))
    assert box.rpc_sync().absent() == box.remote().absent().to_here() == 0


@rpc.functions.async_execution
def promise(outcome):
    future = torch.futures.Future()
    KEPT.append(
        lambda: (
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
        )
    )
    return future


def count_kept():
    return len(KEPT)


def fulfil():
    while KEPT:
        KEPT.pop()()


def test_async_functions_hold_no_thread(tidy):
    futures = [rpc.rpc_async("w1", promise, (index,)) for index in range(100)]
    failed = rpc.remote("w1", promise, (KeyError("late"),))
    unsendable = rpc.rpc_async("w1", rpc.functions.async_execution(lambda: promise(threading.Lock())))
    until(lambda: rpc.rpc_sync("w1", count_kept) == 102)
    rpc.rpc_sync("w1", fulfil)
    assert [future.wait() for future in futures] == list(range(100))
    with pytest.raises(KeyError, match="late"):
        failed.to_here()
    with pytest.raises(TypeError, match="pickle"):
        unsendable.wait()


TOO_LATE = threading.Event()
HELD_UP = []


def too_late(function, *args):
    HELD_UP.append(None)
    TOO_LATE.wait()
    result = function(*args)
    HELD_UP.pop()
    return result


def finish_late_calls():
    """Those that had not started at their time-out never do."""
    TOO_LATE.set()
    until(lambda: not HELD_UP)


def test_a_creation_that_times_out_raises_at_each_use_and_leaks_nothing(tidy):
    late = rpc.remote("w1", too_late, (Box, rpc.remote("w2", Box)), timeout=0.01)
    unheard = rpc.rpc_async("w1", too_late, (rpc.remote, "w2", Box), timeout=0.02)
    with pytest.raises(tensorway.TimedOut):
        unheard.wait()
    for use in late.to_here, late.rpc_sync().add:
        with pytest.raises(tensorway.TimedOut, match="RRef creation"):
            use()
    rpc.rpc_sync("w1", finish_late_calls)


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def allocated_bytes():
    """Not the resident size, which grows for long as each thread's arena reaches its own peak."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    heap, smallest_object = mallinfo(), 32
    return heap.uordblks + heap.hblkhd + smallest_object * sys.getallocatedblocks()


def churn(count):
    for _ in range(count // 100):
        rpc.rpc_sync("w2", len, ([rpc.remote("w1", int) for _ in range(100)],))
    return [rpc.rpc_sync(rank, allocated_bytes) for rank in range(3)]


def test_memory_stays_flat(tidy):
    # A leak shows in every round. The threads' pools of blocks also grow at first, but by fits and starts.
    rounds = torch.tensor([churn(20_000) for _ in range(5)])
    assert (rounds.diff(dim=0).amin(dim=0) < 20_000 * 24).all(), rounds


def link(box, *targets):
    # Through a closure and a cycle of Python's own.
    inner = [lambda: targets]
    inner.append(inner)
    box.local_value().add(inner)


def keep_value(box):
    KEPT.append(box.local_value())


def reachable(edges, roots):
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += edges[node]
    return seen


@pytest.mark.parametrize("seed", range(2))
def test_cycles_are_freed_unless_something_reaches_them(tidy, seed):
    rng = random.Random(seed)
    nodes = [rpc.remote(rng.randrange(4), Box) for _ in range(60)]
    edges = [rng.sample(range(60), rng.choice([1, 1, 2])) if index % 4 else [index] for index in range(60)]
    for index, targets in enumerate(edges):
        rpc.rpc_sync(nodes[index].owner(), link, (nodes[index], *(nodes[target] for target in targets)))
    here, there, by_value = rng.sample(range(60), 3)
    root = nodes[here]
    rpc.rpc_sync("w3", keep, (nodes[there],))
    rpc.rpc_sync(nodes[by_value].owner(), keep_value, (nodes[by_value],))
    nodes.clear()

    rpc.rpc_sync("w2", rpc.collect_cycles)
    assert boxes() == len(reachable(edges, [here, there, by_value]))
    assert root.rpc_sync().add() == 1
    del root
    for rank in range(4):
        rpc.rpc_sync(rank, keep)
    rpc.collect_cycles()
    assert boxes() == 0


def step_along(box):
    return box.local_value().items[0]


def test_a_cycle_that_is_being_walked_is_not_freed(tidy):
    ring = [rpc.remote(rank, Box) for rank in (1, 2, 3)]
    for box, following in zip(ring, ring[1:] + ring[:1], strict=True):
        box.rpc_sync().add(following)
    del ring, following
    collecting = rpc.rpc_async("w1", rpc.collect_cycles)
    while not collecting.done():
        box = rpc.rpc_sync(box.owner(), step_along, (box,))
    assert collecting.wait() == 0
    del box
    assert rpc.collect_cycles() == 3
