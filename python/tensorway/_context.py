"""The threads and backends that pipes and exposures share."""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from . import _core
from ._futures import Future
from ._one_sided import Exposure, Handle, Transfer, prepare
from ._pipes import Listener, Pipe
from ._settings import Setting, as_text


def _close(native: _core.Context, process: int) -> None:
    if os.getpid() == process:
        native.close()


_unclosed: weakref.WeakKeyDictionary[Context, int] = weakref.WeakKeyDictionary()


@atexit.register
def close_all_at_exit() -> None:
    """So that none of their threads is in Python once the interpreter is torn down."""
    while _unclosed:
        context, process = _unclosed.popitem()
        if os.getpid() == process:
            context._native.close_at_exit()


class Context:
    """Takes any configuration key. A worker of `tensorway.rpc` has one already: `rpc.get_context()`."""

    def __init__(self, config_file: str | os.PathLike[str] | None = None, **settings: Setting) -> None:
        self._native = _core.Context(config_file, as_text(settings))
        _unclosed[self] = os.getpid()
        weakref.finalize(self, _close, self._native, os.getpid()).atexit = False

    @classmethod
    def _of_worker(cls, capsule: object) -> Context:
        """Wraps the context of an RPC worker, which stays that worker's to close."""
        context = cls.__new__(cls)
        context._native = _core.Context(capsule)
        return context

    def listen(self, url: str = "") -> Listener:
        """As in "tcp://node3:9000". By default a free port of the configured interface, or of loopback."""
        return Listener(self, self._native.listen(url))

    def connect(self, url: str) -> Pipe:
        """Returns at once. A peer that cannot be reached fails the pipe's operations with `PeerLost`."""
        return Pipe(self, self._native.connect(url))

    def expose(self, arrays: Any, writable: bool = False) -> Exposure:
        """Lets peers get, and if `writable` put, an array, or nested lists and mappings of them."""
        return Exposure(self, arrays, writable)

    def prepare_get(
        self, handle: Handle, arrays: Any, pieces: Iterable[Sequence[int]] | None = None
    ) -> Future[Transfer]:
        """For reading `Piece`s of an exposure into `arrays`. By default all, which they must match."""
        return prepare(self, handle, False, arrays, pieces)

    def prepare_put(
        self, handle: Handle, arrays: Any, pieces: Iterable[Sequence[int]] | None = None
    ) -> Future[Transfer]:
        """The same for writing."""
        return prepare(self, handle, True, arrays, pieces)

    def metrics(self) -> dict[str, dict[str, Any]]:
        """By peer; see docs/metrics.md."""
        return self._native.metrics()

    def prometheus(self) -> str:
        """The same in Prometheus's text format."""
        return self._native.prometheus()

    def empty_cache(self) -> None:
        """Gives back the memory that is kept for later arrays. It waits for the GPUs that have any."""
        self._native.empty_cache()

    def close(self) -> None:
        """Closes its listeners and pipes, and revokes its exposures. A worker's closes only with that."""
        self._native.close()

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
