"""What many clients cost one server: start-up, descriptors, threads, and the latency of an empty call.

A server with one client and a server with many take turns. One client calls while the others are idle.
"""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.multiprocessing

from tensorway import rpc

CLIENTS = 64
Figures = dict[str, float]
Timer = Callable[[Callable[[], object], object], float]


def holdings() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def nothing() -> None:
    pass


def worker(rank: int, size: int, folder: str, variables: dict[str, str], timer: Timer, began: float) -> None:
    torch.set_num_threads(1)
    os.environ.update(variables, TENSORWAY_INTERFACE="lo")
    options = rpc.BackendOptions(init_method=f"file://{folder}/store")
    rpc.init_rpc(str(rank), rank=rank, world_size=size, rpc_backend_options=options)
    # Large enough to open each client's channel for tensors.
    rpc.rpc_sync(0, torch.neg, (torch.ones(1 << 18),))
    rpc.sync_rpc()
    if rank == 1:
        start = time.monotonic() - began
        latency = timer(partial(rpc.rpc_sync, 0, nothing), None)
        descriptors, threads = rpc.rpc_sync(0, holdings)
        figures = {
            "start, s": start,
            "descriptors": descriptors,
            "threads": threads,
            "empty call, us": latency,
        }
        Path(folder, "figures").write_text(json.dumps(figures))
    rpc.shutdown()


def measure_scale(variables: dict[str, str], rounds: int, timer: Timer) -> dict[int, Figures]:
    """By the number of clients; each figure is the least of the rounds."""
    best: dict[int, Figures] = {1: {}, CLIENTS: {}}
    for clients, figures in list(best.items()) * rounds:
        with tempfile.TemporaryDirectory() as folder:
            arguments = clients + 1, folder, variables, timer, time.monotonic()
            torch.multiprocessing.start_processes(worker, arguments, clients + 1, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]
            for name, value in json.loads(Path(folder, "figures").read_text()).items():
                figures[name] = min(value, figures.get(name, value))
    return best


def print_scale(link: str, figures: dict[int, Figures]) -> None:
    print(f"\n{f'One server, {link}':36}{'1 client':>12}{f'{CLIENTS} clients':>24}{'ratio':>10}")
    for name, alone in figures[1].items():
        many = figures[CLIENTS][name]
        print(f"{name:36}{alone:12.1f}{many:24.1f}{many / alone:9.2f}x", flush=True)
