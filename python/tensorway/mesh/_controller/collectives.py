"""`reduce` and `to_mesh` on the controller, and their gradients.

A backward pass gives the gradient of the sum of all ranks' losses.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

import torch

from ...rpc._native import NDSlice, is_on_mesh
from .active import active_target, active_target_of, method_stream, stream_of
from .errors import TensorArgumentError
from .functions import internal_function
from .grid import RankGrid, mesh_of

_T = TypeVar("_T", bound=torch.Tensor)

_BITWISE = "band", "bor", "bxor"
_REDUCTIONS = "sum", "avg", "product", "min", "max", *_BITWISE, "stack"
# Beyond this, copying gradients together costs more than a collective for each.
_BUCKET_BYTES = 4 << 20


@internal_function("commands.coordinate")
def coordinate(mesh: RankGrid, dim: str) -> torch.Tensor:
    """Each rank's coordinate along `dim`, as a scalar tensor."""
    return torch.empty((), dtype=torch.int64)


@internal_function("collectives.reduce", collective=True)
def _reduction(
    tensor: torch.Tensor,
    spec: object,
    mesh: RankGrid,
    dim: str,
    reduction: str,
    scatter: bool,
    in_place: bool,
) -> torch.Tensor:
    if in_place:
        return tensor.zero_()
    shape = tensor.shape[1:] if scatter else tensor.shape
    return tensor.new_empty((mesh.size(dim), *shape) if reduction == "stack" else shape)


@internal_function("collectives.average", collective=True)
def _average(tensors: list[torch.Tensor], spec: object, mesh: RankGrid, dim: str) -> None:
    for tensor in tensors:
        tensor.zero_()


def _issue_reduction(
    tensor: torch.Tensor, dim: str, reduction: str, scatter: bool, in_place: bool = False
) -> Any:
    spec = tuple(tensor.shape), tensor.dtype, tensor.device.type
    with active_target(mesh_of(tensor), method_stream(tensor)):
        return _reduction(tensor, spec, mesh_of(tensor), dim, reduction, scatter, in_place)


def _check_reduction(tensor: torch.Tensor, dim: str, reduction: str, scatter: bool) -> None:
    size = mesh_of(tensor).size(dim)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}: got {reduction!r}")
    if scatter and tensor.shape[:1] != (size,):
        raise ValueError(
            f"to scatter along {dim}, the leading size must be {size}: got {tuple(tensor.shape)}"
        )
    whole = not tensor.is_floating_point() and not tensor.is_complex()
    unsupported = {"avg": whole, "sum": False, "stack": False}.get(reduction, tensor.is_complex())
    if unsupported or (reduction in _BITWISE and not whole):
        raise TypeError(f"reduction {reduction!r} does not take {tensor.dtype}")


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, dim: str, reduction: str, scatter: bool) -> Any:
        result = _issue_reduction(tensor, dim, reduction, scatter)
        context.how = dim, reduction, scatter
        if reduction in ("product", "min", "max"):
            context.save_for_backward(tensor)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        dim, reduction, scatter = context.how
        if reduction == "stack":
            return reduce(gradient, dim, "stack" if scatter else "sum", scatter=True), None, None, None
        total: torch.Tensor = reduce(gradient, dim, "stack" if scatter else "sum")
        mesh = mesh_of(gradient)
        if reduction == "avg":
            total = total / mesh.size(dim)
        elif reduction == "product":
            everyone = reduce(context.saved_tensors[0], dim, "stack")
            with active_target_of(gradient):
                total = total * everyone.index_fill(0, coordinate(mesh, dim).to(everyone.device), 1).prod(0)
        elif reduction != "sum":
            (tensor,) = context.saved_tensors
            # Ranks that tie for the extreme share the gradient.
            chosen = (tensor == reduce(tensor, dim, reduction)).to(total.dtype)
            total = total * chosen / reduce(chosen, dim)
        return total, None, None, None


def reduce(tensor: _T, dim: str, reduction: str = "sum", scatter: bool = False) -> _T:
    _check_reduction(tensor, dim, reduction, scatter)
    result: _T = _Reduce.apply(tensor, dim, reduction, scatter)  # type: ignore[no-untyped-call]
    return result


