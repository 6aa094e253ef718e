"""Brings values to the controller."""

from __future__ import annotations

import itertools
import logging
import pickle
import weakref
from collections.abc import Callable, Generator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from .. import NotReady
from .._futures import in_event_loop
from ..rpc._native import Verdict
from ..rpc._operators import qualified_name
from ._active import Stream, current
from ._errors import Refused, RemoteException
from ._functions import RemoteFunction
from ._inference import NO_EFFECTS
from ._packing import pack

if TYPE_CHECKING:
    from ._context import Context
    from ._device_mesh import DeviceMesh

_T = TypeVar("_T")

_NO_KEYS = pickle.dumps([])

_tokens = itertools.count()
_awaited: weakref.WeakValueDictionary[int, Future[Any]] = weakref.WeakValueDictionary()


class Future(Generic[_T]):
    """The result of a fetch. It settles once nothing that it depends on can still fail."""

    _context: Context
    _verdict: Verdict
    _value: _T

    def done(self) -> bool:
        return self._verdict.done()

    def exception(self, timeout: float | None = None) -> RemoteException | None:
        """Waits, and raises `TimeoutError` after `timeout` seconds."""
        if not self._verdict.wait(timeout):
            raise NotReady(f"the fetch has not settled within {timeout:g} s")
        if (fault := self._verdict.fault()) is None:
            return None
        self._context._failure_seen = True
        return RemoteException(*fault)

    def result(self, timeout: float | None = None) -> _T:
        """The same, but returns the value or raises the `RemoteException`."""
        if (failure := self.exception(timeout)) is not None:
            raise failure
        return self._value

    def __await__(self) -> Generator[Any, None, _T]:
        adapter = SimpleNamespace(done=self.done, add_done_callback=self.add_callback, wait=self.result)
        value: _T = yield from in_event_loop(adapter, lambda: None)
        return value

    def add_callback(self, fn: Callable[[Future[_T]], object]) -> None:
        """Calls `fn(future)` once it has settled: on a thread of tensorway's, or here if it has already."""

        def run() -> None:
            try:
                fn(self)
            except Exception:
                logging.getLogger("tensorway.mesh").exception("a future's callback failed")

        run() if self.done() else self._verdict.on_done(run)


def deliver(token: int, value: object) -> None:
    """A worker calls this before it reports the fetch as done."""
    if (future := _awaited.get(token)) is not None:
        future._value = value


def _fetch(
    mesh: DeviceMesh,
    stream: Stream,
    coordinates: Mapping[str, int],
    function: object,
    args: object,
    kwargs: object,
) -> Future[Any]:
    source, token = mesh(**coordinates), next(_tokens)
    packed, tensors = pack(("tensorway.mesh._worker.fetch", (token, function, args, kwargs), {}))
    mesh._place.check(stream._id, tensors)
    future: Future[Any] = Future()
    future._context = mesh._context
    _awaited[token] = future
    future._verdict = source._place.watch(stream._id, tensors, NO_EFFECTS, _NO_KEYS + packed)
    return future


def fetch_shard(
    obj: Any, coordinates: Mapping[str, int] | None = None, preprocess: RemoteFunction | None = None
) -> Future[Any]:
    """One rank's copy of `obj`, which may be any nesting of tensors of the active mesh. They come on the CPU.

    Args:
        coordinates: One for each dimension of the mesh; by default all 0.
        preprocess: The worker sends `preprocess(obj)` instead. Its stand-in is not used.
    """
    mesh, stream, _ = current()
    if mesh is None:
        raise RuntimeError("fetch_shard needs an active mesh; use active_mesh")
    if coordinates is None:
        coordinates = dict.fromkeys(mesh.names, 0)
    if set(coordinates) != set(mesh.names):
        raise KeyError(f"coordinates must name exactly {mesh.names}: got {tuple(coordinates)}")
    if not all(isinstance(coordinate, int) for coordinate in coordinates.values()):
        raise TypeError(f"coordinates must be integers: got {dict(coordinates)}")
    if preprocess is not None and not isinstance(preprocess, RemoteFunction):
        raise TypeError("preprocess must be a RemoteFunction; see remote_function")
    try:
        return _fetch(mesh, stream, coordinates, preprocess, (obj,), {})
    except Refused as refused:
        raise refused.naming("fetch_shard", {"obj": obj}) from None


def read_now(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Waits for `function(*args, **kwargs)` at coordinate 0 of its tensors' mesh."""
    first = next(leaf for leaf in tree_leaves((args, kwargs)) if hasattr(leaf, "mesh"))
    sent = qualified_name(function) if isinstance(function, OpOverload) else function
    try:
        return _fetch(
            first.mesh, first.stream, dict.fromkeys(first.mesh.names, 0), sent, args, kwargs
        ).result()
    except Refused as refused:
        raise refused.naming(function.__name__, {"args": args}) from None
