"""The backward pass of an LSTM layer on the CPU.

Its kernel needs a workspace from the forward pass, whose size only oneDNN knows. So the controller infers
an empty one, and a worker repeats the forward pass to have the real one.
"""

from __future__ import annotations

from typing import Any

import torch

from ...rpc._native import is_on_mesh
from .active import active_target_of
from .functions import internal_function

# Its arguments begin with the input, two weights, two biases and two states.
_TENSORS = 7


@internal_function("lstm.gradients")
def _gradients(tensors: tuple[torch.Tensor, ...], rest: tuple[Any, ...]) -> list[torch.Tensor]:
    return [torch.empty_like(tensor) for tensor in tensors]


def backward(*args: Any) -> Any:
    if not is_on_mesh(args[0]):
        return NotImplemented
    with active_target_of(args[0]):
        return tuple(_gradients(args[:_TENSORS], args[_TENSORS:]))
