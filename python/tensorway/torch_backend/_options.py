"""The options that `torch.distributed.rpc.init_rpc` takes for this backend."""

from __future__ import annotations

from typing import Any

from torch.distributed.rpc import RpcBackendOptions

from .._torch_compat import TensorPipeOptionsBase
from ..rpc._options import BackendOptions as NativeOptions
from ..rpc._options import Options


class BackendOptions(Options, RpcBackendOptions):
    """Options for `torch.distributed.rpc.init_rpc` on this backend.

    It has the keywords, attributes and methods of `tensorway.rpc.BackendOptions`, which include TensorPipe's.
    """

    def __init__(self, **keywords: Any) -> None:
        RpcBackendOptions.__init__(self)
        Options.__init__(self, **keywords)

    def __setattr__(self, name: str, value: object) -> None:
        if type(self) is BackendOptions and name not in NativeOptions.__slots__ and not name.startswith("_"):
            raise AttributeError(
                f"the options have no {name!r}; configuration keys go in the dict `settings`"
            )
        super().__setattr__(name, value)


def construct(rpc_timeout: float, init_method: str, **keywords: Any) -> BackendOptions:
    return BackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **keywords)


def convert_options(options: RpcBackendOptions) -> BackendOptions:
    """Converts the options of any backend to ours."""
    if isinstance(options, BackendOptions):
        return options
    if not isinstance(options, TensorPipeOptionsBase):
        return construct(options.rpc_timeout, options.init_method)
    return construct(
        options.rpc_timeout,
        options.init_method,
        num_worker_threads=options.num_worker_threads,
        device_maps=options.device_maps,
        devices=options.devices,
    )
