"""Results that are waited for, or awaited."""

from __future__ import annotations

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from . import _core
from ._errors import Cancelled, NotReady

_T = TypeVar("_T")

# Seconds within which a wait notices that another thread has cancelled it, or has put something back.
_LOOK_AGAIN = 0.1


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


class Future(Generic[_T]):
    """An operation, which goes on whether or not anyone waits. Once it is done, its arrays are free again."""

    def __init__(
        self, *signals: _core.Signal, finish: Callable[[Any], _T] = lambda value: value, keeps: object = None
    ) -> None:
        self._signals, self._finish = signals, finish
        # So a pipe stays open for whoever has only the future.
        self._keeps = keeps
        self._values: list[_T] = []
        self._taking = threading.Lock()

    def done(self) -> bool:
        return all(signal.done() for signal in self._signals)

    def wait(self, timeout: float | None = None) -> _T:
        """Returns its value or raises its error. After `timeout` seconds, raises `NotReady` instead."""
        began = time.monotonic()
        for signal in self._signals:
            if not signal.wait(timeout and timeout - (time.monotonic() - began)):
                raise NotReady(f"it has not ended within {timeout:g} s")
        with self._taking:
            if not self._values:
                self._values.append(self._finish(self._signals[0].take()))
        return self._values[0]

    def cancel(self) -> bool:
        """Whether it was stopped. Only a wait for a pipe, message or notice can be; that loses none."""
        return False

    def add_done_callback(self, callback: Callable[[Future[_T]], object]) -> None:
        """Calls `callback(future)` on whichever thread finds it done, which may be this one."""
        for signal in self._signals:
            if not signal.done():
                return signal.on_done(lambda: self.add_done_callback(callback))
        callback(self)

    def __await__(self) -> Generator[Any, None, _T]:
        value: _T = yield from in_event_loop(self, self.cancel)
        return value


class Line(Generic[_T]):
    """Futures for the next of something. Any thread may use it.

    The n-th future in line stands for the n-th arrival, and both leave only when its value is taken. So one
    that is cancelled or dropped neither loses nor reorders any.
    """

    def __init__(self, ask: Callable[[], _core.Signal], finish: Callable[[Any], _T]) -> None:
        self._ask, self._finish = ask, finish
        self._lock = threading.Lock()
        self._places: list[weakref.ref[_Place[_T]]] = []
        self._arrivals: deque[Callable[[], _T]] = deque()
        self._signal: _core.Signal | None = None
        self._watched = self._stale = False

    def next(self) -> Future[_T]:
        place = _Place(self)
        with self._lock:
            self._places.append(weakref.ref(place))
        self._advance()
        return place

    def put_back(self, value: _T) -> None:
        with self._lock:
            self._arrivals.appendleft(lambda: value)
        self._advance()

    def _waiting(self) -> list[_Place[_T]]:
        places = [place for each in self._places if (place := each()) is not None and place._outcome is None]
        self._places = [weakref.ref(place) for place in places]
        return places

    def _collect(self, wanted: int) -> None:
        while len(self._arrivals) < wanted:
            if self._signal is None:
                self._signal, self._watched = self._ask(), False
            if not self._signal.done():
                return
            if (arrival := self._arrival(self._signal)) is not None:
                self._arrivals.append(arrival)
            self._signal = None

    def _arrival(self, signal: _core.Signal) -> Callable[[], _T] | None:
        """What gives a finished signal's value, or None to skip it. Called in order, under the lock."""
        return partial(_opened, signal, self._finish)

    def _advance(self, blocking: bool = True) -> None:
        """Whoever has held the lock calls this afterwards, on behalf of those who could not block."""
        self._stale = True
        while self._stale and self._lock.acquire(blocking):
            try:
                self._stale = False
                places = self._waiting()
                self._collect(len(places))
                served = len(self._arrivals)
                watch = not self._watched and any(place._callbacks for place in places[served:])
                self._watched |= watch
                signal = self._signal
            finally:
                self._lock.release()
            if watch and signal is not None:
                signal.on_done(partial(_advance, weakref.ref(self)))
            for place in places[:served]:
                place._announce()


def _opened(signal: _core.Signal, finish: Callable[[Any], _T]) -> _T:
    return finish(signal.take())


def _advance(line: weakref.ref[Line[Any]]) -> None:
    if (alive := line()) is not None:
        alive._advance()


def _raise(error: Exception) -> NoReturn:
    raise error


def _cancelled() -> NoReturn:
    raise Cancelled("the wait was cancelled")


# Those that have callbacks stay in line, though nothing else may refer to them.
_observed: set[_Place[Any]] = set()


class _Place(Future[_T]):
    def __init__(self, line: Line[_T]) -> None:
        super().__init__()
        self._line = line
        self._done = False
        self._callbacks: list[Callable[[Future[_T]], object]] = []
        # Set under the line's lock, when this leaves the line.
        self._outcome: Callable[[], _T] | None = None

    def _announce(self) -> None:
        self._done = True
        _observed.discard(self)
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self)
            except Exception:
                logging.getLogger("tensorway").exception("a future's callback has failed")

    def done(self) -> bool:
        if not self._done:
            self._line._advance()
        return self._done

    def wait(self, timeout: float | None = None) -> _T:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.done():
            if not (left := deadline - time.monotonic()) > 0:
                raise NotReady(f"it has not ended within {timeout:g} s")
            if (signal := self._line._signal) is not None:
                signal.wait(min(left, _LOOK_AGAIN))
        with self._line._lock:
            if self._outcome is None:
                index = self._line._waiting().index(self)
                self._outcome = self._line._arrivals[index]
                del self._line._arrivals[index]
        if self._line._stale:
            self._line._advance()
        with self._taking:
            if not self._values:
                try:
                    self._values.append(self._outcome())
                except Exception as error:
                    if self._outcome is not _cancelled:
                        self._outcome = partial(_raise, error)
                    raise
        return self._values[0]

    def cancel(self) -> bool:
        with self._line._lock:
            self._outcome = self._outcome or _cancelled
        self._announce()
        self._line._advance()
        return self._outcome is _cancelled

    def add_done_callback(self, callback: Callable[[Future[_T]], object]) -> None:
        self._callbacks.append(callback)
        _observed.add(self)
        self._line._advance()
        if self._done:
            self._announce()

    def __del__(self) -> None:
        # The collector may run this on a thread that holds the lock.
        if self._outcome is None:
            self._outcome = _cancelled
            self._line._advance(blocking=False)
