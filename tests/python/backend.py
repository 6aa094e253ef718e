"""Groups of torch.distributed.rpc on the tensorway backend."""

from functools import partial

import harness
from torch.distributed import rpc

from tensorway.torch_backend import BackendOptions


def join(rank, size, folder, name=None, **more):
    options = BackendOptions(**{"init_method": f"file://{folder}/store", "interface": "lo"} | more)
    rpc.init_rpc(name or f"w{rank}", rpc.BackendType.TENSORWAY, rank, size, options)


group = partial(harness.group, join=join, shutdown=rpc.shutdown)
