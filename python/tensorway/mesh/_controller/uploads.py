"""Sends local tensors to a mesh."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch

from ..._torch_compat import disable_dispatch_modes
from ...rpc import _native
from .active import Stream, active_target, require_mesh
from .grid import RankGrid

_T = TypeVar("_T")


def _require_dense(local: torch.Tensor) -> None:
    if local.layout != torch.strided or local.is_nested or local.is_quantized or local.is_meta:
        raise TypeError("a mesh takes only dense tensors with data; convert this one first, as with to_dense")


def _snapshot(local: torch.Tensor) -> torch.Tensor:
    """Copies it to the CPU, since the program may change the tensor before its batch is sent."""
    with disable_dispatch_modes():
        return local.detach().to("cpu", copy=True)


def _on_device_of(local: torch.Tensor, uploaded: torch.Tensor, mesh: RankGrid, stream: Stream) -> Any:
    if local.is_cpu:
        return uploaded
    with active_target(mesh, stream):
        return uploaded.to(local.device)


def remember_counter(tensor: torch.Tensor, value: float) -> None:
    """Lets `item()` return `value` without a wait, until the next write. Only for small integers."""
    if value.is_integer() and 0 <= value <= 2**24:
        _native.set_known_scalar(tensor, value)


def upload(local: torch.Tensor, mesh: RankGrid, stream: Stream) -> Any:
    """Sends the whole tensor to each rank."""
    _require_dense(local)
    snapshot = _snapshot(local)
    uploaded = mesh._handle.upload(stream._id, snapshot)
    if snapshot.ndim == 0 and snapshot.dtype in (torch.float32, torch.float64):
        with disable_dispatch_modes():
            remember_counter(uploaded, snapshot.item())
    return _on_device_of(local, uploaded, mesh, stream)


def _find(roots: Iterable[object], kinds: tuple[type, ...]) -> dict[int, Any]:
    """The objects of those types that a deep copy would meet, by `id`. It does not search inside them."""
    pending, seen, found = list(roots), set(), {}
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, type | FunctionType | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, kinds):
            found[id(value)] = value
        else:
            pending += gc.get_referents(value)
    return found


def _copy_with(obj: _T, send: Callable[[torch.Tensor], torch.Tensor]) -> _T:
    """A deep copy in which each local tensor is what `send` makes of it."""
    sent: dict[int, Any] = {}
    for key, local in _find([obj], (torch.Tensor,)).items():
        if _native.is_on_mesh(local):
            continue
        if local.grad_fn is not None and torch.is_grad_enabled():
            raise ValueError("a gradient cannot flow from a mesh back to a local tensor; detach that first")
        sent[key] = send(local).requires_grad_(local.requires_grad and local.is_leaf)
        if isinstance(local, torch.nn.Parameter):
            sent[key] = torch.nn.Parameter(sent[key], local.requires_grad)
    return copy.deepcopy(obj, sent)


def replicate(obj: _T) -> _T:
    """Deep-copies a local module, or any nested structure of tensors, to every rank of the active mesh.

    Tied weights stay tied. Copy an optimizer together with its model, as `replicate((model, optimizer))`.
    """
    mesh, stream = require_mesh("replicate")
    found = _find([obj], (torch.Tensor, torch.optim.Optimizer))
    for optimizer in found.values():
        if isinstance(optimizer, torch.optim.Optimizer) and any(
            id(parameter) not in found for group in optimizer.param_groups for parameter in group["params"]
        ):
            raise ValueError(
                "the copy of an optimizer would train copies of its parameters that no model has; "
                "use replicate((model, optimizer))"
            )
    return _copy_with(obj, lambda local: upload(local, mesh, stream))


def scatter(tensor: _T, dim: str) -> _T:
    """Splits a local tensor's leading axis evenly along `dim` of the active mesh. Each rank gets its part.

    Given a nested structure, such as a batch in a dict, it splits every tensor in it.
    """
    mesh, stream = require_mesh("scatter")
    size, found = mesh.size(dim), _find([tensor], (torch.Tensor,)).values()
    if not found or any(map(_native.is_on_mesh, found)):
        raise TypeError(
            "scatter takes local tensors; make them outside active_mesh, or under active_mesh(None)"
        )
    receivers = [mesh(**{dim: index})._handle for index in range(size)]

    def send(local: torch.Tensor) -> Any:
        _require_dense(local)
        if local.ndim == 0 or len(local) % size:
            raise ValueError(
                f"to scatter along {dim}, the leading size must be a multiple of {size}: got "
                f"{tuple(local.shape)}. For a DataLoader, set drop_last=True"
            )
        with disable_dispatch_modes():
            parts = [_snapshot(part) for part in local.detach().tensor_split(size)]
        return _on_device_of(local, mesh._handle.scatter(stream._id, parts, receivers), mesh, stream)

    return _copy_with(tensor, send)
