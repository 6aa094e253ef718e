"""Clips the gradients of a context by their norm over all workers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import autograd, rpc
from .._torch_compat import foreach_mul_, foreach_norm
from ._owners import on_owners, owner_of, wait_for_devices

# As in `torch.nn.utils.clip_grad_norm_`, so that the results agree.
_EPSILON = 1e-6


def clip_grad_norm_(
    context_id: int,
    params_rref: rpc.RRef[Tensor] | Iterable[rpc.RRef[Tensor]],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the context's gradients of these parameters in place, so that their norm is at most `max_norm`.

    The norm is that of all the gradients as one vector. A sparse gradient counts as its dense form.

    Args:
        context_id: The autograd context that holds the gradients.
        params_rref: References to the parameters, which may be on any workers.
        max_norm: The largest norm to allow.
        norm_type: The norm's order, which may be `math.inf`.
        error_if_nonfinite: Raises `RuntimeError` and scales nothing if the norm is NaN or infinite.

    Returns:
        The norm before clipping, on the CPU.
    """
    # Checks the id here: an owner cannot tell a wrong context from one in which it had no part.
    autograd.get_gradients(context_id)
    max_norm, norm_type = float(max_norm), float(norm_type)
    owned: dict[rpc.WorkerInfo, list[rpc.RRef[Tensor]]] = defaultdict(list)
    given: Iterable[Any] = [params_rref] if isinstance(params_rref, rpc.RRef | Tensor) else params_rref
    for parameter in given:
        owned[owner_of(parameter)].append(parameter)

    found = on_owners(_norms, {owner: (context_id, refs, norm_type) for owner, refs in owned.items()})
    norms = [part for parts in found.values() for part in parts]
    if not norms:
        return torch.zeros((), device="cpu")
    total: Tensor = torch.linalg.vector_norm(torch.cat(norms), norm_type)
    if error_if_nonfinite and not total.isfinite():
        nonfinite = [
            owner.name for owner, parts in found.items() if not all(p.isfinite().all() for p in parts)
        ]
        raise RuntimeError(
            f"cannot clip: the gradients' norm of order {norm_type} is non-finite ({total.item()})"
            + (f" on {', '.join(nonfinite)}" if nonfinite else "")
        )

    factor = (max_norm / (total + _EPSILON)).clamp(max=1).item()
    if factor != 1:
        on_owners(
            _scale, {owner: (context_id, refs, factor) for owner, refs in owned.items() if found[owner]}
        )
    return total


def _gradients_by_device(context_id: int, parameters: list[rpc.RRef[Tensor]]) -> list[list[Tensor]]:
    gradients = autograd._gradients_here(context_id)
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for reference in parameters:
        parameter = reference.local_value()
        if not isinstance(parameter, Tensor):
            raise TypeError(f"a parameter must be an RRef to a tensor, not to a {type(parameter).__name__}")
        if parameter in gradients:
            by_device[parameter.device].append(gradients[parameter])
    return list(by_device.values())


def _elements(gradient: Tensor) -> Tensor:
    """A dense tensor with the same norm, of any order."""
    if gradient.layout == torch.strided:
        return gradient
    stored = gradient.to_sparse().coalesce().values().flatten()
    return stored if stored.numel() == gradient.numel() else torch.cat([stored, stored.new_zeros(1)])


@torch.no_grad()
def _norms(context_id: int, parameters: list[rpc.RRef[Tensor]], norm_type: float) -> list[Tensor]:
    """The norm of each gradient, as one vector for each device."""
    return [
        torch.stack(foreach_norm(list(map(_elements, gradients)), norm_type)).cpu()
        for gradients in _gradients_by_device(context_id, parameters)
    ]


@torch.no_grad()
def _scale(context_id: int, parameters: list[rpc.RRef[Tensor]], factor: float) -> None:
    for gradients in _gradients_by_device(context_id, parameters):
        foreach_mul_(gradients, factor)
        wait_for_devices(gradients)
