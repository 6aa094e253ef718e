"""Actors: order, errors, names, deadlocks and back-pressure. w1 has two handler threads."""

import gc
import os
import threading
import time
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from harness import count_threads, echo, frozen, group, memory, until

import tensorway
from tensorway import autograd, rpc

QUEUE = 2000
LARGE = 1 << 22
alive = weakref.WeakSet()


@pytest.fixture(scope="module", autouse=True)
def trio(tmp_path_factory):
    with group(3, tmp_path_factory.mktemp("group"), num_worker_threads=2, max_queued_messages=QUEUE):
        yield


class Log:
    def __init__(self, gate=None, error=None):
        if gate is not None:
            self.block(gate)
        if error is not None:
            raise error
        self.entries, self.inside = [], 0
        self.weights = torch.zeros(LARGE)
        alive.add(self)

    def add(self, entry, *ballast):
        self.inside += 1
        # Lets other threads run.
        time.sleep(0)
        assert self.inside == 1
        self.inside -= 1
        self.entries.append(entry)
        return len(self.entries)

    def read(self):
        return self.entries

    def fail(self):
        raise KeyError("no such key")

    def block(self, gate):
        Path(f"{gate}.entered").touch()
        until(Path(gate).exists)

    def step(self):
        return self.weights.add_(1)

    def state(self):
        return {"weights": self.weights, "array": self.weights.numpy(), "entries": self.entries}

    def run(self, function, *args):
        return function(*args)

    @rpc.functions.async_execution
    def promise(self):
        self.promised = torch.futures.Future()
        return self.promised

    def keep_promise(self, value):
        self.promised.set_result(value)


class Tiny:
    def __init__(self, value=None):
        self.value = value

    def get(self):
        return self.value

    def block(self, gate):
        Log.block(self, gate)


def blocked(actor, gate):
    future = actor.rpc_async().block(gate)
    until(Path(f"{gate}.entered").exists)
    return future


def add_many(log, count):
    name = rpc.get_worker_info().name
    sizes = [LARGE, 1, 1 << 16, 1, 1]
    futures = [log.rpc_async().add((name, n), torch.empty(sizes[n % 5])) for n in range(count)]
    torch.futures.wait_all(futures)


def count_alive():
    gc.collect()
    return len(alive)


def test_methods_run_one_at_a_time_and_in_each_callers_order_whatever_their_sizes():
    log = rpc.actor("w1", Log)
    torch.futures.wait_all([rpc.rpc_async(rank, add_many, (log, 60)) for rank in range(3)])
    entries = log.rpc_sync().read()
    for name in "w0", "w1", "w2":
        assert [n for caller, n in entries if caller == name] == list(range(60))


def test_all_kinds_of_call_and_to_here_keep_their_order():
    log = rpc.actor("w1", Log)
    first = log.remote().add(0, torch.empty(LARGE))
    second = log.rpc_async().add(1, rpc.remote("w2", echo, (1,)))
    assert log.to_here().entries == [0, 1]
    assert (first.to_here(), second.wait()) == (1, 2)


def test_a_result_is_taken_before_the_next_method_starts():
    log = rpc.actor("w1", Log)
    kept = log.remote().state()
    futures = [log.rpc_async().step() for _ in range(8)]
    log.rpc_sync().add("later")
    assert [future.wait().unique().tolist() for future in futures] == [[n] for n in range(1, 9)]
    state = kept.to_here()
    assert not state["weights"].any() and not numpy.any(state["array"]) and state["entries"] == []


def test_a_result_that_cannot_be_sent_can_still_stay_on_the_owner():
    lock = rpc.actor("w1", Log).remote().run(threading.Lock)
    assert lock.rpc_sync().acquire() and lock.rpc_sync().locked()


@pytest.mark.parametrize("size", [1, LARGE, 5 * LARGE])
def test_calls_that_fail_time_out_or_are_cancelled_hold_up_no_other(tmp_path, size):
    log = rpc.actor("w1", Log)
    busy = blocked(log, tmp_path / "gate")
    ballast = rpc.borrowed(torch.empty(size))
    late = [log.rpc_async(timeout=0.2).add("late", ballast) for _ in range(2)]
    failing = log.rpc_async().fail()
    cancelled = [log.rpc_async().add("cancelled", ballast) for _ in range(2)]
    missing = log.rpc_async().missing()
    good = log.rpc_async().add("good", ballast)
    assert cancelled[1].cancel() and cancelled[0].cancel()
    for future in late:
        with pytest.raises(tensorway.TimedOut):
            future.wait()
    (tmp_path / "gate").touch()
    with pytest.raises(KeyError):
        failing.wait()
    with pytest.raises(AttributeError):
        missing.wait()
    assert (busy.wait(), good.wait(), log.rpc_sync().read()) == (None, 1, ["good"])


