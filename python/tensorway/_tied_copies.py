"""Tied arrays travel once. Where their targets are not tied, this fills the others by local copies."""

from __future__ import annotations

from functools import partial
from typing import TypeVar

from . import _core
from ._futures import Future, ThreadFuture
from ._streams import Streams

_T = TypeVar("_T")


def receive_then_copy(
    context: _core.Context,
    receive: Future[_T],
    copies: list[tuple[_core.Buffer, _core.Buffer]],
    streams: Streams,
) -> Future[_T]:
    """A receive, and then local copies. Each of `copies` is a target and its source, on `streams`."""

    def finish(_streams: Streams) -> _T:
        try:
            value = receive.wait()
            while copies:
                _core.copy(context, *copies.pop())
            return value
        finally:
            copies.clear()

    # Not in a callback: the context's threads may all be in callbacks that wait for this.
    at_once = receive.done() and all(target.gpu is None for target, _ in copies)
    return ThreadFuture(partial(finish, streams), at_once)
