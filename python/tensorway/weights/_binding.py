"""Describes a mapping of arrays to the extension, and notices when they are no longer the same memory."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from .. import _core
from .._arrays import views_of
from .._layouts import width_of
from .._streams import Streams
from ._shards import Shard, is_dtensor, local_tensors, shard_of_dtensor

_Dims = Sequence[int]
# See `ArrayFields` in python/src/weights.cc.
ArrayFields = tuple[str, str, int, _Dims, _Dims, _Dims, _core.Buffer, _Dims | None]


class Model(Protocol):
    """A `torch.nn.Module`."""

    def state_dict(self, *, keep_vars: bool) -> Mapping[str, Any]: ...


def mapping_of(tensors: Mapping[str, Any] | Model) -> Mapping[str, Any]:
    if isinstance(tensors, Mapping):
        return tensors
    if (torch := sys.modules.get("torch")) and isinstance(tensors, torch.nn.Module):
        # The parameters themselves, so that they are the same objects each time.
        state: Mapping[str, Any] = tensors.state_dict(keep_vars=True)
        return state
    raise TypeError(
        f"tensors must map names to arrays, as a state dict does, or be a torch.nn.Module: got a "
        f"{type(tensors).__name__}"
    )


class Binding:
    """The arrays that a mapping had at one moment. No method but `describe` runs Python for each array."""

    def __init__(self, context: _core.Context, tensors: Mapping[str, Any]) -> None:
        self._names, self._values = list(tensors), list(tensors.values())
        self._streams = Streams(context, outlive_call=True)
        self._dtensors = list(filter(is_dtensor, self._values))
        torch = sys.modules.get("torch")
        arrays = {name: value.array if isinstance(value, Shard) else value for name, value in tensors.items()}
        self._torch_tensors = {
            name: array
            for name, array in arrays.items()
            if torch and isinstance(array, torch.Tensor) and not is_dtensor(array)
        }
        self._layouts: list[list[Any]] = []
        # Raises if a tensor is an alias of a parameter that has moved since `describe`.
        self.refuse_stale_aliases: Callable[[], None] = lambda: None

    def describe(self, writes: bool) -> list[ArrayFields]:
        """Checks the arrays. Their buffers hold the memory for as long as the extension keeps them."""
        entries = {}
        for name, value in zip(self._names, self._values, strict=True):
            if not isinstance(name, str):
                raise TypeError(f"a tensor's name must be a str: got {name!r}")
            if not is_dtensor(value):
                entries[name] = value
            elif (shard := shard_of_dtensor(name, value)) is not None:
                entries[name] = shard
        arrays = [value.array if isinstance(value, Shard) else value for value in entries.values()]
        views = views_of(self._streams, list(entries), arrays, writes, strided=True, strided_on_gpu=True)
        self._layouts = self._current_layouts()
        if self._torch_tensors:
            from ._stale import StaleAliases

            self.refuse_stale_aliases = StaleAliases(self._torch_tensors).refuse
        fields: list[ArrayFields] = []
        for (name, value), (buffer, (dtype, shape), strides) in zip(entries.items(), views, strict=True):
            whole, offset = (
                (value.shape, value.offset) if isinstance(value, Shard) else (shape, [0] * len(shape))
            )
            fields.append((name, dtype, width_of(dtype), whole, offset, shape, buffer, strides))
        return fields

    def _current_layouts(self) -> list[list[Any]]:
        tensors = [*self._torch_tensors.values(), *local_tensors(self._dtensors)]
        if not tensors:
            return []
        kind = sys.modules["torch"].Tensor
        return [
            list(map(get, tensors)) for get in (kind.data_ptr, kind.stride, kind.size, kind.dtype.__get__)
        ]

    def is_current(self, tensors: Mapping[str, Any]) -> bool:
        """False if an entry has been replaced, or a torch tensor has other memory or another layout."""
        return (
            list(tensors) == self._names
            and all(map(operator.is_, tensors.values(), self._values))
            and self._current_layouts() == self._layouts
        )

    def follow_current_streams(self) -> None:
        """Orders the extension's next use of arrays on a GPU after their framework's current work."""
        for wait in self._streams.waits.values():
            wait()
