"""The controller's view of a queue between each rank and a helper process of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import cloudpickle
import torch
from typing_extensions import Unpack

from ...rpc._native import draw_seed
from .active import current
from .functions import RemoteFunction, internal_function
from .tensor import DeviceMesh, Tensor


class TensorOptions(TypedDict, total=False):
    """The keywords of `Pipe.pop`, which are those of `torch.empty`."""

    dtype: torch.dtype
    layout: torch.layout
    device: torch.device | str
    requires_grad: bool
    pin_memory: bool
    memory_format: torch.memory_format


# An empty tensor represents the pipe. A push writes it and a pop reads it, so a push that has failed fails
# the pops that would wait for its answer.


@internal_function("pipes.open_pipe")
def _open(mesh: DeviceMesh, helper: bytes, max_messages: int, seed: int) -> torch.Tensor:
    return torch.empty(0)


@internal_function("pipes.push")
def _push(pipe: torch.Tensor, tensor: torch.Tensor) -> None:
    pipe.zero_()


@internal_function("pipes.pop")
def _pop(
    pipe: torch.Tensor, sizes: Sequence[int], device: str, pin_memory: bool, **options: Any
) -> torch.Tensor:
    return torch.empty(sizes, device=device, **options)


class Pipe:
    """A pair of queues between each rank and its helper process. `create_pipe` makes it.

    It belongs to the mesh and stream that were active then, and closes when it is garbage-collected.
    """

    def __init__(self, pipe: Tensor) -> None:
        self._pipe = pipe

    def push(self, tensor: Tensor) -> None:
        """Queues each rank's shard for its helper."""
        _push(self._pipe, tensor)

    def pop(self, sizes: Sequence[int], **options: Unpack[TensorOptions]) -> Tensor:
        """Returns the next tensor of each rank's helper, without waiting for it.

        The command fails if a helper's tensor has other sizes or another dtype than you give here.
        """
        if unknown := options.keys() - TensorOptions.__optional_keys__:
            raise TypeError(f"pop got the keyword {unknown.pop()!r}, which TensorOptions lacks")
        requires_grad, pin_memory = options.pop("requires_grad", False), options.pop("pin_memory", False)
        device = torch.device(options.pop("device", "cpu")).type
        popped: Tensor = _pop(self._pipe, tuple(sizes), device, pin_memory, **options)
        popped.requires_grad_(requires_grad)
        return popped


def create_pipe(fn: Callable[..., object] | RemoteFunction, *args: Any, max_messages: int = 16) -> Pipe:
    """Starts `fn(end, coordinates, *args)` in a helper process beside each rank of the active mesh.

    `coordinates` is a dict of the rank's coordinates. The helper sends with `end.push(tensor)`, which waits
    while `max_messages` are queued, and receives with `end.pop()`. Once the pipe has closed, `push` raises
    `EOFError`, and so does `pop` when nothing is left. That error ends the helper quietly.
    """
    if not callable(fn):
        raise TypeError(f"create_pipe takes a function, not {type(fn).__name__}")
    if max_messages < 1:
        raise ValueError(f"max_messages must be positive: got {max_messages}")
    return Pipe(_open(current().mesh, cloudpickle.dumps((fn, args)), max_messages, draw_seed()))
