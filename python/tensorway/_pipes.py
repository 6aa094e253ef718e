"""Pipes for the arrays of any framework."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from . import _core
from ._arrays import views_of
from ._context_owner import ContextOwner
from ._description import Description, PartAssembler, buffer_of_each, decode, encode, encode_flat
from ._errors import Error, InvalidArgument, NotReady
from ._future_queue import FutureQueue
from ._futures import Future, NativeFuture
from ._layouts import width_of
from ._nesting import array_label, flatten, unflatten
from ._overlap import find_ties, repeated_targets
from ._received import Array
from ._streams import Streams, device_name, gpu_of
from ._tied_copies import receive_then_copy
from ._view import View


class Message(NamedTuple):
    """A message that has been received.

    Attributes:
        arrays: The `out` that was given, or else new `Array`s, nested as they were sent.
        metadata: The bytes that the sender attached.
    """

    arrays: Any
    metadata: bytes


class Incoming:
    """A message whose description has arrived, so that you can choose the memory for its arrays.

    Call `receive` once, or drop the object to discard the message.

    Attributes:
        metadata (bytes): The bytes that the sender attached.
        names (list | None): The arrays' names, or None for one array or a plain list. The name of a nested
            array is a tuple of keys and indices.
        layouts (list[Layout]): Each array's type and shape.
        devices (list[str]): The device on which each array must be received.
    """

    def __init__(
        self,
        context: ContextOwner,
        pipe: _core.Pipe,
        descriptor: _core.Descriptor,
        metadata: bytes,
        description_parts: bytearray | None,
    ) -> None:
        self._context, self._pipe, self._descriptor = context, pipe, descriptor
        # The size and the GPU of each array.
        self._sizes_and_gpus = descriptor.buffers()
        self.metadata, description = decode(
            metadata, description_parts, [size for size, _ in self._sizes_and_gpus]
        )
        self._tree, self.names, self.layouts, self._ties = description
        if self._ties:
            self._sizes_and_gpus = [
                self._sizes_and_gpus[index] for index in buffer_of_each(len(self.layouts), self._ties)
            ]
        self.devices = [device_name(gpu) for _, gpu in self._sizes_and_gpus]

    def receive(self, out: Any = None) -> Future[Message]:
        """Starts receiving the arrays into `out`, which is nested like what was sent, or into new memory.

        If names, shapes, types or devices differ, or targets overlap, this raises `InvalidArgument`, writes
        nothing, and can be called again. If the transfer itself fails, the contents of `out` are undefined.
        """
        native, ties = self._context._native, self._ties
        streams = Streams(native, outlive_call=bool(ties))
        repeated: list[int] = []
        if out is None:
            targets = [native.allocate(size, gpu) for size, gpu in self._sizes_and_gpus]
            arrays = [Array(native, *pair) for pair in zip(targets, self.layouts, strict=True)]
            out = unflatten(self._tree, iter(arrays))
        else:
            targets, repeated = self._targets_in(out, streams)
        message = Message(out, self.metadata)
        untied = [target for index, target in enumerate(targets) if index not in ties] if ties else targets
        signals = self._signals = self._pipe.receive(self._descriptor, untied)
        receive = NativeFuture(*signals, finish=lambda _: message, keeps=self)
        if not ties:
            return receive
        _core.note_writes([targets[index] for index in ties])
        copies = [(targets[index], targets[ties[index]]) for index in ties.keys() - repeated]
        return receive_then_copy(native, receive, copies, streams) if copies else receive

    def _targets_in(self, out: Any, streams: Streams) -> tuple[list[_core.Buffer], list[int]]:
        """The buffers of `out` in the order of the message, and the indices of those that repeat another."""
        _, names, arrays = flatten(out)
        if names is not None and self.names is not None and names != self.names:
            by_name = dict(zip(names, arrays, strict=True))
            if mismatched := by_name.keys() ^ self.names:
                raise InvalidArgument(f"only one of the message and `out` has {min(mismatched, key=str)!r}")
            names, arrays = self.names, [by_name[name] for name in self.names]
        if len(arrays) != len(self.layouts):
            raise InvalidArgument(f"the message has {len(self.layouts)} arrays, and `out` {len(arrays)}")
        views = views_of(streams, names, arrays, writes=True)
        for index, view in enumerate(views):
            if view.layout != self.layouts[index]:
                raise InvalidArgument(
                    f"{array_label(names, index)} is {self.layouts[index]}, but its target {view.layout}"
                )
            # The native receive checks the others.
            if index in self._ties and view.buffer.gpu != self._sizes_and_gpus[index][1]:
                raise InvalidArgument(
                    f"{array_label(names, index)} is for {self.devices[index]}, but its target is on "
                    f"{device_name(view.buffer.gpu)}"
                )
        targets = [view.buffer for view in views]
        if len(views) < 2:
            return targets, []
        sources = [self._ties.get(index, index) for index in range(len(views))]
        spans = [target.span for target in targets]
        return targets, repeated_targets(spans, sources, partial(array_label, names))


class _MessageQueue(FutureQueue[Incoming]):
    """A pipe's messages. The parts of large descriptions are assembled here, and never handed out."""

    def __init__(self, context: ContextOwner, pipe: _core.Pipe) -> None:
        super().__init__(pipe.next, lambda failed: failed)
        self._context, self._pipe, self._parts = context, pipe, PartAssembler()

    def _arrival(self, signal: _core.Signal) -> Callable[[], Incoming] | None:
        try:
            descriptor = signal.take()
        except Error:
            return super()._arrival(signal)
        metadata = descriptor.metadata()
        if self._parts.add_if_part(metadata):
            return None
        description_parts = self._parts.take_for(metadata)
        return partial(Incoming, self._context, self._pipe, descriptor, metadata, description_parts)


