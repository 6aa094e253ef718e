"""Joining a group, waiting for it and leaving it."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed import FileStore

from .. import Error, InvalidArgument, TimedOut, _torch_compat
from . import _devices, _event_loop, _exceptions, _native, _operators, _pickling, _session, functions
from ._calls import patch_wait_all
from ._directory import Directory
from ._joining import WorkerSetup
from ._options import BackendOptions, BackendType, WorkerInfo
from ._rendezvous import Rendezvous, clear_fixed_group_key, open_store, rank_and_size
from ._rref import RRef, constructor_of
from ._session import Ranks, Session

_devices.install()
_event_loop.install()
_exceptions.install()
_operators.install()
_pickling.install()
_native.install_rref(RRef)
_native.install_serving(functions._follow, _operators.function_named, constructor_of)


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: BackendOptions | None = None,
) -> None:
    """Joins a group of workers, and returns once all of them can take calls.

    Args:
        name: This worker's name, unique in the group: 1 to 127 letters, digits, `-`, `_` and `:`.
        backend: Has no effect. It keeps the positions of PyTorch's arguments.
        rank: This worker's number. By default that of the default process group, or the one that torchrun,
            Open MPI or Slurm gives.
        world_size: The number of workers, with the same defaults. If you pass `rank` without it, the worker
            joins an open group, whose workers come and go at any time.
        rpc_backend_options: Where the workers meet, time-outs and configuration.
    """
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError("Argument backend must be a member of BackendType, that of tensorway.rpc; or omit it")
    options = BackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, BackendOptions):
        raise TypeError(
            "Argument rpc_backend_options must be an instance of RpcBackendOptions: use "
            f"tensorway.rpc.BackendOptions, not {type(options).__name__}"
        )
    setup = WorkerSetup.of(name, options)
    own_rank = None if rank == -1 else operator.index(rank)
    size = None if world_size in (None, -1) else operator.index(world_size or 0)

    lock = _session.init_lock
    if _session.active is not None or not lock.acquire(blocking=False):
        raise RuntimeError("RPC is already initialized. Call tensorway.rpc.shutdown before joining again.")
    try:
        patch_wait_all()
        _join(setup, own_rank, size)
    finally:
        lock.release()


def _join(setup: WorkerSetup, rank: int | None, size: int | None) -> None:
    method, init_timeout = setup.options.init_method, setup.options.init_timeout
    if method.startswith("worker+"):
        return _join_at(setup, method.removeprefix("worker+"), rank, size)
    all_defaults = rank is None and size is None and method == "env://"
    rank, size = rank_and_size(method, rank, size)
    own = WorkerInfo(setup.device_settings.name, rank)
    timeout = setup.options.rpc_timeout

    if size is None:
        directory = Directory(open_store(method, rank, None, init_timeout))
        with setup.joining_open(directory) as worker:
            # Before the start, because a handler may run at once and make calls of its own.
            _session.active = Session(worker, own, Ranks(worker, []), timeout, directory)
            worker.start_open(rank)
        return
    # No variable may hold the store, which has to go when the rendezvous closes.
    if all_defaults and dist.is_initialized():
        rendezvous = Rendezvous(_torch_compat.default_store(), rank, size, init_timeout)
    else:
        rendezvous = Rendezvous(open_store(method, rank, size, init_timeout), rank, size, init_timeout)
    in_file = rank == 0 and isinstance(rendezvous.store, FileStore)
    marked_file = rendezvous.store.path if in_file else None  # type: ignore[attr-defined]
    with setup.joining_fixed(rendezvous) as (worker, group):
        workers = [WorkerInfo(name, index) for index, (name, _) in enumerate(group)]
        _session.active = Session(worker, own, Ranks(worker, workers), timeout, marked_file=marked_file)
        worker.start(group)


def _join_at(setup: WorkerSetup, url: str, rank: int | None, size: int | None) -> None:
    if rank is None or not 0 <= rank < 2**32 or size is not None:
        raise InvalidArgument("init_method worker+URL joins an open group: give a rank, and no world_size")
    with setup.joining_at(url) as worker:
        own = WorkerInfo(setup.device_settings.name, rank)
        _session.active = Session(worker, own, Ranks(worker, []), setup.options.rpc_timeout)
        worker.start_open(rank)


@contextmanager
def _barrier(session: Session, leaving: bool) -> Iterator[None]:
    what = "a graceful shutdown" if leaving else "sync_rpc"
    if _native.in_handler():
        raise RuntimeError(
            f"{what} waits for all calls to end, so a called function or callback cannot use it"
        )
    thread = threading.get_ident()
    if thread in session.in_barrier:
        raise RuntimeError(f"a signal handler cannot use {what} while its thread waits at a barrier")
    try:
        session.in_barrier[thread] = leaving
        yield
    finally:
        session.in_barrier.pop(thread, None)


def sync_rpc(timeout: float = 0) -> None:
    """A barrier: returns once every worker has called it and all earlier calls have ended.

    Args:
        timeout: Seconds to wait before raising `TimedOut`, or 0 for no limit.
    """
    session = _session.current()
    with _barrier(session, leaving=False):
        session.worker.sync(timeout)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leaves the group. Afterwards `init_rpc` may join another.

    Args:
        graceful: Keeps serving calls until every worker has called `shutdown` and no call is left. In an open
            group it waits only for the calls from and to this worker. If False, pending calls fail with
            `Closed`, and it waits only for the functions that are running on this worker.
        timeout: Seconds to wait for the others before raising `TimedOut`, or 0 for no limit. The worker has
            left the group after that error, as it has after `PeerLost`, but not after Ctrl-C.
    """
    _leave(_session.current(), graceful, timeout)


def join_rpc() -> None:
    """A graceful `shutdown` that does nothing if this worker is in no group."""
    session = _session.active
    if session is not None:
        _leave(session, True, 0)


def _leave(session: Session, graceful: bool, timeout: float) -> None:
    # Before the barrier, since the others may start an open group right after it.
    file, session.marked_file = session.marked_file, None
    if file is not None and os.path.exists(file):
        clear_fixed_group_key(FileStore(file))
    if graceful:
        if session.in_barrier.get(threading.get_ident()):
            return  # A signal handler asks for the shutdown that it has interrupted.
        try:
            with _barrier(session, leaving=True):
                session.worker.join(timeout)
        except Error as error:
            _session.stop(session.worker, wait=not isinstance(error, TimedOut))
            raise
    _session.stop(session.worker)
