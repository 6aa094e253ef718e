"""The backward pass of an LSTM layer on the CPU.

Its kernel needs a workspace from the forward pass, whose size only oneDNN knows. So the controller promises
an empty one, and a worker repeats the forward pass to have the real one.
"""

from __future__ import annotations

from typing import Any

import torch

from ..rpc._native import is_on_mesh
from ._active import where
from ._functions import builtin

_aten = torch.ops.aten
_FORWARD = [parameter.name for parameter in _aten.mkldnn_rnn_layer.default._schema.arguments]
_BACKWARD = [parameter.name for parameter in _aten.mkldnn_rnn_layer_backward.default._schema.arguments]
# Both begin with the input, two weights, two biases and two states.
_TENSORS, _BIASES = 7, (3, 4)


def gradients(*args: Any) -> list[torch.Tensor]:
    """On a worker."""
    named = dict(zip(_BACKWARD, args, strict=True))
    inputs = [
        tensor.detach().requires_grad_(named["has_biases"] or index not in _BIASES)
        for index, tensor in enumerate(args[:_TENSORS])
    ]
    with torch.enable_grad():
        outputs = _aten.mkldnn_rnn_layer(*inputs, *(named[name] for name in _FORWARD[_TENSORS:]))
    given = zip(outputs, (named["grad_output"], named["grad_hy"], named["grad_cy"]), strict=False)
    torch.autograd.backward(*zip(*(pair for pair in given if pair[1] is not None), strict=True))  # type: ignore[arg-type]
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs]


@builtin("_lstm.gradients")
def _gradients(*args: Any) -> list[torch.Tensor]:
    return [torch.empty_like(tensor) for tensor in args[:_TENSORS]]


def backward(*args: Any) -> Any:
    if not is_on_mesh(args[0]):
        return NotImplemented
    with where(args[0]):
        return tuple(_gradients(*args))
