"""Which collective of c10d makes each reduction."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._torch_compat import start_all_gather, start_reduce_scatter

_NATIVE_TYPES = {torch.int8, torch.uint8, torch.int32, torch.int64, torch.complex64, torch.complex128}
_NATIVE_TYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_ARITHMETIC = {"sum": "SUM", "avg": "SUM", "product": "PRODUCT", "min": "MIN", "max": "MAX"}
_FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def plan_reduction(
    tensor: torch.Tensor, size: int, reduction: str, scatter: bool
) -> tuple[Callable[[Any], Any], Callable[[], torch.Tensor]]:
    """Allocates, and returns a function that starts the collective on a group and one that makes its result.

    The collective may overwrite `tensor`, which must be contiguous.
    """
    # Gathers and folds locally where Gloo and NCCL lack the reduction or differ in it, and for Gloo's
    # reduce-scatter, which cannot be polled.
    if reduction not in _ARITHMETIC or tensor.dtype not in _NATIVE_TYPES or (scatter and tensor.is_cpu):
        gathered = torch.empty_like(tensor) if scatter else tensor.new_empty((size, *tensor.shape))
        source, target = (each.view(-1).view(torch.uint8) for each in (tensor, gathered))

        def gather(group: Any) -> Any:
            return (
                group.alltoall_base(target, source, [], [])
                if scatter
                else start_all_gather(group, target, source)
            )

        return (
            gather,
            lambda: gathered if reduction == "stack" else functools.reduce(_FOLDS[reduction], gathered),
        )
    options: Any = dist.ReduceScatterOptions() if scatter else dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, _ARITHMETIC[reduction])
    result = tensor.new_empty(tensor.shape[1:]) if scatter else tensor
    source, target = (
        (torch.view_as_real(each) if each.is_complex() else each).view(-1) for each in (tensor, result)
    )

    def combine(group: Any) -> Any:
        return (
            start_reduce_scatter(group, target, source, options)
            if scatter
            else group.allreduce([target], options)
        )

    return combine, lambda: result
