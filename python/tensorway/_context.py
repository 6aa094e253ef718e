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
    """Owns the threads and connections that pipes, gets and puts use. Make one for each process.

    It works in `with`. An RPC worker has one already: see `tensorway.rpc.get_context`.

    Args:
        config_file: A TOML file to read in place of the one that `TENSORWAY_CONFIG` names.
        **settings: Any configuration key, such as `secret`. These win over the environment and the file.
    """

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
        """Starts accepting pipes.

        Args:
            url: An address of this host, such as "tcp://node3:9000". The default is a free port on the
                configured `interface`, or else on loopback.
        """
        return Listener(self, self._native.listen(url))

    def connect(self, url: str) -> Pipe:
        """Opens a pipe to the listener at `url`, and returns without waiting for the connection.

        If the listener cannot be reached, the pipe's operations fail with `PeerLost`.
        """
        return Pipe(self, self._native.connect(url))

    def expose(self, arrays: Any, writable: bool = False) -> Exposure:
        """Lets peers read arrays of this process directly. Give them the `handle` of the result.

        Args:
            arrays: A contiguous array, or nested lists and mappings of them.
            writable: Lets peers write them too.
        """
        return Exposure(self, arrays, writable)

    def prepare_get(
        self, handle: Handle, arrays: Any, pieces: Iterable[Sequence[int]] | None = None
    ) -> Future[Transfer]:
        """Prepares a read of a peer's exposed arrays. Nothing moves until `Transfer.post`.

        Args:
            handle: The peer's `Exposure.handle`.
            arrays: The local arrays to write into.
            pieces: The `Piece`s to copy. By default everything is copied, and `arrays` must have the names,
                order, shapes and types of the exposed arrays.
        """
        return prepare(self, handle, False, arrays, pieces)

    def prepare_put(
        self, handle: Handle, arrays: Any, pieces: Iterable[Sequence[int]] | None = None
    ) -> Future[Transfer]:
        """Prepares a write of `arrays` into a peer's writable exposure. Otherwise like `prepare_get`."""
        return prepare(self, handle, True, arrays, pieces)

    def metrics(self) -> dict[str, dict[str, Any]]:
        """Returns traffic counters, queue depths and latencies for each peer."""
        return self._native.metrics()

    def prometheus(self) -> str:
        """Returns the metrics in Prometheus's text format."""
        return self._native.prometheus()

    def empty_cache(self) -> None:
        """Frees the memory that is cached for later receives. It waits for the GPUs that hold any."""
        self._native.empty_cache()

    def close(self) -> None:
        """Closes all listeners and pipes, and revokes all exposures.

        The context of an RPC worker is closed by `rpc.shutdown`, not by this method.
        """
        self._native.close()

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
