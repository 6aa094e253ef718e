"""Futures for the next pipe, message or notice, which can be cancelled without losing one."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from . import _core
from ._errors import Cancelled
from ._futures import Future

_T = TypeVar("_T")

# Seconds within which a wait notices that another thread has cancelled it, or has put an item back.
_RECHECK_INTERVAL = 0.1


class FutureQueue(Generic[_T]):
    """Hands out futures for the items that `request_next` yields. Any thread may use it.

    The n-th waiting future stands for the n-th item that has arrived, and both leave the queue only when the
    value is taken. So a future that is cancelled or dropped neither loses nor reorders items.
    """

    def __init__(self, request_next: Callable[[], _core.Signal], finish: Callable[[Any], _T]) -> None:
        self._request_next, self._finish = request_next, finish
        self._lock = threading.Lock()
        self._waiters: list[weakref.ref[_Waiter[_T]]] = []
        # Each returns an item or raises its error.
        self._arrivals: deque[Callable[[], _T]] = deque()
        # The one native request that is under way, and whether it has our callback.
        self._signal: _core.Signal | None = None
        self._watched = False
        self._needs_update = False

    def next(self) -> Future[_T]:
        waiter = _Waiter(self)
        with self._lock:
            self._waiters.append(weakref.ref(waiter))
        self._update()
        return waiter

    def put_back(self, value: _T) -> None:
        with self._lock:
            self._arrivals.appendleft(lambda: value)
        self._update()

    def _live_waiters(self) -> list[_Waiter[_T]]:
        waiters = [each for ref in self._waiters if (each := ref()) is not None and each._outcome is None]
        self._waiters = [weakref.ref(waiter) for waiter in waiters]
        return waiters

    def _collect(self, wanted: int) -> None:
        while len(self._arrivals) < wanted:
            if self._signal is None:
                self._signal, self._watched = self._request_next(), False
            if not self._signal.done():
                return
            if (arrival := self._arrival(self._signal)) is not None:
                self._arrivals.append(arrival)
            self._signal = None

    def _arrival(self, signal: _core.Signal) -> Callable[[], _T] | None:
        """What gives a finished signal's value, or None to skip it. Called in order, under the lock."""
        return partial(_take_value, signal, self._finish)

    def _update(self, blocking: bool = True) -> None:
        """Requests as many items as there are waiters, and completes the waiters that have one.

        A caller that may not block only sets `_needs_update` if the lock is taken. So every holder of the
        lock calls this after releasing it.
        """
        self._needs_update = True
        while self._needs_update and self._lock.acquire(blocking):
            try:
                self._needs_update = False
                waiters = self._live_waiters()
                self._collect(len(waiters))
                served = len(self._arrivals)
                watch = not self._watched and any(waiter._callbacks for waiter in waiters[served:])
                self._watched |= watch
                signal = self._signal
            finally:
                self._lock.release()
            if watch and signal is not None:
                signal.on_done(partial(_update_if_alive, weakref.ref(self)))
            for waiter in waiters[:served]:
                waiter._complete()


def _take_value(signal: _core.Signal, finish: Callable[[Any], _T]) -> _T:
    return finish(signal.take())


def _update_if_alive(queue: weakref.ref[FutureQueue[Any]]) -> None:
    if (alive := queue()) is not None:
        alive._update()


def _raise(error: Exception) -> NoReturn:
    raise error


def _cancelled() -> NoReturn:
    raise Cancelled("the wait was cancelled")


# Keeps alive the waiters that have callbacks, since nothing else may refer to them.
_with_callbacks: set[_Waiter[Any]] = set()


class _Waiter(Future[_T]):
    def __init__(self, queue: FutureQueue[_T]) -> None:
        self._queue = queue
        self._done = False
        self._callbacks: list[Callable[[], None]] = []
        # Returns the item or raises. Set under the queue's lock, when this leaves the queue.
        self._outcome: Callable[[], _T] | None = None
        self._cached: list[_T] = []
        self._cache_lock = threading.Lock()

    def _complete(self) -> None:
        self._done = True
        _with_callbacks.discard(self)
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()

    def done(self) -> bool:
        if not self._done:
            self._queue._update()
        return self._done

    def _wait_until_done(self, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.done():
            if not (left := deadline - time.monotonic()) > 0:
                return False
            if (signal := self._queue._signal) is not None:
                signal.wait(min(left, _RECHECK_INTERVAL))
        return True

    def _value(self) -> _T:
        queue = self._queue
        with queue._lock:
            if self._outcome is None:
                index = queue._live_waiters().index(self)
                self._outcome = queue._arrivals[index]
                del queue._arrivals[index]
        if queue._needs_update:
            queue._update()
        with self._cache_lock:
            if not self._cached:
                try:
                    self._cached.append(self._outcome())
                except Exception as error:
                    if self._outcome is not _cancelled:
                        self._outcome = partial(_raise, error)
                    raise
        return self._cached[0]

    def cancel(self) -> bool:
        with self._queue._lock:
            self._outcome = self._outcome or _cancelled
        self._complete()
        self._queue._update()
        return self._outcome is _cancelled

    def _call_when_done(self, function: Callable[[], None]) -> None:
        self._callbacks.append(function)
        _with_callbacks.add(self)
        self._queue._update()
        if self._done:
            self._complete()

    def __del__(self) -> None:
        # The garbage collector may run this on a thread that holds the queue's lock.
        if self._outcome is None:
            self._outcome = _cancelled
            self._queue._update(blocking=False)
