"""This worker's identity, and its view of the other ranks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import PeerLost
from ...rpc import _native
from .._shared.settings import AgentSettings


@dataclass(frozen=True)
class Worker:
    agent: _native.Worker
    rank: int
    settings: AgentSettings
    # Tells the native executor of a lost rank.
    on_rank_lost: Callable[[int], None]
    # Tells it the index of another rank's GPU.
    set_gpu_of: Callable[[int, int], None]
    # Makes each later use of a tensor's memory fail with the given error text.
    poison: Callable[[torch.Tensor, str], None]
    lost: set[int] = field(default_factory=set)


_this_worker: Worker | None = None
# Has `stream`, and during a call of a spawned object `spawned`.
current_command = threading.local()


def this_worker() -> Worker:
    assert _this_worker is not None
    return _this_worker


def set_this_worker(worker: Worker) -> None:
    global _this_worker
    _this_worker = worker


class FailedElsewhere(Exception):
    """Poisons a command's results for a failure that another command or rank reports."""


@dataclass(frozen=True)
class WorkerMesh:
    """What a `DeviceMesh` among the arguments of a remote function or a method becomes on a worker."""

    names: tuple[str, ...]
    processes: _native.NDSlice

    def size(self, dim: str | None = None) -> int:
        return len(self.processes) if dim is None else self.processes.sizes[self._axis(dim)]

    def rank(self, dim: str) -> int:
        """This worker's coordinate."""
        return self.processes.coordinates(this_worker().rank)[self._axis(dim)]

    def group(self, dim: str) -> Any:
        """The c10d process group of the ranks that differ only along `dim`. All ranks must ask for it."""
        if (spawned := getattr(current_command, "spawned", None)) is None:
            raise RuntimeError("only the constructor and methods of an object from spawn can use group")
        return spawned.groups.get(self._ranks_along(dim))

    def _axis(self, dim: str) -> int:
        if dim not in self.names:
            raise KeyError(f"the mesh has no dimension {dim!r}, only {self.names}")
        return self.names.index(dim)

    def _ranks_along(self, dim: str) -> tuple[int, ...]:
        stride = self.processes.strides[self._axis(dim)]
        first = this_worker().rank - self.rank(dim) * stride
        return tuple(range(first, first + self.size(dim) * stride, stride))


def call_on_ranks(
    ranks: Iterable[int], function: Callable[..., None], *args: object, waits: bool = True
) -> None:
    """Runs `function` here and on those ranks that are not lost. Raises `PeerLost` once it has tried all."""
    function(*args)
    others = set(ranks) - this_worker().lost - {this_worker().rank}
    calls = [this_worker().agent.call_async(rank, function, args, None, 0) for rank in others]
    errors = []
    for call in calls if waits else ():
        try:
            call.wait()
        except PeerLost as error:
            errors.append(error)
    if errors:
        raise errors[0]


def apply_torch_settings(settings: int) -> None:
    _native.apply_torch_settings(settings)


def add_peers(others: list[tuple[str, int, str]], gpus: list[int | None]) -> None:
    """Takes each rank's name, number and URL, and its GPU. No pipe opens until a call needs it."""
    worker = this_worker()
    worker.agent.extend([other for other in others if other[1] != worker.rank])
    for (_, rank, _), gpu in zip(others, gpus, strict=True):
        if gpu is not None:
            worker.set_gpu_of(rank, gpu)
