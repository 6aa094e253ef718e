"""Runs functions on other workers, with the names and signatures of `torch.distributed.rpc`."""

from ._torch_version import load_torch

# First, because the extension finds torch's libraries by their being loaded.
load_torch()

from .. import _torch_compat

_torch_compat.require("rpc")

from . import functions
from ._actors import actor, get_actor, release_actor
from ._borrowing import borrowed
from ._calls import (
    Route,
    get_context,
    get_route,
    get_rpc_timeout,
    get_worker_info,
    get_worker_infos,
    rpc_async,
    rpc_sync,
)
from ._group import init_rpc, join_rpc, shutdown, sync_rpc
from ._options import BackendOptions, BackendType, MemberEvent, WorkerInfo
from ._rref import RRef, collect_cycles, remote
from ._status import Status, status
from ._streams import Stream, rpc_stream

__all__ = [
    "BackendOptions",
    "BackendType",
    "MemberEvent",
    "PyRRef",
    "RRef",
    "Route",
    "Status",
    "Stream",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "actor",
    "borrowed",
    "collect_cycles",
    "functions",
    "get_actor",
    "get_context",
    "get_route",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "join_rpc",
    "release_actor",
    "remote",
    "rpc_async",
    "rpc_stream",
    "rpc_sync",
    "shutdown",
    "status",
    "sync_rpc",
]

# So that a program written for PyTorch has only its imports to change.
PyRRef = RRef
TensorPipeRpcBackendOptions = BackendOptions


def is_available() -> bool:
    """Returns True. It exists for programs that were written for `torch.distributed.rpc`."""
    return True
