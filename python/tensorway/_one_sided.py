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
    """Lets whoever has it, and the job's secret, reach an `Exposure`. It pickles to about 200 bytes."""

    # Not in logs, since it is a capability.
    _text: str = field(repr=False)
    _fingerprint: bytes = field(repr=False)
    # For each array that is the same memory as an earlier one: its index, and that of the first.
    _ties: tuple[tuple[int, int], ...] = field(default=(), repr=False)


class Piece(NamedTuple):
    """`size` bytes of an exposed array, and their place in a local one. Arrays are numbered in order."""

    remote: int
    remote_offset: int
    local: int
    local_offset: int
    size: int


class Notice(NamedTuple):
    """The text that a peer attached to a transfer, delivered once that is complete."""

    peer: str
    text: bytes


def _fingerprint(names: Names, views: Sequence[View]) -> bytes:
    return hashlib.blake2b(
        repr((names, [tuple(view.layout) for view in views])).encode(), digest_size=16
    ).digest()


class Exposure:
    """From `Context.expose`. It is revoked once nothing refers to it; `with` also waits for that."""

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
        """In the order of completion. After the last of one that is revoked, it raises `Closed`."""
        return self._notices.next()

    def revoke(self) -> Future[None]:
        """Refuses later transfers. Once it is done, no peer changes the arrays or gets later contents."""
        return NativeFuture(self._native.revoke())

    def __enter__(self) -> Exposure:
        return self

    def __exit__(self, *error: object) -> None:
        self.revoke().wait()


class Transfer:
    """A get or put that its owner has checked. After `PeerLost`, prepare it again."""

    def __init__(
        self, context: ContextOwner, native: _core.Transfer, streams: Streams, targets: list[_core.Buffer]
    ) -> None:
        self._context, self._native, self._streams, self._targets = context, native, streams, targets

    def post(self, notice: bytes = b"", timeout: float | None = None) -> Future[None]:
        """Moves the bytes. If `notice` is not empty, the owner gets it once they have landed.

        A failure leaves the target undefined. Posts are not in order with each other.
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
