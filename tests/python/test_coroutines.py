"""`async def` functions and methods."""

import asyncio
import sys
import threading
import time

import pytest
import torch
from harness import echo, group, run_script, until

import tensorway
from tensorway import autograd, rpc

events = set()


@pytest.fixture(scope="module", autouse=True)
def trio(tmp_path_factory):
    with group(3, tmp_path_factory.mktemp("group"), num_worker_threads=2):
        yield


async def double(value):
    await asyncio.sleep(0.001)
    return 2 * value


async def throw(error):
    await asyncio.sleep(0)
    raise error


class Engine:
    def __init__(self):
        self.order, self.inside = [], 0
        self.event = asyncio.Event()
        self.weights = torch.zeros(1 << 20)

    def exclusive(self, entry):
        self.inside += 1
        # Lets other threads run.
        time.sleep(0)
        assert self.inside == 1
        self.inside -= 1
        self.order.append(entry)

    async def steps(self, entry, *ballast):
        async def subtask():
            self.exclusive(None)

        self.exclusive(entry)
        timer = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_later(0.001, lambda: timer.set_result(self.exclusive(None)))
        await asyncio.gather(subtask(), subtask(), timer)
        self.exclusive(None)

    def read(self):
        return self.order

    async def spin(self):
        async def subtask():
            while not self.event.is_set():
                self.exclusive(None)
                await asyncio.sleep(0)

        await asyncio.gather(subtask(), subtask())

    async def wait(self, *ballast):
        await self.event.wait()
        return "woken"

    def wake(self):
        self.event.set()

    async def step(self):
        await asyncio.sleep(0)
        return self.weights.add_(1)

    async def double(self, value):
        return await double(value)

    async def await_self(self, engine):
        return await engine.rpc_async().double(1), await engine.rpc_async().read()

    async def block_on(self, engine):
        return engine.rpc_sync().double(1)

    def call(self, worker, function, *args):
        return rpc.rpc_sync(worker, function, args)


def test_every_kind_of_call_awaits():
    target = torch.zeros(2)
    assert rpc.rpc_sync("w1", double, (1,)) == rpc.rpc_async("w1", double, (1,)).wait() == 2
    assert rpc.remote("w1", double, (1,)).to_here() == rpc.rpc_sync("w1", f"{__name__}.double", (1,)) == 2
    assert rpc.rpc_sync("w1", double, (torch.ones(2),), out=target).tolist() == target.tolist() == [2, 2]
    for engine in rpc.remote("w1", Engine), rpc.actor("w1", Engine), rpc.RRef(Engine()):
        assert engine.rpc_sync().double(1) == engine.rpc_async().double(1).wait() == 2
        assert engine.remote().double(1).to_here() == 2


async def make_engine():
    await asyncio.sleep(0.01)
    engine = Engine()
    engine.task = asyncio.create_task(engine.spin())
    return engine


def test_an_actor_may_come_from_a_coroutine_whose_busy_tasks_take_turns_with_its_methods():
    engine = rpc.actor("w1", make_engine)
    torch.futures.wait_all([engine.rpc_async().exclusive(n) for n in range(200)])
    engine.rpc_sync().wake()
    assert [entry for entry in engine.rpc_sync().read() if entry is not None] == list(range(200))


async def end_the_loop():
    async def leave():
        sys.exit(1)

    await asyncio.wait([asyncio.create_task(leave())])
    asyncio.get_running_loop().stop()
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


def test_errors_reach_the_caller_and_spare_the_loop():
    with pytest.raises(KeyError, match="gone"):
        rpc.remote("w1", throw, (KeyError("gone"),)).to_here()
    for error in SystemExit(3), asyncio.CancelledError():
        with pytest.raises(tensorway.RemoteError, match=type(error).__name__):
            rpc.rpc_sync("w1", throw, (error,))
    rpc.rpc_sync("w1", end_the_loop)
    assert rpc.rpc_sync("w1", double, (1,)) == 2


arrivals = []


async def meet(count):
    arrivals.append(asyncio.get_running_loop().create_future())
    own = arrivals[-1]
    if len(arrivals) == count:
        for arrival in arrivals:
            arrival.set_result(threading.active_count())
    return await own


def test_waiting_coroutines_hold_no_threads():
    assert max(torch.futures.wait_all([rpc.rpc_async("w1", meet, (2000,)) for _ in range(2000)])) < 50


async def relay(count):
    results = await asyncio.gather(*(rpc.rpc_async(rank, double, (1,)) for rank in range(3)))
    return results, [item async for item in rpc.rpc_stream("w2", iter, (range(count),))]


def test_they_await_calls_and_streams():
    assert rpc.rpc_sync("w1", relay, (1000,)) == ([2, 2, 2], list(range(1000)))


def call_many(engine):
    futures = [
        (
            engine.rpc_async().steps(n, torch.empty(1 << 20 if n % 10 == 0 else 1))
            if n % 3
            else engine.rpc_async().exclusive(n)
        )
        for n in range(1000 * rpc.get_worker_info().id, 1000 * rpc.get_worker_info().id + 200)
    ]
    torch.futures.wait_all(futures)


def test_an_actors_methods_start_in_order_and_interleave_only_where_they_await():
    engine = rpc.actor("w1", Engine)
    torch.futures.wait_all([rpc.rpc_async(rank, call_many, (engine,)) for rank in range(3)])
    order = [entry for entry in engine.rpc_sync().read() if entry is not None]
    for first in 0, 1000, 2000:
        assert [entry for entry in order if first <= entry < first + 1000] == list(range(first, first + 200))


