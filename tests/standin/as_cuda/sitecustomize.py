"""With this folder on PYTHONPATH, the stand-in is torch's "cuda" in every process that Python starts.

It serves code that asks for CUDA by name, as the mesh's workers do. STANDIN_AS_CUDA is torch_device.so.
"""

import os
from types import SimpleNamespace

import torch
from torch._C import _distributed_c10d as c10d


class Work:
    """Ends when Gloo's has, or when its group is aborted. The result reaches the device in `wait`."""

    def __init__(self, group, work, on_host, target):
        self.group, self.work, self.on_host, self.target = group, work, on_host, target

    def is_completed(self):
        return self.group.aborted or self.work.is_completed()

    def wait(self):
        assert not self.group.aborted, "the result of an aborted collective is undefined"
        self.work.wait()
        self.target.copy_(self.on_host)


class GroupThroughTheHost:
    """In place of NCCL's process group. It takes only device tensors, after the current stream's work."""

    Options = c10d.ProcessGroupGloo._Options

    def __init__(self, store, rank, size, options):
        options._devices = [c10d.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self.gloo, self.aborted = c10d.ProcessGroupGloo(store, rank, size, options), False

    def abort(self):
        self.aborted = True

    def allreduce(self, tensors, *options):
        (tensor,) = tensors
        assert tensor.is_cuda
        on_host = tensor.cpu()
        return Work(self, self.gloo.allreduce([on_host], *options), on_host, tensor)

    def _allgather_base(self, target, source):
        assert target.is_cuda and source.is_cuda
        on_host = torch.empty_like(target, device="cpu")
        return Work(self, self.gloo._allgather_base(on_host, source.cpu()), on_host, target)


torch.ops.load_library(os.environ["STANDIN_AS_CUDA"])
# These would ask the CUDA runtime, which finds no GPU.
torch.cuda.init = torch.cuda._lazy_init = lambda: None
torch.cuda.device_count = torch.ops.standin.device_count
torch.cuda.current_device = torch.ops.standin.current_device
torch.cuda.set_device = lambda device: torch.ops.standin.set_device(torch.device(device))
torch.cuda.synchronize = lambda: torch.ops.standin.synchronize()
torch.cuda._sleep = lambda cycles: torch.ops.standin.sleep(
    torch.device("cuda", torch.cuda.current_device()), cycles / 2e9
)
torch.cuda.current_stream = lambda gpu: SimpleNamespace(
    cuda_stream=torch._C._accelerator_getStream(gpu).native_handle
)
c10d.ProcessGroupNCCL = GroupThroughTheHost
