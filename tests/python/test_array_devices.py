"""DLPack's stream rules: for CuPy, JAX and torch on a real GPU, and for our own producer on the stand-in."""

import ctypes
import gc
import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from devices import Gpus, context_of, driver, free_memory, stalled
from harness import PATIENCE, run_workers, until

import tensorway
from tensorway import _torch_tensors

COUNT = 1 << 18


class AsCuda:
    """A tensor of the stand-in as a CUDA array. It makes the consumer's stream wait, as a producer must."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return 2, self.tensor.device.index

    def __dlpack__(self, *, stream, max_version):
        current = ctypes.c_int(-1)
        ctypes.CDLL("libcuda.so.1").cuCtxGetDevice(ctypes.byref(current))
        if current.value != self.tensor.device.index:
            raise BufferError("it is not on the current device")
        event = ctypes.c_void_p()
        driver("cuEventCreate", ctypes.byref(event), 2)
        driver("cuEventRecord", event, ctypes.c_void_p(current_stream(self.tensor.device)))
        driver("cuStreamWaitEvent", ctypes.c_void_p(stream), event, 0)
        capsule = np.empty(self.tensor.shape, np.float32).__dlpack__(max_version=max_version)
        address = address_in(capsule)
        ctypes.c_void_p.from_address(address).value = self.tensor.data_ptr()
        (ctypes.c_int32 * 2).from_address(address + 8)[:] = self.__dlpack_device__()
        return capsule


def address_in(capsule):
    """Of its DLTensor, which starts with the address of the bytes."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return get_pointer(capsule, b"dltensor_versioned") + 32


def current_stream(device):
    return torch.accelerator.current_stream(device).native_handle


def sharing(kind, way):
    """What makes an array of a tensor, for tensorway to take as torch's or as any other framework's."""
    if kind == "standin":
        _torch_tensors.CURRENT_STREAM[kind] = lambda gpu: current_stream(torch.device(kind, gpu))
    return AsCuda if way == "dlpack" else lambda tensor: tensor


@pytest.fixture(params=["torch", "dlpack"])
def way(request):
    return request.param


def connected():
    context = tensorway.Context()
    listener = context.listen()
    return context, context.connect(listener.url), listener.accept().wait(PATIENCE)


def check_stream_order(rank, kind, way):
    device = Gpus(kind)[0]
    share = sharing(kind, way)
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


def test_transfers_follow_the_producers_stream(kind, way):
    run_workers(check_stream_order, 1, kind, way)


def check_blocked_producer(rank, kind, way):
    device, share = Gpus(kind)[0], sharing(kind, way)
    _, sender, receiver = connected()
    _, other_sender, other_receiver = connected()
    sources = [torch.empty(COUNT, device=device).fill_(index) for index in range(100)]
    free = torch.empty(COUNT, device=device).fill_(7)
    assert free.cpu()[0] == 7

    def use_the_other_pipe():
        other_sender.send(np.ones(COUNT, np.float32), device="cuda:0")
        arrived = other_receiver.next().wait(PATIENCE).receive().wait(PATIENCE).arrays
        with torch.Stream(device):
            other_receiver.send([arrived, share(free)], device="cpu")
        back = other_sender.next().wait(PATIENCE).receive().wait(PATIENCE).arrays
        assert [np.unique(each).tolist() for each in back] == [[1], [7]]

    use_the_other_pipe()
    with stalled(device):
        sends = [sender.send(share(source), device="cpu") for source in sources]
        for _ in range(10):
            use_the_other_pipe()
        assert not any(sent.done() for sent in sends)
    assert [np.asarray(receiver.receive().arrays)[-1] for _ in sources] == list(range(100))


def test_a_blocked_producer_holds_up_no_other_pipe(kind, way):
    run_workers(check_blocked_producer, 1, kind, way)


def check_other_device(rank, kind, way):
    device, share = Gpus(kind)[1], sharing(kind, way)
    context, sender, receiver = connected()
    source = torch.empty(COUNT, device=device).fill_(3)
    exposure = context.expose(host := np.zeros(COUNT, np.float32), writable=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(sender.send, share(source), device="cpu").result()
        put = pool.submit(context.prepare_put, exposure.handle, share(source)).result().wait(PATIENCE)
        pool.submit(put.post).result().wait(PATIENCE)
    assert np.unique(receiver.receive().arrays).tolist() == np.unique(host).tolist() == [3]


def test_any_thread_sends_from_any_device(kind, way):
    run_workers(check_other_device, 1, kind, way)


def check_tied_source(rank, kind, way):
    device, share = Gpus(kind)[0], sharing(kind, way)
    _, sender, receiver = connected()
    first, second = (torch.empty(COUNT, device=device).fill_(-1) for _ in range(2))
    sender.send([np.ones(COUNT, np.float32)] * 2, device="cuda:0")
    incoming = receiver.next().wait(PATIENCE)
    with pytest.raises(tensorway.InvalidArgument, match="array 1 is for cuda:0, but its target is on cpu"):
        incoming.receive([share(first), np.zeros(COUNT, np.float32)])
    with stalled(device):
        second.fill_(5)
        receiving = incoming.receive([share(first), share(second)])
        with pytest.raises(TimeoutError):
            receiving.wait(0.1)
    receiving.wait(PATIENCE)
    assert first.cpu().unique().tolist() == second.cpu().unique().tolist() == [1]


def test_a_tied_source_fills_each_of_its_targets(kind, way):
    run_workers(check_tied_source, 1, kind, way)


def check_freed_source(rank, kind):
    device = Gpus(kind)[0]
    sharing(kind, "torch")
    _, sender, receiver = connected()
    source = torch.empty(COUNT, device=device).fill_(3)
    sender.send(source, device="cpu")
    source.data = torch.empty(0, device=device)
    unrelated = [torch.empty(COUNT, device=device).fill_(9) for _ in range(2)]
    assert unrelated[1].cpu()[0] == 9
    assert np.unique(receiver.receive().arrays).tolist() == [3]


def test_a_sent_tensors_memory_is_not_reused(kind):
    run_workers(check_freed_source, 1, kind)


def check_consumers_stream(rank, kind):
    device = Gpus(kind)[0]
    _, sender, receiver = connected()

    def arrive():
        sender.send(np.ones(COUNT, np.float32), device="cuda:0")
        return receiver.receive().arrays

    def taken_on(stream, array):
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        return ctypes.c_void_p.from_address(address_in(capsule)).value

    array, stream = arrive(), ctypes.c_void_p()
    with context_of(device):
        driver("cuStreamCreate", ctypes.byref(stream), 1)
        taken_on(stream.value, array)
        driver("cuStreamDestroy_v2", stream)
    del array
    gc.collect()

    with torch.Stream(device):
        array = arrive()
        with stalled(device):
            in_use = taken_on(current_stream(device), array)
            del array
            gc.collect()
            assert in_use not in [taken_on(-1, each) for each in [arrive() for _ in range(3)]]


def test_an_array_outlasts_the_work_of_its_consumers_stream_which_may_be_destroyed(kind):
    run_workers(check_consumers_stream, 1, kind)


def check_empty_cache(rank, kind):
    device, size = Gpus(kind)[0], 64 << 20
    context, sender, receiver = connected()
    sender.send(np.zeros(size, np.uint8), device="cuda:0")
    array = receiver.receive().arrays
    before = free_memory(device)
    del array

    def is_back():
        context.empty_cache()
        return free_memory(device) >= before + size

    until(is_back)


def test_empty_cache_gives_dropped_arrays_back(kind):
    run_workers(check_empty_cache, 1, kind)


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
