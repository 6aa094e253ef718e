"""The end that keeps a copy current."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from .._futures import Future, ThreadFuture
from . import _native
from ._binding import Model
from ._endpoint import Endpoint, checked_integer


def _wanted(version: int | None) -> int:
    return 0 if version is None else checked_integer("version", version, 0, 63)


class Subscriber(Endpoint[_native.Subscriber]):
    """Writes a trainer's weights into arrays of this process. It may start before or after the trainer.

    Args:
        url: The `url` of the trainer's publisher.
        tensors: Maps some or all of the trainer's names to the arrays, `DTensor`s or `Shard`s to write. They
            may be strided views, and may have another floating-point type than the trainer's. Or a
            `torch.nn.Module`, whose state dict is then taken anew for each update.
        in_place: Writes straight into the tensors, which saves the memory of a staging copy. An update that
            fails may then leave them partly written, and if so sets `version` to 0.
        **config: Any configuration key, such as `secret`.
    """

    def __init__(
        self, url: str, tensors: Mapping[str, Any] | Model, *, in_place: bool = False, **config: Any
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
        """The version that the tensors hold, or 0 before the first update."""
        version = self._native.version()
        return self._last_version if version is None else version

    def update(self, version: int | None = None, timeout: float | None = None) -> int:
        """Writes the newest version into the tensors, and returns its number.

        If it raises, no tensor has changed, unless the subscriber is `in_place`.

        Args:
            version: Waits for this version or a later one. By default it waits only if none exists yet.
            timeout: Seconds after which it raises `TimedOut`. None means no limit.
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
        """Fetches a version in the background, so that the next `update` is only a local copy.

        It returns a future of the version's number, and leaves the tensors alone. `version` is as for
        `update`.
        """
        wanted = _wanted(version)
        self._current_binding()
        return ThreadFuture(partial(self._native.prefetch, wanted))

    def close(self) -> None:
        """Frees its memory and connections. Calls that are waiting, and later ones, raise `Closed`."""
        self._last_version = self.version
        super().close()
