"""Sends torch's operators to the active mesh."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..rpc import _native
from ._active import backward_pass, current, state
from ._errors import Refused
from ._fetch import read_now
from ._inference import infer

_aten, _profiler = torch.ops.aten, torch.ops.profiler

Kwargs = dict[str, Any] | None


def _by_name(func: OpOverload, args: tuple[Any, ...], kwargs: Kwargs) -> dict[str, Any]:
    return {parameter.name: value for parameter, value in zip(func._schema.arguments, args, strict=False)} | (
        kwargs or {}
    )


def plan_operator(func: OpOverload, args: tuple[Any, ...], kwargs: Kwargs) -> _native.Plan | None:
    """None if its result is a value that only a worker knows."""
    if torch.Tag.data_dependent_output in func.tags:
        return None
    writes = {each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write}
    named = _by_name(func, args, kwargs)
    # These do not declare it.
    if "batch_norm" in func._schema.name and named.get("training"):
        writes |= {"running_mean", "running_var"}
    found = [
        (name, leaf) for name, value in named.items() for leaf in tree_leaves(value) if torch.is_tensor(leaf)
    ]

    def run(fakes: list[torch.Tensor]) -> object:
        pending = iter(fakes)
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, lambda _: next(pending), (args, kwargs or {}))
        return func(*fake_args, **fake_kwargs)

    return infer(
        [leaf for _, leaf in found], run, [index for index, (name, _) in enumerate(found) if name in writes]
    ).plan


def _on_mesh(value: object) -> bool:
    from ._tensor import Tensor

    return isinstance(value, Tensor)


def _upload(local: torch.Tensor, mesh: Any, stream: Any) -> Any:
    # A copy, since the program may change its own before this has left.
    with _disable_current_modes():
        copy = local.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    uploaded = mesh._place.upload(stream._id, copy)
    return (
        uploaded if local.is_cpu else dispatch(_aten._to_copy.default, (uploaded,), {"device": local.device})
    )


def _constant(local: torch.Tensor) -> Any:
    """What `torch.tensor` has made."""
    mesh, stream, _ = current()
    return NotImplemented if mesh is None or _on_mesh(local) else _upload(local, mesh, stream)


def _copy(target: Any, source: torch.Tensor, non_blocking: bool = False) -> Any:
    if not _on_mesh(target) or _on_mesh(source):
        return NotImplemented
    return dispatch(_aten.copy_.default, (target, _upload(source, target.mesh, target.stream)), None)


def _detach(tensor: torch.Tensor) -> Any:
    if _on_mesh(tensor):
        return _native.detached(tensor)
    return _aten.detach.default(tensor)


# These give `NotImplemented` to be treated like the rest.
_SPECIAL: dict[object, Callable[..., Any]] = {
    _aten.lift_fresh.default: _constant,
    _aten.copy_.default: _copy,
    _aten.detach.default: _detach,
    _aten._local_scalar_dense.default: lambda tensor: (
        read_now(torch.Tensor.item, tensor) if _on_mesh(tensor) else tensor.item()
    ),
    _profiler._record_function_enter_new.default: _profiler._record_function_enter_new,
    _profiler._record_function_exit._RecordFunction: _profiler._record_function_exit._RecordFunction,
}


def dispatch(func: OpOverload, args: tuple[Any, ...], kwargs: Kwargs) -> Any:
    special = _SPECIAL.get(func)
    if special is not None and (result := special(*args, **kwargs or {})) is not NotImplemented:
        return result
    mesh, stream, chosen_in = state.target
    if chosen_in == backward_pass() and mesh is not None:
        place = mesh._place
    elif any(map(_on_mesh, tree_leaves((args, kwargs)))):
        if chosen_in == backward_pass():
            raise ValueError(f"{func} has a mesh tensor, but there is no active mesh; use active_mesh")
        # A backward pass follows its tensors.
        place = None
    else:
        mesh, stream, _ = current()
        if mesh is None or any(map(torch.is_tensor, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs or {})
        place = mesh._place
    try:
        result = _native.run_operator(func, args, kwargs, place, stream._id)
    except Refused as refused:
        if func.overloadpacket in (_aten.eq, _aten.ne) and not any(map(_on_mesh, args)):
            # Python would swallow the refusal, and take two local tensors for unequal.
            return func(*args, **kwargs or {})
        state.refusal = str(refused.naming(func, _by_name(func, args, kwargs)))
        raise refused.naming(func, _by_name(func, args, kwargs)) from None
    return read_now(func, *args, **kwargs or {}) if result is NotImplemented else result


class Interception(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Catches the operators that have no mesh tensor among their arguments, too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: Kwargs = None
    ) -> Any:
        return dispatch(func, args, kwargs)
