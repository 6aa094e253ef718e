"""`rpc_stream`: order, values, back-pressure, and the ways in which a stream ends."""

import asyncio
import contextvars
import itertools
import os
import signal
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
from harness import count_threads, echo, group, run_script, until

import tensorway
from tensorway import autograd, rpc

WINDOW = 256
made, closed = {}, set()
variable = contextvars.ContextVar("variable")


@pytest.fixture(scope="module", autouse=True)
def trio(tmp_path_factory):
    with group(3, tmp_path_factory.mktemp("group"), num_worker_threads=2, max_buffers=100):
        yield


def as_async(generator):
    async def run(*args):
        items = generator(*args)
        try:
            for item in items:
                yield item
        finally:
            items.close()

    return run


@pytest.fixture(params=["plain", "async"])
def stream(request):
    """Runs a generator on w1, as it is or inside an async generator."""

    def start(generator, *args, **more):
        return rpc.rpc_stream(
            "w1", generator if request.param == "plain" else as_async(generator), args, **more
        )

    return start


@pytest.fixture
def key(request):
    return request.node.name


def each(items, error=None):
    yield from items
    if error is not None:
        raise error


def endless(key, size=1):
    try:
        for made[key] in itertools.count(1):
            yield torch.empty(size, dtype=torch.uint8)
    finally:
        closed.add(key)


def count_made(key):
    return made.get(key, 0)


def is_closed(key):
    return key in closed


def is_paused():
    calls = rpc.status()["workers"][1]["calls"]
    return any(call["waits_for"] == ["its reader"] for call in calls)


def test_items_come_in_order_whatever_their_sizes_and_before_the_error(stream):
    sizes = [1 << 22, 1, 1 << 16, 0, 1 << 20, 1] * 3
    items = stream(each, [torch.full((size,), n) for n, size in enumerate(sizes)], KeyError("the end"))
    for n, size in enumerate(sizes):
        assert torch.equal(next(items), torch.full((size,), n))
    with pytest.raises(KeyError, match="the end") as raised:
        next(items)
    assert 'on worker "w1"' in str(raised.value.__cause__) and list(items) == []


@pytest.mark.parametrize("count", [0, 1, WINDOW, 5000])
def test_all_items_arrive(stream, count):
    assert list(stream(each, range(count))) == list(range(count))


def lockstep(folder):
    for n in range(20):
        yield n
        until(Path(folder, str(n)).exists)


def test_each_item_is_delivered_before_the_next_is_made(stream, tmp_path):
    for n in stream(lockstep, tmp_path):
        (tmp_path / str(n)).touch()
    assert n == 19


def reused(size):
    tensor, array, entries = torch.zeros(size), numpy.zeros(size), []
    for n in range(10):
        yield rpc.borrowed(tensor), array, entries
        tensor += 1
        array += 1
        entries.append(n)


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_items_are_as_they_were_when_yielded(stream, size):
    for n, (tensor, array, entries) in enumerate(list(stream(reused, size))):
        assert (tensor == n).all() and (array == n).all() and entries == list(range(n))


def references():
    for n in range(5):
        yield rpc.remote("w2", echo, (n,))


def test_items_may_hold_references(stream):
    assert [reference.to_here() for reference in list(stream(references))] == list(range(5))


@pytest.mark.parametrize("size, ahead", [(1, WINDOW), (8 << 20, 4), (40 << 20, 1)])
def test_a_slow_reader_holds_the_generator_back(stream, key, size, ahead):
    with stream(endless, key, size) as items:
        for read in range(0, 3 * ahead, ahead):
            until(lambda: is_paused() and rpc.rpc_sync("w1", count_made, (key,)) >= read + ahead)  # noqa: B023
            assert rpc.rpc_sync("w1", count_made, (key,)) == read + ahead
            assert len(list(itertools.islice(items, ahead))) == ahead


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_closing_or_dropping_the_stream_closes_the_generator(stream, key, how):
    items = stream(endless, key)
    next(items)
    if how == "close":
        items.close()
        assert list(items) == []
    elif how == "with":
        with items:
            pass
    else:
        del items
    until(lambda: rpc.rpc_sync("w1", is_closed, (key,)))


def stalling(key, gate):
    try:
        yield 1
        until(Path(gate).exists)
        while True:
            yield 2
    finally:
        closed.add(key)


