"""Brings values to the controller."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Mapping
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import torch

from ... import NotReady
from ..._futures import in_event_loop
from ...rpc._native import Plan, Verdict, draw_seed
from .._shared.modes import Modes
from .._shared.packing import header, pack
from .._shared.results import RankValues
from .active import Stream, current
from .errors import Refused, RemoteException
from .functions import RemoteFunction
from .grid import RankGrid
from .inference import NO_EFFECTS

_T = TypeVar("_T")


class Future(Generic[_T]):
    """The result of a fetch or a method. It settles once nothing that it depends on can still fail."""

    _mesh: RankGrid
    _verdict: Verdict
    _values: RankValues
    _is_list: bool

    def done(self) -> bool:
        return self._verdict.done()

    def exception(self, timeout: float | None = None) -> RemoteException | None:
        """Waits, and raises `TimeoutError` after `timeout` seconds."""
        if not self._verdict.wait(timeout):
            raise NotReady(f"the future has not settled within {timeout:g} s")
        if (fault := self._verdict.fault()) is None:
            missing = [rank for rank in self._mesh.processes if rank not in self._values.by_rank]
            if not missing:
                return None
            # The controller does not see every way to share memory, such as `set_`.
            fault = missing[0], b"a tensor shares its memory with one that a failed command was to write", []
        self._mesh._workers.failure_seen = True
        return RemoteException(*fault)

    def result(self, timeout: float | None = None) -> _T:
        """The same, but returns the value or raises the `RemoteException`."""
        if (failure := self.exception(timeout)) is not None:
            raise failure
        values: Any = [self._values.by_rank[rank] for rank in self._mesh.processes]
        result: _T = values if self._is_list else values[0]
        return result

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


def watch(
    mesh: RankGrid,
    stream: Stream,
    tensors: list[torch.Tensor],
    runner: tuple[Any, ...],
    packed: bytes,
    plan: Plan = NO_EFFECTS,
    *,
    collective: bool = False,
    seed: int = 0,
    only: RankGrid | None = None,
) -> Future[Any]:
    """Issues a command of which each rank, or `only` one, delivers a value. `runner` is as for `header`."""
    mesh._place.check(stream._id, tensors)
    future: Future[Any] = Future()
    future._mesh, future._values, future._is_list = only or mesh, RankValues(), only is None
    command = header(*runner, future._values.token) + packed
    future._verdict = future._mesh._place.watch(stream._id, tensors, plan, command, collective, seed)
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
    source = mesh(**coordinates)
    packed, tensors = pack((preprocess, (obj,), {}))
    modes, seed = (None, 0) if preprocess is None else (Modes.current(), draw_seed())
    try:
        return watch(mesh, stream, tensors, ("commands.run_fetch", modes), packed, seed=seed, only=source)
    except Refused as refused:
        raise refused.naming("fetch_shard", {"obj": obj}) from None
