"""Orders a transfer after the work that produces or still uses its arrays on a GPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from . import _core
from ._errors import InvalidArgument


def gpu_of(device: str) -> int | None:
    if (match := re.fullmatch(r"cpu|cuda:(\d{1,2})", str(device))) is None:
        raise InvalidArgument(f'a device is "cpu" or like "cuda:0": got {device!r}')
    return None if match[1] is None else int(match[1])


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def export(array: Any, stream: int | None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # What the standard prescribes for a producer from before version 1.
        return array.__dlpack__(stream=stream)


class Streams:
    """The streams of one operation, at most one for each GPU. Keep this for as long as they are used.

    Args:
        context: None to refuse arrays on a GPU.
        outlive_call: Whether they are used after the call returns, when a framework's own stream may have
            other work or be gone.
        leases: Streams by GPU, to share with other operations that complete in order. Sharing matters: a
            stream that waits for a blocked producer also blocks one of the GPU's few hardware queues.

    Attributes:
        waits: Functions that make the streams wait again, for the work that their producers have by then.
    """

    def __init__(
        self,
        context: _core.Context | None,
        outlive_call: bool = False,
        leases: dict[int, _core.StreamLease] | None = None,
    ) -> None:
        self._context, self._outlive_call = context, outlive_call
        self._leases = {} if leases is None else leases
        self.waits: dict[Hashable, Callable[[], object]] = {}

    def _checked_context(self) -> _core.Context:
        if self._context is None:
            raise BufferError("it is on a GPU")
        return self._context

    def _lease(self, gpu: int) -> _core.StreamLease:
        if gpu not in self._leases:
            self._leases.setdefault(gpu, _core.StreamLease(self._checked_context(), gpu))
        return self._leases[gpu]

    def after_current(self, gpu: int, current: Callable[[], int]) -> int:
        """The handle of a stream that is ordered after the work of the stream `current()`."""
        self._checked_context()
        if not self._outlive_call:
            return current()
        lease = self._lease(gpu)
        if ("current", gpu) not in self.waits:
            lease.wait_for(current())
            self.waits["current", gpu] = lambda: lease.wait_for(current())
        return lease.handle

    def after_export(self, gpu: int, array: Any) -> tuple[Any, int]:
        """Exports a DLPack capsule. Also returns a stream that is ordered after the work that fills it."""
        stream = self._lease(gpu).handle
        # Producers export from the thread's current device only.
        export_again = partial(_core.with_gpu, self._checked_context(), gpu, partial(export, array, stream))
        self.waits[id(array)] = export_again
        return export_again(), stream
