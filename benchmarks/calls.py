"""Round trips of calls, one at a time. "backend" is torch.distributed.rpc on tensorway.torch_backend."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import delay
import torch
import torch.distributed.autograd
from groups import BACKEND, NATIVE, STOCK, Figures, identity, in_processes, join, least, size_text, time_step

import tensorway.autograd
import tensorway.rpc

BURST = 256
IDLE = "idle worker, CPU per second"
SIZES = 1 << 16, 1 << 20, 1 << 24, 1 << 28


def workloads(rpc: Any, seconds: float, sizes: tuple[int, ...]) -> Iterator[tuple[str, float]]:
    call = partial(rpc.rpc_sync, "1")
    yield "empty call", time_step(partial(call, identity), None, seconds)

    def many_at_once() -> list[object]:
        return [future.wait() for future in [rpc.rpc_async("1", identity) for _ in range(BURST)]]

    yield f"empty call, {BURST} in flight", time_step(many_at_once, [None] * BURST, seconds) / BURST

    terms = torch.randn(16), torch.randn(16)
    yield "torch.add", time_step(partial(call, torch.add, terms), torch.add(*terms), seconds)

    def make_and_fetch() -> object:
        return rpc.remote("1", identity, (terms,)).to_here()

    yield "remote, then to_here", time_step(make_and_fetch, terms, seconds)

    autograd = tensorway.autograd if rpc is tensorway.rpc else torch.distributed.autograd
    leaf = torch.randn(1024, requires_grad=True)

    def forward_and_backward() -> object:
        with autograd.context() as context:
            autograd.backward(context, [call(torch.neg, (leaf,)).sum()])
            return autograd.get_gradients(context)[leaf]

    yield "forward and backward", time_step(forward_and_backward, -torch.ones(1024), seconds)

    state = {f"weight{index}": torch.randn(1024) for index in range(200)}
    yield "echo 200 x 4 KiB", time_step(partial(call, identity, (state,)), state, seconds)

    for size in sizes:
        tensor = torch.randn(size // 4)
        yield f"echo {size_text(size)}", time_step(partial(call, identity, (tensor,)), tensor, seconds)

    del tensor
    time.sleep(0.5)
    used, since = call(time.process_time), time.perf_counter()
    time.sleep(2 * seconds)
    yield IDLE, (call(time.process_time) - used) / (time.perf_counter() - since) * 1e6


def pair(rank: int, store: str, library: str, link: str, seconds: float) -> Figures:
    rpc = join(library, link, rank, 2, store)
    figures = dict(workloads(rpc, seconds, SIZES)) if rank == 0 else {}
    rpc.shutdown()
    return figures


def distant_pair(rank: int, store: str, library: str, link: socket.socket, seconds: float) -> Figures:
    delay.plug_in(rank, link)
    rpc = join(library, "tcp", rank, 2, store, delay.INTERFACE)
    figures = dict(workloads(rpc, seconds, SIZES[:-1])) if rank == 0 else {}
    rpc.shutdown()
    return figures


def in_turns(measure: Callable[[str], Figures], rounds: int) -> dict[str, Figures]:
    """The libraries take turns, so that a change in the machine's load hits all."""
    runs = [{library: measure(library) for library in (NATIVE, BACKEND, STOCK)} for _ in range(rounds)]
    return {library: least(run[library] for run in runs) for library in runs[0]}


def measure_calls(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    def measure(library: str) -> Figures:
        if link != "delayed":
            return in_processes(2, pair, library, link, seconds)
        with delay.delayed_link() as cable:
            return in_processes(2, distant_pair, library, cable, seconds)

    return in_turns(measure, rounds)


def print_calls(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'Calls, {link}, us (speed-up)':40}{NATIVE:>20}{BACKEND:>20}{STOCK:>24}")
    for name, stock in figures[STOCK].items():
        cells = ""
        for library in NATIVE, BACKEND:
            ours = figures[library][name]
            cells += f"{ours:11.1f}{'' if name == IDLE else f'({stock / ours:.1f}x)':>9}"
        print(f"{name:40}{cells}{stock:24.1f}", flush=True)
