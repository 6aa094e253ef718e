"""What many clients cost one server: start-up, descriptors, threads, and the latency of an empty call.

A server with one client and a server with many take turns. One client calls while the others are idle.
"""

from __future__ import annotations

import os
import time
from functools import partial

import torch
from groups import NATIVE, Figures, identity, in_processes, join, least, time_step

CLIENTS = 64
FEW, MANY = "1 client", f"{CLIENTS} clients"


def holdings() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def worker(rank: int, store: str, clients: int, link: str, seconds: float, began: float) -> Figures:
    rpc = join(NATIVE, link, rank, clients + 1, store)
    call_server = partial(rpc.rpc_sync, 1)
    # Large enough to open each client's channel for tensors.
    call_server(torch.neg, (torch.ones(1 << 18),))
    rpc.sync_rpc()
    figures = {}
    if rank == 0:
        figures["start, s"] = time.monotonic() - began
        figures["empty call, us"] = time_step(partial(call_server, identity), None, 4 * seconds)
        figures["descriptors"], figures["threads"] = call_server(holdings)
    rpc.shutdown()
    return figures


def measure_scale(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    runs = [
        in_processes(clients + 1, worker, clients, link, seconds, time.monotonic())
        for clients in [1, CLIENTS] * rounds
    ]
    return {FEW: least(runs[0::2]), MANY: least(runs[1::2])}


def print_scale(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'One server, {link}':36}{FEW:>12}{MANY:>24}{'ratio':>10}")
    for name, alone in figures[FEW].items():
        many = figures[MANY][name]
        print(f"{name:36}{alone:12.1f}{many:24.1f}{many / alone:9.2f}x", flush=True)
