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
    """Workers, called ranks, that are arranged along named dimensions. `world_mesh` makes one.

    Meshes with the same names and processes are the same object.

    Attributes:
        names (tuple[str, ...]): The names of the dimensions.
        processes (NDSlice): The ranks, as a sequence.
    """

    def rank(self, dim: str) -> Tensor:
        """Returns a scalar mesh tensor that holds each rank's coordinate along `dim`."""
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
    """Stands for one shard on each rank of a mesh. Operators under `active_mesh` return these.

    All shards have the same shape. The controller holds only that shape, and no data.
    """

    __torch_function__ = disabled_torch_function

    __torch_dispatch__: Any = classmethod(dispatch)

    @property
    def mesh(self) -> DeviceMesh:
        """The mesh whose ranks hold the shards."""
        return cast(DeviceMesh, mesh_of(self))

    @property
    def stream(self) -> Stream:
        """The stream that the tensor belongs to."""
        return stream_of(self)

    @property
    def dropped(self) -> bool:
        """Whether the tensor has been freed by `drop`."""
        return _native.mesh_and_stream(self)[2]

    def drop(self) -> None:
        """Frees the tensor and its views now. If it is a borrow, ends the borrow."""
        try:
            _native.drop(self)
        except TensorArgumentError as error:
            raise error.for_user("drop", {"self": self}) from None

    def reduce(self, dim: str, reduction: str = "sum", scatter: bool = False) -> Tensor:
        """Combines the shards of the ranks that differ only along `dim`, by a collective.

        Args:
            dim: A dimension of the mesh.
            reduction: "sum", "avg", "product", "min", "max", "band", "bor" or "bxor"; or "stack", which
                gathers the shards along a new leading axis.
            scatter: Gives each rank only its own entry of the leading axis, which must have one for each.
        """
        return collectives.reduce(self, dim, reduction, scatter)

    def reduce_(self, dim: str, reduction: str = "sum") -> Tensor:
        """Like `reduce`, but writes the result into this tensor."""
        return collectives.reduce_in_place(self, dim, reduction)

    def to_mesh(self, dest: DeviceMesh) -> Tensor:
        """Copies each shard to the ranks of `dest` that have the same named coordinates.

        The shards are repeated along the dimensions that only `dest` has.
        """
        return collectives.to_mesh(self, {}, dest)

    def slice_mesh(self, **selection: int | slice) -> Slice:
        """Selects the ranks that `to_mesh` copies from, as in `tensor.slice_mesh(host=0).to_mesh(dest)`."""
        self.mesh(**selection)
        return Slice(self, selection)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Computes the gradient of the sum of all ranks' shards."""
        with active_target_of(self):
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    def tolist(self) -> Any:
        """Waits for the values and returns them. Like `item`, it raises if the ranks' values differ."""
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
    lambda mesh_id: meshes_by_id[mesh_id]._workers.send_torch_settings(),
)
