"""The event loop on which a worker runs `async def` functions.

Every callback of the loop that belongs to a call, the steps of its tasks above all, runs through `_Call.run`.
That takes the actor's turn, and restores the call's autograd context and grad mode.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import coroutine
from typing import Any

from .._futures import in_event_loop, refuse_asyncio_wait
from . import _native

_current_call: ContextVar[_Call | None] = ContextVar("tensorway call", default=None)


class _Step:
    """One callback of a call."""

    __slots__ = ("args", "call", "callback", "context", "handle")

    def __init__(self, call: _Call, callback: Callable[..., object], args: Any, context: Context) -> None:
        self.call, self.callback, self.args, self.context = call, callback, args, context
        self.handle: asyncio.Handle | None = None

    def __call__(self) -> None:
        self.call.run(self)


class _Loop(asyncio.SelectorEventLoop):
    """Runs on a thread of its own from the start."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.Thread(
            target=_native.run_as_handler, args=(self._serve,), name="tensorway event loop", daemon=True
        )
        # The loop itself holds tasks only weakly.
        self.calls: dict[asyncio.Task[Any], _Call] = {}
        self.stopping = False
        self._stop_requested = self.create_future()
        self.thread.start()

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override]
        # An actor's plain methods run on other threads, and may set its events or fill its queues.
        on_loop = threading.get_ident() == self.thread.ident
        schedule = super().call_soon if on_loop else super().call_soon_threadsafe
        return _schedule(schedule, callback, args, context)

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return _schedule(super().call_soon_threadsafe, callback, args, context)

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        return _schedule(partial(super().call_at, when), callback, args, context)

    def post(self, callback: Callable[[], object]) -> None:
        """Runs `callback` on the loop's thread, as part of no call. Does nothing once the loop has closed."""
        with suppress(RuntimeError):
            super().call_soon_threadsafe(callback, context=Context())

    def request_stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            self.post(partial(self._stop_requested.set_result, None))

    def _serve(self) -> None:
        asyncio.set_event_loop(self)
        finished = self.create_task(self._cancel_all_at_stop())
        while not finished.done():
            try:
                self.run_until_complete(finished)
            except BaseException:
                # One task's `sys.exit()` or `loop.stop()` must not end the others.
                logging.getLogger("tensorway.rpc").exception("a task has tried to end the event loop")
        self.close()

    async def _cancel_all_at_stop(self) -> None:
        while not self._stop_requested.done():
            # A function that cancels all tasks must not stop the loop either.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(self._stop_requested)
        while tasks := asyncio.all_tasks(self) - {asyncio.current_task()}:
            # The calls first, since they may be waiting for their own subtasks to clean up.
            ending = set(self.calls) or tasks
            for task in ending:
                self.calls.get(task, task).cancel()
            await asyncio.wait(ending)
        await self.shutdown_asyncgens()


def _schedule(
    schedule: Callable[..., asyncio.Handle], callback: Any, args: Any, context: Context | None
) -> asyncio.Handle:
    if context is None:
        context = copy_context()
    call = context.get(_current_call)
    if call is None:
        return schedule(callback, *args, context=context)
    step = _Step(call, callback, args, context)
    handle = step.handle = schedule(step, context=context)
    return handle


