"""Lets one program, the controller, compute with tensors on many workers as if they were local."""

# First, because it says what is wrong if torch is missing or is another version.
from ..rpc._native import NDSlice  # isort: skip

from .. import _torch_compat

_torch_compat.require("mesh")

from ._controller.active import Stream, active_mesh, active_stream, get_active_stream
from ._controller.collectives import average_gradients
from ._controller.context import Context, Host, world_mesh
from ._controller.errors import RemoteException
from ._controller.fetch import Future, fetch_shard
from ._controller.functions import RemoteFunction, remote_function
from ._controller.objects import ObjectHandle
from ._controller.pipes import Pipe, TensorOptions, create_pipe
from ._controller.tensor import DeviceMesh, Tensor
from ._controller.uploads import replicate, scatter

__all__ = [
    "Context",
    "DeviceMesh",
    "Future",
    "Host",
    "NDSlice",
    "ObjectHandle",
    "Pipe",
    "RemoteException",
    "RemoteFunction",
    "Stream",
    "Tensor",
    "TensorOptions",
    "active_mesh",
    "active_stream",
    "average_gradients",
    "create_pipe",
    "fetch_shard",
    "get_active_stream",
    "remote_function",
    "replicate",
    "scatter",
    "world_mesh",
]
