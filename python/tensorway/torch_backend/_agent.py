"""The agent that `torch.distributed.rpc` gets, from `init_rpc` to `shutdown`."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed import PrefixStore, Store
from torch.distributed.rpc import RpcBackendOptions, api

from .. import InvalidArgument, TimedOut, _torch_compat
from ..rpc import _native, _session
from ..rpc._directory import Directory
from ..rpc._joining import NamesAndUrls, WorkerSetup
from ..rpc._rendezvous import Rendezvous, clear_fixed_group_key, store_key
from . import _patches
from ._options import convert_options

_MAX_WORKERS = 2**15


class Agent(_native.BackendAgent):
    """Keeps the store, as TensorPipe's does: a process group on the same port may be about to share it."""

    def __init__(
        self, setup: WorkerSetup, worker: _native.Worker, rank: int, group: NamesAndUrls, store: Store
    ) -> None:
        fresh_ids = store.check([store_key("needs_fresh_ids")])
        super().__init__(
            worker, setup.device_settings.name, rank, group, setup.options.rpc_timeout, fresh_ids
        )
        self.is_static_group = bool(group)
        self.store = store
        self._worker = worker
        self._owns_fixed_group_key = self.is_static_group and rank == 0
        self._timed_out = False

    def join(self, shutdown: bool = False, timeout: float = 0) -> None:
        if _native.in_handler():
            raise RuntimeError(
                "a graceful shutdown waits for all calls to end, so a called function or callback cannot "
                "use it"
            )
        self._timed_out = False
        self._clear_fixed_group_key()
        try:
            super().join(shutdown, timeout)
        except TimedOut:
            self._timed_out = True
            raise

    def shutdown(self) -> None:
        """Waits for the functions that are running, unless the time for that has run out."""
        self._clear_fixed_group_key()
        super().shutdown()  # type: ignore[no-untyped-call]
        try:
            _session.stop(self._worker, wait=not self._timed_out)
        finally:
            _patches.restore()
            if self._worker in _session.running:
                # Destroying this would wait for them after all.
                _session.leak(self)

    def _clear_fixed_group_key(self) -> None:
        """Frees the store for an open group, which another worker may start as soon as it has left."""
        if self._owns_fixed_group_key:
            self._owns_fixed_group_key = False
            clear_fixed_group_key(self.store)


# The most recent agent. Torch holds only its C++ half, so this keeps the Python half alive.
_latest: Agent | None = None


def init_backend(
    store: Store, name: str, rank: int, world_size: int | None, rpc_backend_options: RpcBackendOptions
) -> Agent:
    setup = WorkerSetup.of(name, convert_options(rpc_backend_options))
    rank, size = operator.index(rank), operator.index(world_size or 0)
    if not 0 <= rank < (size or _MAX_WORKERS) <= _MAX_WORKERS:
        raise InvalidArgument(
            f"rank must be from 0 to world_size - 1, and torch takes at most {_MAX_WORKERS} workers: "
            f"got rank {rank} and world_size {world_size}"
        )
    # Torch's prefix counts this process's calls of init_rpc, so a new process would not find the others.
    if isinstance(store, PrefixStore):
        store = store.underlying_store
    if _latest is not None:
        # References and autograd contexts from an earlier group may live on here, and their ids contain ranks
        # that are now other processes'. So the whole group must number its own from a random start.
        store.set(store_key("needs_fresh_ids"), "")

    def start(worker: _native.Worker, group: NamesAndUrls) -> Agent:
        global _latest
        _latest = agent = Agent(setup, worker, rank, group, store)
        _patches.apply(agent)
        _torch_compat.start_as_current_agent(agent)
        return agent

    with _undone_on_error():
        if size:
            rendezvous = Rendezvous(store, rank, size, setup.options.init_timeout)
            with setup.joining_fixed(rendezvous) as (worker, group):
                return start(worker, group)
        with setup.joining_open(Directory(store)) as worker:
            return start(worker, [])


@contextmanager
def _undone_on_error() -> Iterator[None]:
    """Undoes a failed start, so that `init_rpc` can be tried again."""
    try:
        yield
    except BaseException:
        _patches.restore()
        if _torch_compat.is_current_agent(_latest):
            api.shutdown(graceful=False)
        raise


def _leak_in_child() -> None:
    """Destroying the agent or its store would stop threads that only the parent has."""
    _session.leak(_latest)


os.register_at_fork(after_in_child=_leak_in_child)
