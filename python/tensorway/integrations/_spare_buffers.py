"""Keeps freed buffers across the pauses between a job's steps, which outlast a context's own cache."""

from __future__ import annotations

import threading
import time
import weakref

from .. import _core


class SpareBuffers:
    """Holds at most `capacity` bytes, each buffer for `seconds` to twice that. Make one for a process.

    It has no lock, since the garbage collector may give a buffer back on any thread at any time. Whoever
    pops a buffer from `_spare` owns it.
    """

    def __init__(self, context: _core.Context, capacity: int, seconds: float) -> None:
        self._context, self._capacity, self._seconds = context, capacity, seconds
        # By `id`, oldest first: each buffer, and when it was given back.
        self._spare: dict[int, tuple[_core.Buffer, float]] = {}
        threading.Thread(target=self._expire, name="tensorway-spare-buffers", daemon=True).start()

    def take(self, size: int) -> memoryview:
        """Uninitialized host memory, which comes back here once nothing refers to the result."""
        for key, (buffer, _) in reversed(self._spare.copy().items()):
            if buffer.size == size and self._spare.pop(key, None) is not None:
                break
        else:
            buffer = self._context.allocate(size, None)
        memory = memoryview(buffer)
        weakref.finalize(memory, self._give_back, buffer).atexit = False
        return memory

    def _give_back(self, buffer: _core.Buffer) -> None:
        self._spare[id(buffer)] = buffer, time.monotonic()
        self._trim()

    def _trim(self) -> None:
        oldest, total = time.monotonic() - self._seconds, 0
        for key, (buffer, since) in reversed(self._spare.copy().items()):
            total += buffer.size
            if total > self._capacity or since < oldest:
                self._spare.pop(key, None)

    def _expire(self) -> None:
        while True:
            time.sleep(self._seconds)
            self._trim()
