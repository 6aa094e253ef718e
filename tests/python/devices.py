"""One face for real GPUs and for the stand-in, so that the same tests run on both. For workers only."""

import ctypes
import os
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

import tensorway

STANDIN = Path(tensorway.__file__).parents[2] / "standin" / "torch_device.so"
SLOW_SECONDS = 0.2


class Gpus:
    """`gpus[i]` is the i-th device, or the last if there are fewer."""

    def __init__(self, kind):
        self.kind = kind
        # So that work can pass a stream that is blocked.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        if kind == "standin" and not hasattr(torch, "standin"):
            torch.ops.load_library(STANDIN)
            torch.utils.rename_privateuse1_backend(kind)
            module = types.ModuleType(kind)
            module.device_count = torch.ops.standin.device_count
            module.empty_cache = torch.ops.standin.empty_cache
            module.is_available = lambda: True
            torch._register_device_module(kind, module)
        self.module = getattr(torch, kind)

    def __reduce__(self):
        return Gpus, (self.kind,)

    def __getitem__(self, index):
        return torch.device(self.kind, min(index, self.module.device_count() - 1))

    def slow_kernel(self, device):
        if self.kind == "standin":
            torch.ops.standin.sleep(device, SLOW_SECONDS)
        else:
            with torch.cuda.device(device):
                torch.cuda._sleep(int(SLOW_SECONDS * 2e9))


def driver(function, *args):
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(*args) == 0, function


@contextmanager
def context_of(device):
    context = ctypes.c_void_p()
    driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device.index)
    driver("cuCtxPushCurrent_v2", context)
    yield
    driver("cuCtxPopCurrent_v2", ctypes.byref(context))


def has_context(index):
    # Torch counts devices without initialising the driver.
    driver("cuInit", 0)
    flags, active = ctypes.c_uint(), ctypes.c_int()
    driver("cuDevicePrimaryCtxGetState", index, ctypes.byref(flags), ctypes.byref(active))
    return active.value != 0


def free_memory(device):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with context_of(device):
        driver("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value


@contextmanager
def stalled(device):
    """The current stream stands still until the end of the block. So whoever waits for it in there hangs."""
    libc = ctypes.CDLL(None)
    # Never freed, since the device's thread may wake much later.
    libc.malloc.restype = ctypes.c_void_p
    semaphore = ctypes.c_void_p(libc.malloc(64))
    libc.sem_init(semaphore, 0, 0)
    stream = ctypes.c_void_p(torch.accelerator.current_stream(device).native_handle)
    with context_of(device):
        driver("cuLaunchHostFunc", stream, libc.sem_wait, semaphore)
    try:
        yield
    finally:
        libc.sem_post(semaphore)


@contextmanager
def capturing(gpus, device):
    """Another thread is capturing a graph in torch's default mode, and must be able to finish it."""
    if gpus.kind == "standin":
        ctypes.CDLL("libcuda.so.1").standin_capture(1)
        try:
            yield
        finally:
            ctypes.CDLL("libcuda.so.1").standin_capture(0)
        return
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=device).add_(0)
    with ThreadPoolExecutor(1) as thread:
        capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(device))
        thread.submit(lambda: (torch.cuda.set_device(device), capture.__enter__(), counter.add_(1))).result()
        try:
            yield
        finally:
            thread.submit(capture.__exit__, None, None, None).result()
    graph.replay()
    assert counter.item() == 1


def use_expandable_segments():
    """Before the first allocation."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