def test_a_result_is_taken_before_any_other_step():
    engine = rpc.actor("w1", Engine)
    futures = [engine.rpc_async().step() for _ in range(8)]
    assert sorted(future.wait().unique().tolist() for future in futures) == [[n] for n in range(1, 9)]


def test_a_plain_method_can_wake_more_coroutines_than_fit_into_the_queue():
    engine = rpc.actor("w1", Engine)
    waiting = [engine.rpc_async().wait(bytes(100_000)) for _ in range(800)]
    engine.rpc_sync().wake()
    assert set(torch.futures.wait_all(waiting)) == {"woken"}


async def forever(key):
    events.add(("started", key))
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0)
        events.add(("cancelled", key))
        raise


async def await_forever(key):
    await rpc.rpc_async("w1", forever, (key,))


def happened(*event):
    return event in events


@pytest.mark.parametrize("worker, function", [("w1", forever), ("w2", await_forever)])
def test_cancelling_the_call_cancels_the_task(worker, function):
    future = rpc.rpc_async(worker, function, (worker,))
    until(lambda: rpc.rpc_sync("w1", happened, ("started", worker)))
    assert future.cancel()
    with pytest.raises(tensorway.Cancelled):
        future.wait()
    until(lambda: rpc.rpc_sync("w1", happened, ("cancelled", worker)))


@pytest.mark.parametrize("kind", ["sync", "remote"])
def test_a_time_out_cancels_the_task(kind):
    with pytest.raises(tensorway.TimedOut):
        if kind == "sync":
            rpc.rpc_sync("w1", forever, (kind,), timeout=1)
        else:
            rpc.remote("w1", forever, (kind,), timeout=1).to_here()
    until(lambda: rpc.rpc_sync("w1", happened, ("cancelled", kind)))


def test_an_actor_may_await_itself():
    engine = rpc.actor("w1", Engine)
    assert engine.rpc_sync().await_self(engine) == (2, [])


async def fan_out(engine):
    ballast = torch.empty(2 << 20)
    return await asyncio.gather(*[engine.rpc_async().steps(n, ballast) for n in range(30)])


def test_back_pressure_never_blocks_the_event_loop():
    assert rpc.rpc_sync("w1", fan_out, (rpc.actor("w1", Engine),)) == [None] * 30


def test_asyncio_wait_says_what_it_needs():
    async def main(wrap):
        done, _ = await asyncio.wait([wrap(rpc.rpc_async("w1", double, (1,)))])
        return done.pop().result()

    assert asyncio.run(main(asyncio.ensure_future)) == 2
    if sys.version_info >= (3, 11):
        with pytest.raises(TypeError, match="ensure_future"):
            asyncio.run(main(echo))


async def await_method(engine):
    return await engine.rpc_async().read()


def test_blocking_where_an_await_is_needed_gets_the_chain():
    engine, other = rpc.actor("w1", Engine), rpc.actor("w1", Engine)
    with pytest.raises(tensorway.InvalidArgument, match=r"deadlock: Engine\.block_on .* whose actor is busy"):
        engine.rpc_sync().block_on(engine)
    with pytest.raises(
        tensorway.InvalidArgument, match=r"deadlock: Engine\.block_on .* needs the event loop"
    ):
        engine.rpc_sync().block_on(other)
    with pytest.raises(
        tensorway.InvalidArgument, match=r'await_method on "w2", which waits for Engine\.read'
    ):
        engine.rpc_sync().call("w2", await_method, engine)
    assert engine.rpc_sync().double(1) == other.rpc_sync().double(1) == 2


async def in_mode(enabled):
    seen = {torch.is_grad_enabled()}
    with torch.set_grad_enabled(enabled):
        for _ in range(50):
            await asyncio.sleep(0.001)
            assert torch.is_grad_enabled() == enabled
    return seen


def test_each_call_has_its_own_grad_mode():
    assert (
        torch.futures.wait_all([rpc.rpc_async("w1", in_mode, (n % 2 == 1,)) for n in range(6)])
        == [{True}] * 6
    )


async def scale(tensor, factor):
    await asyncio.sleep(0.001)
    return await rpc.rpc_async("w2", echo, (tensor * factor,))


def test_autograd_and_the_profiler_follow_coroutines():
    def gradient(factor, found):
        leaf = torch.ones((), requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("w1", scale, (leaf, factor))])
            found[factor] = autograd.get_gradients(context)[leaf].item()

    found = {}
    threads = [threading.Thread(target=gradient, args=(factor, found)) for factor in range(2, 8)]
    for thread in threads:
        thread.start()
    with torch.profiler.profile() as profile:
        rpc.rpc_sync("w1", scale, (torch.ones(1), 2))
    for thread in threads:
        thread.join()
    assert found == {factor: factor for factor in range(2, 8)}
    assert sum(event.name == "aten::mul" and event.is_remote for event in profile.events()) == 1


@pytest.mark.parametrize("ending", ["rpc.shutdown()", "pass"])
def test_tasks_that_are_left_are_cancelled_at_the_end(tmp_path, ending):
    result = run_script(
        f"""
        import asyncio
        from tensorway import rpc

        class Engine:
            async def start(self):
                self.task = asyncio.create_task(self.run())
                await asyncio.sleep(0)

            async def run(self):
                try:
                    while True:
                        await asyncio.sleep(0.001)
                finally:
                    print("cancelled")

        options = rpc.BackendOptions(init_method="file://{tmp_path}/store", interface="lo")
        rpc.init_rpc("w0", rank=0, world_size=1, rpc_backend_options=options)
        rpc.actor(0, Engine, name="engine").rpc_sync().start()
        {ending}
        """
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "cancelled\n", "")
