"""Brings values to the controller."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ..._futures import Future as BaseFuture
from ...rpc._native import CommandOutcome, Plan, draw_seed
from .._shared.modes import ThreadModes
from .._shared.packing import command_header, pack
from .._shared.results import RankValues
from .active import Stream, current
from .errors import RemoteException, TensorArgumentError
from .functions import RemoteFunction
from .grid import RankGrid
from .inference import NO_EFFECTS

_T = TypeVar("_T")


class Future(BaseFuture[_T]):
    """The result of `fetch_shard`, or of a method of a spawned object.

    It is done once nothing that the result depends on can still fail.
    """

    def __init__(self, mesh: RankGrid, outcome: CommandOutcome, values: RankValues, is_list: bool) -> None:
        self._mesh, self._outcome, self._values, self._is_list = mesh, outcome, values, is_list

    def done(self) -> bool:
        """Returns whether the value or the failure is known."""
        return self._outcome.done()

    def result(self, timeout: float | None = None) -> _T:
        """Returns the value or raises the `RemoteException`. The same as `wait`."""
        return self.wait(timeout)

    def exception(self, timeout: float | None = None) -> RemoteException | None:
        """Waits like `wait`, and returns the failure instead of raising it, or None."""
        try:
            self.wait(timeout)
        except RemoteException as failure:
            return failure
        return None

    def add_callback(self, fn: Callable[[Future[_T]], object]) -> None:
        """The same as `add_done_callback`."""
        self.add_done_callback(fn)

    def _wait_until_done(self, timeout: float | None) -> bool:
        return self._outcome.wait(timeout)

    def _value(self) -> _T:
        by_rank, ranks = self._values.by_rank, self._mesh._ranks
        if (fault := self._outcome.fault()) is None:
            for pickled, senders in self._outcome.values():
                by_rank.update(dict.fromkeys(senders, pickle.loads(pickled)))
            if len(by_rank) == len(ranks):
                values: Any = list(map(by_rank.__getitem__, ranks))
                result: _T = values if self._is_list else values[0]
                return result
            missing = next(rank for rank in ranks if rank not in by_rank)
            # The controller does not see every way to share memory, such as `set_`.
            fault = missing, b"a tensor shares its memory with one that a failed command was to write", []
        self._mesh._workers.failure_seen = True
        raise RemoteException(*fault)

    def _call_when_done(self, function: Callable[[], None]) -> None:
        if self.done():
            function()
        else:
            self._outcome.on_done(function)


def issue_with_future(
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
    """Issues a command that returns a value from each rank of `mesh`, or of its part `only`.

    `runner` holds the arguments of `command_header`.
    """
    mesh._handle.check(stream._id, tensors)
    ranks, values = only or mesh, RankValues()
    command = command_header(*runner, values.token) + packed
    outcome = ranks._handle.watch(stream._id, tensors, plan, command, collective, seed)
    return Future(ranks, outcome, values, is_list=only is None)


def fetch_shard(
    obj: Any, coordinates: Mapping[str, int] | None = None, preprocess: RemoteFunction | None = None
) -> Future[Any]:
    """Returns a future of one rank's copy of `obj`, with its tensors on the CPU.

    Args:
        obj: Any nested structure of tensors of the active mesh, such as a state dict.
        coordinates: The rank's coordinate on each dimension of the mesh. By default all are 0.
        preprocess: A remote function. The worker sends `preprocess(obj)` instead of `obj`.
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
    modes, seed = (None, 0) if preprocess is None else (ThreadModes.current(), draw_seed())
    try:
        return issue_with_future(
            mesh, stream, tensors, ("commands.run_fetch", modes), packed, seed=seed, only=source
        )
    except TensorArgumentError as error:
        raise error.for_user("fetch_shard", {"obj": obj}) from None
