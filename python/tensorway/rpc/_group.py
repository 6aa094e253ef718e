"""Joining a group, waiting for it and leaving it."""

from __future__ import annotations

import logging
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .. import Error, InvalidArgument, TimedOut
from . import _devices, _exceptions, _native, _operators, _pickling, _session
from ._devices import Wishes
from ._directory import Directory
from ._options import BackendOptions, MemberEvent, WorkerInfo, check_name, check_options, settings_as_text
from ._rendezvous import Meeting, Member, listen_url, open_store, rank_and_size, shared_secret
from ._session import Ranks, Session

_log = logging.getLogger("tensorway.rpc")

_devices.install()
_exceptions.install()
_operators.install()
_pickling.install()


def init_rpc(
    name: str,
    backend: None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: BackendOptions | None = None,
) -> None:
    """Joins a group of workers, and returns once all of them can take calls.

    Args:
        name: Unique in the group: 1 to 127 letters, digits, `-`, `_` and `:`.
        backend: Always None; it holds the place of PyTorch's argument.
        rank, world_size: By default those of the default process group, or of torchrun, Open MPI or Slurm.
            A rank without a size joins an open group, whose workers come and go at any time.
        rpc_backend_options: Where the workers meet, time-outs and configuration.
    """
    if backend is not None:
        raise TypeError(
            "Argument backend must be a member of BackendType, and tensorway.rpc has none: omit it"
        )
    options = BackendOptions() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, BackendOptions):
        raise TypeError(
            "Argument rpc_backend_options must be an instance of RpcBackendOptions: use "
            f"tensorway.rpc.BackendOptions, not {type(options).__name__}"
        )
    check_name(name)
    check_options(options)
    wishes = Wishes.of(name, options.devices or [], options.device_maps or {})
    config = _native.Config(options.config_file, settings_as_text(options))
    own_rank = None if rank == -1 else operator.index(rank)
    size = None if world_size in (None, -1) else operator.index(world_size or 0)

    lock = _session.init_lock
    if _session.active is not None or not lock.acquire(blocking=False):
        raise RuntimeError("RPC is already initialized. Call tensorway.rpc.shutdown before joining again.")
    try:
        _join(wishes, own_rank, size, config, options)
    finally:
        lock.release()


def _join(
    wishes: Wishes, rank: int | None, size: int | None, config: _native.Config, options: BackendOptions
) -> None:
    by_name_alone = rank is None and size is None and options.init_method == "env://"
    rank, size = rank_and_size(options.init_method, rank, size)
    patience = options.init_timeout
    if size is None:
        directory = Directory(open_store(options.init_method, rank, None, patience))
        return _join_open(wishes, rank, directory, config, options)
    # No variable may hold the store, which has to go when the meeting closes.
    if by_name_alone and dist.is_initialized():
        meeting = Meeting(dist.distributed_c10d._get_default_store(), rank, size, patience)
    else:
        meeting = Meeting(open_store(options.init_method, rank, size, patience), rank, size, patience)
    return _join_fixed(wishes, meeting, config, options)


def _make_worker(
    name: str,
    store: Store,
    config: _native.Config,
    options: BackendOptions,
    devices: list[torch.device],
    maps: dict[str, list[tuple[torch.device, torch.device]]],
) -> _native.Worker:
    config.secret = config.secret or shared_secret(store)
    url = "" if config.interface else listen_url(store, config)
    worker = _native.Worker(name, config, url, options.num_worker_threads, devices, maps)
    _session.running.add(worker)
    if options.on_member_change is not None:
        worker.on_member_change(partial(_report, options.on_member_change))
    return worker


def _report(
    callback: Callable[[MemberEvent], object],
    name: str,
    rank: int,
    change: Any,
    incarnation: int,
    epoch: int,
    reason: bytes,
) -> None:
    try:
        text = reason.decode(errors="backslashreplace")
        callback(MemberEvent(WorkerInfo(name, rank), change, incarnation, epoch, text))
    except BaseException:
        _log.exception("on_member_change failed")


def _join_fixed(wishes: Wishes, meeting: Meeting, config: _native.Config, options: BackendOptions) -> None:
    name, worker = wishes.name, None
    try:
        try:
            has_own_secret = bool(config.secret)
            try:
                devices, maps, problem = wishes.own_devices(meeting.share(wishes)), wishes.own_maps(), ""
            except InvalidArgument as error:
                # The exchange raises it on every worker, since the mistake may well be another's.
                devices, maps, problem = [], {}, str(error)
            worker = _make_worker(name, meeting.store, config, options, devices, maps)
            members = meeting.exchange(Member(name, meeting.rank, worker.url(), has_own_secret, problem))
        except BaseException:
            meeting.abandon()
            raise
        finally:
            meeting.close()
        workers = [WorkerInfo(member.name, member.rank) for member in members]
        # Before the start, because a handler may run at once and make calls of its own.
        _session.active = Session(worker, workers[meeting.rank], Ranks(worker, workers), options.rpc_timeout)
        worker.start([(member.name, member.url) for member in members])
        # Past this barrier every worker has let go of the store, so its port or file can be used again.
        worker.sync(options.init_timeout)
    except BaseException:
        if worker is not None:
            _session.stop(worker)
        raise


def _join_open(
    wishes: Wishes, rank: int, directory: Directory, config: _native.Config, options: BackendOptions
) -> None:
    worker = None
    try:
        devices, maps = wishes.own_devices([]), wishes.own_maps()
        worker = _make_worker(wishes.name, directory.store, config, options, devices, maps)
        own = WorkerInfo(wishes.name, rank)
        _session.active = Session(worker, own, Ranks(worker, []), options.rpc_timeout, directory)
        worker.start_open(rank)
        directory.enter(worker, options.init_timeout)
    except BaseException:
        directory.close()
        if worker is not None:
            _session.stop(worker)
        raise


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
    """Returns once every worker has reached this barrier and all earlier calls have ended.

    Args:
        timeout: Seconds to wait before raising `TimedOut`; 0 for no limit.
    """
    session = _session.current()
    with _barrier(session, leaving=False):
        session.worker.sync(timeout)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leaves the group. Afterwards `init_rpc` may join another.

    Args:
        graceful: Serve calls until every worker has got here and no call is left. Otherwise pending calls
            fail with `Closed`, and only the functions that are running here are waited for. A worker of
            an open group waits for nobody to get here, only for its calls and those that it has been sent.
        timeout: Seconds to wait for the others before raising `TimedOut`; 0 for no limit. The worker has
            shut down after that error, as after `PeerLost`, but not after Ctrl-C.
    """
    _leave(_session.current(), graceful, timeout)


def join_rpc() -> None:
    """A graceful `shutdown` that does nothing if this worker is in no group."""
    session = _session.active
    if session is not None:
        _leave(session, True, 0)


def _leave(session: Session, graceful: bool, timeout: float) -> None:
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
