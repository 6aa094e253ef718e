"""The futures of rpc_async, alone and with torch.futures."""

import gc
import queue
import threading
import weakref

import pytest
import torch
from harness import PATIENCE, echo, until

import tensorway
from tensorway import rpc

gates = {}


def wait_at(name):
    assert gates[name].wait(PATIENCE)
    return name


def open_gate(name):
    gates[name].set()


@pytest.fixture
def blocked(workers, request):
    """Starts calls that do not return before `blocked.release()`."""

    def start(**more):
        return rpc.rpc_async("w1", wait_at, (request.node.name,), **more)

    start.release = lambda: rpc.rpc_sync("w1", open_gate, (request.node.name,))
    rpc.rpc_sync("w1", make_gate, (request.node.name,))
    yield start
    start.release()


def make_gate(name):
    gates[name] = threading.Event()


def fail():
    raise KeyError("gone")


def test_future_is_torchs_and_gives_one_value(blocked):
    future = blocked()
    assert isinstance(future, torch.Future) and not future.done()
    with pytest.raises(RuntimeError, match="no value yet"):
        future.value()
    with pytest.raises(RuntimeError, match="only be marked completed once"):
        future.set_result(1)
    blocked.release()
    assert future.wait() is future.wait() is future.value() is torch.futures.wait_all([future])[0]
    assert future.done()


def test_future_completes_when_nobody_waits(workers):
    future = rpc.rpc_async("w1", echo, (1,))
    until(future.done)
    results = queue.Queue()
    rpc.rpc_async("w1", echo, (2,)).add_done_callback(lambda done: results.put(done.value()))
    torch.futures.collect_all([rpc.rpc_async("w1", echo, (2,))]).then(
        lambda done: results.put(done.value()[0].value())
    )
    assert [future.value(), results.get(timeout=PATIENCE), results.get(timeout=PATIENCE)] == [1, 2, 2]


def test_torch_collects_our_futures_with_its_own(workers):
    local = torch.futures.Future()
    futures = [rpc.rpc_async(rank, echo, (rank,)) for rank in range(4)]
    futures += [
        local,
        rpc.rpc_async("w1", torch.add, (torch.ones(()), 4)),
        futures[3].then(lambda f: f.wait() * 2),
    ]
    collected = torch.futures.collect_all(futures)
    local.set_result(4)
    assert [future.wait() for future in collected.wait()] == torch.futures.wait_all(futures) == list(range(7))


WAYS = {
    "wait": lambda future: future.wait(),
    "wait_all": lambda future: torch.futures.wait_all([future]),
    "collect_all": lambda future: torch.futures.collect_all([future]).wait(),
    "then": lambda future: future.then(lambda done: done.wait()).then(lambda done: done.value()).wait(),
    "then, wait_all": lambda future: torch.futures.wait_all([future.then(lambda done: done.wait())]),
}


@pytest.mark.parametrize("way", WAYS)
def test_errors_keep_their_type(blocked, way):
    for future, kind in (
        (rpc.rpc_async("w1", fail), KeyError),
        (rpc.rpc_async("w1", torch.select, (torch.ones(2), 0, 5)), IndexError),
        (blocked(timeout=0.02), tensorway.TimedOut),
    ):
        for _ in range(2):
            with pytest.raises(kind) as caught:
                WAYS[way](future)
            assert type(caught.value) is kind


def test_wait_all_ends_at_the_first_error(blocked):
    pending = blocked()
    with pytest.raises(KeyError):
        torch.futures.wait_all([pending, rpc.rpc_async("w1", fail)])
    assert not pending.done()


def test_callbacks_own_error_is_also_a_runtime_error(workers):
    chained = rpc.rpc_async("w1", echo, (0,)).then(lambda done: 1 / done.wait())
    with pytest.raises(ZeroDivisionError, match="division by zero") as caught:
        chained.wait()
    assert isinstance(caught.value, RuntimeError)


@pytest.mark.parametrize("finished", [False, True])
def test_callbacks_run_in_order_and_never_on_the_callers_thread(workers, finished):
    future = rpc.rpc_async("w1", echo, (1,))
    if finished:
        torch.futures.wait_all([future])
    seen = []
    with torch.no_grad():
        for number in range(50):
            future.add_done_callback(
                lambda _, number=number: seen.append((number, torch.is_grad_enabled(), threading.get_ident()))
            )
        future.then(lambda _: None).wait()
    assert [entry[:2] for entry in seen] == [(number, True) for number in range(50)]
    assert threading.get_ident() not in {entry[2] for entry in seen}


def test_long_chain_with_calls_inside(workers):
    future = rpc.rpc_async("w1", echo, (0,))
    for step in range(1000):
        future = future.then(lambda done, step=step: rpc.rpc_sync(step % 4, sum, ([done.wait(), 1],)))
    assert future.wait() == 1000


def test_error_of_a_done_callback_is_reported_and_stops_nothing(workers, monkeypatch):
    reports = []
    monkeypatch.setattr("sys.unraisablehook", lambda report: reports.append(report.exc_type))
    future = rpc.rpc_async("w1", echo, (1,))
    future.add_done_callback(lambda _: fail())
    assert future.then(lambda done: done.wait()).wait() == 1
    assert reports == [KeyError]


def test_late_answer_after_a_timeout_is_dropped(blocked):
    with pytest.raises(tensorway.TimedOut, match="w1"):
        blocked(timeout=0.02).wait()
    unlimited = [blocked(timeout=0), blocked(timeout=float("inf"))]
    blocked.release()
    assert len(set(torch.futures.wait_all(unlimited))) == 1


class Probe:
    pass


def test_nothing_is_kept_after_the_future(workers):
    def use():
        argument = Probe()
        future = rpc.rpc_async("w1", echo, (argument,))
        chained = future.then(lambda _, argument=argument: Probe())
        failed = rpc.rpc_async("w1", fail)
        with pytest.raises(KeyError):
            failed.wait()
        return [weakref.ref(item) for item in (argument, future.wait(), chained.wait(), failed)]

    references = use()
    gc.collect()
    until(lambda: all(reference() is None for reference in references))


@pytest.mark.parametrize(
    "wait", [lambda f: torch.futures.wait_all([f])[0], lambda f: f.then(lambda done: done.wait()).wait()]
)
def test_many_callbacks_may_wait_for_calls_in_any_way(workers, wait):
    def call_again(done):
        return wait(rpc.rpc_async("w1", echo, (done.wait(),)))

    futures = [rpc.rpc_async("w1", echo, (number,)).then(call_again) for number in range(100)]
    assert [future.wait() for future in futures] == list(range(100))


def test_callback_of_collect_all_counts_as_ours(blocked):
    def try_barrier(_):
        with pytest.raises(RuntimeError, match="callback cannot use it"):
            rpc.sync_rpc()
        return "refused"

    chained = torch.futures.collect_all([blocked()]).then(try_barrier)
    blocked.release()
    assert chained.wait() == "refused"