def _packed(view: View) -> _core.Buffer:
    """A copy in row-major order."""
    return view.buffer.pack(view.layout.shape, view.strides or (), width_of(view.layout.dtype))


def _has_failed(future: Future[None]) -> bool:
    try:
        future.wait(0)
    except Error as error:
        return not isinstance(error, NotReady)
    return False


class Pipe:
    """A two-way connection to one peer, from `Context.connect` or `Listener.accept`.

    Any thread may use it. It closes when it is garbage-collected, or at the end of a `with` block.
    """

    def __init__(self, context: ContextOwner, native: _core.Pipe) -> None:
        self._context, self._native = context, native
        self._messages = _MessageQueue(context, native)
        self._free_slots: list[int] = []
        self._new_slots = itertools.count(1)
        self._send_streams: dict[int, _core.StreamLease] = {}

    def send(
        self, arrays: Any = (), metadata: bytes = b"", device: str | None = None, timeout: float | None = None
    ) -> Future[None]:
        """Starts sending a message. Do not write its arrays until the returned future is done.

        Args:
            arrays: An array, or nested lists and mappings of them.
            metadata: Up to 65,522 bytes, which the receiver sees before it chooses memory for the arrays.
            device: The receiver's device, such as "cpu" or "cuda:1". By default each array's own.
            timeout: Seconds after which the send is abandoned, and both ends get `TimedOut`.
        """
        tree, names, listed = flatten(arrays)
        streams = Streams(self._context._native, leases=self._send_streams)
        views = views_of(streams, names, listed, writes=False, strided=True)
        ties = find_ties(views) if len(views) > 1 else {}
        untied = [view for index, view in enumerate(views) if index not in ties] if ties else views
        buffers = [view.buffer if view.strides is None else _packed(view) for view in untied]
        if device is not None:
            gpu = gpu_of(device)
            buffers = [buffer.with_target(gpu) for buffer in buffers]
        description = Description(tree, names, [view.layout for view in views], ties)
        if (whole := encode_flat(metadata, description)) is not None:
            return NativeFuture(*self._native.send(whole, buffers, timeout), keeps=self)
        try:
            slot = self._free_slots.pop()
        except IndexError:
            slot = next(self._new_slots)
        try:
            return self._send_after_parts(*encode(metadata, description, slot), buffers, timeout)
        finally:
            self._free_slots.append(slot)

    def _send_after_parts(
        self, parts: list[bytes], metadata: bytes, buffers: list[_core.Buffer], timeout: float | None
    ) -> Future[None]:
        began = time.monotonic()

        def send(metadata: bytes, buffers: list[_core.Buffer]) -> Future[None]:
            left = timeout and timeout - (time.monotonic() - began)
            return NativeFuture(*self._native.send(metadata, buffers, left), keeps=self)

        for part in parts:
            if _has_failed(sent := send(part, [])):
                return sent
        return send(metadata, buffers)

    def next(self) -> Future[Incoming]:
        """Returns a future of the next message's description. Messages come in the order of sending."""
        return self._messages.next()

    def receive(self, out: Any = None, timeout: float | None = None) -> Message:
        """Waits for the next message, and returns it with its arrays.

        Args:
            out: Arrays to receive into, nested like what was sent. By default new memory is allocated. If the
                message does not fit, this raises `InvalidArgument`, and the message can be received again.
            timeout: Seconds to wait for a message to start arriving, before raising `NotReady`.
        """
        waiter = self.next()
        try:
            incoming = waiter.wait(timeout)
        except NotReady:
            raise NotReady(f"no message has come within {timeout:g} s") from None
        finally:
            waiter.cancel()
        try:
            receiving = incoming.receive(out)
        except BaseException:
            self._messages.put_back(incoming)
            raise
        try:
            return receiving.wait()
        except Error:
            raise
        except BaseException:
            # Ctrl-C: the caller has `out` back, so nothing may write it any more.
            self._native.stop_receiving(incoming._signals[0])
            with suppress(Error):
                receiving.wait()
            raise

    def close(self) -> None:
        """Closes the pipe. Pending operations fail with `Closed`; finished sends are still delivered."""
        self._native.close()

    def __enter__(self) -> Pipe:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Listener:
    """Accepts pipes from peers that prove the job's secret. `Context.listen` makes one.

    Attributes:
        url (str): What peers pass to `Context.connect`, with the real port.
    """

    def __init__(self, context: ContextOwner, native: _core.Listener) -> None:
        self._native = native
        self._accepted = FutureQueue(native.accept, lambda pipe: Pipe(context, pipe))
        self.url = native.url()

    def accept(self) -> Future[Pipe]:
        """Returns a future of the next pipe that a peer opens."""
        return self._accepted.next()

    def close(self) -> None:
        """Stops listening. Pipes that were already accepted stay open."""
        self._native.close()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
