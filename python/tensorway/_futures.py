"""The future of pipes, gets, puts and the mesh. That of a call is a `torch.Future` with the same methods."""

from __future__ import annotations

import concurrent.futures
import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from . import _core
from ._errors import NotReady

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="Future[Any]")


def in_event_loop(future: Any, abandon: Callable[[], object]) -> Generator[Any, None, Any]:
    """The body of `__await__`. It calls `abandon`, which must not block, if the task is cancelled."""
    import asyncio

    if not future.done():
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()

        def wake(_: object) -> None:
            # The loop may have closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(finished.set)

        future.add_done_callback(wake)
        try:
            yield from finished.wait().__await__()
        except asyncio.CancelledError:
            abandon()
            raise
    return future.wait()


def refuse_asyncio_wait(callback: object) -> None:
    """`asyncio.wait` takes any object for one of its own futures, and would then never be woken."""
    if getattr(callback, "__module__", None) == "asyncio.tasks":
        raise TypeError("asyncio.wait needs asyncio's own futures: wrap each in asyncio.ensure_future")


def _run_callback(callback: Callable[[_Self], object], future: _Self) -> None:
    try:
        callback(future)
    except Exception:
        logging.getLogger("tensorway").exception("a future's callback has failed")


class Future(ABC, Generic[_T]):
    """The result of an operation that runs whether or not anyone waits for it.

    Any thread may use it, and a coroutine can `await` it.
    """

    @abstractmethod
    def done(self) -> bool:
        """Returns whether the operation has ended, with a value or an error."""

    def wait(self, timeout: float | None = None) -> _T:
        """Returns the operation's value, or raises its error.

        Args:
            timeout: Seconds after which it raises `NotReady` and leaves the operation running. None means no
                limit, and 0 means not to wait.
        """
        if not self._wait_until_done(timeout):
            raise NotReady(f"it has not ended within {timeout:g} s")
        return self._value()

    def cancel(self) -> bool:
        """Tries to cancel the operation, and returns whether that succeeded.

        Only a wait for the next pipe, message or notice can be cancelled. The next wait then gets that item.
        """
        return False

    def add_done_callback(self: _Self, callback: Callable[[_Self], object]) -> None:
        """Calls `callback(future)` when the operation ends, or at once if it has ended already.

        The callback may run on any thread. An exception that it raises is logged.
        """
        refuse_asyncio_wait(callback)
        self._call_when_done(partial(_run_callback, callback, self))

    def __await__(self) -> Generator[Any, None, _T]:
        value: _T = yield from in_event_loop(self, self.cancel)
        return value

    @abstractmethod
    def _wait_until_done(self, timeout: float | None) -> bool:
        """Blocks for at most `timeout` seconds, and returns `done()`."""

    @abstractmethod
    def _value(self) -> _T:
        """Returns the value or raises the error, the same each time. Called only when done."""

    @abstractmethod
    def _call_when_done(self, function: Callable[[], None]) -> None:
        """Calls `function` once when the future is done, or now if it is done already."""


class NativeFuture(Future[_T]):
    """Done once all of `signals` are, so its arrays are free again. Its value is `finish` of the first's."""

    def __init__(
        self, *signals: _core.Signal, finish: Callable[[Any], _T] = lambda value: value, keeps: object = None
    ) -> None:
        self._signals, self._finish = signals, finish
        # So a pipe stays open for whoever has only the future.
        self._keeps = keeps
        # Holds the value after its first use, since a signal gives its own only once.
        self._cached: list[_T] = []
        self._cache_lock = threading.Lock()

    def done(self) -> bool:
        return all(signal.done() for signal in self._signals)

    def _wait_until_done(self, timeout: float | None) -> bool:
        began = time.monotonic()
        for signal in self._signals:  # noqa: SIM110 (a generator would slow every wait)
            if not signal.wait(timeout and timeout - (time.monotonic() - began)):
                return False
        return True

    def _value(self) -> _T:
        with self._cache_lock:
            if not self._cached:
                self._cached.append(self._finish(self._signals[0].take()))
        return self._cached[0]

    def _call_when_done(self, function: Callable[[], None]) -> None:
        for signal in self._signals:
            if not signal.done():
                return signal.on_done(partial(self._call_when_done, function))
        function()


class ThreadFuture(Future[_T]):
    """The outcome of `function`, which runs on a thread of its own, or `at_once` on the caller's."""

    def __init__(self, function: Callable[[], _T], at_once: bool = False) -> None:
        self._outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
        thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        if at_once:
            thread.run()
        else:
            thread.start()

    def _run(self, function: Callable[[], _T]) -> None:
        try:
            value = function()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(value)

    def done(self) -> bool:
        return self._outcome.done()

    def _wait_until_done(self, timeout: float | None) -> bool:
        limit = timeout and min(timeout, threading.TIMEOUT_MAX)
        return bool(concurrent.futures.wait([self._outcome], limit).done)

    def _value(self) -> _T:
        return self._outcome.result()

    def _call_when_done(self, function: Callable[[], None]) -> None:
        self._outcome.add_done_callback(lambda _: function())
