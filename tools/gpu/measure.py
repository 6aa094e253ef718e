"""Measures what the GPU channels assume about the CUDA driver, and its documentation leaves open.

It calls the driver directly, on the first GPU. Only its kernels come from torch.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

MIB = 1 << 20
NOT_READY = 600
LAZY_PEER_ACCESS = NON_BLOCKING = 1
DISABLE_TIMING = 2
SPAWN = multiprocessing.get_context("spawn")


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class Gpu:
    """The primary context. A thread calls `select` before it uses it."""

    def __init__(self) -> None:
        self.library, self.context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(self.context), 0)
        self.select()

    def select(self) -> None:
        self.call("cuCtxSetCurrent", self.context)

    def outcome(self, function: str, *arguments: object) -> str:
        name = ctypes.c_char_p()
        self.library.cuGetErrorName(getattr(self.library, function)(*arguments), byref(name))
        return (name.value or b"an unknown error").decode()

    def call(self, function: str, *arguments: object) -> None:
        if (result := getattr(self.library, function)(*arguments)) != 0:
            raise RuntimeError(f"{function} failed with CUDA error {result}")

    def allocate(self, size: int) -> c_uint64:
        self.call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size))
        return address

    def export(self, address: c_uint64) -> bytes:
        self.call("cuIpcGetMemHandle", byref(handle := Handle()), address)
        return bytes(handle)

    def free_mib(self) -> int:
        self.call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        return free.value // MIB

    def stream(self, priority: int = 0) -> c_void_p:
        self.call("cuStreamCreateWithPriority", byref(stream := c_void_p()), NON_BLOCKING, priority)
        return stream

    def event_in(self, stream: c_void_p) -> c_void_p:
        self.call("cuEventCreate", byref(event := c_void_p()), DISABLE_TIMING)
        self.call("cuEventRecord", event, stream)
        return event

    def copy(self, memory: c_uint64, stream: c_void_p, size: int = 4096) -> None:
        self.call("cuMemcpyAsync", c_uint64(memory.value + size), memory, c_size_t(size), stream)

    def kernel(self, stream: c_void_p, seconds: float) -> None:
        import torch

        # The id of a foreign stream is its handle, CUDA is device type 1, and the clock has about 2 GHz.
        with torch.Stream(stream_id=stream.value or 0, device_index=0, device_type=1):
            torch.cuda._sleep(int(seconds * 2e9))  # type: ignore[no-untyped-call]

    def host_function(self, stream: c_void_p, seconds: float) -> None:
        self.call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, c_void_p(int(seconds * 1e6)))

    def is_idle(self, stream: c_void_p) -> bool:
        return bool(self.library.cuStreamQuery(stream) != NOT_READY)

    def drain(self) -> None:
        self.call("cuCtxSynchronize")


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1e3


def export_on_request(requests: Connection) -> None:
    """Allocates a size that it is sent, or frees what it has, and answers."""
    gpu, held = Gpu(), list[c_uint64]()
    while True:
        try:
            size = requests.recv()
        except EOFError:
            return
        if size == 0:
            requests.send([gpu.outcome("cuMemFree_v2", held.pop()) for _ in held[:]])
            continue
        outcome = gpu.outcome("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(size))
        held += [address] * (outcome == "CUDA_SUCCESS")
        requests.send((outcome, address.value, gpu.export(address) if address.value else b""))


class Exporter:
    def __init__(self) -> None:
        self.requests, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=export_on_request, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, size: int) -> Any:
        self.requests.send(size)
        return self.requests.recv()


def slowest_calls_during(gpu: Gpu, action: Callable[[], object]) -> tuple[float, dict[str, float]]:
    """Times `action`, and the slowest of each thing that another thread does meanwhile."""
    stream, memory, done, started = gpu.stream(), gpu.allocate(2 * MIB), threading.Event(), threading.Event()
    event = gpu.event_in(stream)

    def whole_copy() -> None:
        gpu.copy(memory, stream)
        while not gpu.is_idle(stream):
            time.sleep(0)

    others: dict[str, Callable[[], object]] = {
        "query": partial(gpu.library.cuEventQuery, event),
        "launch": partial(gpu.kernel, stream, 1e-6),
        "copy": whole_copy,
    }
    slowest = dict.fromkeys(others, 0.0)

    def repeat(name: str) -> None:
        gpu.select()
        others[name]()
        started.wait()
        while not done.wait(0.001):
            slowest[name] = max(slowest[name], milliseconds(others[name]))

    threads = [threading.Thread(target=repeat, args=(name,)) for name in others]
    for thread in threads:
        thread.start()
    started.set()
    taken = milliseconds(action)
    done.set()
    for thread in threads:
        thread.join()
    return taken, slowest


def measure_calls(kernel_seconds: float) -> None:
    """What opening, closing, freeing and pinning cost, and whom they hold up."""
    gpu, exporter = Gpu(), Exporter()
    stream, mapping = gpu.stream(), c_uint64()
    gpu.kernel(stream, 1e-6)
    print(f"{'ms':<46}{'itself':>10}{'query':>10}{'launch':>10}{'copy':>10}")
    for beside in 0, kernel_seconds:
        handle = Handle.from_buffer_copy(exporter.ask(64 * MIB)[2])
        calls: dict[str, tuple[object, ...]] = {
            "cuIpcOpenMemHandle_v2": (byref(mapping), handle, LAZY_PEER_ACCESS),
            "cuIpcCloseMemHandle": (mapping,),
            "cuMemAlloc_v2": (byref(block := c_uint64()), c_size_t(64 * MIB)),
            "cuMemFree_v2": (block,),
            "cuMemHostAlloc": (byref(c_void_p()), c_size_t(16 * MIB), 1),
        }
        for function, arguments in calls.items():
            gpu.drain()
            if beside:
                gpu.kernel(stream, beside)
            taken, others = slowest_calls_during(gpu, partial(gpu.call, function, *arguments))
            title = f"{function}, {f'beside a {beside:g} s kernel' if beside else 'idle'}"
            print(f"{title:<46}" + "".join(f"{each:10.2f}" for each in (taken, *others.values())), flush=True)
    gpu.drain()


def measure_freeing() -> None:
    """What becomes of memory that is freed while a peer maps it. CUDA leaves that undefined."""
    gpu, exporter = Gpu(), Exporter()
    exporter.ask(0)
    size = gpu.free_mib() * 6 // 10 // 2 * 2 * MIB
    _, address, handle = exporter.ask(size)
    gpu.call("cuIpcOpenMemHandle_v2", byref(mapping := c_uint64()), Handle.from_buffer_copy(handle), 1)
    print(f"{size // MIB} MiB are exported and mapped; {gpu.free_mib()} MiB are free", flush=True)
    try:
        print(f"the exporter frees them: {exporter.ask(0)}; {gpu.free_mib()} MiB are free")
    except EOFError:
        exporter.process.join()
        print(f"the exporter frees them, and ends with status {exporter.process.exitcode}")
        return
    print(f"it allocates as much again: {exporter.ask(size)[0]}")
    exporter.ask(0)
    _, recurring, handle = exporter.ask(2 * MIB)
    opened = gpu.outcome("cuIpcOpenMemHandle_v2", byref(c_uint64()), Handle.from_buffer_copy(handle), 1)
    print(f"opening its next, at {'the same' if recurring == address else 'another'} address: {opened}")
    print(f"closing the first: {gpu.outcome('cuIpcCloseMemHandle', mapping)}; {gpu.free_mib()} MiB are free")


def time_copies_beside_a_blocked_stream(connections: int) -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = str(connections)
    gpu = Gpu()
    # As tensorway makes them: one for arrivals and eight for handlers, then two for copies.
    users, ours = gpu.stream(), [gpu.stream(priority) for priority in [0] * 9 + [-100] * 2]
    memory, pinned = gpu.allocate(2 * MIB), c_uint64()
    gpu.call("cuMemHostAlloc", byref(pinned), c_size_t(4096), 1)
    copies: dict[str, Callable[[c_void_p], None]] = {
        "within the GPU": partial(gpu.copy, memory),
        "to the host": partial(gpu.call, "cuMemcpyAsync", pinned, memory, c_size_t(4096)),
    }
    gpu.kernel(users, 1e-6)
    for stream in ours:
        gpu.copy(memory, stream)
    for blocker, block in ("a kernel", gpu.kernel), ("a host function", gpu.host_function):
        for way, copy in copies.items():
            gpu.drain()
            block(users, 0.3)
            gpu.copy(memory, users)
            start, taken = time.perf_counter(), dict[int, float]()
            for stream in ours:
                copy(stream)
            while len(taken) < len(ours):
                for index, stream in enumerate(ours):
                    if index not in taken and gpu.is_idle(stream):
                        taken[index] = (time.perf_counter() - start) * 1e3
            times = "".join(f"{taken[index]:6.0f}" for index in sorted(taken))
            print(f"{connections:>2} connections, {blocker:<16}{way:<15}{times}", flush=True)
    gpu.drain()


def measure_queues() -> None:
    """Whether a stream that is blocked for 300 ms, with work behind that, holds up copies on others."""
    print(
        "ms until a copy ends on each of tensorway's streams; the last two are those for copies", flush=True
    )
    for connections in 1, 8, 32:
        process = SPAWN.Process(target=time_copies_beside_a_blocked_stream, args=(connections,))
        process.start()
        process.join()
        if process.exitcode != 0:
            raise RuntimeError(f"the run with {connections} connections failed")


def measure_batches() -> None:
    """1,000 copies of 4 KiB. Calling from Python adds about a microsecond to each single one."""
    gpu, count = Gpu(), 1000
    stream, memory = gpu.stream(), gpu.allocate(16 * MIB).value
    sources = [c_uint64(memory + 8192 * index) for index in range(count)]
    targets = [c_uint64(source.value + 4096) for source in sources]
    size, copy = c_size_t(4096), gpu.library.cuMemcpyAsync
    lists = (c_uint64 * count)(*targets), (c_uint64 * count)(*sources), (c_size_t * count)(*[size] * count)
    # A CUmemcpyAttributes that says only: read the sources in the order of the stream.
    attributes = (ctypes.c_int * 6)(1)

    def singly() -> None:
        for target, source in zip(targets, sources, strict=True):
            copy(target, source, size, stream)
        gpu.drain()

    def batched() -> None:
        gpu.call(
            "cuMemcpyBatchAsync_v2",
            *lists,
            c_size_t(count),
            attributes,
            byref(c_size_t()),
            c_size_t(1),
            stream,
        )
        gpu.drain()

    for way in singly, batched:
        print(f"{way.__name__}: {statistics.median(milliseconds(way) for _ in range(9)):.3f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["calls", "freeing", "queues", "batches"])
    parser.add_argument(
        "--kernel", type=float, default=2, help="its seconds, for calls; default: %(default)s"
    )
    args = parser.parse_args()
    measurements: dict[str, Callable[[], None]] = {
        "calls": partial(measure_calls, args.kernel),
        "freeing": measure_freeing,
        "queues": measure_queues,
        "batches": measure_batches,
    }
    measurements[args.what]()


if __name__ == "__main__":
    main()
