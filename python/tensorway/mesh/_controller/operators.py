"""Sends torch's operators to the active mesh."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._torch_compat import (
    OpOverload,
    current_backward_pass,
    dynamo_callback,
    item_operator,
    never_compile,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from ...rpc import _native
from ...rpc._native import is_on_mesh
from ...rpc._operators import qualified_name
from . import lstm
from .active import MeshDispatchMode, current, state, stream_of
from .errors import TensorArgumentError
from .grid import mesh_of
from .inference import infer, named_arguments
from .reads import read_agreed_value
from .uploads import remember_counter, upload

_aten = torch.ops.aten

Kwargs = dict[str, Any] | None


def _returns_tensors(func: OpOverload) -> bool:
    return any("Tensor" in str(result.type) for result in schema_of(func).returns)


def _returns_value(func: OpOverload) -> bool:
    return bool(schema_of(func).returns) and not _returns_tensors(func)


def _draws_random_numbers(func: OpOverload, named: dict[str, Any]) -> bool:
    if func.namespace != "aten":
        # Other libraries seldom tag their random operators.
        return True
    has_dropout = any(parameter.name == "dropout_p" for parameter in schema_of(func).arguments)
    return torch.Tag.nondeterministic_seeded in func.tags and (
        not has_dropout or bool(named.get("dropout_p"))
    )


def plan_operator(func: OpOverload, args: tuple[Any, ...], kwargs: Kwargs) -> _native.Plan | None:
    """Infers the operator's results. Returns None if it returns a number, which only a worker can compute."""
    if _returns_value(func):
        return None

    def run(fakes: list[torch.Tensor]) -> object:
        pending = iter(fakes)
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, lambda _: next(pending), (args, kwargs or {}))
        return func(*fake_args, **fake_kwargs)

    tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
    return infer(tensors, run, _draws_random_numbers(func, named_arguments(func, args, kwargs))).plan


def _constant(local: torch.Tensor) -> Any:
    """Uploads the local tensor that `torch.tensor` has made."""
    mesh, stream, _ = current()
    return NotImplemented if mesh is None or is_on_mesh(local) else upload(local, mesh, stream)


def _copy(target: Any, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not is_on_mesh(target) or is_on_mesh(source):
        return NotImplemented
    return _issue(_aten.copy_.default, (target, upload(source, mesh_of(target), stream_of(target))), None)


def _detach(tensor: torch.Tensor) -> Any:
    return _native.detached(tensor) if is_on_mesh(tensor) else NotImplemented


def _add_in_place(target: Any, other: object, **alpha: object) -> Any:
    """Tracks step counters on the controller, since an optimizer reads one for each parameter."""
    if type(other) is not int or alpha or not is_on_mesh(target):
        return NotImplemented
    known = _native.known_scalar(target)
    _issue(_aten.add_.Tensor, (target, other), None)
    if known is not None:
        remember_counter(target, known + other)
    return target


def _item(tensor: torch.Tensor) -> Any:
    if not is_on_mesh(tensor):
        return NotImplemented
    known = _native.known_scalar(tensor)
    return read_agreed_value(torch.Tensor.item, tensor) if known is None else known


# A handler returns `NotImplemented` to have the operator issued like any other.
_HANDLERS: dict[OpOverload, Callable[..., Any]] = {
    _aten.lift_fresh.default: _constant,
    _aten.copy_.default: _copy,
    _aten.detach.default: _detach,
    _aten.add_.Tensor: _add_in_place,
    item_operator: _item,
    _aten.mkldnn_rnn_layer_backward.default: lstm.backward,
}
# An operator's own hash is slow.
_HANDLERS_BY_ID = {id(func): handler for func, handler in _HANDLERS.items()}


def dispatch(
    self: object, func: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: Kwargs = None
) -> Any:
    """The `__torch_dispatch__` of the mode and of the tensor."""
    if dynamo_callback() or not isinstance(func, OpOverload):
        if state.target.mesh is None and not types:
            return func(*args, **kwargs or {})
        raise RuntimeError(
            "torch.compile, and operators such as torch.cond that use it, cannot run on the controller of a "
            "mesh. Call the plain function, or compile it in a remote function or with spawn"
        )
    handler = _HANDLERS_BY_ID.get(id(func))
    if handler is not None and (result := handler(*args, **kwargs or {})) is not NotImplemented:
        return result
    return _issue(func, args, kwargs, bool(types))


def _issue(func: OpOverload, args: tuple[Any, ...], kwargs: Kwargs, has_subclass: bool = True) -> Any:
    mesh, stream, backward_pass = state.target
    if backward_pass != current_backward_pass():
        # In a backward pass an operator runs where its tensors are, or else where the node's forward ran.
        mesh, stream, _ = (None, stream, 0) if has_subclass else current()
    elif mesh is None and has_subclass and not state.follows_tensors and _has_mesh_tensor(args, kwargs):
        raise ValueError(f"{func} has a mesh tensor, but there is no active mesh; use active_mesh")
    if mesh is None and not has_subclass:
        return func(*args, **kwargs or {})
    try:
        try:
            result = _native.run_operator(
                func, args, kwargs, None if mesh is None else mesh._handle, stream._id
            )
        except TensorArgumentError as error:
            raise error.for_user(func, named_arguments(func, args, kwargs)) from None
        return _run_without_command(func, args, kwargs or {}) if result is NotImplemented else result
    except TypeError as error:
        state.last_type_error = str(error)
        raise


def _has_mesh_tensor(args: tuple[Any, ...], kwargs: Kwargs) -> bool:
    return any(map(is_on_mesh, tree_leaves((args, kwargs))))


def _run_without_command(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves = tree_leaves((args, kwargs))
    if not _has_mesh_tensor(args, kwargs):
        if any(map(torch.is_tensor, leaves)) or not _returns_tensors(func):
            return func(*args, **kwargs)
    elif _returns_value(func):
        return read_agreed_value(func, *args, **kwargs)
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise TypeError(
            f"{func} cannot take a generator on a mesh. Leave it out and use torch.manual_seed, or draw "
            "under active_mesh(None) and send the numbers with replicate or scatter"
        )
    raise TypeError(
        f"{func} has an argument that cannot be sent to a mesh, such as a storage. Load and copy local "
        "tensors under active_mesh(None), and send them with replicate or scatter"
    )


def install_fast_path() -> None:
    """Lets an operator skip Python if one with the same inputs' layouts has been issued before."""
    _native.install_fast_path(MeshDispatchMode, set(map(qualified_name, _HANDLERS)))


# Otherwise `torch.compile` would trace it in place of the program's function.
never_compile(dispatch)
MeshDispatchMode.__torch_dispatch__ = dispatch  # type: ignore[method-assign]
