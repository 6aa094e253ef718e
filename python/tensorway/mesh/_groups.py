"""Collectives on a worker, through c10d. Each stream has process groups of its own."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch
from torch._C import _distributed_c10d as c10d

from .. import PeerLost
from ._reductions import plan
from ._store import GroupStore
from ._worker import WorkerMesh, running, this

# A rank may be late by any amount of work. Only the loss of one ends a wait.
_PATIENCE = timedelta(days=7)
_LOOK_EVERY = 0.05
_POLL_EVERY = 5e-5


@dataclass(frozen=True)
class _Key:
    stream: int
    device: str
    ranks: tuple[int, ...]
    # The last turn that a member has missed. The others may have begun it, so they all need a new group.
    generation: int = 0


@dataclass
class _Turns:
    """Every member counts the same collectives of a stream."""

    current: int = 0
    generation: int = 0
    missed: dict[int, str] = field(default_factory=dict)


# One that is broken stays, since destroying it would wait for its work.
_groups: dict[_Key, Any] = {}
_broken: dict[_Key, str] = {}
_turns: dict[_Key, _Turns] = {}
_lost: set[int] = set()
_stores: list[GroupStore] = []


def _turns_of(key: _Key) -> _Turns:
    return _turns.setdefault(replace(key, generation=0), _Turns())


def _trouble(key: _Key) -> str | None:
    turns = _turns_of(key)
    if key.generation == turns.generation and turns.current in turns.missed:
        return turns.missed[turns.current]
    lost = _lost.intersection(key.ranks)
    return f"peer lost: rank {min(lost)} of the collective" if lost else _broken.get(key)


def _abort_what_is_broken() -> None:
    for key, group in list(_groups.items()):
        if key.device == "cuda" and _trouble(key):
            group.abort()


def lose(rank: int) -> None:
    """The controller says so."""
    _lost.add(rank)
    this().lose(rank)
    _abort_what_is_broken()


def _break(key: _Key, reason: str) -> None:
    _broken.setdefault(key, reason)
    _abort_what_is_broken()


def _miss(key: _Key, turn: int, reason: str) -> None:
    _turns_of(key).missed.setdefault(turn, reason)
    _abort_what_is_broken()


def _tell_members(key: _Key, function: Callable[..., None], *args: object) -> None:
    function(key, *args)
    for rank in set(key.ranks) - _lost - {this().rank}:
        this().agent.call_async(rank, function, (key, *args), None, 0)


def _check(key: _Key) -> None:
    if trouble := _trouble(key):
        raise PeerLost(trouble)


def _connect(key: _Key) -> Any:
    store, index = GroupStore(key, key.ranks[0]), key.ranks.index(this().rank)
    # Torch holds only its C++ half.
    _stores.append(store)
    backends: Any = c10d
    if key.device == "cuda":
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = _PATIENCE
        return backends.ProcessGroupNCCL(store, index, len(key.ranks), options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = _PATIENCE
    options._devices = [
        backends.ProcessGroupGloo.create_device(hostname=urlparse(this().agent.url()).hostname)
    ]
    return backends.ProcessGroupGloo(store, index, len(key.ranks), options)


def _aside(key: _Key, blocking: Callable[[], Any]) -> Any:
    """Runs it on a thread that can be left behind."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(blocking())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tensorway-group", daemon=True).start()
    while not wait([outcome], _LOOK_EVERY).done:
        _check(key)
    return outcome.result()


def _group(key: _Key) -> Any:
    _check(key)
    if key not in _groups:
        _groups[key] = group = _aside(key, functools.partial(_connect, key))
        if key.device == "cuda":
            # NCCL connects in its first collective.
            first = torch.zeros(1, device="cuda")
            _aside(key, lambda: group.allreduce([first]))
    return _groups[key]


def _finish(key: _Key, work: Any) -> None:
    """The host waits on a GPU too, since a command that has been answered can no longer fail."""
    while not work.is_completed():
        if key.device == "cuda":
            time.sleep(_POLL_EVERY)
            continue
        try:
            work.wait(timedelta(seconds=_LOOK_EVERY))
        except RuntimeError:
            _check(key)
    if key.device == "cuda":
        # An abort completes it too.
        _check(key)
    work.wait()


def _run(key: _Key, start: Callable[[Any], Any]) -> None:
    try:
        _finish(key, start(_group(key)))
    except Exception as error:
        # Some of the others may have got through it, so no later turn is in step.
        if not _trouble(key):
            _tell_members(key, _break, f"rank {this().rank} failed in a collective: {error}")
        raise


def reduce(
    tensor: torch.Tensor | None,
    like: tuple[tuple[int, ...], torch.dtype, str],
    mesh: WorkerMesh,
    dim: str,
    reduction: str,
    scatter: bool,
    in_place: bool,
) -> torch.Tensor:
    """`tensor` is None if it is poisoned. The others wait for this rank all the same."""
    shape, dtype, device = like
    stride = mesh.processes.strides[mesh.names.index(dim)]
    first = this().rank - mesh.rank(dim) * stride
    key = _Key(running.stream, device, tuple(range(first, first + mesh.size(dim) * stride, stride)))
    turns = _turns_of(key)
    if turns.missed.pop(turns.current, None):
        turns.generation = turns.current
    turns.current += 1
    key = replace(key, generation=turns.generation)
    try:
        if tensor is None:
            tensor = torch.zeros(shape, dtype=dtype, device=device)
        plain = tensor.detach().resolve_conj().resolve_neg()
        own = plain.contiguous() if in_place else plain.clone(memory_format=torch.contiguous_format)
        start, make_result = plan(own, len(key.ranks), reduction, scatter)
    except Exception as error:
        if 0 not in shape:
            _tell_members(key, _miss, turns.current, f"rank {this().rank} missed a collective: {error}")
        raise
    # An empty one could end without the others, and so without the news that one has missed it.
    if 0 not in shape:
        _run(key, start)
    result = make_result()
    if reduction == "avg":
        result.div_(len(key.ranks))
    return tensor.detach().copy_(result) if in_place else result
