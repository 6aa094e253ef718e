"""Where the members of a process group meet."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ... import NotReady
from .state import this_worker

# Seconds between two checks of whether a blocked call should give up.
CHECK_SECONDS = 0.05

_stored: dict[tuple[Hashable, str], bytes] = {}
_store_changed = threading.Condition()


def _put(key: Hashable, name: str, value: bytes) -> None:
    with _store_changed:
        _stored[key, name] = value
        _store_changed.notify_all()


def _get(key: Hashable, name: str, waits: bool) -> bytes | None:
    with _store_changed:
        _store_changed.wait_for(lambda: not waits or (key, name) in _stored)
        return _stored.get((key, name))


class GroupStore(dist.Store):
    """A c10d store whose data is on rank `owner`. It goes through the agent, so it opens no port."""

    def __init__(self, key: Hashable, owner: int, check: Callable[[], None]) -> None:
        """`check` raises to end a wait."""
        super().__init__()
        self._key, self._owner, self._check = key, owner, check

    def _call_owner(self, function: Callable[..., Any], *args: object) -> Any:
        answer: Any = this_worker().agent.call_async(self._owner, function, (self._key, *args), None, 0)
        while True:
            with suppress(NotReady):
                return answer.wait(CHECK_SECONDS)
            self._check()

    def set(self, name: str, value: bytes) -> None:  # type: ignore[override]
        self._call_owner(_put, name, bytes(value))

    def get(self, name: str) -> Any:
        return self._call_owner(_get, name, True)

    def wait(self, names: Iterable[str], timeout: object = None) -> None:
        for name in names:
            self.get(name)

    def check(self, names: Iterable[str]) -> bool:
        return all(self._call_owner(_get, name, False) is not None for name in names)

    def clone(self) -> GroupStore:
        return self
