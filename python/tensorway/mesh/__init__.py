"""One program drives tensors on many workers as if they were local. See docs/mesh.md."""

from ..rpc._native import NDSlice
from ._active import Stream, active_mesh, active_stream, get_active_stream
from ._collectives import average_gradients
from ._context import Context, Host, world_mesh
from ._device_mesh import DeviceMesh
from ._errors import RemoteException
from ._fetch import Future, fetch_shard
from ._functions import RemoteFunction, remote_function
from ._objects import ObjectHandle
from ._pipe import Pipe, TensorOptions, create_pipe
from ._tensor import Tensor
from ._uploads import replicate, scatter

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
