"""Finds out which of its tensors a function has written on a worker."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..._torch_compat import storage_id, version_of


class _Watched(threading.local):
    def __init__(self) -> None:
        # The watched tensors, by storage and then by index.
        self.tensors: dict[int, dict[int, torch.Tensor]] = {}
        # By index: snapshots of those whose memory has been exposed through `.data` or NumPy.
        self.copies: dict[int, torch.Tensor] = {}


_watched = _Watched()


def storage_of(tensor: torch.Tensor) -> int:
    return int(storage_id(tensor.untyped_storage()))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


@contextmanager
def detecting_writes(tensors: Mapping[int, torch.Tensor], written: list[int]) -> Iterator[None]:
    """Adds to `written` the indices of the tensors that the block has changed, even if it raises."""
    versions = {index: version_of(tensor) for index, tensor in tensors.items()}
    for index, tensor in tensors.items():
        _watched.tensors.setdefault(storage_of(tensor), {})[index] = tensor
    try:
        yield
    finally:
        copies, _watched.tensors, _watched.copies = _watched.copies, {}, {}
        written += [
            index
            for index, tensor in tensors.items()
            if version_of(tensor) != versions[index]
            or (index in copies and not copies[index].equal(_bytes_of(tensor)))
        ]


def _snapshotting(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(self: torch.Tensor, *args: object, **kwargs: object) -> Any:
        if (
            _watched.tensors
            and type(self) in (torch.Tensor, torch.nn.Parameter)
            and self.layout == torch.strided
        ):
            for index, tensor in _watched.tensors.get(storage_of(self), {}).items():
                if index not in _watched.copies:
                    _watched.copies[index] = _bytes_of(tensor)
        return method(self, *args, **kwargs)

    return wrapper


def install() -> None:
    """A write through `.data` or NumPy counts no version, so those make a copy to compare with."""
    tensor: Any = torch.Tensor
    tensor.data = property(_snapshotting(tensor.data.__get__), tensor.data.__set__)
    tensor.numpy = _snapshotting(tensor.numpy)
