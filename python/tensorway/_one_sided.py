"""Arrays that peers read and write while their owner does something else."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._arrays import Names, View, unfold, views_of
from ._errors import InvalidArgument
from ._futures import Future, Line

if TYPE_CHECKING:
    from ._context import Context


@dataclass(frozen=True)
class Handle:
    """Lets whoever has it, and the job's secret, reach an `Exposure`. It pickles to about 200 bytes."""

    # Not in logs, since it is a capability.
    _text: str = field(repr=False)
    _fingerprint: bytes = field(repr=False)


class Piece(NamedTuple):
    """`size` bytes of an exposed array, and their place in a local one. Arrays are numbered in order."""

    remote: int
    remote_offset: int
    local: int
    local_offset: int
    size: int


class Notice(NamedTuple):
    """What a peer has said with a transfer that is complete."""

    peer: str
    text: bytes


def _fingerprint(names: Names, views: Sequence[View]) -> bytes:
    return hashlib.blake2b(
        repr((names, [tuple(view.layout) for view in views])).encode(), digest_size=16
    ).digest()


class Exposure:
    """From `Context.expose`. It is revoked once nothing refers to it; `with` also waits for that."""

    def __init__(self, context: Context, arrays: Any, writable: bool) -> None:
        names, listed = unfold(arrays)
        views = views_of(context._native, names, listed, writes=writable)
        self._context = context
        self._native = context._native.expose([view.buffer for view in views], writable)
        self._notices = Line(self._native.next_notice, lambda notice: Notice(*notice.fields()))
        self.handle = Handle(self._native.handle(), _fingerprint(names, views))

    def next_notice(self) -> Future[Notice]:
        """In the order of completion. After the last of one that is revoked, it raises `Closed`."""
        return self._notices.next()

    def revoke(self) -> Future[None]:
        """Refuses later transfers. Once it is done, no peer changes the arrays or gets later contents."""
        return Future(self._native.revoke())

    def __enter__(self) -> Exposure:
        return self

    def __exit__(self, *error: object) -> None:
        self.revoke().wait()


class Transfer:
    """A get or put that its owner has checked. After `PeerLost`, prepare it again."""

    def __init__(self, context: Context, native: _core.Transfer, views: Iterable[View]) -> None:
        self._context, self._native = context, native
        self._on_gpus = [view for view in views if view.producer is not None]

    def post(self, notice: bytes = b"", timeout: float | None = None) -> Future[None]:
        """Moves the bytes. If `notice` is not empty, the owner gets it once they have landed.

        A failure leaves the target undefined. Posts are not in order with each other.
        """
        for view in self._on_gpus:
            view.catch_up()
        return Future(*self._native.post(notice, timeout), keeps=self)


def prepare(
    context: Context, handle: Handle, put: bool, arrays: Any, pieces: Iterable[Sequence[int]] | None
) -> Future[Transfer]:
    if not isinstance(handle, Handle):
        raise TypeError(f"expected the handle of an Exposure, not {type(handle).__name__}")
    names, listed = unfold(arrays)
    views = views_of(context._native, names, listed, writes=not put)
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
    signal = context._native.prepare(handle._text, put, [view.buffer for view in views], ranges, None)
    return Future(signal, finish=lambda native: Transfer(context, native, views))
