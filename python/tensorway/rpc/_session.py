"""The group that this process is in, and what becomes of it on exit and fork."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from dataclasses import dataclass, field

from .. import InvalidArgument
from . import _native
from ._options import WorkerInfo

_EXIT_GRACE_SECONDS = 1.0


class Ranks(dict[object, int]):
    """Each worker's rank, by name, by rank and by `WorkerInfo`."""

    def __missing__(self, to: object) -> int:
        if not isinstance(to, str | int | WorkerInfo):
            raise InvalidArgument(f"a worker is given by name, rank or WorkerInfo, not by {to!r}")
        names = [key for key in self if isinstance(key, str)]
        shown = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise InvalidArgument(f"could not find destination {to!r}: the workers are {shown}")


@dataclass(eq=False)
class Session:
    worker: _native.Worker
    own: WorkerInfo
    workers: list[WorkerInfo]
    timeout: float
    ranks: Ranks = field(init=False)
    # The threads that are in a barrier, and whether it is that of a shutdown.
    in_barrier: dict[int, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ranks = Ranks((key, info.id) for info in self.workers for key in (info.name, info.id, info))


active: Session | None = None
init_lock = threading.Lock()

# Workers that may still have threads.
running: set[_native.Worker] = set()


def current() -> Session:
    session = active
    if session is None:
        raise RuntimeError("RPC has not been initialized. Call tensorway.rpc.init_rpc first.")
    return session


def stop(worker: _native.Worker, wait: bool = True) -> None:
    """Shuts the worker down without its peers. `wait` is for the functions that are running."""
    global active
    if active is not None and active.worker is worker:
        active = None
    worker.begin_stop()
    # A handler would be waiting for itself.
    if wait and not _native.in_handler():
        worker.wait_stopped(0)
        running.discard(worker)


def _stop_at_exit() -> None:
    """No agent thread may be in Python once the interpreter is torn down, nor hold up the exit."""
    global active
    active = None

    def all_stopped() -> bool:
        return all([worker.wait_stopped(_EXIT_GRACE_SECONDS) for worker in list(running)])  # noqa: C419

    stopped = False
    try:
        stopped = all_stopped()
        if not stopped:
            _native.interrupt_handlers()
            stopped = all_stopped()
    finally:
        if not stopped:
            _native.lock_out_agent_threads()
            _leak_running()


def _leak_running() -> None:
    """Destroying a worker waits for its threads."""
    for worker in running:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(worker))
    running.clear()


def _forget_in_child() -> None:
    global active, init_lock
    active = None
    init_lock = threading.Lock()
    _leak_running()


atexit.register(_stop_at_exit)
os.register_at_fork(after_in_child=_forget_in_child)
