"""Collectives on a worker, through c10d. Each stream has process groups of its own."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch

from ... import PeerLost
from ..._torch_compat import new_gloo_backend, new_nccl_backend
from .reductions import plan
from .state import FailedElsewhere, WorkerMesh, running, tell, this
from .store import LOOK_EVERY, GroupStore

# A rank may be late by any amount of work. Only the loss of one ends a wait.
_PATIENCE = timedelta(days=7)
_POLL_EVERY = 5e-5

# A tensor's shape, type and device, for a rank that has none.
_Like = tuple[tuple[int, ...], torch.dtype, str]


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
    # Those in which a member has only zeros to give, since its input is poisoned.
    tainted: set[int] = field(default_factory=set)


# One that is broken stays, since destroying it would wait for its work.
_groups: dict[_Key, Any] = {}
_broken: dict[_Key, str] = {}
_turns: dict[_Key, _Turns] = {}
_stores: list[GroupStore] = []


def _turns_of(key: _Key) -> _Turns:
    return _turns.setdefault(replace(key, generation=0), _Turns())


def _trouble(key: _Key) -> str | None:
    turns = _turns_of(key)
    if key.generation == turns.generation and turns.current in turns.missed:
        return turns.missed[turns.current]
    lost = this().lost.intersection(key.ranks)
    return f"peer lost: rank {min(lost)} of the collective" if lost else _broken.get(key)


def abort_what_is_broken() -> None:
    for key, group in list(_groups.items()):
        if key.device == "cuda" and _trouble(key):
            group.abort()


def _break(key: _Key, reason: str) -> None:
    _broken.setdefault(key, reason)
    abort_what_is_broken()


def _miss(key: _Key, turn: int, reason: str) -> None:
    _turns_of(key).missed.setdefault(turn, reason)
    abort_what_is_broken()


def _taint(key: _Key, turn: int) -> None:
    _turns_of(key).tainted.add(turn)


def _check(key: _Key) -> None:
    if trouble := _trouble(key):
        raise PeerLost(trouble)


def connect(store: Any, ranks: tuple[int, ...], device: str) -> Any:
    """A backend of c10d. It waits for the other ranks."""
    index = ranks.index(this().rank)
    if device == "cuda":
        return new_nccl_backend(store, index, len(ranks), _PATIENCE)
    return new_gloo_backend(store, index, len(ranks), _PATIENCE, urlparse(this().agent.url()).hostname)


def in_background(check: Callable[[], None], blocking: Callable[..., Any], *args: object) -> Any:
    """Runs it on a thread that is left behind if `check` raises."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(blocking(*args))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tensorway-group", daemon=True).start()
    while not wait([outcome], LOOK_EVERY).done:
        check()
    return outcome.result()


def _group(key: _Key) -> Any:
    _check(key)
    if key not in _groups:
        check = functools.partial(_check, key)
        # Torch holds only its C++ half.
        _stores.append(store := GroupStore(key, key.ranks[0], check))
        _groups[key] = group = in_background(check, connect, store, key.ranks, key.device)
        if key.device == "cuda":
            # NCCL connects in its first collective.
            in_background(check, group.allreduce, [torch.zeros(1, device="cuda")])
    return _groups[key]


def _finish(key: _Key, work: Any) -> None:
    """The host waits on a GPU too, since a command that has been answered can no longer fail."""
    while not work.is_completed():
        if key.device == "cuda":
            time.sleep(_POLL_EVERY)
            continue
        try:
            work.wait(timedelta(seconds=LOOK_EVERY))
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
            tell(key.ranks, _break, key, f"rank {this().rank} failed in a collective: {error}", waits=False)
        raise


def reduce(
    tensor: torch.Tensor | None,
    like: _Like,
    mesh: WorkerMesh,
    dim: str,
    reduction: str,
    scatter: bool,
    in_place: bool,
) -> torch.Tensor:
    """`tensor` is None if it is poisoned. The others wait for this rank all the same."""
    shape, dtype, device = like
    key = _Key(running.stream, device, mesh._ranks_along(dim))
    turns = _turns_of(key)
    if turns.missed.pop(turns.current, None):
        turns.generation = turns.current
    turns.tainted.discard(turns.current)
    turns.current += 1
    key = replace(key, generation=turns.generation)
    try:
        if tensor is None:
            # None of them can finish without this rank's part, so all know by then, and a healthy collective
            # need carry nothing.
            tell(key.ranks, _taint, key, turns.current)
            tensor = torch.zeros(shape, dtype=dtype, device=device)
        plain = tensor.detach().resolve_conj().resolve_neg()
        own = plain.contiguous() if in_place else plain.clone(memory_format=torch.contiguous_format)
        start, make_result = plan(own, len(key.ranks), reduction, scatter)
        if 0 in shape:
            # An empty one could end without the others.
            start, _ = plan(torch.zeros(1, device=device), len(key.ranks), "sum", False)
    except Exception as error:
        reason = f"rank {this().rank} missed a collective: {error}"
        tell(key.ranks, _miss, key, turns.current, reason, waits=False)
        raise
    _run(key, start)
    if turns.current in turns.tainted:
        raise FailedElsewhere
    result = make_result()
    if reduction == "avg":
        result.div_(len(key.ranks))
    return tensor.detach().copy_(result) if in_place else result


def average(tensors: list[Any], like: _Like, mesh: WorkerMesh, dim: str) -> None:
    """In place, in one collective."""
    flat = None
    try:
        if all(tensor is not None for tensor in tensors):
            flat = tensors[0] if len(tensors) == 1 else torch.cat([each.reshape(-1) for each in tensors])
    except Exception:
        with suppress(FailedElsewhere):
            reduce(None, like, mesh, dim, "avg", False, True)
        raise
    averaged = reduce(flat, like, mesh, dim, "avg", False, True)
    if len(tensors) > 1:
        for tensor, part in zip(tensors, averaged.split([each.numel() for each in tensors]), strict=True):  # type: ignore[no-untyped-call]
            tensor.copy_(part.view_as(tensor))
