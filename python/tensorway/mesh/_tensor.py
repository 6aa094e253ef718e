"""The controller's stand-in for one shard on each rank of a mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from ..rpc import _native
from . import _collectives
from ._active import Stream, state, streams, where
from ._device_mesh import DeviceMesh, by_label
from ._errors import Refused
from ._fetch import read_now
from ._operators import dispatch, plan_operator


class Tensor(torch.Tensor):
    """It has a shape and no data. Operators under `active_mesh` make them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return dispatch(func, args, kwargs)

    @property
    def mesh(self) -> DeviceMesh:
        return by_label[_native.whereabouts(self)[0]]

    @property
    def stream(self) -> Stream:
        return streams[_native.whereabouts(self)[1]]

    @property
    def dropped(self) -> bool:
        return _native.whereabouts(self)[2]

    def drop(self) -> None:
        """Frees it and its views now. Of a borrow, ends that."""
        try:
            _native.drop(self)
        except Refused as refused:
            raise refused.naming("drop", {"self": self}) from None

    def reduce(self, dim: str, reduction: str = "sum", scatter: bool = False) -> Tensor:
        """Combines the shards of the ranks that differ only along `dim`.

        Args:
            reduction: "sum", "avg", "product", "min", "max", "band", "bor" or "bxor"; or "stack", which
                gathers them along a new leading axis.
            scatter: The leading axis has an entry for each of those ranks, and each gets only its own.
        """
        return _collectives.reduce(self, dim, reduction, scatter)

    def reduce_(self, dim: str, reduction: str = "sum") -> Tensor:
        """The same in place."""
        return _collectives.reduce_in_place(self, dim, reduction)

    def to_mesh(self, dest: DeviceMesh) -> Tensor:
        """A copy on the ranks of `dest` with the same coordinates, repeated along its other dimensions."""
        return _collectives.to_mesh(self, {}, dest)

    def slice_mesh(self, **selection: int | slice) -> Slice:
        """Picks the sources for `to_mesh`."""
        self.mesh(**selection)
        return Slice(self, selection)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with where(self):
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    def tolist(self) -> Any:
        """Waits for the values at coordinate 0, as `item` does."""
        return read_now(torch.Tensor.tolist, self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        state = "dropped" if self.dropped else f"mesh={self.mesh}, stream={self.stream}"
        return f"mesh.Tensor(size={tuple(self.shape)}, dtype={self.dtype}, {state})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a mesh.Tensor has no data to pickle; fetch it with fetch_shard")


@dataclass(frozen=True, eq=False)
class Slice:
    tensor: Tensor
    selection: dict[str, int | slice]

    def to_mesh(self, dest: DeviceMesh) -> Tensor:
        return _collectives.to_mesh(self.tensor, self.selection, dest)


def _keep_refusals(name: str) -> None:
    """Torch turns a `TypeError` under an infix operator into `NotImplemented`, which for `==` means False."""
    inherited = getattr(torch.Tensor, name)

    def method(self: Tensor, other: object) -> Any:
        state.refusal = ""
        if (result := inherited(self, other)) is NotImplemented and state.refusal:
            raise TypeError(state.refusal)
        return result

    setattr(Tensor, name, method)


_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
for _name in *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "eq", "ne", "lt", "le", "gt", "ge":
    _keep_refusals(f"__{_name}__")

_native.install_mesh(Tensor, plan_operator)
