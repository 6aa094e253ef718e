"""Calls to other workers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch
from torch.futures import Future

from .. import Context
from . import _native
from ._options import WorkerInfo
from ._session import current

DEFAULT_TIMEOUT = -1.0


def rpc_sync(
    to: str | int | WorkerInfo,
    func: Callable[..., Any] | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    *,
    out: Any = None,
) -> Any:
    """Runs `func(*args, **kwargs)` on a worker, and returns its result or raises its exception.

    Args:
        to: The worker's name, rank or `WorkerInfo`. A worker may call itself.
        func: Any callable, or an operator's qualified name such as "aten::add".
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        timeout: Seconds before `TimedOut` is raised, or 0 for no limit. By default `get_rpc_timeout()`.
        out: Existing tensors or arrays to receive the result's tensors into, nested as in the result.
    """
    session = current()
    if timeout == DEFAULT_TIMEOUT or timeout is None:
        timeout = session.timeout
    return session.worker.call_sync(session.ranks[to], func, args, kwargs, timeout, out)


def rpc_async(
    to: str | int | WorkerInfo,
    func: Callable[..., Any] | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    *,
    out: Any = None,
) -> Future[Any]:
    """Starts a call like `rpc_sync`, and returns a future of its result.

    The callee gets the arguments as they are now: their tensors and arrays are copied, unless you wrap them
    in `borrowed`. It blocks only while the queue of calls to that worker is full.
    """
    session = current()
    if timeout == DEFAULT_TIMEOUT or timeout is None:
        timeout = session.timeout
    return session.worker.call_async(session.ranks[to], func, args, kwargs, timeout, out)


def get_worker_info(worker_name: str | int | WorkerInfo | None = None) -> WorkerInfo:
    """Returns the name and rank of a worker; by default of this one."""
    session = current()
    if worker_name is None:
        return session.own
    name, rank, _ = session.worker.member(session.ranks[worker_name])
    return WorkerInfo(name, rank)


def get_worker_infos() -> list[WorkerInfo]:
    """Returns all workers, sorted by rank. In an open group, those that this worker believes to be alive."""
    return [WorkerInfo(name, rank) for name, rank, _ in current().worker.members()]


def get_rpc_timeout() -> float:
    """Returns the default time-out of a call, in seconds."""
    return current().timeout


def get_context() -> Context:
    """Returns this worker's `Context`, which offers pipes, gets, puts and metrics."""
    return Context._of_worker(current().worker.context())


@dataclass(frozen=True)
class Route:
    """How this worker's calls reach another.

    Attributes:
        transport: Carries the messages, and tensors small enough to go inside them.
        bytes_sent: For each channel that both workers configured, the bytes that it has carried so far.
        bytes_staged: Of those, the bytes that a channel had to copy on their device before sending them,
            as `cuda_ipc` does with expandable segments. Only channels that did are listed.
        unusable: The channels that were tried and passed over, each with the reason.
        unlinked: For each channel, the pairs of this worker's device and the other's that it was passed over
            for, although it works for others, each with the reason.
    """

    transport: str
    bytes_sent: dict[str, int]
    bytes_staged: dict[str, int]
    unusable: dict[str, str]
    unlinked: dict[str, dict[tuple[str, str], str]]


def get_route(to: str | int | WorkerInfo) -> Route | None:
    """Returns how calls reach a worker, or None before the first call to it has connected."""
    session = current()
    found = session.worker.route(session.ranks[to])
    if found is None:
        return None
    transport, channels = found
    return Route(
        transport,
        bytes_sent={name: sent for name, sent, _, _, _ in channels},
        bytes_staged={name: staged for name, _, staged, _, _ in channels if staged},
        unusable={name: reason for name, _, _, reason, _ in channels if reason},
        unlinked={name: pairs for name, _, _, _, pairs in channels if pairs},
    )


@cache
def patch_wait_all() -> None:
    """Lets the agent see what `torch.futures.wait_all` waits for, since that blocks inside torch."""
    original = torch.futures.wait_all

    @wraps(original)
    def wait_all(futures: Iterable[Any]) -> list[Any]:
        futures = list(futures)
        marks = [
            _native.waiting_for(f, _native.How.BLOCKING) for f in futures if isinstance(f, _native.Future)
        ]
        try:
            return original(futures)
        finally:
            # A traceback may keep this frame.
            del marks

    torch.futures.wait_all = wait_all
