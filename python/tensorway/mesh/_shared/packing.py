"""A Python command as bytes: what runs it on a worker, and a pickle with tensors and meshes set aside."""

from __future__ import annotations

import functools
import io
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch

from ...rpc._native import NDSlice

MakeMesh = Callable[[tuple[str, ...], NDSlice], object]


class MeshBase:
    """The part of a `DeviceMesh` that is sent to workers."""

    names: tuple[str, ...]
    processes: NDSlice


class RemoteFunctionBase:
    """The part of a `RemoteFunction` that a worker needs."""

    _stand_in: Callable[..., Any]


class TensorArgument(NamedTuple):
    """How a spawned object gets one tensor among a call's arguments."""

    # The argument's name if the call gets a copy, which it must not write. None if it gets the shard itself.
    name: str | None
    requires_grad: bool
    is_parameter: bool

    def make(self, shard: torch.Tensor) -> torch.Tensor:
        tensor = shard.detach() if self.name is None else shard.detach().clone()
        if self.is_parameter:
            return torch.nn.Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_(self.requires_grad)


def worker_path(name: str) -> str:
    """The dotted path of "module.function" in the `_worker` package."""
    return f"tensorway.mesh._worker.{name}"


@functools.cache
def resolve(path: str) -> Callable[..., Any]:
    """Imports the function with this dotted path, on a worker."""
    function: Callable[..., Any] = pkgutil.resolve_name(path)
    # A function may be its own stand-in.
    return function._stand_in if isinstance(function, RemoteFunctionBase) else function


def call_worker_function(name: str, *args: object) -> object:
    """The target of the controller's RPCs. Calls "module.function" of the `_worker` package."""
    return resolve(worker_path(name))(*args)


def command_header(runner: str, *details: object) -> bytes:
    """The bytes before a command's pickle. They make a worker call `runner(pickle, tensors, *details)`."""
    return pickle.dumps((worker_path(runner), details))


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    # By `id`: each tensor with its index among the command's inputs.
    tensors: dict[int, tuple[int, torch.Tensor]]

    def persistent_id(self, value: object) -> object:
        if isinstance(value, MeshBase):
            processes = value.processes
            return value.names, processes.offset, processes.sizes, processes.strides
        if isinstance(value, torch.Tensor):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None


def pack(value: object) -> tuple[bytes, list[torch.Tensor]]:
    file = io.BytesIO()
    packer = _Packer(file, protocol=5)
    packer.tensors = {}
    packer.dump(value)
    return file.getvalue(), [tensor for _, tensor in packer.tensors.values()]


def unpack(packed: bytes, tensors: Sequence[object], make_mesh: MakeMesh) -> Any:
    return _Unpacker(packed, tensors, make_mesh).load()


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, tensors: Sequence[object], make_mesh: MakeMesh) -> None:
        super().__init__(io.BytesIO(packed))
        self._tensors, self._make_mesh = tensors, make_mesh

    def persistent_load(self, key: Any) -> object:
        return self._tensors[key] if isinstance(key, int) else self._make_mesh(key[0], NDSlice(*key[1:]))