def test_a_busy_actor_does_not_collect_the_calls_that_have_timed_out(tmp_path):
    log = rpc.actor("w1", Log)
    busy = blocked(log, tmp_path / "gate")
    before = rpc.rpc_sync("w1", memory, ("VmRSS",))
    for _ in range(20):
        for future in [log.rpc_async(timeout=0.02).add(0, bytes(60_000)) for _ in range(200)]:
            with pytest.raises(tensorway.TimedOut):
                future.wait()
    assert rpc.rpc_sync("w1", memory, ("VmRSS",)) - before < 100
    (tmp_path / "gate").touch()
    assert busy.wait() is None


def send_large(log, path):
    log.rpc_async().add("large", rpc.borrowed(torch.empty(1 << 28, dtype=torch.uint8)))
    Path(path).touch()


def test_a_caller_that_freezes_in_mid_transfer_holds_up_no_other(tmp_path):
    log = rpc.actor("w1", Log)
    pid = rpc.rpc_sync("w2", os.getpid)
    sending = rpc.rpc_async("w2", send_large, (log, tmp_path / "sent"))
    until((tmp_path / "sent").exists)
    with frozen(pid):
        assert log.rpc_sync(timeout=5).add("small")
    sending.wait()


def test_the_reference_comes_at_once_and_a_constructors_error_reaches_every_call(tmp_path):
    log = rpc.actor("w1", Log, (tmp_path / "gate",), {"error": LookupError("no model")})
    early = [log.rpc_async().read(), rpc.rpc_async("w2", add_many, (log, 1))]
    (tmp_path / "gate").touch()
    calls = [log.rpc_sync().read, log.remote().read().to_here, lambda: next(log.rpc_stream().read())]
    for call in [early[0].wait, early[1].wait, *calls, log.to_here]:
        with pytest.raises(Exception, match="no model"):
            call()


def test_calls_wait_for_the_constructor(tmp_path):
    log = rpc.actor("w1", Log, (tmp_path / "gate",))
    futures = [log.rpc_async().add(n) for n in range(5)]
    with pytest.raises(tensorway.TimedOut, match=r"not started Log\.read.*busy with Log from"):
        log.rpc_sync(timeout=0.3).read()
    (tmp_path / "gate").touch()
    assert torch.futures.wait_all(futures) == [1, 2, 3, 4, 5]


def test_a_method_that_answers_later_frees_the_actor():
    log = rpc.actor("w1", Log)
    promised = log.rpc_async().promise()
    log.rpc_sync().keep_promise(7)
    assert promised.wait() == 7


def add_by_name(name):
    return rpc.get_actor("w1", name).rpc_sync().add("named")


def test_a_name_finds_an_actor_and_keeps_it_until_it_is_released():
    until(lambda: rpc.rpc_sync("w1", count_alive) == 0)
    rpc.actor("w1", Log, name="lög")
    assert [rpc.rpc_sync(rank, add_by_name, ("lög",)) for rank in (2, 1, 0)] == [1, 2, 3]
    with pytest.raises(tensorway.InvalidArgument, match='"w1" has an actor named "lög" already'):
        rpc.actor("w1", Log, name="lög")
    assert rpc.collect_cycles() == 0 and rpc.rpc_sync("w1", count_alive) == 1

    log = rpc.get_actor(1, "lög")
    rpc.release_actor("w1", "lög")
    for call in rpc.get_actor, rpc.release_actor:
        with pytest.raises(tensorway.InvalidArgument, match="\"w1\" has no actor named 'lög'"):
            call("w1", "lög")
    assert log.rpc_sync().add("unnamed") == 4
    del log
    until(lambda: rpc.rpc_sync("w1", count_alive) == 0)


