"""Tied arrays travel once. Where their targets are not tied, this fills the others by local copies."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

from . import _core
from ._futures import Future
from ._streams import Streams

_T = TypeVar("_T")


class ReceiveThenCopy(Future[_T]):
    """A receive, and then local copies. Each of `copies` is a target and its source, on `streams`."""

    def __init__(
        self,
        context: _core.Context,
        receive: Future[_T],
        copies: list[tuple[_core.Buffer, _core.Buffer]],
        streams: Streams,
    ) -> None:
        self._outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
        # Not in a callback: the context's threads may all be in callbacks that wait for this.
        thread = threading.Thread(target=self._run, args=(context, receive, copies, streams), daemon=True)
        if receive.done() and all(target.gpu is None for target, _ in copies):
            thread.run()
        else:
            thread.start()

    def _run(
        self,
        context: _core.Context,
        receive: Future[_T],
        copies: list[tuple[_core.Buffer, _core.Buffer]],
        _streams: Streams,
    ) -> None:
        try:
            value = receive.wait()
            while copies:
                _core.copy(context, *copies.pop())
        except Exception as error:
            copies.clear()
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
