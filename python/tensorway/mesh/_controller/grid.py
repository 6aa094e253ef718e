"""Ranks with named dimensions."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import NoReturn

import torch
from typing_extensions import Self

from ...rpc import _native
from ...rpc._native import MeshHandle, NDSlice
from .._shared.packing import MeshBase
from .worker_group import WorkerGroup

meshes_by_id: weakref.WeakValueDictionary[int, RankGrid] = weakref.WeakValueDictionary()
_mesh_ids = itertools.count()


class RankGrid(MeshBase):
    """The base of `DeviceMesh`: its ranks and dimensions, without the methods that issue commands."""

    _workers: WorkerGroup
    _handle: MeshHandle

    def __init__(self) -> None:
        raise TypeError("a DeviceMesh comes from world_mesh, or from another DeviceMesh")

    @classmethod
    def _of(cls, workers: WorkerGroup, names: Sequence[str], processes: NDSlice) -> Self:
        if len(set(names)) != len(names):
            raise ValueError(f"the names of a mesh's dimensions must differ: got {tuple(names)}")
        # The stride of a dimension with one rank means nothing.
        strides = [
            stride if size > 1 else 1 for size, stride in zip(processes.sizes, processes.strides, strict=True)
        ]
        key = tuple(names), NDSlice(processes.offset, processes.sizes, strides)
        if key not in workers.meshes:
            made, mesh_id = object.__new__(cls), next(_mesh_ids)
            made.names, made.processes, made._workers = tuple(names), processes, workers
            made._handle = MeshHandle(workers.controller, processes, mesh_id)
            meshes_by_id[mesh_id] = workers.meshes.setdefault(key, made)
        mesh: Self = workers.meshes[key]
        return mesh

    @functools.cached_property
    def _ranks(self) -> list[int]:
        """`processes` as a list, which is faster to iterate over."""
        return list(self.processes)

    def _dimensions(self) -> dict[str, tuple[int, int]]:
        """Each dimension's size and stride, by name."""
        return dict(
            zip(self.names, zip(self.processes.sizes, self.processes.strides, strict=True), strict=True)
        )

    def _with(self, dimensions: Sequence[tuple[str, tuple[int, int]]], offset: int | None = None) -> Self:
        sizes, strides = [size for _, (size, _) in dimensions], [stride for _, (_, stride) in dimensions]
        processes = NDSlice(self.processes.offset if offset is None else offset, sizes, strides)
        return self._of(self._workers, [name for name, _ in dimensions], processes)

    def _require(self, *names: str, error: type[Exception] = TypeError) -> None:
        if unknown := [name for name in names if name not in self.names]:
            raise error(f"{self} has no dimension {unknown[0]!r}")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, (size, _) in self._dimensions().items())
        return f"<DeviceMesh({sizes}) from rank {self.processes.offset}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("only the arguments of a remote function or a spawned object can hold a DeviceMesh")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def size(self, dim: str | None = None) -> int:
        """Returns the number of ranks along `dim`, or in the whole mesh."""
        if dim is None:
            return len(self.processes)
        self._require(dim, error=KeyError)
        return self.processes.sizes[self.names.index(dim)]

    def __call__(self, **selection: int | slice) -> Self:
        """Selects ranks, as in `world(host=0, gpu=slice(0, 2))`. An integer removes its dimension."""
        self._require(*selection)
        offset, kept = self.processes.offset, []
        for name, (size, stride) in self._dimensions().items():
            choice = selection.get(name, slice(None))
            ends = (choice.start, choice.stop) if isinstance(choice, slice) else (operator.index(choice),)
            if any(end is not None and not -size <= end <= size for end in ends) or choice == size:
                raise IndexError(f"{name}={choice} is out of range for {self}")
            chosen = range(size)[choice]
            if isinstance(chosen, int):
                offset += chosen * stride
                continue
            if chosen.step < 0 or not chosen:
                raise (ValueError if chosen.step < 0 else IndexError)(
                    f"{name}={choice} must select ranks in rising order"
                )
            offset += chosen.start * stride
            kept.append((name, (len(chosen), chosen.step * stride)))
        return self._with(kept, offset)

    def split(self, **factors: Sequence[str] | int) -> Self:
        """Splits dimensions, as in `split(gpu=("a", "b"), b=2)`. One size of each split may be left out."""
        sizes = {name: size for name, size in factors.items() if isinstance(size, int)}
        parts = {name: names for name, names in factors.items() if not isinstance(names, int)}
        self._require(*parts)
        if stray := sizes.keys() - {name for names in parts.values() for name in names}:
            raise TypeError(f"a size is given for {stray.pop()!r}, but no dimension is split into that")
        dimensions = []
        for old, (size, stride) in self._dimensions().items():
            names = parts.get(old, (old,))
            given = [sizes[name] for name in names if name in sizes and old in parts]
            known, missing = math.prod(given), len(names) - len(given)
            if missing > 1:
                raise ValueError(f"at most one size of {tuple(names)} can be inferred")
            if min(given, default=1) <= 0 or size % known or (not missing and known != size):
                raise ValueError(
                    f"{old} has size {size}, which does not split into {tuple(names)} with sizes {given}"
                )
            inner = size
            for name in names:
                own = sizes.get(name, size // known) if old in parts else size
                inner //= own
                dimensions.append((name, (own, inner * stride)))
        return self._with(dimensions)

    def flatten(self, name: str) -> Self:
        """Returns the same ranks along one dimension called `name`. They must be evenly spaced."""
        ranks = list(self.processes)
        stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
        if ranks != list(range(ranks[0], ranks[-1] + 1, stride)):
            raise ValueError(f"cannot flatten {self}: its ranks are not evenly spaced")
        return self._with([(name, (len(ranks), stride))])

    def rename(self, **names: str) -> Self:
        """Returns the same ranks with renamed dimensions, as in `rename(host="dp", gpu="tp")`."""
        self._require(*names)
        return self._with([(names.get(name, name), shape) for name, shape in self._dimensions().items()])


def mesh_of(tensor: torch.Tensor) -> RankGrid:
    return meshes_by_id[_native.mesh_and_stream(tensor)[0]]
