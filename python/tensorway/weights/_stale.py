"""Notices that a state dict, or a view, still has the memory that its parameter has left.

`model.half()` and `model.to(device)` give each parameter another storage, and tell no alias. But the
parameter keeps its version counter. Every alias refers to both the counter and the storage, so the counter
then has more references than the storage has from tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from .._errors import InvalidArgument
from .._torch_tensors import ReferenceCounts

# Two counts cannot be read at one instant, so a view that another thread drops can spoil a single reading.
_READINGS = 100


def _is_stale(counts: ReferenceCounts) -> bool:
    return all(counts.version_counter.value >= counts.storage.value for _ in range(_READINGS))


class StaleAliases:
    """Watches those of `tensors` that are not stale to begin with, as master weights may be on purpose."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._watched: dict[str, ReferenceCounts] = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.nn.Parameter):
                continue
            # An inference tensor has no version counter.
            with suppress(ValueError):
                if not _is_stale(counts := ReferenceCounts(tensor)):
                    self._watched[name] = counts
        self._counters = [each.version_counter for each in self._watched.values()]
        self._storages = [each.storage for each in self._watched.values()]

    def refuse(self) -> None:
        value = operator.attrgetter("value")
        if not any(map(operator.ge, map(value, self._counters), map(value, self._storages))):
            return
        for name, counts in self._watched.items():
            if _is_stale(counts):
                raise InvalidArgument(
                    f'tensor "{name}" is no longer the memory of its parameter, which has moved, as by '
                    "model.half() or model.to(). Put the new tensors into the mapping, or pass the model "
                    "itself instead of its state_dict()"
                )