def test_a_time_out_between_items_closes_the_generator(stream, key, tmp_path):
    items = stream(stalling, key, tmp_path / "gate", timeout=1)
    assert next(items) == 1
    for _ in range(2):
        with pytest.raises(tensorway.TimedOut, match="time-out of 1 s"):
            next(items)
    (tmp_path / "gate").touch()
    until(lambda: rpc.rpc_sync("w1", is_closed, (key,)))


def test_the_time_out_is_for_each_wait_and_not_for_the_whole(stream):
    items = stream(each, range(2 * WINDOW), timeout=1)
    assert next(items) == 0
    time.sleep(1.5)
    assert list(items) == list(range(1, 2 * WINDOW))


def unsendable(key, item):
    try:
        yield 1
        while True:
            yield item()
    finally:
        closed.add(key)


def too_many_references():
    return [rpc.RRef(n) for n in range(101)]


@pytest.mark.parametrize("item, text", [(threading.Lock, "cannot pickle"), (too_many_references, "buffers")])
def test_an_item_that_cannot_be_sent_ends_the_stream(stream, key, item, text):
    items = stream(unsendable, key, item)
    assert next(items) == 1
    with pytest.raises(Exception, match=text):
        next(items)
    until(lambda: rpc.rpc_sync("w1", is_closed, (key,)))


def test_what_does_not_yield_is_refused():
    for function, args in (
        (echo, ([1, 2],)),
        (torch.ones, (2,)),
        ("aten::ones", ([2],)),
        (asyncio.sleep, (0,)),
    ):
        with pytest.raises(TypeError, match="needs a function that yields"):
            next(rpc.rpc_stream("w1", function, args))
    with pytest.raises(TypeError, match="call it with rpc_stream"):
        rpc.rpc_sync("w1", each, ([],))
    with pytest.raises(TypeError, match="a stream stays with the worker"):
        rpc.rpc_sync("w1", echo, (rpc.rpc_stream("w1", each, ([],)),))


def test_any_iterator_and_any_reference_can_stream():
    assert list(itertools.islice(rpc.rpc_stream("w1", itertools.count), 1000)) == list(range(1000))
    assert list(rpc.remote("w1", list, ("abc",)).rpc_stream().__iter__()) == list("abc")


def without_gradients(mark):
    variable.set(mark)
    with torch.no_grad(), torch.autocast("cpu"):
        for _ in range(3 * WINDOW):
            yield torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), variable.get()


def modes():
    for _ in range(3 * WINDOW):
        yield torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), variable.get(None)


def test_a_generator_keeps_its_modes_to_itself_across_pauses(stream):
    streams = [stream(without_gradients, "a"), stream(modes), stream(without_gradients, "b")]
    assert set(zip(*streams, strict=True)) == {((False, True, "a"), (True, False, None), (False, True, "b"))}


def cast_weights():
    layer = torch.nn.Linear(1, 1, bias=False)
    with torch.autocast("cpu"):
        for _ in range(2 * WINDOW):
            yield None
    for value in 1, 2:
        torch.nn.init.constant_(layer.weight, value)
        with torch.autocast("cpu"):
            product = layer(torch.ones(1)).item()
        yield product


def test_autocast_forgets_its_casts_although_its_block_has_changed_threads(stream):
    streams = [stream(cast_weights) for _ in range(4)]
    until(is_paused)
    assert [list(items)[-2:] for items in streams] == [[1, 2]] * 4


def test_paused_generators_hold_no_threads(stream, key):
    before = rpc.rpc_sync("w1", count_threads)
    streams = [stream(endless, key) for _ in range(200)]
    assert all(next(items).numel() == 1 for items in streams)
    assert rpc.rpc_sync("w1", count_threads) < before + 100


def test_async_for(stream):
    async def read(count):
        async with stream(each, range(count)) as items:
            return [item async for item in items]

    async def main():
        return await asyncio.gather(*map(read, (0, 3, 1000)))

    assert asyncio.run(main()) == [[], [0, 1, 2], list(range(1000))]


def test_an_interrupted_wait_loses_no_item(stream, tmp_path):
    async def give_up(items):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(items), 0.05)

    items = stream(stalling, "interrupted", tmp_path / "gate")
    assert next(items) == 1
    asyncio.run(give_up(items))
    # A shell's background job ignores this signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        next(items)
    signal.signal(signal.SIGINT, before)
    (tmp_path / "gate").touch()
    assert next(items) == 2