def reduce_in_place(tensor: _T, dim: str, reduction: str) -> _T:
    if reduction == "stack":
        raise ValueError("stack changes the shape, so it cannot be done in place")
    _check_reduction(tensor, dim, reduction, False)
    if tensor.requires_grad and torch.is_grad_enabled():
        with active_target(mesh_of(tensor), method_stream(tensor)):
            tensor.copy_(_Reduce.apply(tensor.clone(), dim, reduction, False))  # type: ignore[no-untyped-call]
    else:
        _issue_reduction(tensor, dim, reduction, False, in_place=True)
    return tensor


def average_gradients(parameters: Iterable[torch.Tensor] | torch.Tensor, dim: str) -> None:
    """Replaces each `.grad` by its mean among the ranks that differ only along `dim`, as DDP does.

    Small gradients share a collective. A parameter without a gradient is left out.
    """
    given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not given:
        raise ValueError("average_gradients got no parameters; an iterator over them serves only once")
    if not all(map(is_on_mesh, given)):
        raise TypeError("average_gradients got a local tensor; put the model on the mesh with replicate")
    gradients: list[Any] = [parameter.grad for parameter in given]
    kinds: dict[object, list[torch.Tensor]] = {}
    for gradient in {id(each): each for each in gradients if each is not None}.values():
        kinds.setdefault(
            (mesh_of(gradient), stream_of(gradient), gradient.dtype, gradient.device), []
        ).append(gradient)
    for kind in kinds.values():
        first = kind[0]
        _check_reduction(first, dim, "avg", False)
        with active_target_of(first), torch.no_grad():
            for bucket in _buckets(kind):
                spec = (sum(each.numel() for each in bucket),), first.dtype, first.device.type
                _average(bucket, spec, mesh_of(first), dim)


def _buckets(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    buckets: list[list[torch.Tensor]] = []
    room = -1
    for tensor in sorted(tensors, key=lambda each: each.nbytes):
        if tensor.nbytes > room:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(tensor)
        room -= tensor.nbytes
    return buckets


@lru_cache(maxsize=256)
def _receivers(source: RankGrid, dest: RankGrid) -> NDSlice:
    """The ranks of `dest`, ordered so that each rank of `source` in turn sends to an equal run of them."""
    if source._workers is not dest._workers:
        raise ValueError("to_mesh cannot leave its Context")
    for name in source.names:
        if name not in dest.names:
            raise ValueError(
                f"{dest} has no dimension {name!r}; pick one rank of it with slice_mesh({name}=...)"
            )
        if source.size(name) != dest.size(name):
            raise ValueError(f"dimension {name!r} differs in size between {source} and {dest}")
    order = [*source.names, *(name for name in dest.names if name not in source.names)]
    dims, ranks = [dest.names.index(name) for name in order], dest.processes
    return NDSlice(ranks.offset, [ranks.sizes[dim] for dim in dims], [ranks.strides[dim] for dim in dims])


def _transfer(tensor: torch.Tensor, source: RankGrid, dest: RankGrid, result_on: RankGrid) -> Any:
    """Ranks of `result_on` outside `dest` get zeros."""
    try:
        return source._handle.transfer(
            result_on._handle, method_stream(tensor)._id, tensor, _receivers(source, dest)
        )
    except TensorArgumentError as error:
        raise error.for_user("to_mesh", {"self": tensor}) from None


class _ToMesh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, source: RankGrid, dest: RankGrid) -> Any:
        context.meshes = mesh_of(tensor), source, dest
        return _transfer(tensor, source, dest, dest)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        whole, source, dest = context.meshes
        repeated = [name for name in dest.names if name not in source.names]
        for name in repeated:
            gradient = reduce(gradient, name)
        return _transfer(gradient, dest(**dict.fromkeys(repeated, 0)), source, whole), None, None


def to_mesh(tensor: _T, selection: dict[str, int | slice], dest: RankGrid) -> _T:
    if not isinstance(dest, RankGrid):
        raise TypeError(f"to_mesh takes a DeviceMesh, not {type(dest).__name__}")
    source = mesh_of(tensor)(**selection) if selection else mesh_of(tensor)
    result: _T = _ToMesh.apply(tensor, source, dest)  # type: ignore[no-untyped-call]
    return result
