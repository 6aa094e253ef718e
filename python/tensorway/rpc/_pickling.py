"""The parts of pickling that must be Python. The extension sets plain tensors and parameters aside itself."""

from __future__ import annotations

import copyreg
import pickle
import sys
from functools import reduce
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch._ops import OpOverload, OpOverloadPacket

from . import _native, _operators

_PROTOCOL = 5
_MESSAGE = SimpleNamespace(write=_native.write)
_STANDARD_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


class _ByReference(pickle.Pickler):
    reducer_override = staticmethod(_native.reduce)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle would also copy what `__main__` defines, and a class's copy fails `isinstance`.
        if isinstance(value, type | FunctionType) and _is_importable(value):
            return NotImplemented
        reduced = _native.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _is_importable(value: type | FunctionType) -> bool:
    try:
        return reduce(getattr, value.__qualname__.split("."), sys.modules[value.__module__]) is value  # type: ignore[comparison-overlap]
    except (AttributeError, KeyError):
        return False


def _reduce_special(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _reduce_tensor(value)
    if isinstance(value, OpOverload | OpOverloadPacket):
        return _operators.by_name, (_operators.qualified_name(value),)
    # A storage would pickle its bytes.
    dtype = value.dtype if isinstance(value, torch.TypedStorage) else None
    untyped = value if dtype is None else value._untyped_storage
    return _storage, (torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped), dtype)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Splits a subclass, or a tensor with attributes, into a plain tensor and the rest."""
    kind = type(tensor)
    if (
        kind.__reduce_ex__ not in _STANDARD_REDUCERS
        or kind in copyreg.dispatch_table
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        # It has its own way, which comes down to plain tensors and storages.
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        # Unlike `detach`, this leaves it in its graph.
        arguments = kind, torch.Tensor.as_subclass(tensor, torch.Tensor), tensor.requires_grad
    state = torch._utils._get_obj_state(tensor)  # type: ignore[no-untyped-call]
    return _subclass, arguments, state or None, None, None, _set_state


def _subclass(kind: type[torch.Tensor], plain: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if plain.grad_fn is not None:
        with torch.enable_grad():
            return plain.as_subclass(kind)
    return torch.Tensor._make_subclass(kind, plain, requires_grad)


def _set_state(tensor: torch.Tensor, state: Any) -> None:
    # Tensor's own method reads a legacy format, not attributes.
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, state)  # type: ignore[no-untyped-call]
    else:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]


def _storage(whole: torch.Tensor, dtype: torch.dtype | None) -> Any:
    untyped = whole.untyped_storage()
    if dtype is None:
        return untyped
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def install() -> None:
    _native.install_pickling(
        lambda: _ByReference(_MESSAGE, _PROTOCOL),
        lambda value: _ByValue(_MESSAGE, _PROTOCOL).dump(value),
        (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, OpOverload, OpOverloadPacket),
        _reduce_special,
    )
