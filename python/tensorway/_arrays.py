"""Any framework's arrays as views, under one set of rules for what may be read and written."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from . import _core
from ._errors import Error, InvalidArgument
from ._layouts import DLPACK_NAMES, Layout, name_of_format, name_of_numpy_type
from ._nesting import Names, array_label
from ._overlap import repeated_targets
from ._received import Array
from ._streams import Streams, export
from ._view import View, byte_extent, refuse_extra_state

# DLPack's device types.
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
# The attributes of `numpy.memmap` and `numpy.matrix`, which say nothing about the values.
_HARMLESS_ATTRIBUTES = frozenset({"_mmap", "filename", "offset", "mode", "_getitem"})
_READ_ONLY = "it is read-only; receive into a writable array, or into new memory"


@functools.cache
def _torch_support() -> Any:
    """The module for torch's tensors. It imports torch, so it is loaded only when the first tensor comes."""
    from . import _torch_tensors

    return _torch_tensors


def _is_row_major(shape: Sequence[int], strides: Sequence[int], width: int) -> bool:
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != width:
            return 0 in shape
        width *= length
    return True


def _writable_flags(array: Any) -> list[bool]:
    """Whether the array is writable, according to each protocol other than DLPack that it supports."""
    flags = []
    with suppress(BufferError, TypeError, ValueError), memoryview(array) as view:
        flags.append(not view.readonly)
    for name in "__array_interface__", "__cuda_array_interface__":
        # Frameworks raise all of these for a type or a device that the interface lacks.
        with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            flags.append(not getattr(array, name)["data"][1])
    return flags


def _view_by_dlpack(array: Any, streams: Streams, writes: bool) -> View:
    if getattr(array, "is_deleted", bool)():
        raise ValueError("it has been deleted or donated")
    kind, gpu = array.__dlpack_device__()
    if kind not in (_CPU, _PINNED, _CUDA, _MANAGED):
        raise BufferError("it is neither on the CPU nor on a CUDA device")
    capsule, stream = (
        streams.after_export(gpu, array) if kind in (_CUDA, _MANAGED) else (export(array, None), 0)
    )
    buffer, code, bits, shape, strides, writable = _core.read_capsule(capsule, stream)
    if (code, bits) not in DLPACK_NAMES:
        raise BufferError("its type is unknown; view it as bytes")
    if writes:
        flags = _writable_flags(array) + ([] if writable is None else [writable])
        if not flags:
            raise ValueError(f"its DLPack capsule is from before version 1, so {_READ_ONLY}")
        if not all(flags):
            raise ValueError(_READ_ONLY)
    layout = Layout(DLPACK_NAMES[code, bits], tuple(shape))
    if strides is None or _is_row_major(shape, strides, bits // 8):
        return View(buffer, layout, None)
    return View(buffer, layout, tuple(strides))


def _held_buffer(array: Any, strides: tuple[int, ...] | None, writes: bool) -> _core.Buffer:
    """The buffer of a NumPy array or a memoryview. It keeps each owner of the memory from freeing it."""
    numpy = sys.modules.get("numpy")
    pins: list[object] = [array]
    owner = array
    while owner is not None:
        if numpy and isinstance(owner, numpy.ndarray):
            # NumPy resizes no array that has a weak reference, even with `refcheck=False`.
            pins.append(weakref.ref(owner))
            owner = owner.base
        elif isinstance(owner, memoryview):
            pins.append(memoryview(owner))
            owner = owner.obj
        elif (torch := sys.modules.get("torch")) and isinstance(owner, torch.Tensor):
            _, address, size = _core.read_view(array).span
            extent = (0, size) if strides is None else byte_extent(array.shape, strides, array.itemsize)
            buffer: _core.Buffer = _torch_support().hold(owner, address, size, extent, writes)
            return buffer
        else:
            # NumPy keeps no export of an mmap or a bytearray, which could therefore be closed or resized.
            with suppress(BufferError, TypeError):
                pins.append(memoryview(owner))
            break
    return _core.read_view(array, pins)


def _view_of_numpy(numpy: Any, array: Any, writes: bool) -> View:
    if type(array) is not numpy.ndarray:
        refuse_extra_state(
            array, _HARMLESS_ATTRIBUTES, "pass its parts, or numpy.asarray of it for just those"
        )
    layout, flags = Layout(name_of_numpy_type(array.dtype), array.shape), array.flags
    if writes and not flags.writeable:
        raise ValueError(_READ_ONLY)
    strides = None if flags.c_contiguous else array.strides
    return View(_held_buffer(array, strides, writes), layout, strides)


def _view_by_buffer_protocol(array: Any, writes: bool) -> View:
    view = memoryview(array)
    layout = Layout(name_of_format(view.format, view.itemsize), view.shape or ())
    if writes and view.readonly:
        raise ValueError(_READ_ONLY)
    strides = None if view.c_contiguous else view.strides
    buffer = _held_buffer(view, strides, writes) if type(array) is memoryview else _core.read_view(view)
    return View(buffer, layout, strides)


def _view(array: Any, streams: Streams, writes: bool) -> View:
    if type(array) in (bytes, bytearray):
        return _view_by_buffer_protocol(array, writes)
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and isinstance(array, numpy.ndarray):
        return _view_of_numpy(numpy, array, writes)
    if torch and isinstance(array, torch.Tensor):
        view: View = _torch_support().view_of_tensor(array, streams, writes)
        return view
    if isinstance(array, Array):
        return array._view
    if numpy and isinstance(array, numpy.generic) and not isinstance(array, bytes):
        if writes:
            raise ValueError(_READ_ONLY)
        # Through an array, because the buffer protocol would describe a `datetime64` scalar as bytes.
        return _view_of_numpy(numpy, numpy.asarray(array), writes)
    if hasattr(array, "__dlpack__"):
        try:
            return _view_by_dlpack(array, streams, writes)
        except BufferError as error:
            # It may have a type that only the buffer protocol describes.
            with suppress(BufferError, TypeError):
                return _view_by_buffer_protocol(array, writes)
            raise error from None
    return _view_by_buffer_protocol(array, writes)


def views_of(
    streams: Streams,
    names: Names,
    arrays: Sequence[Any],
    writes: bool,
    strided: bool = False,
    strided_on_gpu: bool = False,
) -> list[View]:
    """Raises `InvalidArgument` for an array that cannot be used, and `TypeError` for what is no array.

    Args:
        writes: Whether the arrays are to be received into.
        strided: Whether arrays on the CPU may be non-contiguous.
        strided_on_gpu: The same for those on a GPU.
    """
    views: list[View] = []
    for array in arrays:
        try:
            view = _view(array, streams, writes)
            if view.strides is not None and not (strided if view.buffer.gpu is None else strided_on_gpu):
                raise BufferError("it is not contiguous")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            # A lack of memory, for one, is not the array's fault.
            if isinstance(error, Error) and not isinstance(error, InvalidArgument):
                raise
            kind = TypeError if isinstance(error, TypeError) else InvalidArgument
            raise kind(f"cannot use {array_label(names, len(views))}: {error}") from None
        views.append(view)
    return views


def host_targets(arrays: Sequence[Any], sources: Sequence[Hashable] | None = None) -> list[View]:
    """Checks arrays on the CPU by the rules for targets, and holds their memory while the views last.

    Args:
        sources: What each array is to receive. Two arrays may be the same memory only if these are equal.
    """
    views = views_of(Streams(None), None, arrays, writes=True)
    spans = [view.buffer.span for view in views]
    repeated_targets(
        spans, range(len(views)) if sources is None else sources, functools.partial(array_label, None)
    )
    return views
