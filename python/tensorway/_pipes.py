"""Pipes for the arrays of any framework.

A message's metadata is the user's, then a description of the arrays as JSON, its size, and `_MARK`. Without
the mark, as from C++, all of it is the user's and each buffer is an array of bytes.
"""

from __future__ import annotations

import json
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _core
from ._arrays import Array, Layout, Names, checked_layout, device_name, gpu_of, unfold, views_of
from ._errors import InvalidArgument, InvalidMessage, NotReady
from ._futures import Future, Line

if TYPE_CHECKING:
    from ._context import Context

_MARK = b"\0arrays1"
_TRAILER = struct.Struct("<I8s")
_MOST_METADATA = 64 << 10


class Message(NamedTuple):
    """`arrays` is the `out` that was given. Otherwise it is `Array`s: one, a list or a dict, as was sent."""

    arrays: Any
    metadata: bytes


class Incoming:
    """A message that has been announced. Receive it once; dropping it discards it.

    Attributes:
        metadata: The sender's.
        names: Of its arrays, if they were sent as a mapping.
        layouts: Of its arrays.
        devices: Where each is to land.
    """

    def __init__(self, context: Context, pipe: _core.Pipe, descriptor: _core.Descriptor) -> None:
        self._context, self._pipe, self._descriptor = context, pipe, descriptor
        self._buffers = descriptor.buffers()
        self.metadata = descriptor.metadata()
        self.devices = [device_name(gpu) for _, gpu in self._buffers]
        self.names: Names = None
        self.layouts = [Layout("uint8", (size,)) for size, _ in self._buffers]
        self._single = False
        if self.metadata.endswith(_MARK):
            try:
                self._read_description()
            except (TypeError, ValueError, RecursionError, struct.error) as error:
                raise InvalidMessage(f"a message's description of its arrays is malformed: {error}") from None

    def _read_description(self) -> None:
        length, _ = _TRAILER.unpack(self.metadata[-_TRAILER.size :])
        start = len(self.metadata) - _TRAILER.size - length
        self._single, self.names, layouts = json.loads(self.metadata[start : -_TRAILER.size])
        pairs = zip(layouts, self._buffers, strict=True)
        self.layouts = [checked_layout(dtype, shape, size) for (dtype, shape), (size, _) in pairs]
        if len(self.names or layouts) != len(layouts) or (self._single and len(layouts) != 1):
            raise ValueError("the counts differ")
        self.metadata = self.metadata[:start]

    def receive(self, out: Any = None) -> Future[Message]:
        """Lands the arrays in `out`, which is shaped like what was sent, or else in new memory.

        If names, shapes, types or devices differ, this raises `InvalidArgument`, writes nothing, and can be
        called again. If the receive fails, `out` is undefined.
        """
        native = self._context._native
        if out is None:
            targets = [native.allocate(*buffer) for buffer in self._buffers]
            arrays = [Array(native, *pair) for pair in zip(targets, self.layouts, strict=True)]
            out = arrays[0] if self._single else arrays
            out = out if self.names is None else dict(zip(self.names, arrays, strict=True))
        else:
            targets = self._targets_in(out)
        message = Message(out, self.metadata)
        return Future(*self._pipe.receive(self._descriptor, targets), finish=lambda _: message, keeps=self)

    def _targets_in(self, out: Any) -> list[_core.Buffer]:
        names, arrays = unfold(out)
        if names is not None and self.names is not None:
            if odd := set(names) ^ set(self.names):
                raise InvalidArgument(f"only one of the message and `out` has {min(odd)!r}")
            names, arrays = self.names, [out[name] for name in self.names]
        if len(arrays) != len(self.layouts):
            raise InvalidArgument(f"the message has {len(self.layouts)} arrays, and `out` {len(arrays)}")
        views = views_of(self._context._native, names, arrays, writes=True)
        for index, (view, layout) in enumerate(zip(views, self.layouts, strict=True)):
            if view.layout != layout:
                raise InvalidArgument(
                    f"array {names[index] if names else index!r} is {layout}, but its target {view.layout}"
                )
        return [view.buffer for view in views]


class Pipe:
    """A two-way link to one peer. Any thread may use it, and it closes once nothing refers to it."""

    def __init__(self, context: Context, native: _core.Pipe) -> None:
        self._context, self._native = context, native
        self._line = Line(native.next, lambda descriptor: Incoming(context, native, descriptor))

    def send(
        self, arrays: Any = (), metadata: bytes = b"", device: str | None = None, timeout: float | None = None
    ) -> Future[None]:
        """Sends an array, or a list or mapping of them. Do not write them until it is done.

        Args:
            device: Where they land, such as "cpu" or "cuda:1". By default where each is here.
            timeout: Seconds after which the arrays are taken back, and both ends get `TimedOut`.
        """
        names, listed = unfold(arrays)
        views = views_of(self._context._native, names, listed, writes=False, packs=True)
        for view in views if device is not None else ():
            view.buffer.send_to(gpu_of(str(device)))
        single = names is None and not isinstance(arrays, list | tuple)
        description = json.dumps(
            [single, names, [view.layout for view in views]], separators=(",", ":")
        ).encode()
        whole = b"".join((metadata, description, _TRAILER.pack(len(description), _MARK)))
        if len(whole) > _MOST_METADATA:
            raise InvalidMessage(
                f"the metadata and the arrays' names and shapes take {len(whole)} bytes, over the limit of "
                f"{_MOST_METADATA}; split the message, or send the metadata as an array"
            )
        signals = self._native.send(whole, [view.buffer for view in views], timeout)
        return Future(*signals, keeps=self)

    def next(self) -> Future[Incoming]:
        """The next message, in the order of sending, before its memory is chosen."""
        return self._line.next()

    def receive(self, out: Any = None, timeout: float | None = None) -> Message:
        """Waits for the next message, for up to `timeout` seconds, and then for its `Incoming.receive`.

        One that does not fit `out` stays the next.
        """
        place = self.next()
        try:
            incoming = place.wait(timeout)
        except NotReady:
            raise NotReady(f"no message has come within {timeout:g} s") from None
        finally:
            place.cancel()
        try:
            receiving = incoming.receive(out)
        except BaseException:
            self._line.put_back(incoming)
            raise
        return receiving.wait()

    def close(self) -> None:
        """Fails what is pending with `Closed`. What has been sent is still delivered."""
        self._native.close()

    def __enter__(self) -> Pipe:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Listener:
    """Accepts the pipes of peers that have the job's secret, and that connect to `url`."""

    def __init__(self, context: Context, native: _core.Listener) -> None:
        self._native = native
        self._line = Line(native.accept, lambda pipe: Pipe(context, pipe))
        self.url = native.url()

    def accept(self) -> Future[Pipe]:
        return self._line.next()

    def close(self) -> None:
        """Pipes that were accepted live on."""
        self._native.close()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
