"""Parts of tensors: given by the user, or worked out from a `DTensor`'s placements."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgument


@dataclass(frozen=True, eq=False)
class Shard:
    """Says which part of a larger tensor an array holds.

    Attributes:
        array: The part itself, which may be a strided view.
        offset: The index of its first element in the whole tensor, with one number for each dimension.
        shape: The shape of the whole tensor.
    """

    array: Any
    offset: Sequence[int]
    shape: Sequence[int]

    def __post_init__(self) -> None:
        for field in "offset", "shape":
            numbers = tuple(map(operator.index, getattr(self, field)))
            if not all(0 <= number < 2**63 for number in numbers):
                raise InvalidArgument(
                    f"a shard's {field} must not be negative, or over 64 bits: got {numbers}"
                )
            object.__setattr__(self, field, numbers)


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_tensors(dtensors: Sequence[Any]) -> list[Any]:
    if not dtensors:
        return []
    with sys.modules["torch"].no_grad():
        return [dtensor.to_local() for dtensor in dtensors]


def _order_of_cuts(placements: Sequence[Any], mesh_shape: Sequence[int], dim: int) -> list[int] | None:
    """The mesh's dimensions that cut `dim` of the tensor, first cut first. None if the result is no box.

    They cut from left to right, except for one with a `split_factor`, as FSDP2 has on top of tensor
    parallelism. That says into how many parts the dimensions to its right have cut the tensor before it.
    """
    left = [axis for axis, placement in enumerate(placements) if getattr(placement, "dim", None) == dim]
    order: list[int] = []
    while left:
        for axis in left:
            parts = math.prod(mesh_shape[earlier] for earlier in order if earlier > axis)
            if mesh_shape[axis] == 1 or getattr(placements[axis], "split_factor", 1) == parts:
                break
        else:
            return None
        left.remove(axis)
        order.append(axis)
    return order


def shard_of_dtensor(name: str, dtensor: Any) -> Shard | None:
    """This process's part. None if it is not in the tensor's mesh."""
    placements, mesh = dtensor.placements, dtensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None

    def refusal(problem: str) -> InvalidArgument:
        return InvalidArgument(f'cannot use tensor "{name}", with the placements {placements}: {problem}')

    if not all(placement.is_replicate() or hasattr(placement, "dim") for placement in placements):
        raise refusal("its local tensors are not parts of it; redistribute it first")
    offset, lengths = [0] * dtensor.ndim, list(dtensor.shape)
    for dim in {placement.dim for placement in placements if not placement.is_replicate()}:
        if (order := _order_of_cuts(placements, mesh.shape, dim)) is None:
            raise refusal("its local tensor is not one box of it; redistribute it first")
        for axis in order:
            # As `torch.chunk` cuts: the last parts may be shorter, or empty.
            step = -(-lengths[dim] // mesh.shape[axis])
            start = min(step * coordinate[axis], lengths[dim])
            offset[dim] += start
            lengths[dim] = min(step, lengths[dim] - start)
    (local,) = local_tensors([dtensor])
    if 0 in lengths and local.numel() == 0:
        # Frameworks differ on the other lengths of an empty shard.
        return Shard(local.view(lengths), offset, dtensor.shape)
    if list(local.shape) != lengths:
        raise refusal(f"its local shape is {list(local.shape)}, where they give {lengths}; pass a Shard")
    return Shard(local, offset, dtensor.shape)
