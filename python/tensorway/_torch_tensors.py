"""Torch's tensors as views that hold their storage's allocation. Import it only once torch is loaded.

DLPack would not do: a capsule keeps the tensor alive, but neither its storage nor that one's allocation.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import _core, _torch_compat
from ._layouts import DLPACK_TYPES, Layout
from ._streams import Streams
from ._torch_compat import MARKER_ATTRIBUTES, storage_id, tensor_id, version_of
from ._view import View, byte_extent, refuse_extra_state

_torch_compat.require("pipes")

# Byte offsets: of the pointers to the storage and the version counter in a `TensorImpl`, and of the count in
# the version counter.
_STORAGE_OFFSET, _COUNTER_OFFSET, _COUNT_OFFSET = 16, 40, 16
# Of the reference count in a version counter or a `StorageImpl`.
_REFERENCES_OFFSET = 8

# By type of device: the handle of the calling thread's current stream on a GPU.
CURRENT_STREAM: dict[str, Callable[[int], int]] = {
    "cuda": lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
}


@functools.cache
def _check_version_counters() -> None:
    """Checks the offsets against the loaded torch. It follows a pointer only once that looks right."""
    with _torch_compat.DisableTorchDispatch(), torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        # The first two share a counter.
        tensors = tensor, tensor.detach(), tensor.data
        own, shared, other = (_core.word_at(tensor_id(each) + _COUNTER_OFFSET) for each in tensors)
        storage = _core.word_at(tensor_id(tensor) + _STORAGE_OFFSET)
        if storage == storage_id(tensor.untyped_storage()) and own == shared != other:
            before = version_of(tensor)
            ctypes.c_uint32.from_address(own + _COUNT_OFFSET).value += 7
            if version_of(tensor) == before + 7:
                return
    raise BufferError(
        "autograd cannot be told of a write, because this release of torch lays out a tensor in an unknown "
        "way; install a release that tensorway's docs/install.md lists"
    )


def _version_counter(tensor: Any) -> tuple[int, Any]:
    """The address of the count, or 0 for an inference tensor, and an alias that keeps it but no graph."""
    _check_version_counters()
    with _torch_compat.DisableTorchDispatch():
        alias = tensor.detach()
    counter = _core.word_at(tensor_id(alias) + _COUNTER_OFFSET)
    return counter and counter + _COUNT_OFFSET, alias


class ReferenceCounts:
    """The live counts of references to a tensor's version counter and to its storage.

    The storage's includes one for its Python object. Raises `ValueError` for an inference tensor.
    """

    def __init__(self, tensor: Any) -> None:
        count, alias = _version_counter(tensor)
        if not count:
            raise ValueError("it has no version counter")
        storage = alias.untyped_storage()
        self._owners = alias, storage
        self.version_counter = ctypes.c_uint32.from_address(count - _COUNT_OFFSET + _REFERENCES_OFFSET)
        self.storage = ctypes.c_uint32.from_address(storage_id(storage) + _REFERENCES_OFFSET)


def _forbid_resizing(storage: Any) -> None:
    """Makes a shared-memory storage non-resizable: `resize_(0)` would unmap it under a transfer."""
    # A NumPy view is the only way to that flag from Python. Without NumPy, only later transfers notice.
    with _torch_compat.DisableTorchDispatch(), suppress(RuntimeError):
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def hold(
    tensor: Any,
    address: int,
    size: int,
    extent: tuple[int, int],
    writes: bool,
    gpu: int | None = None,
    stream: int = 0,
) -> _core.Buffer:
    """A buffer in the storage of `tensor`. `extent` is the `byte_extent` of its elements from `address`."""
    storage = tensor.untyped_storage()
    # This also ends a copy on write.
    data = storage.data_ptr()
    if size and not (data and data <= address + extent[0] and address + extent[1] <= data + storage.nbytes()):
        raise BufferError(
            "its storage has been freed, shrunk or moved; use the tensor while it has its memory, and take "
            "NumPy views of it anew"
        )
    # `is_shared` is true of every storage on a GPU.
    shared = gpu is None and storage.is_shared()
    version, alias = _version_counter(tensor) if writes else (0, None)
    fields = storage_id(storage), data, shared
    owner: object = storage, alias
    if shared and storage.resizable():
        _forbid_resizing(storage)
    elif not storage.resizable():
        # Freeing borrowed memory, such as NumPy's, takes the GIL. So the last hold is one that Python drops.
        owner = _core.hold_tensor(address, size, gpu, stream, fields, 0, owner)
    return _core.hold_tensor(address, size, gpu, stream, fields, version, owner)


def _check_plain_tensor(tensor: Any) -> None:
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            advice = "to_local() or full_tensor()" if hasattr(kind, "to_local") else "the tensors inside it"
            raise BufferError(
                f"it is a {kind.__name__}, a subclass with more to it than its bytes; pass {advice}"
            )
        refuse_extra_state(tensor, MARKER_ATTRIBUTES, "pass as_subclass(torch.Tensor) for just those")
    if tensor.is_nested:
        raise BufferError("it is a nested tensor; pass unbind()")
    if tensor.layout is not torch.strided:
        raise BufferError(f"its layout is {tensor.layout}; pass to_dense(), or its indices and values")
    if tensor.is_quantized:
        raise BufferError("it is quantized; pass dequantize(), or int_repr() and its scales")
    if tensor.is_conj():
        raise BufferError("it is a lazily conjugated view; use resolve_conj()")
    if tensor.is_neg():
        raise BufferError("it is a lazily negated view; use resolve_neg()")


@functools.cache
def _name_of(dtype: Any) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in DLPACK_TYPES:
        raise BufferError(f"its type, {dtype}, is unknown; view it as bytes")
    return name


def view_of_tensor(tensor: Any, streams: Streams, writes: bool) -> View:
    _check_plain_tensor(tensor)
    gpu, stream = None, 0
    if not tensor.is_cpu:
        if tensor.device.type not in CURRENT_STREAM or torch.version.hip:
            raise BufferError(f"it is on {tensor.device}, which is neither the CPU nor a CUDA device")
        gpu = tensor.device.index
        stream = streams.after_current(gpu, functools.partial(CURRENT_STREAM[tensor.device.type], gpu))
    layout, width = Layout(_name_of(tensor.dtype), tuple(tensor.shape)), tensor.element_size()
    size = tensor.numel() * width
    strides = None if tensor.is_contiguous() else tuple(stride * width for stride in tensor.stride())
    extent = (0, size) if strides is None else byte_extent(layout.shape, strides, width)
    return View(hold(tensor, tensor.data_ptr(), size, extent, writes, gpu, stream), layout, strides)
