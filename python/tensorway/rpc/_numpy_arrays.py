"""NumPy arrays in `out=`, and in the results that land there. Both go as tensors over the arrays' memory."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .. import InvalidArgument, _core
from .._arrays import host_targets
from . import _native


def _torch_type(array: Any) -> torch.dtype | None:
    found = getattr(torch, array.dtype.name, None)
    return found if isinstance(found, torch.dtype) and array.dtype.isnative else None


def _has_tensor_strides(array: Any) -> bool:
    pairs = zip(array.shape, array.strides, strict=True)
    return all(length <= 1 or (stride >= 0 and stride % array.itemsize == 0) for length, stride in pairs)


def _tensor_over(array: Any, dtype: torch.dtype) -> torch.Tensor:
    # The buffer protocol has no format for some types, such as bfloat16.
    return _native.tensor_over(array if array.itemsize > 8 else array.view(f"u{array.itemsize}"), dtype)


def target_of(value: Any) -> torch.Tensor | None:
    """A tensor over an array in `out`; None for what is no array. Raises if it cannot be received into."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray):
        return None
    # As for a tensor, its dimensions may lie in any order.
    order = sorted(range(value.ndim), key=lambda dim: -value.strides[dim])
    (view,) = host_targets([value if value.flags.c_contiguous else value.transpose(order)])
    if (dtype := _torch_type(value)) is None:
        raise InvalidArgument(
            f"`out` cannot take an array of type {value.dtype}, which torch lacks; view it and the result as "
            "integers"
        )
    _core.note_writes([view.buffer])
    # Its base holds the memory, which may be a torch storage's.
    return _tensor_over(numpy.ndarray(value.shape, value.dtype, view.buffer, strides=value.strides), dtype)


def reduce_in_place(array: Any) -> Any:
    if (dtype := _torch_type(array)) is None:
        return NotImplemented
    source = array if _has_tensor_strides(array) else array.copy()
    return _array_over, (type(array), _tensor_over(source, dtype), array.dtype)


def _array_over(ndarray: Any, tensor: torch.Tensor, dtype: Any) -> Any:
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return ndarray(tuple(tensor.shape), dtype, _native.TensorMemory(tensor), strides=strides)
