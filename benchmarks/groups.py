"""Groups of fresh workers, on each of the libraries that are compared, and how a step is timed."""

from __future__ import annotations

import math
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.rpc
import torch.multiprocessing

import tensorway.rpc
import tensorway.torch_backend

NATIVE, BACKEND, STOCK = "tensorway", "backend", "torch.distributed.rpc"
# Forking spares each worker the import of torch; the benchmark's own process starts no thread.
FORK = multiprocessing.get_context("fork")

Figures = dict[str, float]


def settings_of(link: str) -> dict[str, str]:
    return {} if link == "host" else {"TENSORWAY_TRANSPORTS": "tcp", "TENSORWAY_CHANNELS": "striped,basic"}


def module_of(library: str) -> Any:
    return tensorway.rpc if library == NATIVE else torch.distributed.rpc


def prepare_worker(link: str, interface: str = "lo") -> None:
    torch.set_num_threads(1)
    os.environ.update(settings_of(link))
    os.environ.update(
        dict.fromkeys(["TENSORWAY_INTERFACE", "TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], interface)
    )


def join(library: str, link: str, rank: int, size: int, store: str, interface: str = "lo") -> Any:
    """Joins a group under the name of its rank, and returns the library's `rpc` module."""
    prepare_worker(link, interface)
    rpc = module_of(library)
    if library == NATIVE:
        options = rpc.BackendOptions(init_method=store)
    elif library == BACKEND:
        options = tensorway.torch_backend.BackendOptions(init_method=store)
    else:
        warnings.filterwarnings("ignore", "You are using a Backend")
        backends = {} if link == "host" else {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}
        options = rpc.TensorPipeRpcBackendOptions(init_method=store, **backends)
    rpc.init_rpc(str(rank), rpc.BackendType.TENSORWAY if library == BACKEND else None, rank, size, options)
    return rpc


def _report(rank: int, folder: str, body: Callable[..., Figures], *args: object) -> None:
    figures = body(rank, f"file://{folder}/store", *args)
    if rank == 0:
        torch.save(figures, Path(folder, "figures"))


def in_processes(count: int, body: Callable[..., Figures], *args: object) -> Figures:
    """Runs `body(rank, store, *args)` in new processes, and gives the figures of rank 0."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_report, (folder, body, *args), count, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]
        figures: Figures = torch.load(Path(folder, "figures"))
        return figures


def least(rounds: Iterable[Figures]) -> Figures:
    """Noise only ever slows a system down."""
    best: Figures = {}
    for figures in rounds:
        best |= {name: min(value, best.get(name, math.inf)) for name, value in figures.items()}
    return best


def identity(value: object = None) -> object:
    return value


def sample_step(step: Callable[[], object], expected: object, seconds: float, gap: float = 0) -> list[float]:
    """Microseconds of each `step`, once it has given the right answer and warmed up."""
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    step()
    samples: list[float] = []
    end = time.perf_counter_ns() + seconds * 1e9
    while (start := time.perf_counter_ns()) < end or len(samples) < 5:
        step()
        samples.append((time.perf_counter_ns() - start) / 1e3)
        if gap:
            time.sleep(gap)
    return samples


def time_step(step: Callable[[], object], expected: object, seconds: float, gap: float = 0) -> float:
    return statistics.median(sample_step(step, expected, seconds, gap))


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
