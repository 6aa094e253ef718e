"""`DeviceMesh` and `Tensor`, the two public classes that refer to each other."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch

from ..._torch_compat import disabled_torch_function, python_dispatch_enabled
from ...rpc import _native
from . import collectives
from .active import Stream, active_mesh, active_target_of, following_tensors, state, stream_of
from .errors import TensorArgumentError
from .grid import RankGrid, mesh_of, meshes_by_id
from .objects import ObjectHandle
from .operators import dispatch, plan_operator
from .reads import read_agreed_value


class DeviceMesh(RankGrid):
    """Some of a context's workers, arranged along named dimensions. It comes from `world_mesh`.

    Meshes with the same names and processes are the same object.
    """

    def rank(self, dim: str) -> Tensor:
        """A scalar tensor on this mesh, of each worker's coordinate along `dim`."""
        self._require(dim, error=KeyError)
        with active_mesh(self):
            coordinate: Tensor = collectives.coordinate(self, dim)
        return coordinate

    def spawn(self, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> ObjectHandle:
        """Makes `cls(*args, **kwargs)` on each rank, and returns at once.

        A mesh tensor arrives as that rank's shard, which the object may keep and write. A local tensor
        arrives as a copy, and a `DeviceMesh` as an object that also offers `group(dim)`.
        """
        return ObjectHandle(self, cls, args, kwargs)


class Tensor(torch.Tensor):
    """One shard on each rank of a mesh. It has no data here. Operators under `active_mesh` make them."""

    __torch_function__ = disabled_torch_function

    __torch_dispatch__: Any = classmethod(dispatch)

    @property
    def mesh(self) -> DeviceMesh:
        return cast(DeviceMesh, mesh_of(self))

    @property
    def stream(self) -> Stream:
        return stream_of(self)

    @property
    def dropped(self) -> bool:
        return _native.mesh_and_stream(self)[2]

    def drop(self) -> None:
        """Frees the tensor and its views now. If it is a borrow, ends the borrow."""
        try:
            _native.drop(self)
        except TensorArgumentError as error:
            raise error.for_user("drop", {"self": self}) from None

    def reduce(self, dim: str, reduction: str = "sum", scatter: bool = False) -> Tensor:
        """Combines the shards of the ranks that differ only along `dim`.

        Args:
            reduction: "sum", "avg", "product", "min", "max", "band", "bor" or "bxor"; or "stack", which
                gathers them along a new leading axis.
            scatter: The leading axis has an entry for each of those ranks, and each gets only its own.
        """
        return collectives.reduce(self, dim, reduction, scatter)

    def reduce_(self, dim: str, reduction: str = "sum") -> Tensor:
        """`reduce` in place."""
        return collectives.reduce_in_place(self, dim, reduction)

    def to_mesh(self, dest: DeviceMesh) -> Tensor:
        """A copy on the ranks of `dest` with the same coordinates, repeated along its other dimensions."""
        return collectives.to_mesh(self, {}, dest)

    def slice_mesh(self, **selection: int | slice) -> Slice:
        """Picks the sources for `to_mesh`."""
        self.mesh(**selection)
        return Slice(self, selection)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        with active_target_of(self):
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    def tolist(self) -> Any:
        """Waits for the values, on which all ranks must agree, as `item` does."""
        return read_agreed_value(torch.Tensor.tolist, self)

    def numpy(self, *, force: bool = False) -> Any:
        """Like `tolist`. The array is read-only, since a write would not reach the workers."""
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError("cannot call numpy() on a tensor that requires a gradient; detach it first")
        local = read_agreed_value(None, self)
        with following_tensors():
            array = local.numpy(force=True)
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a mesh.Tensor can become an array only as a copy")
        array = self.numpy()
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if not self.is_leaf:
            raise RuntimeError("only a tensor that is a leaf of autograd's graph can be deep-copied")
        with following_tensors():
            made = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        made.grad, made.__dict__ = copy.deepcopy((self.grad, self.__dict__), memo)
        return made

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.ndim == 0 else object.__format__(self, spec)

    def __repr__(self) -> str:  # type: ignore[override]
        state = "dropped" if self.dropped else f"mesh={self.mesh}, stream={self.stream}"
        return f"mesh.Tensor(size={tuple(self.shape)}, dtype={self.dtype}, {state})"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a mesh.Tensor has no data to pickle; get a local copy with fetch_shard")


@dataclass(frozen=True, eq=False)
class Slice:
    tensor: Tensor
    selection: dict[str, int | slice]

    def to_mesh(self, dest: DeviceMesh) -> Tensor:
        return collectives.to_mesh(self.tensor, self.selection, dest)


def _keep_type_errors(name: str) -> None:
    """Torch turns a `TypeError` under an infix operator into `NotImplemented`, which for `==` means False."""
    inherited = getattr(torch.Tensor, name)

    def method(self: Tensor, other: object) -> Any:
        state.last_type_error = ""
        if (result := inherited(self, other)) is NotImplemented and state.last_type_error:
            raise TypeError(state.last_type_error)
        return result

    setattr(Tensor, name, method)


def _keep_dispatching(name: str) -> None:
    """`torch.tensor` converts a list's items to numbers with Python's dispatch turned off."""
    inherited = getattr(torch.Tensor, name)

    def method(self: Tensor) -> Any:
        with python_dispatch_enabled():
            return inherited(self)

    setattr(Tensor, name, method)


for _name in "bool", "int", "index", "float", "complex":
    _keep_dispatching(f"__{_name}__")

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
    _keep_type_errors(f"__{_name}__")

_native.install_mesh(
    Tensor,
    TensorArgumentError,
    plan_operator,
    lambda mesh_id: meshes_by_id[mesh_id]._workers.send_default_dtype(),
)
