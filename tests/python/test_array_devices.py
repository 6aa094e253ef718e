"""DLPack's stream rules: for CuPy, JAX and torch on a real GPU, and for our own producer on the stand-in."""

import ctypes
import importlib

import numpy as np
import pytest
import torch
from devices import Gpus, stalled
from harness import PATIENCE, run_workers

import tensorway

COUNT = 1 << 18


class AsCuda:
    """A tensor of the stand-in as a CUDA array. It makes the consumer's stream wait, as a producer must."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 2, self.tensor.device.index

    def __dlpack__(self, *, stream):
        from devices import context_of, driver

        event, own = ctypes.c_void_p(), torch.accelerator.current_stream(self.tensor.device).native_handle
        with context_of(self.tensor.device):
            driver("cuEventCreate", ctypes.byref(event), 2)
            driver("cuEventRecord", event, ctypes.c_void_p(own))
            driver("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
        capsule = np.empty(self.tensor.shape, np.float32).__dlpack__()
        get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        address = get_pointer(capsule, b"dltensor")
        ctypes.c_void_p.from_address(address).value = self.tensor.data_ptr()
        (ctypes.c_int32 * 2).from_address(address + 8)[:] = self.__dlpack_device__()
        return capsule


def connected():
    context = tensorway.Context()
    listener = context.listen()
    return context, context.connect(listener.url), listener.accept().wait(PATIENCE)


def check_stream_order(rank, kind):
    device = Gpus(kind)[0]
    share = AsCuda if kind == "standin" else lambda tensor: tensor
    source, target = (torch.empty(COUNT, device=device).fill_(-1) for _ in range(2))
    context, sender, receiver = connected()
    exposure = context.expose(host := np.zeros(COUNT, np.float32), writable=True)
    put = context.prepare_put(exposure.handle, share(source)).wait(PATIENCE)
    with stalled(device):
        source.fill_(3)
        target.fill_(5)
        sender.send(share(source))
        receiving, putting = receiver.next().wait(PATIENCE).receive(share(target)), put.post()
        for future in receiving, putting:
            with pytest.raises(TimeoutError):
                future.wait(0.1)
    receiving.wait(PATIENCE)
    putting.wait(PATIENCE)
    assert target.cpu().unique().tolist() == np.unique(host).tolist() == [3]

    sender.send(host, device="cuda:0")
    arrived = receiver.receive().arrays
    assert arrived.__dlpack_device__() == (2, 0)
    receiver.send(arrived, device="cpu")
    assert np.array_equal(np.from_dlpack(sender.receive().arrays), host)


def test_transfers_follow_the_producers_stream(kind):
    run_workers(check_stream_order, 1, kind)


def check_framework(rank, name):
    framework = importlib.import_module(name)
    _, sender, receiver = connected()
    sender.send(framework.arange(COUNT, dtype="float32") * 2)
    tensor = torch.from_dlpack(receiver.receive().arrays)
    assert tensor.is_cuda
    receiver.send(tensor + 1)
    assert framework.from_dlpack(sender.receive().arrays).tolist() == list(range(1, 2 * COUNT, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "jax.numpy"])
def test_other_frameworks(name, monkeypatch):
    if torch.cuda.device_count() == 0 or importlib.util.find_spec(name.partition(".")[0]) is None:
        pytest.skip(f"it needs a GPU and {name}")
    run_workers(check_framework, 1, name)
