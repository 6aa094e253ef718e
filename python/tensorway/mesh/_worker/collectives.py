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
from .reductions import plan_reduction
from .state import FailedElsewhere, WorkerMesh, call_on_ranks, current_command, this_worker
from .store import CHECK_SECONDS, GroupStore

# A rank may be late by any amount of work, so only the loss of a rank should end a wait.
_GROUP_TIMEOUT = timedelta(days=7)
_GPU_POLL_SECONDS = 5e-5

# A tensor's shape, type and device, for a rank whose input is poisoned.
_TensorSpec = tuple[tuple[int, ...], torch.dtype, str]


@dataclass(frozen=True)
class _GroupKey:
    stream: int
    device: str
    ranks: tuple[int, ...]
    # The number of the last collective that a member missed. The others may have begun it, so all reconnect.
    generation: int = 0


@dataclass
class _Progress:
    """Numbers the collectives of one group on one stream. Every member counts the same."""

    current: int = 0
    generation: int = 0
    # The collectives that a member could not join, each with the reason.
    missed: dict[int, str] = field(default_factory=dict)
    # The collectives that a member has joined with zeros, since its input is poisoned.
    poisoned: set[int] = field(default_factory=set)


# A broken group stays here, since destroying it would wait for its unfinished work.
_groups: dict[_GroupKey, Any] = {}
_broken: dict[_GroupKey, str] = {}
_progress: dict[_GroupKey, _Progress] = {}
_stores: list[GroupStore] = []


def _progress_of(key: _GroupKey) -> _Progress:
    return _progress.setdefault(replace(key, generation=0), _Progress())


def _failure_of(key: _GroupKey) -> str | None:
    progress = _progress_of(key)
    if key.generation == progress.generation and progress.current in progress.missed:
        return progress.missed[progress.current]
    lost = this_worker().lost.intersection(key.ranks)
    return f"peer lost: rank {min(lost)} of the collective" if lost else _broken.get(key)


def abort_failed_groups() -> None:
    for key, group in list(_groups.items()):
        if key.device == "cuda" and _failure_of(key):
            group.abort()


def _mark_broken(key: _GroupKey, reason: str) -> None:
    _broken.setdefault(key, reason)
    abort_failed_groups()


def _mark_missed(key: _GroupKey, number: int, reason: str) -> None:
    _progress_of(key).missed.setdefault(number, reason)
    abort_failed_groups()


def _mark_poisoned(key: _GroupKey, number: int) -> None:
    _progress_of(key).poisoned.add(number)


def _check(key: _GroupKey) -> None:
    if failure := _failure_of(key):
        raise PeerLost(failure)


def connect(store: Any, ranks: tuple[int, ...], device: str) -> Any:
    """Makes a c10d backend for the device type. Blocks until the other ranks do so too."""
    index = ranks.index(this_worker().rank)
    if device == "cuda":
        return new_nccl_backend(store, index, len(ranks), _GROUP_TIMEOUT)
    return new_gloo_backend(
        store, index, len(ranks), _GROUP_TIMEOUT, urlparse(this_worker().agent.url()).hostname
    )


def run_abandonable(check: Callable[[], None], blocking: Callable[..., Any], *args: object) -> Any:
    """Runs `blocking(*args)` on a new thread, and abandons that thread if `check` raises meanwhile."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(blocking(*args))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="tensorway-group", daemon=True).start()
    while not wait([outcome], CHECK_SECONDS).done:
        check()
    return outcome.result()


def _group(key: _GroupKey) -> Any:
    _check(key)
    if key not in _groups:
        check = functools.partial(_check, key)
        # Torch keeps only the store's C++ object alive, not its Python methods.
        _stores.append(store := GroupStore(key, key.ranks[0], check))
        _groups[key] = group = run_abandonable(check, connect, store, key.ranks, key.device)
        if key.device == "cuda":
            # NCCL connects in its first collective.
            run_abandonable(check, group.allreduce, [torch.zeros(1, device="cuda")])
    return _groups[key]


def _wait_for(key: _GroupKey, work: Any) -> None:
    """Blocks on a GPU too, since a failure could not be reported after the command has been answered."""
    while not work.is_completed():
        if key.device == "cuda":
            time.sleep(_GPU_POLL_SECONDS)
            continue
        try:
            work.wait(timedelta(seconds=CHECK_SECONDS))
        except RuntimeError:
            _check(key)
    if key.device == "cuda":
        # An abort completes it too.
        _check(key)
    work.wait()


def _run(key: _GroupKey, start: Callable[[Any], Any]) -> None:
    try:
        _wait_for(key, start(_group(key)))
    except Exception as error:
        # Some members may have finished this collective, so the group is out of step for good.
        if not _failure_of(key):
            call_on_ranks(
                key.ranks,
                _mark_broken,
                key,
                f"rank {this_worker().rank} failed in a collective: {error}",
                waits=False,
            )
        raise


def reduce(
    tensor: torch.Tensor | None,
    spec: _TensorSpec,
    mesh: WorkerMesh,
    dim: str,
    reduction: str,
    scatter: bool,
    in_place: bool,
) -> torch.Tensor:
    """`tensor` is None if it is poisoned. The others wait for this rank all the same."""
    shape, dtype, device = spec
    key = _GroupKey(current_command.stream, device, mesh._ranks_along(dim))
    progress = _progress_of(key)
    if progress.missed.pop(progress.current, None):
        progress.generation = progress.current
    progress.poisoned.discard(progress.current)
    progress.current += 1
    key = replace(key, generation=progress.generation)
    try:
        if tensor is None:
            # Tells the others before joining. None can finish without this rank, so all know in time, and a
            # healthy collective needs no extra flag.
            call_on_ranks(key.ranks, _mark_poisoned, key, progress.current)
            tensor = torch.zeros(shape, dtype=dtype, device=device)
        plain = tensor.detach().resolve_conj().resolve_neg()
        own = plain.contiguous() if in_place else plain.clone(memory_format=torch.contiguous_format)
        start, make_result = plan_reduction(own, len(key.ranks), reduction, scatter)
        if 0 in shape:
            # A collective on an empty tensor might not wait for the other ranks.
            start, _ = plan_reduction(torch.zeros(1, device=device), len(key.ranks), "sum", False)
    except Exception as error:
        reason = f"rank {this_worker().rank} missed a collective: {error}"
        call_on_ranks(key.ranks, _mark_missed, key, progress.current, reason, waits=False)
        raise
    _run(key, start)
    if progress.current in progress.poisoned:
        raise FailedElsewhere
    result = make_result()
    if reduction == "avg":
        result.div_(len(key.ranks))
    return tensor.detach().copy_(result) if in_place else result


def average(tensors: list[Any], spec: _TensorSpec, mesh: WorkerMesh, dim: str) -> None:
    """Averages all the tensors in place, in one collective."""
    flat = None
    try:
        if all(tensor is not None for tensor in tensors):
            flat = tensors[0] if len(tensors) == 1 else torch.cat([each.reshape(-1) for each in tensors])
    except Exception:
        with suppress(FailedElsewhere):
            reduce(None, spec, mesh, dim, "avg", False, True)
        raise
    averaged = reduce(flat, spec, mesh, dim, "avg", False, True)
    if len(tensors) > 1:
        for tensor, part in zip(tensors, averaged.split([each.numel() for each in tensors]), strict=True):  # type: ignore[no-untyped-call]
            tensor.copy_(part.view_as(tensor))
