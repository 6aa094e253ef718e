"""Groups of torch.distributed.rpc on the tensorway backend."""

from contextlib import contextmanager

from harness import PATIENCE, started
from torch.distributed import rpc

from tensorway.torch_backend import BackendOptions


def join(rank, size, folder, name=None, **more):
    options = BackendOptions(**{"init_method": f"file://{folder}/store", "interface": "lo"} | more)
    rpc.init_rpc(name or f"w{rank}", rpc.BackendType.TENSORWAY, rank, size, options)


def serve(rank, size, folder, more):
    join(rank, size, folder, **more)
    rpc.shutdown()


@contextmanager
def group(size, folder, **more):
    """This process is w0, and the others serve."""
    with started(serve, range(1, size), size, folder, more):
        join(0, size, folder, **more)
        try:
            yield
        finally:
            rpc.shutdown(timeout=PATIENCE)
