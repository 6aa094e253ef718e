"""Runs functions on other workers, with the names and signatures of `torch.distributed.rpc`."""

from typing import TYPE_CHECKING, NoReturn

try:
    # First, because the extension finds torch's libraries by their being loaded.
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("tensorway.rpc needs PyTorch: pip install torch", name="torch") from None

from ._build import check_torch

check_torch(torch.__version__)

from ._calls import Route, get_route, get_rpc_timeout, get_worker_info, get_worker_infos, rpc_async, rpc_sync
from ._group import init_rpc, join_rpc, shutdown, sync_rpc
from ._options import BackendOptions, MemberEvent, WorkerInfo

__all__ = [
    "BackendOptions",
    "MemberEvent",
    "Route",
    "WorkerInfo",
    "get_route",
    "get_rpc_timeout",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "join_rpc",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "sync_rpc",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        missing = name in ("RRef", "remote", "functions")
        reason = ": remote references and async_execution are not in this release" if missing else ""
        raise AttributeError(f"module 'tensorway.rpc' has no attribute {name!r}{reason}")
