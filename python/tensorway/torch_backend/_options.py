"""The options that `torch.distributed.rpc.init_rpc` takes for this backend."""

from __future__ import annotations

from typing import Any

from ..rpc._options import Options  # isort: skip (it checks that torch is there, and the right one)

from torch._C._distributed_rpc import RpcBackendOptions, _TensorPipeRpcBackendOptionsBase


class BackendOptions(Options, RpcBackendOptions):
    """Has the keywords, attributes and methods of `tensorway.rpc.BackendOptions`, and so TensorPipe's.

    `_transports` and `_channels` name TensorPipe's own parts, and are ignored: use `transports` and
    `channels`.
    """

    def __init__(self, *, _transports: object = None, _channels: object = None, **keywords: Any) -> None:
        RpcBackendOptions.__init__(self)
        Options.__init__(self, **keywords)


def construct(rpc_timeout: float, init_method: str, **keywords: Any) -> BackendOptions:
    return BackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **keywords)


def adopt(given: RpcBackendOptions) -> BackendOptions:
    """Ours, from those of any backend."""
    if isinstance(given, BackendOptions):
        return given
    if not isinstance(given, _TensorPipeRpcBackendOptionsBase):
        return construct(given.rpc_timeout, given.init_method)
    return construct(
        given.rpc_timeout,
        given.init_method,
        num_worker_threads=given.num_worker_threads,
        device_maps=given.device_maps,
        devices=given.devices,
    )
