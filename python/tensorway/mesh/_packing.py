"""A function's arguments as a pickle, with tensors and meshes set aside."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch

from ..rpc._native import NDSlice


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    tensors: list[torch.Tensor]
    mesh_type: type[Any]

    def persistent_id(self, value: object) -> object:
        if isinstance(value, self.mesh_type):
            processes = value.processes
            return value.names, processes.offset, processes.sizes, processes.strides
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


def pack(value: object) -> tuple[bytes, list[torch.Tensor]]:
    from ._device_mesh import DeviceMesh

    file = io.BytesIO()
    packer = _Packer(file, protocol=5)
    packer.tensors, packer.mesh_type = [], DeviceMesh
    packer.dump(value)
    return file.getvalue(), packer.tensors


def unpack(
    packed: bytes, tensors: Sequence[object], make_mesh: Callable[[tuple[str, ...], NDSlice], object]
) -> Any:
    return _Unpacker(packed, tensors, make_mesh).load()


class _Unpacker(pickle.Unpickler):
    def __init__(
        self,
        packed: bytes,
        tensors: Sequence[object],
        make_mesh: Callable[[tuple[str, ...], NDSlice], object],
    ) -> None:
        super().__init__(io.BytesIO(packed))
        self._tensors, self._make_mesh = tensors, make_mesh

    def persistent_load(self, key: Any) -> object:
        return self._tensors[key] if isinstance(key, int) else self._make_mesh(key[0], NDSlice(*key[1:]))
