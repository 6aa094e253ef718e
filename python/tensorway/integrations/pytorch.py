"""The backend "tensorway" of `torch.distributed._transport`, which came with torch 2.16.

An installed package offers it through an entry point. Importing this module registers it too.
"""

from __future__ import annotations

import asyncio
import builtins
import concurrent.futures
import threading
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch.distributed import Work
from torch.distributed._transport import Notification, register_transport
from torch.distributed._transport import Transport as TransportBase
from torch.distributed._transport._api import _slice_range, _subrange
from torch.distributed._transport._serialization import _WireDescriptor
from torch.distributed._transport._work import _FutureWork, _validate_timeout

from .._context import Context
from .._errors import Closed, InvalidArgument, NotReady
from .._futures import Future
from .._one_sided import Handle, Piece, Transfer

__all__ = ["Memory", "MemoryView", "MutableMemoryView", "RemoteBuffer", "Transport"]

_T = TypeVar("_T")
_View = TypeVar("_View", bound="MemoryView")

# A notice has room for 4 KiB, and starts with its sender's id.
_ID_BYTES = 32
_MAX_NOTIFICATION_BYTES = 4096 - _ID_BYTES
# For each registered tensor. Repeating a prepared transfer saves a round trip.
_MAX_PREPARED = 1024


@dataclass(frozen=True)
class RemoteBuffer(_WireDescriptor):
    """A range of bytes in a peer's registered tensor. It has `serialize()` and `deserialize(data)`."""

    _backend = "tensorway"
    _fields = {"peer_id": str, "handle": str, "offset": int, "length": int}  # noqa: RUF012

    peer_id: str
    # Not in logs, since it is a capability.
    handle: str = field(repr=False)
    offset: int
    length: int

    def slice(self, offset: int | None = None, length: int | None = None) -> RemoteBuffer:
        start, size = _subrange(self.length, offset, length, "remote buffer")
        return replace(self, offset=self.offset + start, length=size)

    def __getitem__(self, key: builtins.slice) -> RemoteBuffer:
        return self.slice(*_slice_range(self.length, key))


@dataclass(frozen=True)
class MemoryView:
    """A range of bytes in a registered tensor."""

    _memory: Memory
    _offset: int
    _length: int

    def size(self) -> int:
        return self._length

    def slice(self: _View, offset: int | None = None, length: int | None = None) -> _View:
        start, size = _subrange(self._length, offset, length, "view")
        return replace(self, _offset=self._offset + start, _length=size)

    def __getitem__(self: _View, key: builtins.slice) -> _View:
        return self.slice(*_slice_range(self._length, key))


class MutableMemoryView(MemoryView):
    """One that a read may write to."""

    writable = True


class Memory:
    """A registered tensor, which peers may read and write."""

    def __init__(self, context: Context, peer_id: str, tensor: torch.Tensor) -> None:
        self._exposure = context.expose(tensor, writable=True)
        # An alias keeps this memory if the user's tensor is given other data.
        self._tensor: torch.Tensor | None = tensor.detach()
        self._whole = RemoteBuffer(peer_id, self._exposure.handle._text, 0, tensor.nbytes)
        self._prepared: dict[tuple[bool, str, Piece], Transfer] = {}

    def _registered_tensor(self) -> torch.Tensor:
        if self._tensor is None:
            raise Closed("the memory has been unregistered")
        return self._tensor

    def _release(self) -> Future[None]:
        self._tensor = None
        self._prepared.clear()
        return self._exposure.revoke()

    def to_view(self, offset: int | None = None, length: int | None = None) -> MemoryView:
        return MemoryView(self, *_subrange(self.to_remote_buffer().length, offset, length))

    def to_mutable_view(self, offset: int | None = None, length: int | None = None) -> MutableMemoryView:
        return MutableMemoryView(self, *_subrange(self.to_remote_buffer().length, offset, length))

    def to_remote_buffer(self, *, timeout: float | None = None) -> RemoteBuffer:
        self._registered_tensor()
        return self._whole


def _result_of(future: Future[_T]) -> Generator[Future[Any], None, _T]:
    """What `await` is to a coroutine, for the generators that `_advance` runs."""
    yield future
    return future.wait()


