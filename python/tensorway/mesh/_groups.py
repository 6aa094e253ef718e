"""Collectives on a worker, through c10d. Each stream has process groups of its own."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import PeerLost
from ._worker import WorkerMesh, running, this

# A rank may be late by any amount of work. Only the loss of one ends a wait.
_PATIENCE = timedelta(days=7)
_LOOK_EVERY = 0.05
_ARITHMETIC = {"sum": "SUM", "avg": "SUM", "product": "PRODUCT", "min": "MIN", "max": "MAX"}
_FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass(frozen=True)
class _Key:
    stream: int
    device: str
    ranks: tuple[int, ...]


# One that is broken stays, since destroying it would wait for its work.
_groups: dict[_Key, Any] = {}
_broken: dict[_Key, str] = {}
_lost: set[int] = set()
_stored: dict[tuple[_Key, str], bytes] = {}
_store_changed = threading.Condition()


def _trouble(key: _Key) -> str | None:
    lost = _lost.intersection(key.ranks)
    return f"peer lost: rank {min(lost)} of the collective" if lost else _broken.get(key)


def _abort_what_is_broken() -> None:
    for key, group in list(_groups.items()):
        if key.device == "cuda" and _trouble(key):
            group.abort()


def lose(rank: int) -> None:
    """The controller says so."""
    _lost.add(rank)
    _abort_what_is_broken()


def _break(key: _Key, reason: str) -> None:
    _broken.setdefault(key, reason)
    _abort_what_is_broken()


def _check(key: _Key) -> None:
    if trouble := _trouble(key):
        raise PeerLost(trouble)


def _put(key: _Key, name: str, value: bytes) -> None:
    with _store_changed:
        _stored[key, name] = value
        _store_changed.notify_all()


def _get(key: _Key, name: str, waits: bool) -> bytes | None:
    with _store_changed:
        _store_changed.wait_for(lambda: not waits or (key, name) in _stored)
        return _stored.get((key, name))


class _Store(dist.Store):  # type: ignore[misc,name-defined]
    """Where a group's members meet: on its first rank, through the agent, so that no other port is opened."""

    def __init__(self, key: _Key) -> None:
        super().__init__()
        self._key = key

    def _ask(self, function: Callable[..., Any], *args: object) -> Any:
        return this().agent.call_sync(self._key.ranks[0], function, (self._key, *args), None, 0)

    def set(self, name: str, value: bytes) -> None:
        self._ask(_put, name, bytes(value))

    def get(self, name: str) -> Any:
        return self._ask(_get, name, True)

    def wait(self, names: Iterable[str], timeout: object = None) -> None:
        for name in names:
            self.get(name)

    def check(self, names: Iterable[str]) -> bool:
        return all(self._ask(_get, name, False) is not None for name in names)

    def clone(self) -> _Store:
        return self


def _connect(key: _Key) -> Any:
    store, index = _Store(key), key.ranks.index(this().rank)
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


_stores: list[_Store] = []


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
    # On a GPU only the stream waits.
    while key.device != "cuda" and not work.is_completed():
        try:
            work.wait(timedelta(seconds=_LOOK_EVERY))
        except RuntimeError:
            _check(key)
    work.wait()


def _combine(key: _Key, tensor: torch.Tensor, reduction: str, scatter: bool) -> torch.Tensor:
    """It may overwrite `tensor`, which is contiguous."""
    group, size = _group(key), len(key.ranks)
    # The backends have no arithmetic for these, or not the same; and Gloo's reduce-scatter cannot be polled.
    if (
        reduction not in _ARITHMETIC
        or tensor.dtype in (torch.bool, torch.int16)
        or (scatter and tensor.is_cpu)
    ):
        gathered = torch.empty_like(tensor) if scatter else tensor.new_empty((size, *tensor.shape))
        source, target = (each.view(-1).view(torch.uint8) for each in (tensor, gathered))
        _finish(
            key,
            group.alltoall_base(target, source, [], []) if scatter else group._allgather_base(target, source),
        )
        return gathered if reduction == "stack" else functools.reduce(_FOLDS[reduction], gathered)
    options = c10d.ReduceScatterOptions() if scatter else c10d.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _ARITHMETIC[reduction])
    result = tensor.new_empty(tensor.shape[1:]) if scatter else tensor
    source, target = (
        (torch.view_as_real(each) if each.is_complex() else each).view(-1) for each in (tensor, result)
    )
    _finish(
        key,
        group._reduce_scatter_base(target, source, options)
        if scatter
        else group.allreduce([target], options),
    )
    return result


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
    try:
        if tensor is None:
            tensor = torch.zeros(shape, dtype=dtype, device=device)
        plain = tensor.detach().resolve_conj().resolve_neg()
        own = plain.contiguous() if in_place else plain.clone(memory_format=torch.contiguous_format)
        result = _combine(key, own, reduction, scatter)
    except Exception as error:
        if not _trouble(key):
            for rank in key.ranks:
                this().agent.call_async(
                    rank, _break, (key, f"rank {this().rank} failed in a collective: {error}"), None, 0
                )
        raise
    if reduction == "avg":
        result.div_(len(key.ranks))
    return tensor.detach().copy_(result) if in_place else result
