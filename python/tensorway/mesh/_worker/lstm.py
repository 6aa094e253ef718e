"""Computes an LSTM layer's gradients by repeating its forward pass. `_controller/lstm.py` says why."""

from __future__ import annotations

from typing import Any

import torch

from ..._torch_compat import schema_of

_aten = torch.ops.aten
_FORWARD = [parameter.name for parameter in schema_of(_aten.mkldnn_rnn_layer.default).arguments]
_BACKWARD = [parameter.name for parameter in schema_of(_aten.mkldnn_rnn_layer_backward.default).arguments]
# Their positions among the arguments of both operators.
_BIASES = 3, 4


def gradients(tensors: tuple[torch.Tensor, ...], rest: tuple[Any, ...]) -> list[torch.Tensor]:
    """Takes the backward operator's arguments, and returns a gradient for each of `tensors`."""
    named = dict(zip(_BACKWARD, (*tensors, *rest), strict=True))
    inputs = [
        tensor.detach().requires_grad_(named["has_biases"] or index not in _BIASES)
        for index, tensor in enumerate(tensors)
    ]
    with torch.enable_grad():
        outputs = _aten.mkldnn_rnn_layer(*inputs, *(named[name] for name in _FORWARD[len(tensors) :]))
    given = zip(outputs, (named["grad_output"], named["grad_hy"], named["grad_cy"]), strict=False)
    torch.autograd.backward(*zip(*(pair for pair in given if pair[1] is not None), strict=True))  # type: ignore[arg-type]
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs]