def _advance(
    steps: Iterator[Future[Any]], outcome: concurrent.futures.Future[None], deadline: float = 0
) -> None:
    """Resumes `steps` whenever the future that it has yielded is done, and at its end settles `outcome`.

    Until `deadline` this thread waits for the futures, which saves hand-offs. Then their callbacks take over.
    """
    try:
        for future in steps:
            done = False
            try:
                done = future._wait_until_done(max(0.0, deadline - time.monotonic()))
            finally:
                # Also after Ctrl-C, or the transfer would stay pending for ever.
                if not done:
                    future.add_done_callback(lambda _: _advance(steps, outcome))
            if not done:
                return
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


class Transport(TransportBase):
    """Reads are gets, and writes are puts. A notification is the notice of a put to the peer's mailbox.

    Any thread may use it.

    Args:
        device: If given, only tensors on it may be registered.
        timeout: Seconds, for the calls that are given none.
        config: Any configuration key. Between hosts, give the `interface` to listen on.
    """

    def __init__(self, device: torch.device | str | None = None, *, timeout: float = 30.0, **config: Any):
        super().__init__(device)
        _validate_timeout(timeout)
        self._default_timeout = timeout
        self._id = uuid.uuid4().hex
        self._context = Context(**config)
        self._listener = self._context.listen()
        self._mailbox = Memory(self._context, self._id, torch.zeros(1, dtype=torch.uint8, device="cpu"))
        # Guards what follows, and the prepared transfers of each `Memory`.
        self._lock = threading.RLock()
        self._closing = False
        self._peer_mailboxes: dict[str, RemoteBuffer] = {}
        self._memories: dict[tuple[torch.device, int, int], Memory] = {}
        self._pending: dict[concurrent.futures.Future[None], Memory] = {}

    @staticmethod
    def supported() -> bool:
        return True

    @property
    def peer_id(self) -> str:
        return self._id

    def _seconds(self, timeout: float | None) -> float:
        _validate_timeout(timeout)
        return self._default_timeout if timeout is None else timeout

    def _check_open(self) -> None:
        if self._closing:
            raise Closed("the transport is closed")

    def bind(self, *, timeout: float | None = None) -> bytes:
        self._check_open()
        return bytes(self._mailbox.to_remote_buffer().serialize())

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        mailbox = RemoteBuffer.deserialize(peer_url)
        # This finds a peer that cannot be reached, or has another secret.
        self._run(self._notify(mailbox, b""), self._mailbox, timeout, async_op=False)
        self._peer_mailboxes[mailbox.peer_id] = mailbox
        return 0

    def connected(self) -> bool:
        return bool(self._peer_mailboxes) and not self._closing

    def register_memory(self, tensor: torch.Tensor, *, timeout: float | None = None) -> Memory:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
        self._check_device(tensor.device)
        with self._lock:
            self._check_open()
            # Made in any case, since that checks the tensor.
            memory = Memory(self._context, self._id, tensor)
            return self._memories.setdefault((tensor.device, tensor.data_ptr(), tensor.nbytes), memory)

    def _check_own(self, memory: object) -> None:
        if not isinstance(memory, Memory) or memory._whole.peer_id != self._id:
            raise TypeError("the memory was not registered with this transport")

    def unregister_memory(self, memory: Memory, *, timeout: float | None = None) -> None:
        """Once it returns, no peer reads or writes the tensor, whether or not the peers were told."""
        self._check_own(memory)
        seconds = self._seconds(timeout)
        with self._lock:
            self._check_open()
            if any(used is memory and not outcome.done() for outcome, used in self._pending.items()):
                raise InvalidArgument("the memory has transfers under way; wait for them first")
            self._memories = {key: each for key, each in self._memories.items() if each is not memory}
            revoked = memory._release()
        revoked.wait(seconds)

    def _move(
        self, put: bool, local: MemoryView, remote: RemoteBuffer, notice: bytes = b""
    ) -> Iterator[Future[Any]]:
        piece = Piece(0, remote.offset, 0, local._offset, local.size())
        prepared, key = local._memory._prepared, (put, remote.handle, piece)
        # It is put back, as the latest used, only if it has worked.
        with self._lock:
            transfer = prepared.pop(key, None)
        if transfer is None:
            prepare = self._context.prepare_put if put else self._context.prepare_get
            tensor = local._memory._registered_tensor()
            transfer = yield from _result_of(prepare(Handle(remote.handle, b""), tensor, [piece]))
        yield from _result_of(transfer.post(notice))
        with self._lock:
            prepared[key] = transfer
            if len(prepared) > _MAX_PREPARED:
                del prepared[next(iter(prepared))]

    def _notify(self, mailbox: RemoteBuffer, payload: bytes) -> Iterator[Future[Any]]:
        return self._move(True, self._mailbox.to_view(), mailbox, payload and self._id.encode() + payload)

    def _mailbox_of(self, peer: str) -> RemoteBuffer:
        if peer not in self._peer_mailboxes:
            raise InvalidArgument(f"peer {peer!r} is not connected; call connect() with what its bind() gave")
        return self._peer_mailboxes[peer]

    def _run(
        self, steps: Iterator[Future[Any]], memory: Memory, timeout: float | None, async_op: bool
    ) -> Any:
        """Returns a `Work` if `async_op`, and otherwise 0 once the steps are done."""
        seconds = self._seconds(timeout)
        outcome: concurrent.futures.Future[None] = concurrent.futures.Future()
        with self._lock:
            self._check_open()
            memory._registered_tensor()
            self._pending[outcome] = memory
        outcome.add_done_callback(self._forget)
        if async_op:
            _advance(steps, outcome)
            return _FutureWork(outcome, seconds)
        _advance(steps, outcome, time.monotonic() + seconds)
        if not outcome.done():
            raise NotReady(f"the transfer has not ended within {seconds:g} s, and goes on")
        outcome.result()
        return 0

    def _forget(self, outcome: concurrent.futures.Future[None]) -> None:
        with self._lock:
            del self._pending[outcome]

    def _transfer(
        self,
        put: bool,
        local: MemoryView,
        remote: RemoteBuffer,
        async_op: bool,
        timeout: float | None,
        notification: bytes | None,
    ) -> int | Work:
        kind = MemoryView if put else MutableMemoryView
        if not isinstance(local, kind) or not isinstance(remote, RemoteBuffer):
            raise TypeError(f"expected a {kind.__name__} and a RemoteBuffer of the backend tensorway")
        self._check_own(local._memory)
        mailbox = self._mailbox_of(remote.peer_id)
        if local.size() > remote.length:
            raise InvalidArgument(f"the view has {local.size()} bytes, but the remote buffer {remote.length}")
        if notification is not None:
            self._check_notification(notification)

        def steps() -> Iterator[Future[Any]]:
            yield from self._move(put, local, remote)
            if notification is not None:
                yield from self._notify(mailbox, notification)

        result: int | Work = self._run(steps(), local._memory, timeout, async_op)
        return result

    def write(
        self,
        local_buffer: MemoryView,
        remote_buffer: RemoteBuffer,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> int | Work:
        return self._transfer(True, local_buffer, remote_buffer, async_op, timeout, notification)

    def read(
        self,
        local_buffer: MutableMemoryView,
        remote_buffer: RemoteBuffer,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> int | Work:
        return self._transfer(False, local_buffer, remote_buffer, async_op, timeout, notification)

    def _check_transfer(self, *buffers: object, mutable: bool) -> None:
        # Torch calls this before it blocks a stream until a transfer is done. Ours would wait for the stream.
        raise NotImplementedError("tensorway has no read_stream or write_stream; use read or write")

    def max_notification_size(self) -> int:
        return _MAX_NOTIFICATION_BYTES

    def send_notification(self, peer: str, payload: bytes, *, timeout: float | None = None) -> Work:
        self._check_notification(payload)
        steps = self._notify(self._mailbox_of(peer), payload)
        work: Work = self._run(steps, self._mailbox, timeout, async_op=True)
        return work

    def wait_notifications(self, *, timeout: float | None = None) -> list[Notification]:
        seconds = self._seconds(timeout)
        self._check_open()
        received: list[Notification] = []
        with suppress(NotReady):
            while True:
                waiter = self._mailbox._exposure.next_notice()
                try:
                    text = waiter.wait(0 if received else seconds).text
                finally:
                    waiter.cancel()
                received.append(Notification(text[:_ID_BYTES].decode(), text[_ID_BYTES:]))
        return received

    def close(self, *, timeout: float | None = None) -> None:
        seconds = self._seconds(timeout)
        with self._lock:
            self._closing = True
            pending = list(self._pending)
        if concurrent.futures.wait(pending, seconds).not_done:
            raise NotReady(f"transfers are still under way after {seconds:g} s; close the transport again")
        with self._lock:
            memories, self._memories = self._memories, {}
        for memory in memories.values():
            memory._release()
        self._context.close()

    async def close_async(self, *, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.close, timeout=timeout)


register_transport("tensorway", Transport, replace=True)
