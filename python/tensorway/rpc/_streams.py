"""Calls whose results arrive item by item."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from . import _native
from ._calls import DEFAULT_TIMEOUT
from ._event_loop import await_signal
from ._options import WorkerInfo
from ._session import current

_T = TypeVar("_T", covariant=True)
_END = object()


class Stream(Generic[_T]):
    """The items of a generator on another worker, for `for`, `async for` and `with`.

    What the generator raises is raised after the items before it. Dropping the stream closes it.
    """

    __slots__ = ("__weakref__", "_reader")

    def __init__(self, reader: _native.StreamReader) -> None:
        self._reader = reader

    def close(self) -> None:
        """Drops the unread items and closes the generator, without waiting for that. Repeatable."""
        self._reader.close()

    async def aclose(self) -> None:
        """The same as `close`, for `contextlib.aclosing`."""
        self.close()

    def __iter__(self) -> Stream[_T]:
        return self

    def __next__(self) -> _T:
        item: _T = self._reader.next(_END)
        if item is _END:
            raise StopIteration
        return item

    def __aiter__(self) -> Stream[_T]:
        return self

    async def __anext__(self) -> _T:
        while not (found := self._reader.try_next(_END))[0]:
            await await_signal(found[1], self._reader.stop_waiting, self._reader.waiting)
        item: _T = found[1]
        if item is _END:
            raise StopAsyncIteration
        return item

    def __enter__(self) -> Stream[_T]:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Stream[_T]:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a stream stays with the worker that opened it; to pass its items on, `yield from` it"
        )


def rpc_stream(
    to: str | int | WorkerInfo,
    func: Callable[..., Iterator[_T] | AsyncIterator[_T]] | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Stream[_T]:
    """Runs a generator or an async generator on a worker, and returns its items as they are made.

    Each item has the value that it had when it was yielded. The generator runs ahead of its reader by at most
    256 items or 32 MiB.

    Args:
        to: The worker's name, rank or `WorkerInfo`; it may be this one.
        func: A function that yields, or that returns an iterator.
        args: Its positional arguments, which are sent as by `rpc_async`.
        kwargs: Its keyword arguments.
        timeout: Seconds that the reader waits for each item; 0 for no limit. Then the stream raises
            `TimedOut`, and the generator is closed. By default `get_rpc_timeout()`.
    """
    session = current()
    if timeout == DEFAULT_TIMEOUT or timeout is None:
        timeout = session.timeout
    return Stream(session.worker.stream(session.ranks[to], func, args, kwargs, timeout))
