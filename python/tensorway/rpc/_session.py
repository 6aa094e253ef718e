"""The group that this process is in, and what becomes of it on exit and fork."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from .. import Error, InvalidArgument
from .._context import close_all_at_exit
from . import _event_loop, _exit_cause, _main_module, _native, _profiling
from ._directory import Directory
from ._options import WorkerInfo

_EXIT_GRACE_SECONDS = 1.0


class Ranks(dict[object, int]):
    """Each worker's rank, by name, by rank and by `WorkerInfo`. Only a fixed group's can be stored."""

    def __init__(self, worker: _native.Worker, fixed: list[WorkerInfo]) -> None:
        super().__init__((key, info.id) for info in fixed for key in (info.name, info.id, info))
        self._worker = worker

    def __missing__(self, to: object) -> int:
        if not isinstance(to, str | int | WorkerInfo):
            raise InvalidArgument(f"a worker is given by name, rank or WorkerInfo, not by {to!r}")
        with suppress(InvalidArgument, TypeError):
            _, rank, _ = self._worker.member(to.name if isinstance(to, WorkerInfo) else to)
            if not isinstance(to, WorkerInfo) or to.id == rank:
                return rank
        names = [name for name, _, _ in self._worker.members()]
        shown = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise InvalidArgument(f"could not find destination {to!r}: the workers are {shown}")


@dataclass(eq=False)
class Session:
    worker: _native.Worker
    own: WorkerInfo
    ranks: Ranks
    timeout: float
    # Of an open group, whose store must last: this process may be its host.
    directory: Directory | None = None
    # On rank 0 of a fixed group: the store's file, which bears the group's mark if it still exists.
    marked_file: str | None = None
    # The threads that are in a barrier, and whether it is that of a shutdown.
    in_barrier: dict[int, bool] = field(default_factory=dict)

    @cached_property
    def autograd(self) -> _native.Autograd:
        return self.worker.autograd()


active: Session | None = None
init_lock = threading.Lock()

# Workers that may still have threads.
running: set[_native.Worker] = set()


def current() -> Session:
    session = active
    if session is None:
        raise RuntimeError("RPC has not been initialized. Call tensorway.rpc.init_rpc first.")
    return session


def add(worker: _native.Worker) -> None:
    """Registers a worker that is about to join a group."""
    _main_module.note_definitions()
    _profiling.patch_profiler()
    _exit_cause.watch_child(lambda error: _announce_failure(error, list(running)))
    running.add(worker)


def _announce_failure(error: BaseException | None, workers: list[_native.Worker]) -> None:
    """Tells the peers of these workers which exception ends this process, for their `PeerLost` errors."""
    if (cause := _exit_cause.describe(error)) is None:
        return
    for worker in workers:
        # One that has not started, or has stopped, has no peers.
        with suppress(Error):
            worker.announce_failure(cause.encode(errors="backslashreplace"), _EXIT_GRACE_SECONDS)


def stop(worker: _native.Worker, wait: bool = True) -> None:
    """Shuts the worker down without its peers. `wait` is for the functions that are running."""
    global active
    session = active
    if session is not None and session.worker is worker:
        active = None
        if session.directory is not None:
            session.directory.close()
    _announce_failure(sys.exc_info()[1], [worker])
    worker.begin_stop()
    # A handler would be waiting for itself.
    if wait and not _native.in_handler():
        worker.wait_stopped(0)
        _event_loop.stop(worker.url(), None)
        running.discard(worker)
        # No other worker holds a value now, so what is left of cycles lies here.
        worker.collect_cycles(0)
    else:
        _event_loop.stop(worker.url(), 0)


def _stop_at_exit() -> None:
    """No agent thread may be in Python once the interpreter is torn down, nor hold up the exit."""
    global active
    active = None

    def has_stopped(worker: _native.Worker) -> bool:
        handlers_ended = worker.wait_stopped(_EXIT_GRACE_SECONDS)
        return _event_loop.stop(worker.url(), _EXIT_GRACE_SECONDS) and handlers_ended

    def all_stopped() -> bool:
        return all([has_stopped(worker) for worker in list(running)])  # noqa: C419

    stopped = False
    try:
        _announce_failure(_exit_cause.uncaught(), list(running))
        stopped = all_stopped()
        if not stopped:
            # What follows affects the callbacks of every context, so the others get their turn first.
            close_all_at_exit()
            _native.interrupt_handlers()
            stopped = all_stopped()
    finally:
        if not stopped:
            _native.lock_out_agent_threads()
            _leak_running()


def leak(thing: object) -> None:
    """Keeps an object from ever being destroyed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _leak_running() -> None:
    """Leaks the running workers, since destroying one waits for its threads."""
    for worker in running:
        leak(worker)
    running.clear()


def _forget_in_child() -> None:
    global active, init_lock
    if active is not None:
        # Destroying a store would stop threads that only the parent has.
        leak(active)
    active = None
    init_lock = threading.Lock()
    leak(_event_loop.take_inherited_loops())
    _leak_running()


atexit.register(_stop_at_exit)
os.register_at_fork(after_in_child=_forget_in_child)
