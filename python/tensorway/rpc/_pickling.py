"""The parts of pickling that must be Python. The extension itself handles plain tensors and parameters."""

from __future__ import annotations

import copyreg
import io
import pickle
import sys
import weakref
from collections.abc import Callable
from functools import partial, reduce
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from .. import InvalidArgument, _torch_compat
from .._torch_compat import OpOverload, OpOverloadPacket
from . import _borrowing, _main_module, _native, _numpy_arrays, _operators

_PROTOCOL = 5
_DEFINITION_CODE = int.from_bytes(b"TWY\0", "big")
_TENSOR_CODE = _DEFINITION_CODE + 1
_MESSAGE = SimpleNamespace(write=_native.write)
_STANDARD_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
# It arrives with a `grad_fn` if its message is part of an autograd graph.
_GRAPH_MARKER = torch.empty(0, device="cpu", requires_grad=True)

# The classes that this process has sent by value, or has received so.
_classes_by_value: weakref.WeakSet[type] = weakref.WeakSet()


class _ByReference(pickle.Pickler):
    reducer_override = staticmethod(_native.reduce)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        reduced = _native.reduce(value)
        # cloudpickle would also copy what `__main__` defines, and a class's copy fails `isinstance`.
        if reduced is not NotImplemented or (
            isinstance(value, type | FunctionType) and _is_importable(value)
        ):
            return reduced
        reduced = super().reducer_override(value)
        if not isinstance(value, type) or not isinstance(reduced, tuple) or len(reduced) < 6:
            return reduced
        _classes_by_value.add(value)
        return *reduced[:5], partial(_fill_class, reduced[5])


def _fill_class(set_state: Callable[[type, Any], object], kind: type, state: Any) -> None:
    """cloudpickle finds a class that is here already, but would reset its attributes and methods."""
    if kind not in _classes_by_value:
        set_state(kind, state)
        _classes_by_value.add(kind)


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
    if isinstance(value, torch.jit.ScriptModule):
        return _reduce_script_module(value)
    # A storage travels as a tensor, or its bytes would be copied into the pickle.
    dtype = value.dtype if isinstance(value, torch.TypedStorage) else None
    untyped = value if dtype is None else _torch_compat.untyped_storage_of(value)
    return _storage, (torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped), dtype)


def _reduce_script_module(module: torch.jit.ScriptModule) -> Any:
    devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise InvalidArgument(f"cannot send a TorchScript module that lies on {names}; move it to one device")
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    # The device map takes this tensor to where the module belongs.
    device_marker = torch.empty(0, device=devices.pop() if devices else "cpu")
    # The saved bytes have no place in the autograd graph. So each parameter's gradient returns through a
    # tensor of its shape that has a single element of memory.
    with torch.enable_grad():
        edges = {
            name: _PassGradient.apply(  # type: ignore[no-untyped-call]
                torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape).detach(),
                tensor,
            )
            for name, tensor in _named_tensors(module).items()
            if tensor.requires_grad
        }
    return _script_module, (saved.getvalue(), device_marker, edges)


def _script_module(saved: bytes, device_marker: torch.Tensor, edges: dict[str, torch.Tensor]) -> Any:
    module = torch.jit.load(io.BytesIO(saved), map_location=device_marker.device)  # type: ignore[no-untyped-call]
    tensors = _named_tensors(module)
    with torch.enable_grad():
        for name, edge in edges.items():
            # In place, since the module may have other references to a parameter, as an LSTM does.
            if edge.grad_fn is not None:
                _PassGradient.apply(tensors[name].requires_grad_(False), edge)  # type: ignore[no-untyped-call]
    return module


def _named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict((*module.named_parameters(), *module.named_buffers()))


