"""The process groups that a spawned object's own code uses, through `torch.distributed`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import PrefixStore

from ... import PeerLost
from ..._torch_compat import (
    destroy_process_group,
    process_group_names,
    redirect_default_group,
    register_process_group,
)
from .collectives import connect, run_abandonable
from .state import WorkerMesh, this_worker
from .store import GroupStore

# Torch names a group by a count that all its members must share, so each object counts in a range of its own.
_NAMES_PER_OBJECT = 1 << 20
_UNUSED_TAG = 2**31 - 1


class _Active(threading.local):
    groups: ObjectGroups | None = None


_active = _Active()
# The groups of the calls that are running. Torch's own threads, such as autograd's on a GPU, use the latest.
_running: list[ObjectGroups] = []


def _current() -> ObjectGroups | None:
    groups = _active.groups or next(reversed(_running), None)
    return groups if groups is not None and groups.default is not None else None


class ObjectGroups:
    """The object's stream makes and closes them. Any thread may abort them."""

    def __init__(self, number: int, mesh: WorkerMesh) -> None:
        self.mesh, self.default, self.next_name = mesh, None, number * _NAMES_PER_OBJECT
        self._number = number
        self._by_ranks: dict[tuple[int, ...], Any] = {}
        self._stores: list[GroupStore] = []
        self._abort_reason: str | None = None

    @contextmanager
    def as_default(self) -> Iterator[None]:
        _active.groups = self
        _running.append(self)
        try:
            yield
        finally:
            _running.remove(self)
            _active.groups = None

    def get(self, ranks: tuple[int, ...]) -> Any:
        """The group of these ranks. The first call also connects the default group, of all ranks."""
        if not set(ranks) <= set(self.mesh.processes):
            raise ValueError("a process group can have only ranks on which the object was spawned")
        self._check()
        if self.default is None:
            redirect_default_group(_current)
            self.default = self._connected(tuple(self.mesh.processes))
        return self._connected(ranks)

    def _check(self) -> None:
        if self._abort_reason is not None:
            raise PeerLost(self._abort_reason)
        if lost := this_worker().lost.intersection(self.mesh.processes):
            raise PeerLost(f"peer lost: rank {min(lost)} of the spawned object")

    def _connected(self, ranks: tuple[int, ...]) -> Any:
        if ranks in self._by_ranks:
            return self._by_ranks[ranks]
        store = GroupStore(("object", self._number, ranks), ranks[0], self._check)
        # Torch keeps only the store's C++ object alive, not its Python methods.
        self._stores.append(store)
        kinds = {"cpu": "gloo"} | ({"cuda": "nccl"} if torch.cuda.is_available() else {})
        # Not by `new_group`, which cannot be told the address that the other ranks can reach.
        backends = {
            device: (
                kind,
                run_abandonable(self._check, connect, PrefixStore(device, store), ranks, device),
            )
            for device, kind in kinds.items()
        }
        global_ranks = [self.mesh.processes.index(rank) for rank in ranks]
        group = register_process_group(
            str(self.next_name), store, ranks.index(this_worker().rank), global_ranks, backends
        )
        self.next_name += 1
        self._by_ranks[ranks] = group
        self._check()
        return group

    def _all(self) -> list[Any]:
        """All the object's groups, including those that its code has made with `new_group`."""
        names = process_group_names().items()
        return [
            group
            for group, name in names
            if name.isdigit() and int(name) // _NAMES_PER_OBJECT == self._number
        ]

    def abort(self, reason: str) -> None:
        """Fails the collectives that wait, and all later ones."""
        self._abort_reason = reason
        for group in self._all():
            group.abort()
            # Gloo has no abort, but a receive that times out closes all its connections.
            for peer in set(range(group.size())) - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        for group in self._all():
            destroy_process_group(group)
        # The stores refer back to this, and the connections should not wait for a garbage collection.
        self._by_ranks.clear()
        self.default = None