def test_order_holds_across_references_that_are_found_anew():
    rpc.actor("w1", Log, name="again")
    for n in range(6):
        rpc.get_actor("w1", "again").rpc_async().add(n, torch.empty(1 if n % 2 else LARGE))
    assert rpc.get_actor("w1", "again").rpc_sync().read() == list(range(6))
    rpc.release_actor("w1", "again")


def test_the_name_of_a_failed_actor_gives_its_error_and_can_be_used_again():
    rpc.actor("w1", Log, kwargs={"error": LookupError("no model")}, name="retry")
    with pytest.raises(LookupError, match="no model"):
        add_by_name("retry")
    rpc.actor("w1", Log, name="retry")
    assert add_by_name("retry") == 1
    rpc.release_actor("w1", "retry")


@pytest.mark.parametrize("name", ["", 7, "x" * 256])
def test_bad_names_are_refused(name):
    with pytest.raises(tensorway.InvalidArgument, match="an actor's name"):
        rpc.actor("w1", Log, name=name)


def test_an_actor_needs_a_class():
    with pytest.raises(TypeError, match="cls must be a class, not str"):
        rpc.actor("w1", "Log")


WAYS_TO_WAIT = {
    "sync": lambda log: log.rpc_sync().add("never"),
    "future": lambda log: log.rpc_async().add("never").wait(),
    "chained": lambda log: log.rpc_async().add("never").then(lambda future: future.wait()).wait(),
    "all": lambda log: torch.futures.wait_all(
        [rpc.rpc_async("w2", echo, (1,)), log.rpc_async().add("never")]
    ),
    "value": lambda log: log.remote().add("never").to_here(),
    "stream": lambda log: next(log.rpc_stream().add("never")),
}


def wait_here(way, log):
    return WAYS_TO_WAIT[way](log)


def wait_through(worker, way, log):
    return rpc.rpc_sync(worker, wait_here, (way, log))


@pytest.mark.parametrize("through", [None, "w2"])
@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_an_actor_that_waits_for_itself_gets_the_chain(way, through):
    log = rpc.actor("w1", Log)
    call = (wait_through, through, way, log) if through else (wait_here, way, log)
    middle = 'waits for wait_here on "w2", which ' if through else ""
    with pytest.raises(
        RuntimeError, match=rf'deadlock: Log\.run on "w1" {middle}.*Log\.add on "w1", whose actor'
    ):
        log.rpc_sync().run(*call)
    assert log.rpc_sync().read() == []


def meet_and_call(other, own_gate, other_gate):
    Path(own_gate).touch()
    until(Path(other_gate).exists)
    return other.rpc_sync().add("called")


def test_of_actors_that_call_each_other_at_once_exactly_one_fails(tmp_path):
    logs = [rpc.actor(rank, Log) for rank in range(3)]
    futures = [
        log.rpc_async().run(meet_and_call, logs[n - 1], tmp_path / str(n), tmp_path / str((n - 1) % 3))
        for n, log in enumerate(logs)
    ]
    errors = []
    for future in futures:
        try:
            assert future.wait() == 1
        except tensorway.InvalidArgument as error:
            errors.append(str(error))
    assert len(errors) == 1 and all(f'Log.run on "w{rank}"' in errors[0] for rank in range(3))


class KnowsItself:
    def __init__(self):
        self.references = [rpc.RRef(self), rpc.RRef([])]

    def hand_out(self):
        references, self.references = self.references, None
        return [*references, rpc.RRef(self)]


def test_a_reference_to_self_is_the_actor():
    actor = rpc.actor("w1", KnowsItself)
    assert [reference == actor for reference in actor.rpc_sync().hand_out()] == [True, False, True]
    with pytest.raises(AttributeError, match=r"write \.rpc_sync\(\)\.hand_out\(\)"):
        actor.hand_out()


class CallsItself:
    def __init__(self):
        rpc.get_actor("w1", "itself").rpc_sync().anything()


def test_a_constructor_that_calls_its_actor_gets_the_chain():
    with pytest.raises(tensorway.InvalidArgument, match=r"deadlock: CallsItself on .* CallsItself\.anything"):
        rpc.actor("w1", CallsItself, name="itself").to_here()
    rpc.release_actor("w1", "itself")


def call_self_and_wait_for_another(log):
    log.rpc_async().add("afterwards")
    return rpc.rpc_sync("w2", time.sleep, (0.5,))


