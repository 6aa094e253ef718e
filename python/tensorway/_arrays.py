"""Any framework's arrays as buffers, through DLPack or the buffer protocol, and back."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _core
from ._errors import InvalidArgument, InvalidMessage

# DLPack's numbers.
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_LEGACY_STREAM, _NO_STREAM = 1, -1
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_EIGHT_BITS = {6: "bool"} | {
    code: f"float8_{name}"
    for code, name in enumerate(
        ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"], 7
    )
}
_NAMES = {
    (code, bits): f"{family}{bits}" for code, family in _FAMILIES.items() for bits in (8, 16, 32, 64, 128)
}
_NAMES |= {(code, 8): name for code, name in _EIGHT_BITS.items()}
_TYPES = {name: key for key, name in _NAMES.items()}
_FORMATS = (
    dict.fromkeys("bhilqn", 0)
    | dict.fromkeys("BHILQNc", 1)
    | dict.fromkeys("efd", 2)
    | {"Zf": 5, "Zd": 5, "?": 6}
)


class Layout(NamedTuple):
    """What an array must have to take another's place.

    `dtype` is a name such as "float32". A type that DLPack lacks has its size and format: "opaque4:>f".
    """

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _width_of(dtype: str) -> int:
    if dtype in _TYPES:
        return _TYPES[dtype][1] // 8
    if (opaque := re.match(r"opaque([0-9]{1,18}):", dtype)) is None:
        raise InvalidMessage("an array has an unknown type")
    return int(opaque[1])


def checked_layout(dtype: str, shape: Sequence[int], size: int) -> Layout:
    """Of a peer's making."""
    whole = all(type(length) is int and 0 <= length < 2**63 for length in shape)
    if not whole or math.prod(shape) * _width_of(dtype) != size:
        raise InvalidMessage("an array's description does not fit its bytes")
    return Layout(dtype, tuple(shape))


def gpu_of(device: str) -> int | None:
    if (match := re.fullmatch(r"cpu|cuda:(\d{1,2})", str(device))) is None:
        raise InvalidArgument(f'a device is "cpu" or like "cuda:0": got {device!r}')
    return None if match[1] is None else int(match[1])


def device_name(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


@dataclass(frozen=True)
class View:
    """An array's memory, in row-major order."""

    buffer: _core.Buffer
    layout: Layout
    # Of one on a GPU: the array, and the stream of ours that has waited for its producer's.
    producer: tuple[Any, int] | None = None

    def catch_up(self) -> None:
        """Has that stream wait for the producer's current work again."""
        if self.producer is not None:
            _export(*self.producer)


def _export(array: Any, stream: int | None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # What the standard prescribes for a producer from before version 1.
        return array.__dlpack__(stream=stream)


def _is_row_major(shape: Sequence[int], strides: Sequence[int] | None, width: int) -> bool:
    for length, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if length > 1 and stride != width:
            return 0 in shape
        width *= length
    return True


def _through_dlpack(context: _core.Context, array: Any, packs: bool) -> tuple[View, bool]:
    if getattr(array, "requires_grad", False):
        array = array.detach()
    # DLPack cannot say so, and torch exports such a view as if it were not negated.
    if getattr(array, "is_neg", bool)():
        raise BufferError("it is a lazily negated view; use resolve_neg()")
    kind, index = array.__dlpack_device__()
    if kind not in (_CPU, _PINNED, _CUDA, _MANAGED):
        raise BufferError("it is neither on the CPU nor on a CUDA device")
    stream = context.stream(index) if kind in (_CUDA, _MANAGED) else None
    buffer, code, bits, shape, strides, writable = _core.read_capsule(_export(array, stream), stream or 0)
    if (code, bits) not in _NAMES:
        raise BufferError("its type is unknown; view it as bytes")
    if not _is_row_major(shape, strides, bits // 8):
        if not packs or stream is not None:
            raise BufferError("it is not contiguous")
        buffer = buffer.pack(shape, strides or (), bits // 8)
    return View(
        buffer, Layout(_NAMES[code, bits], tuple(shape)), None if stream is None else (array, stream)
    ), writable


def _through_buffer(array: Any, packs: bool) -> tuple[View, bool]:
    view = memoryview(array)
    if "O" in re.sub(r":[^:]*:", "", view.format):
        raise BufferError("it holds Python objects")
    if not view.c_contiguous and not packs:
        raise BufferError("it is not contiguous")
    name = _NAMES.get((_FORMATS.get(view.format.lstrip("@=<"), -1), 8 * view.itemsize))
    layout = Layout(name or f"opaque{view.itemsize}:{view.format}", view.shape or ())
    return View(
        _core.read_view(view if view.c_contiguous else memoryview(view.tobytes())), layout
    ), not view.readonly


def _view(context: _core.Context, array: Any, packs: bool) -> tuple[View, bool]:
    if hasattr(array, "__dlpack__"):
        try:
            return _through_dlpack(context, array, packs)
        except BufferError:
            # NumPy has types that only the buffer protocol describes.
            if not hasattr(array, "__array_interface__"):
                raise
    return _through_buffer(array, packs)


Names = list[str] | None


def unfold(arrays: Any) -> tuple[Names, list[Any]]:
    """Of one array, a list or tuple of them, or a mapping from names to them."""
    if not isinstance(arrays, Mapping):
        return None, list(arrays) if isinstance(arrays, list | tuple) else [arrays]
    if not all(isinstance(name, str) for name in arrays):
        raise TypeError("the names of arrays must be strings")
    return list(arrays), list(arrays.values())


def views_of(
    context: _core.Context, names: Names, arrays: Sequence[Any], writes: bool, packs: bool = False
) -> list[View]:
    views = []
    for index, array in enumerate(arrays):
        try:
            view, writable = _view(context, array, packs)
            if writes and not writable:
                raise BufferError("it is read-only")
        except (BufferError, TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else InvalidArgument
            raise kind(f"cannot use array {names[index] if names else index!r}: {error}") from None
        views.append(view)
    return views


class Array:
    """Memory that a receive has allocated. `from_dlpack` of any framework takes it without a copy."""

    def __init__(self, context: _core.Context, buffer: _core.Buffer, layout: Layout) -> None:
        self._context, self._buffer = context, buffer
        self.dtype, self.shape = layout
        self.device = device_name(buffer.gpu)

    def __repr__(self) -> str:
        return f"<Array {Layout(self.dtype, self.shape)} on {self.device}>"

    @property
    def data(self) -> memoryview:
        """Its bytes, if it is on the CPU."""
        return memoryview(self._buffer)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self._buffer.gpu is None else (_CUDA, self._buffer.gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("it can be exported only as it is, without a copy")
        # It is complete, so no stream has to wait. But its memory must outlast that stream's work.
        if self._buffer.gpu is not None and stream != _NO_STREAM:
            self._context.record_use(self._buffer, stream or _LEGACY_STREAM)
        export = (
            self._buffer.versioned_capsule if max_version and max_version[0] >= 1 else self._buffer.capsule
        )
        if self.dtype not in _TYPES:
            return export(*_TYPES["uint8"], (*self.shape, _width_of(self.dtype)))
        return export(*_TYPES[self.dtype], self.shape)