def multiples(tensor):
    for n in range(1, 2 * WINDOW):
        yield tensor * n


def test_autograd_and_the_profiler_follow_items(stream):
    leaf = torch.ones((), requires_grad=True)
    with autograd.context() as context, torch.profiler.profile() as profile:
        autograd.backward(context, [sum(stream(multiples, leaf))])
        assert autograd.get_gradients(context)[leaf] == sum(range(2 * WINDOW))
    remote = [event.name for event in profile.events() if getattr(event, "worker", None) == "w1"]
    assert remote.count("aten::mul") >= 2 * WINDOW - 1


class Model:
    version = 0

    def generate(self, count):
        for _ in range(count):
            yield self.version

    async def follow(self):
        while True:
            yield self.version

    def update(self):
        self.version += 1


def test_an_actors_generator_is_one_method():
    model = rpc.actor("w1", Model)
    first = model.rpc_stream().generate(3 * WINDOW)
    updated = model.rpc_async().update()
    second = model.rpc_stream().generate(10**9)
    assert set(first) == {0} and updated.wait() is None and next(second) == 1
    second.close()
    assert list(model.rpc_stream().generate(1)) == [1]


def test_a_reader_that_waits_for_the_actor_that_waits_for_it_gets_the_chain():
    model = rpc.actor("w1", Model)
    items = model.rpc_stream().generate(2 * WINDOW)
    next(items)
    with pytest.raises(
        tensorway.InvalidArgument, match=r'generate on "w1" waits for its reader, a thread on "w0"'
    ):
        model.rpc_sync().update()
    assert list(items) == [0] * (2 * WINDOW - 1)


def test_unread_streams_hold_up_no_barrier(tmp_path):
    result = run_script(
        f"""
        import asyncio
        from tensorway import rpc

        class Model:
            def hello(self):
                return "hello"

            def generate(self):
                while True:
                    yield

        async def give_up(items):
            await asyncio.wait([asyncio.ensure_future(anext(items))], timeout=0.05)

        options = rpc.BackendOptions(init_method="file://{tmp_path}/store", interface="lo")
        rpc.init_rpc("w0", rank=0, world_size=1, rpc_backend_options=options)
        model = rpc.actor(0, Model)
        streams = [model.rpc_stream(timeout=0).generate() for _ in range(3)]
        asyncio.run(give_up(streams[1]))
        rpc.sync_rpc()
        streams[1].close()
        streams[2].close()
        behind = model.rpc_async(timeout=0).hello()
        rpc.shutdown()
        assert behind.wait() == "hello"
        """
    )
    assert (result.returncode, result.stderr) == (0, "")


async def slow_to_close(key):
    try:
        while True:
            yield
    finally:
        await asyncio.sleep(0.05)
        closed.add(key)


def test_an_async_generator_may_await_while_it_closes(key):
    with rpc.rpc_stream("w1", slow_to_close, (key,)):
        until(is_paused)
    until(lambda: rpc.rpc_sync("w1", is_closed, (key,)))


def test_an_actors_async_generator_lets_other_methods_run():
    model = rpc.actor("w1", Model)
    with model.rpc_stream().follow() as items:
        assert next(items) == 0
        model.rpc_sync().update()
        assert 1 in itertools.islice(items, 2 * WINDOW)


@pytest.mark.parametrize("ending", ["shutdown", "killed"])
@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_reader_that_leaves_or_dies_closes_the_generator(tmp_path, prefix, ending):
    result = run_script(
        f"""
        import os, sys, time
        from tensorway import rpc, PeerLost

        {prefix}def forever(pause):
            try:
                while True:
                    yield time.sleep(pause)
            finally:
                os.write(1, b"closed ")

        rank = int(os.fork() == 0)
        options = rpc.BackendOptions(init_method="file://{tmp_path}/store", interface="lo")
        rpc.init_rpc(f"w{{rank}}", rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 1:
            streams = [rpc.rpc_stream(0, forever, (pause,)) for pause in (0, 0.5)]
            list(map(next, streams))
            if "{ending}" == "killed":
                os.kill(os.getpid(), 9)
        elif "{ending}" == "killed":
            os.wait()
            while rpc.status()["workers"][0]["running"]:
                time.sleep(0.01)
        rpc.shutdown(graceful="{ending}" != "killed")
        """
    )
    assert (result.returncode, result.stdout) == (0, "closed closed "), result.stderr