def test_an_actor_may_call_itself_if_it_does_not_wait():
    log = rpc.actor("w1", Log)
    log.rpc_sync().run(call_self_and_wait_for_another, log)
    until(lambda: log.rpc_sync().read() == ["afterwards"])


def flood(log):
    for n in range(QUEUE + 1):
        log.rpc_async().add(n)
        if n % (QUEUE // 4) == 0:
            # The pipe's credit comes back ahead of this answer, so only the actor's queue fills.
            rpc.rpc_sync(log.owner(), int)


def test_an_actor_that_fills_its_own_queue_is_refused():
    def flood_and_wait(log):
        flood(log)
        return log.rpc_async().read().wait()

    log = rpc.actor("w1", Log)
    with pytest.raises(tensorway.Overloaded, match="actor's queue is full"):
        log.rpc_sync().run(flood_and_wait, log)


def test_an_actor_that_waits_for_room_in_a_queue_that_waits_for_it_gets_the_chain():
    def call_back_then_flood(own, other):
        called_back = other.rpc_async().run(wait_here, "sync", own)
        flood(other)
        return called_back.wait()

    logs = rpc.actor("w1", Log), rpc.actor("w2", Log)
    with pytest.raises(tensorway.InvalidArgument, match="deadlock"):
        logs[0].rpc_sync().run(call_back_then_flood, *logs)
    assert rpc.rpc_sync("w1", wait_here, ("sync", logs[1])) == QUEUE + 2


def test_ten_thousand_actors_hold_no_threads():
    before = rpc.rpc_sync("w2", count_threads)
    actors = [rpc.actor("w2", Tiny, (n,)) for n in range(10_000)]
    assert [future.wait() for future in [actor.rpc_async().get() for actor in actors]] == list(range(10_000))
    assert rpc.rpc_sync("w2", count_threads) < before + 100


def test_slow_actors_leave_threads_for_everybody_else(tmp_path):
    futures = [rpc.actor("w1", Tiny).rpc_async().block(tmp_path / "gate") for _ in range(8)]
    assert rpc.actor("w1", Tiny, (1,)).rpc_sync().get() == rpc.rpc_sync("w1", echo, (1,))
    (tmp_path / "gate").touch()
    torch.futures.wait_all(futures)


# Of the large arguments, the actor takes the first, and the second fills the caller's own cap.
@pytest.mark.parametrize("size, room", [(1, QUEUE - 1), (5 * LARGE, 2)])
def test_a_slow_actor_pushes_back_on_its_own_callers_only(tmp_path, size, room):
    slow = [rpc.actor("w1", Log) for _ in range(5)]
    futures = [blocked(log, tmp_path / f"gate{n}") for n, log in enumerate(slow)]
    ballast = torch.empty(size)
    for log in slow:
        futures += [log.rpc_async().add(0, ballast) for _ in range(room)]
        with pytest.raises(tensorway.TimedOut, match="nothing was sent"):
            log.rpc_async(timeout=0.05).add(0, ballast).wait()
    assert rpc.actor("w1", Log).rpc_sync().add(0, ballast) == 1
    assert rpc.rpc_sync("w1", echo, (ballast,)).shape == ballast.shape
    for n in range(5):
        (tmp_path / f"gate{n}").touch()
    torch.futures.wait_all(futures)


class Layer(torch.nn.Linear):
    def gradient(self, context):
        return autograd.get_gradients(context)[self.weight]


@pytest.mark.parametrize("remotely", [False, True])
def test_autograd_follows_methods(remotely):
    layer = rpc.actor("w1", Layer, (3, 2))
    inputs = torch.ones(4, 3, requires_grad=True)
    with autograd.context() as context:
        output = layer.remote().forward(inputs).to_here() if remotely else layer.rpc_sync().forward(inputs)
        autograd.backward(context, [output.sum()])
        assert torch.equal(layer.rpc_sync().gradient(context), torch.full((2, 3), 4.0))
        torch.testing.assert_close(autograd.get_gradients(context)[inputs][0], layer.to_here().weight.sum(0))


def test_the_profiler_follows_methods():
    layer = rpc.actor("w1", Layer, (3, 2))
    with torch.profiler.profile() as profile:
        layer.rpc_sync().forward(torch.ones(4, 3))
    events = {(getattr(event, "worker", None), event.name) for event in profile.events()}
    assert {("w0", "rpc_sync#forward(w0 -> w1)"), ("w1", "aten::addmm")} <= events