class _PassGradient(torch.autograd.Function):
    """Has the gradient of `tensor` go to `source`, and leaves its values alone."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        context.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradients[0]


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Splits a subclass, or a tensor with attributes, into a plain tensor and the rest."""
    kind = type(tensor)
    if (
        kind.__reduce_ex__ not in _STANDARD_REDUCERS
        or kind in copyreg.dispatch_table
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        # Its own reducer ends in plain tensors and storages, which come back here.
        if not tensor.requires_grad:
            return NotImplemented
        return _guard_gradient, (_ByOwnReducer(tensor), _GRAPH_MARKER)
    with _torch_compat.DisableTorchFunctionSubclass():
        # Unlike `detach`, this leaves it in its graph.
        arguments = kind, torch.Tensor.as_subclass(tensor, torch.Tensor), tensor.requires_grad
    state = _torch_compat.get_object_state(tensor)
    return _subclass, arguments, state or None, None, None, _set_state


class _ByOwnReducer:
    """Is pickled as `tensor` would be without this module."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Any:
        registered = copyreg.dispatch_table.get(type(self._tensor))
        reduced: Any = registered(self._tensor) if registered else self._tensor.__reduce_ex__(_PROTOCOL)  # type: ignore[no-untyped-call]
        # pickle would take `copyreg.__newobj__` to be about this object's class.
        return partial(reduced[0]), *reduced[1:]


def _guard_gradient(tensor: Any, graph_marker: torch.Tensor) -> Any:
    """Fails a backward pass that reaches a tensor which its own reducer has cut from the sender's graph."""
    received = graph_marker.grad_fn
    if (
        received
        and getattr(tensor, "requires_grad", False)
        and not _leads_to(tensor.grad_fn, received.name())
    ):
        kind = type(tensor).__name__

        def refuse(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                raise InvalidArgument(
                    f"the gradient of a {kind} cannot go back to the worker that sent it; send the plain "
                    "tensors inside it, such as its to_local(), or detach it"
                )

        tensor.register_hook(torch.utils.hooks.unserializable_hook(refuse))  # type: ignore[no-untyped-call]
    return tensor


def _leads_to(node: torch.autograd.graph.Node | None, name: str) -> bool:
    return node is not None and (
        node.name() == name or any(_leads_to(earlier, name) for earlier, _ in node.next_functions)
    )


def _subclass(kind: type[torch.Tensor], plain: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    if plain.grad_fn is not None:
        with torch.enable_grad():
            return plain.as_subclass(kind)
    return _torch_compat.make_subclass(kind, plain, requires_grad)


def _set_state(tensor: torch.Tensor, state: Any) -> None:
    # Tensor's own method reads a legacy format, not attributes.
    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        _torch_compat.set_object_state(tensor, state)
    else:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]


def _storage(whole: torch.Tensor, dtype: torch.dtype | None) -> Any:
    untyped = whole.untyped_storage()
    return untyped if dtype is None else _torch_compat.typed_storage(untyped, dtype)


def install() -> None:
    # An extension code spares unpickling an import in each call.
    copyreg.add_extension(_native.__name__, "definition", _DEFINITION_CODE)
    # Not under its own name: pickle does not memoize codes, which would slow a message that has many tensors.
    copyreg.add_extension(_native.__name__, "first_tensor", _TENSOR_CODE)
    seeded = pickle.Pickler(io.BytesIO(), _PROTOCOL)
    seeded.memo = {id(_native.first_tensor): (0, _native.first_tensor)}
    prefix = pickle.EXT4 + _TENSOR_CODE.to_bytes(4, "little") + pickle.MEMOIZE + pickle.POP
    _native.install_memo(seeded.memo, prefix)
    _borrowing.install()
    _main_module.install()
    _native.install_arrays(_numpy_arrays.target_of)
    _native.install_pickling(
        lambda: _ByReference(_MESSAGE, _PROTOCOL),
        lambda value: _ByValue(_MESSAGE, _PROTOCOL).dump(value),
        (
            torch.Tensor,
            torch.UntypedStorage,
            torch.TypedStorage,
            OpOverload,
            OpOverloadPacket,
            torch.jit.ScriptModule,
        ),
        _reduce_special,
        _numpy_arrays.reduce_in_place,
    )
