"""What a ping-pong hides: the empty call at its slowest, to a sleeping or busy peer, and in a crowd."""

from __future__ import annotations

import os
import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from calls import in_turns
from groups import Figures, identity, in_processes, join, module_of, sample_step

CROWD = 8
BULK_BYTES = 64 << 20

_enough = threading.Event()


def repeat(step: Callable[[], object]) -> None:
    while not _enough.is_set():
        step()
    _enough.clear()


def stop() -> None:
    _enough.set()


def compute() -> None:
    matrix = torch.randn(512, 512)
    repeat(partial(torch.mm, matrix, matrix))


@contextmanager
def meanwhile(step: Callable[[], object]) -> Iterator[None]:
    step()
    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat, step)
        try:
            yield
        finally:
            stop()
            repeating.result()


def spread(name: str, samples: list[float]) -> Figures:
    return {name: statistics.median(samples), f"{name}, 99th pct": statistics.quantiles(samples, n=100)[-1]}


def strained(rpc: Any, seconds: float) -> Figures:
    call = partial(rpc.rpc_sync, "1", identity)
    figures = spread("back to back", sample_step(call, None, seconds))
    figures |= spread("5 ms apart", sample_step(call, None, 2 * seconds, gap=0.005))

    with ThreadPoolExecutor(CROWD) as pool:
        threads = [pool.submit(sample_step, call, None, 2 * seconds) for _ in range(CROWD)]
    figures[f"from {CROWD} threads, mean"] = statistics.mean(s for thread in threads for s in thread.result())

    with meanwhile(partial(call, (torch.zeros(BULK_BYTES // 4),))):
        figures |= spread("during a bulk echo", sample_step(call, None, 2 * seconds, gap=0.001))

    computing = rpc.rpc_async("1", compute)
    figures |= spread("callee computing", sample_step(call, None, 2 * seconds, gap=0.001))
    rpc.rpc_sync("1", stop)
    computing.wait()
    return figures


def pair(rank: int, store: str, library: str, link: str, seconds: float) -> Figures:
    rpc = join(library, link, rank, 2, store)
    figures = strained(rpc, seconds) if rank == 0 else {}
    rpc.shutdown()
    return figures


def call_neighbour(library: str, seconds: float) -> list[float]:
    rpc = module_of(library)
    neighbour = str((rpc.get_worker_info().id + 1) % CROWD)
    return sample_step(partial(rpc.rpc_sync, neighbour, identity), None, seconds)


def crowd(rank: int, store: str, library: str, link: str, seconds: float) -> Figures:
    """Every worker calls the next one, all at once. The mean shows, unlike a median, if some starve."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    rpc = join(library, link, rank, CROWD, store)
    figures = {}
    if rank == 0:
        ring = [rpc.rpc_async(str(other), call_neighbour, (library, 2 * seconds)) for other in range(CROWD)]
        figures[f"{CROWD} workers on 2 cores, mean"] = statistics.mean(
            s for each in ring for s in each.wait()
        )
    rpc.shutdown()
    return figures


def measure_strain(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    def measure(library: str) -> Figures:
        arguments = library, link, seconds
        return in_processes(2, pair, *arguments) | in_processes(CROWD, crowd, *arguments)

    return in_turns(measure, rounds)
