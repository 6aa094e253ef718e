"""The end that keeps a copy current."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from .._futures import Future, ThreadFuture
from . import _native
from ._endpoint import Endpoint, checked_integer


def _wanted(version: int | None) -> int:
    return 0 if version is None else checked_integer("version", version, 0, 63)


class Subscriber(Endpoint[_native.Subscriber]):
    """Writes a trainer's versions into arrays of this process. It may start before or after the trainer.

    Args:
        url: That of the trainer's rank 0.
        tensors: Maps any of the trainer's names to arrays, `DTensor`s or `Shard`s, which may be strided views
            and of another floating-point type.
        in_place: Saves the staging memory. An update that fails may then have written some of the tensors,
            and if so sets `version` to 0.
        config: Any configuration key, such as `secret`.
    """

    def __init__(
        self, url: str, tensors: Mapping[str, Any], *, in_place: bool = False, **config: Any
    ) -> None:
        super().__init__(
            tensors,
            True,
            config,
            lambda context, targets: _native.Subscriber(context, targets, url, bool(in_place)),
        )
        self._last_version = 0

    @property
    def version(self) -> int:
        """The version that the tensors have, or 0."""
        version = self._native.version()
        return self._last_version if version is None else version

    def update(self, version: int | None = None, timeout: float | None = None) -> int:
        """Writes all of the newest version and returns its number, or raises and writes nothing.

        Args:
            version: Waits for this one or a later one. By default it waits only if there is none yet.
            timeout: In seconds, after which it raises `TimedOut`.
        """
        wanted = _wanted(version)
        began, binding = time.monotonic(), self._current_binding()
        # A second time if another thread has replaced an array during the wait.
        for _ in range(2):
            binding.follow_current_streams()
            left = None if timeout is None else timeout - (time.monotonic() - began)
            self._last_version = written = self._native.update(wanted, left)
            if binding is (binding := self._current_binding()):
                break
        if warning := self._native.take_warning():
            logging.getLogger("tensorway").warning("%s", warning)
        return written

    def prefetch(self, version: int | None = None) -> Future[int]:
        """Fetches in the background what `update` would, so that only a local copy is left for that.

        The future gives the version. The tensors are not touched.
        """
        wanted = _wanted(version)
        self._current_binding()
        return ThreadFuture(partial(self._native.prefetch, wanted))

    def close(self) -> None:
        """Frees its memory and connections. Calls that are waiting, and later ones, raise `Closed`."""
        self._last_version = self.version
        super().close()
