"""Objects whose methods run one at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from .. import InvalidArgument
from ._calls import rpc_sync
from ._options import WorkerInfo
from ._rref import RRef
from ._session import current

_T = TypeVar("_T")


def actor(
    to: str | int | WorkerInfo,
    cls: Callable[..., _T],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
) -> RRef[_T]:
    """Makes `cls(*args, **kwargs)` on a worker, and returns a reference without waiting for the constructor.

    The methods that are called through the reference run one at a time, and each worker's in the order of its
    calls. The constructor has no time-out. If it raises, so does every call.

    Args:
        to: The worker's name, rank or `WorkerInfo`; it may be this one.
        cls: A class, or a function that returns the object.
        args: The constructor's positional arguments, which are sent as by `rpc_async`.
        kwargs: Its keyword arguments.
        name: Lets `get_actor` find the actor, and keeps it alive until `release_actor` or its worker's end.
            With a name, this waits for one round trip, and raises `InvalidArgument` if the name is taken.
    """
    session = current()
    encoded = b"" if name is None else _encode(name)
    rref: RRef[_T] = session.worker.actor(session.ranks[to], cls, args, kwargs, encoded, session.timeout)
    return rref


def get_actor(to: str | int | WorkerInfo, name: str) -> RRef[Any]:
    """The actor that has this name on a worker. Raises `InvalidArgument` if there is none."""
    found: RRef[Any] | None = rpc_sync(to, _find, (_encode(name),))
    if found is None:
        raise _unknown(to, name)
    return found


def release_actor(to: str | int | WorkerInfo, name: str) -> None:
    """Frees an actor's name. The actor then lives only as long as references to it do.

    Raises `InvalidArgument` if no actor on that worker has the name.
    """
    if not rpc_sync(to, _release, (_encode(name),)):
        raise _unknown(to, name)


def _encode(name: str) -> bytes:
    if not isinstance(name, str) or not name:
        raise InvalidArgument(f"an actor's name is a string that is not empty, not {name!r}")
    return name.encode(errors="surrogatepass")


def _unknown(to: str | int | WorkerInfo, name: str) -> InvalidArgument:
    session = current()
    worker, _, _ = session.worker.member(session.ranks[to])
    return InvalidArgument(f'worker "{worker}" has no actor named {name!r}; rpc.status() lists its names')


def _find(name: bytes) -> RRef[Any] | None:
    found: RRef[Any] | None = current().worker.find_actor(name)
    return found


def _release(name: bytes) -> bool:
    return current().worker.release_actor(name)