class _Call:
    """One call of an `async def` function, with the tasks that it starts. Owned by the loop's thread."""

    def __init__(self, loop: _Loop, native: _native.SuspendedCall) -> None:
        self.loop, self.native = loop, native
        self.task: asyncio.Task[None] | None = None
        self._cancelled = self._ending = False
        # Callbacks that are due, and wait for the actor's turn.
        self._parked: deque[_Step] = deque()

    def start(self, work: Any, streams: bool) -> None:
        _current_call.set(self)
        task = self.loop.create_task(self._answer(work, streams))
        self.loop.calls[task] = self
        task.add_done_callback(self.loop.calls.pop, context=Context())

    def cancel(self) -> None:
        self._cancelled = True
        # Only once, and not while a generator is being closed: that would cut a `finally` block short.
        if self.task is not None and not self._ending:
            self._ending = True
            self.task.cancel()

    def run(self, step: _Step) -> None:
        if self._parked or not self.native.take_turn(self._on_turn):
            self._parked.append(step)
            return
        step.handle = None
        try:
            self.native.step(step.callback, step.args)
        finally:
            self.native.end_turn()

    def _on_turn(self) -> None:
        self.loop.post(self._run_parked)

    def _run_parked(self) -> None:
        step = self._parked.popleft()
        handle, step.handle = step.handle, None
        try:
            if handle is None or not handle.cancelled():
                step.context.run(self.native.step, step.callback, step.args)
        finally:
            self.native.end_turn()
            if self._parked and self.native.take_turn(self._on_turn):
                self._on_turn()

    async def _answer(self, work: Any, streams: bool) -> None:
        """Answers in the step in which the function returns, so before the actor's next method."""
        self.task = asyncio.current_task()
        try:
            if self._cancelled or self.native.abandoned():
                self._ending = True
                await _close(work) if streams else work.close()
                raise asyncio.CancelledError
            # In a list, so that the answer can take the only reference, and then need not copy the result.
            result = [await (self._send_items(work) if streams else work)]
        except BaseException as error:
            unwanted = self._cancelled or self.native.abandoned()
            stopped = unwanted and isinstance(error, asyncio.CancelledError)
            if stopped or isinstance(error, GeneratorExit):
                self.native.drop_reply()
            else:
                self.native.fail(error)
        else:
            self.native.succeed(result.pop)
        finally:
            self.task = None

    async def _send_items(self, items: AsyncIterator[object]) -> None:
        try:
            while not self.native.abandoned():
                try:
                    room = self.native.send_item(await anext(items))
                except StopAsyncIteration:
                    return
                # A generator that never awaits must not keep the loop to itself.
                await (asyncio.sleep(0) if room is None else await_signal(room))
        finally:
            self._ending = True
            await _close(items)


async def _close(items: AsyncIterator[object]) -> None:
    if hasattr(items, "aclose"):
        await items.aclose()


def await_call(
    future: Any, abandon: Callable[[], object], waiting: Callable[[_native.How], _native.Waiting] | None
) -> Generator[Any, None, Any]:
    """As `in_event_loop`. In a served call, `waiting` also tells the agent what that waits for."""
    mark = None
    if waiting is not None and (call := _current_call.get()) is not None:
        own_task = asyncio.current_task() is call.task
        mark = waiting(_native.How.SUSPENDED if own_task else _native.How.IN_SUBTASK)
    try:
        return (yield from in_event_loop(future, abandon))
    finally:
        # A traceback may keep this frame.
        del mark


@coroutine
def await_signal(
    signal: _native.Signal,
    abandon: Callable[[], object] = lambda: None,
    waiting: Callable[[_native.How], _native.Waiting] | None = None,
) -> Generator[Any, None, None]:
    yield from await_call(signal, abandon, waiting)


# By the worker's URL. A worker has none until its first coroutine.
_loops: dict[str, _Loop] = {}
_lock = threading.Lock()


def _start(
    url: str,
    native: _native.SuspendedCall,
    work: Coroutine[Any, Any, Any] | AsyncIterator[Any],
    streams: bool,
) -> None:
    with _lock:
        loop = _loops.get(url)
        # A later worker may listen at the URL of one that has stopped.
        if loop is None or loop.stopping:
            loop = _loops[url] = _Loop()
    call = _Call(loop, native)
    loop.post(partial(call.start, work, streams))
    native.on_abandoned(partial(loop.post, call.cancel))


def stop(url: str, timeout: float | None) -> bool:
    """Cancels the tasks of a worker that has shut down, and returns whether they ended within `timeout`."""
    loop = _loops.get(url)
    if loop is None:
        return True
    loop.request_stop()
    if loop.thread is not threading.current_thread():
        loop.thread.join(timeout)
    if loop.thread.is_alive():
        return False
    _loops.pop(url, None)
    return True


def take_inherited_loops() -> list[_Loop]:
    """For a forked child, which must never drop them: that would run their tasks' `finally` blocks."""
    global _lock
    _lock = threading.Lock()
    return [_loops.pop(url) for url in list(_loops)]


def install() -> None:
    _native.install_event_loop(_start)
    _native.install_awaiting(await_call, refuse_asyncio_wait)
