"""Arrays that peers read and write while their owner does something else."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from . import _core
from ._arrays import views_of
from ._context_owner import ContextOwner
from ._errors import InvalidArgument
from ._future_queue import FutureQueue
from ._futures import Future, NativeFuture
from ._nesting import Names, array_label, flatten
from ._overlap import find_ties, repeated_targets
from ._streams import Streams
from ._view import View


@dataclass(frozen=True)
class Handle:
    """Identifies an `Exposure`. Pickle it (about 200 bytes) and send it to a peer by any means.

    Whoever has both the handle and the job's secret can reach the exposed arrays.
    """

    # Not in logs, since it is a capability.
    _text: str = field(repr=False)
    _fingerprint: bytes = field(repr=False)
    # For each array that is the same memory as an earlier one: its index, and that of the first.
    _ties: tuple[tuple[int, int], ...] = field(default=(), repr=False)


class Piece(NamedTuple):
    """One byte range of a get or put. Nested arrays are numbered in the order in which they appear.

    Attributes:
        remote: The index of the exposed array.
        remote_offset: Where the range starts in that array, in bytes.
        local: The index of the local array.
        local_offset: Where the range starts in that array, in bytes.
        size: The length of the range, in bytes.
    """

    remote: int
    remote_offset: int
    local: int
    local_offset: int
    size: int


class Notice(NamedTuple):
    """Tells the owner of an exposure that a peer's transfer has finished.

    Attributes:
        peer: The peer that posted the transfer.
        text: The `notice` that it passed to `Transfer.post`.
    """

    peer: str
    text: bytes


def _fingerprint(names: Names, views: Sequence[View]) -> bytes:
    return hashlib.blake2b(
        repr((names, [tuple(view.layout) for view in views])).encode(), digest_size=16
    ).digest()


class Exposure:
    """Arrays that peers may read or write. `Context.expose` makes one.

    Keep a reference to it: it is revoked when it is garbage-collected, or at the end of a `with` block.

    Attributes:
        handle (Handle): What a peer passes to `prepare_get` or `prepare_put`.
    """

    def __init__(self, context: ContextOwner, arrays: Any, writable: bool) -> None:
        _, names, listed = flatten(arrays)
        streams = Streams(context._native)
        views = views_of(streams, names, listed, writes=writable)
        if writable:
            spans = [view.buffer.span for view in views]
            repeated_targets(spans, spans, partial(array_label, names))
        self._context = context
        self._native = context._native.expose([view.buffer for view in views], writable)
        self._notices = FutureQueue(self._native.next_notice, lambda notice: Notice(*notice.fields()))
        self.handle = Handle(
            self._native.handle(), _fingerprint(names, views), tuple(find_ties(views).items())
        )

    def next_notice(self) -> Future[Notice]:
        """Returns a future of the next `Notice`, in the order in which transfers finished.

        Once the exposure is revoked and every notice has been read, the future raises `Closed`.
        """
        return self._notices.next()

    def revoke(self) -> Future[None]:
        """Refuses new transfers. Once the future is done, no peer can change or read the arrays."""
        return NativeFuture(self._native.revoke())

    def __enter__(self) -> Exposure:
        return self

    def __exit__(self, *error: object) -> None:
        self.revoke().wait()


class Transfer:
    """A prepared get or put, which can be posted any number of times. After `PeerLost`, prepare it again."""

    def __init__(
        self, context: ContextOwner, native: _core.Transfer, streams: Streams, targets: list[_core.Buffer]
    ) -> None:
        self._context, self._native, self._streams, self._targets = context, native, streams, targets

    def post(self, notice: bytes = b"", timeout: float | None = None) -> Future[None]:
        """Starts the copy, and returns a future that is done when all bytes have arrived.

        If it fails, the target's contents are undefined. Several posts may finish in any order.

        Args:
            notice: Up to 4 KiB that the owner gets from `Exposure.next_notice` after the copy, unless empty.
            timeout: Seconds after which the copy is stopped and fails with `TimedOut`. None means no limit.
        """
        for wait in self._streams.waits.values():
            wait()
        return NativeFuture(*self._native.post(notice, timeout, self._targets), keeps=self)


def _repeated_pieces(
    handle: Handle,
    put: bool,
    views: Sequence[View],
    ranges: Sequence[tuple[int, ...]],
    describe: Callable[[int], str],
) -> list[int]:
    """The indices of pieces that repeat an earlier one. Raises `InvalidArgument` if other targets overlap."""
    first_of_tied, spans = dict(handle._ties), [view.buffer.span for view in views]
    remote_spans = [
        (first_of_tied.get(remote, remote), offset, size) for remote, offset, _, _, size in ranges
    ]
    local_spans = [(spans[local][0], spans[local][1] + offset, size) for _, _, local, offset, size in ranges]
    return repeated_targets(*((remote_spans, local_spans) if put else (local_spans, remote_spans)), describe)


def prepare(
    context: ContextOwner, handle: Handle, put: bool, arrays: Any, pieces: Iterable[Sequence[int]] | None
) -> Future[Transfer]:
    if not isinstance(handle, Handle):
        raise TypeError(f"expected the handle of an Exposure, not {type(handle).__name__}")
    _, names, listed = flatten(arrays)
    streams = Streams(context._native, outlive_call=True)
    views = views_of(streams, names, listed, writes=not put)
    whole = pieces is None
    describe = partial(array_label, names) if whole else "piece {}".format
    if pieces is None:
        if _fingerprint(names, views) != handle._fingerprint:
            raise InvalidArgument(
                "the arrays differ from the exposed ones in their names, order, shapes or types"
            )
        pieces = [(index, 0, index, 0, view.buffer.size) for index, view in enumerate(views)]
    ranges = [tuple(map(operator.index, piece)) for piece in pieces]
    for index, numbers in enumerate(ranges):
        if len(numbers) != len(Piece._fields) or min(numbers) < 0 or max(numbers) >= 2**63:
            raise InvalidArgument(f"piece {index} must be five sizes, as in {Piece._fields}: got {numbers}")
        _, _, local, offset, size = numbers
        if local >= len(views) or offset + size > views[local].buffer.size:
            raise InvalidArgument(f"piece {index} is out of the bounds of the local arrays")
    targets = [] if put else [views[local].buffer for local in {numbers[2] for numbers in ranges}]
    overlap = None
    try:
        for index in _repeated_pieces(handle, put, views, ranges, describe):
            # Emptied and not removed, since the owner's errors name pieces by index.
            ranges[index] = (*ranges[index][:4], 0)
    except InvalidArgument as error:
        if whole:
            raise
        # Miscounted offsets often overlap too, and the owner's check of the bounds says more about those.
        overlap = str(error)

    def finish(native: _core.Transfer) -> Transfer:
        if overlap is not None:
            raise InvalidArgument(overlap)
        return Transfer(context, native, streams, targets)

    signal = context._native.prepare(handle._text, put, [view.buffer for view in views], ranges, None)
    return NativeFuture(signal, finish=finish)
