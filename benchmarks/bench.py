"""Times tensorway's pipes, and its calls beside those of torch.distributed.rpc, on this machine.

"backend" is torch.distributed.rpc on tensorway.torch_backend.
The link "host" is what each library picks between processes on one host. "tcp" keeps both to TCP, as between
two hosts, though over loopback. A figure is the median of a round, and the best of the rounds.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.autograd
import torch.distributed.rpc
import torch.multiprocessing
from controller import measure_mesh, print_mesh
from scale import measure_scale, print_scale
from transfers import measure_transfers, print_transfers

import tensorway.autograd
import tensorway.rpc
import tensorway.torch_backend

OURS, BACKEND, STOCK = "tensorway", "backend", "torch.distributed.rpc"
TCP_ONLY = {"TENSORWAY_TRANSPORTS": "tcp", "TENSORWAY_CHANNELS": "basic"}
BURST = 256
IDLE = "idle worker, CPU per second"
CROWD = "4 workers on 2 cores, empty call"

Figures = dict[str, float]


@dataclass(frozen=True)
class Job:
    """One group of workers, started afresh."""

    library: str
    link: str
    workers: int
    seconds: float
    folder: str


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def identity(value: object = None) -> object:
    return value


def time_step(step: Callable[[], object], expected: object, seconds: float) -> float:
    """Median microseconds of `step`, once it has given the right answer and warmed up."""
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    step()
    samples: list[int] = []
    end = time.perf_counter_ns() + seconds * 1e9
    while (start := time.perf_counter_ns()) < end or len(samples) < 5:
        step()
        samples.append(time.perf_counter_ns() - start)
    return statistics.median(samples) / 1e3


def pair_workloads(rpc: Any, seconds: float) -> Iterator[tuple[str, float]]:
    call = partial(rpc.rpc_sync, "1")
    yield "empty call", time_step(partial(call, identity), None, seconds)

    def many_at_once() -> list[object]:
        return [future.wait() for future in [rpc.rpc_async("1", identity) for _ in range(BURST)]]

    yield f"empty call, {BURST} in flight", time_step(many_at_once, [None] * BURST, seconds) / BURST

    terms = torch.randn(16), torch.randn(16)
    yield "torch.add", time_step(partial(call, torch.add, terms), torch.add(*terms), seconds)

    yield (
        "remote, then to_here",
        time_step(lambda: rpc.remote("1", identity, (terms,)).to_here(), terms, seconds),
    )

    autograd = tensorway.autograd if rpc is tensorway.rpc else torch.distributed.autograd
    leaf = torch.randn(1024, requires_grad=True)

    def forward_and_backward() -> object:
        with autograd.context() as context:
            autograd.backward(context, [call(torch.neg, (leaf,)).sum()])
            return autograd.get_gradients(context)[leaf]

    yield "forward and backward", time_step(forward_and_backward, -torch.ones(1024), seconds)

    state = {f"weight{index}": torch.randn(1024) for index in range(200)}
    yield "echo 200 x 4 KiB", time_step(partial(call, identity, (state,)), state, seconds)

    for size in 1 << 16, 1 << 20, 1 << 24, 1 << 28:
        tensor = torch.randn(size // 4)
        yield f"echo {size_text(size)}", time_step(partial(call, identity, (tensor,)), tensor, seconds)

    del tensor
    time.sleep(0.5)
    used, since = call(time.process_time), time.perf_counter()
    time.sleep(2 * seconds)
    yield IDLE, (call(time.process_time) - used) / (time.perf_counter() - since) * 1e6


def call_neighbour(library: str, workers: int, seconds: float) -> float:
    rpc = module_of(library)
    neighbour = str((rpc.get_worker_info().id + 1) % workers)
    return time_step(partial(rpc.rpc_sync, neighbour, identity), None, seconds)


def crowd_workloads(rpc: Any, job: Job) -> Iterator[tuple[str, float]]:
    """Every worker calls the next one, all at once."""
    arguments = job.library, job.workers, 2 * job.seconds
    rings = [rpc.rpc_async(str(rank), call_neighbour, arguments) for rank in range(job.workers)]
    yield CROWD, statistics.mean(ring.wait() for ring in rings)


def module_of(library: str) -> Any:
    return tensorway.rpc if library == OURS else torch.distributed.rpc


def worker(rank: int, job: Job) -> None:
    torch.set_num_threads(1)
    if job.workers > 2:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.update(TENSORWAY_INTERFACE="lo", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    rpc, tcp, store = module_of(job.library), job.link == "tcp", f"file://{job.folder}/store"
    os.environ.update(TCP_ONLY if tcp else {})
    backend = rpc.BackendType.TENSORWAY if job.library == BACKEND else None
    if job.library == OURS:
        options = rpc.BackendOptions(init_method=store)
    elif job.library == BACKEND:
        options = tensorway.torch_backend.BackendOptions(init_method=store)
    else:
        warnings.filterwarnings("ignore", "You are using a Backend")
        backends = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]} if tcp else {}
        options = rpc.TensorPipeRpcBackendOptions(init_method=store, **backends)
    rpc.init_rpc(str(rank), backend, rank, job.workers, options)
    if rank == 0:
        figures = dict(pair_workloads(rpc, job.seconds) if job.workers == 2 else crowd_workloads(rpc, job))
        Path(job.folder, "figures").write_text(json.dumps(figures))
    rpc.shutdown()


def measure_calls(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    """The libraries take turns, so that a change in the machine's load hits all."""
    best: dict[str, Figures] = {OURS: {}, BACKEND: {}, STOCK: {}}
    for workers in [2] * rounds + [4] * rounds:
        for library, figures in best.items():
            with tempfile.TemporaryDirectory() as folder:
                job = Job(library, link, workers, seconds, folder)
                # Forking spares each worker the import of torch; this process has started no thread.
                torch.multiprocessing.start_processes(worker, (job,), workers, start_method="fork")  # type: ignore[attr-defined, no-untyped-call]
                for name, value in json.loads(Path(folder, "figures").read_text()).items():
                    figures[name] = min(value, figures.get(name, math.inf))
    return best


def measure_pipes(link: str) -> list[Figures]:
    command = shutil.which("tensorway")
    if command is None:
        sys.exit("The tensorway command is not on PATH: start this with ./run bench.")
    settings = TCP_ONLY if link == "tcp" else {}
    run = subprocess.run([command, "bench", "--json"], env=os.environ | settings, stdout=subprocess.PIPE)
    if run.returncode != 0:
        sys.exit("tensorway bench failed.")
    rows: list[Figures] = json.loads(run.stdout)
    return rows


def print_pipes(link: str, rows: list[Figures]) -> None:
    print(f"\n{f'Pipe echo, {link}':36}{'median us':>12}{'99th pct us':>24}{'GB/s':>10}")
    for row in rows:
        size = size_text(int(row["bytes"]))
        print(f"{size:36}{row['rtt_us']:12.1f}{row['rtt_p99_us']:24.1f}{row['gb_per_s']:10.2f}", flush=True)


def print_calls(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'Calls, {link}, us (speed-up)':36}{OURS:>20}{BACKEND:>20}{STOCK:>24}")
    for name, stock in figures[STOCK].items():
        cells = ""
        for library in OURS, BACKEND:
            ours = figures[library].get(name)
            ratio = "" if ours is None or name == IDLE else f"({stock / ours:.1f}x)"
            cells += f"{'-' if ours is None else f'{ours:.1f}':>11}{ratio:>9}"
        print(f"{name:36}{cells}{stock:24.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", choices=["host", "tcp"], help="default: both")
    parser.add_argument(
        "--only", choices=["pipes", "calls", "scale", "mesh", "transfers"], help="default: all"
    )
    parser.add_argument("--rounds", type=int, default=2, help="of the calls; default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each workload; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON in place of tables")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.seconds < math.inf:
        parser.error("--rounds and --seconds must be positive")

    if not args.json:
        print(f"{len(os.sched_getaffinity(0))} cores, torch {torch.__version__}", flush=True)
    report: dict[str, dict[str, object]] = {}
    for link in [args.link] if args.link else ["host", "tcp"]:
        report[link] = {}
        if args.only in (None, "pipes"):
            report[link]["pipes"] = pipes = measure_pipes(link)
            if not args.json:
                print_pipes(link, pipes)
        if args.only in (None, "calls"):
            report[link]["calls"] = calls = measure_calls(link, args.rounds, args.seconds)
            if not args.json:
                print_calls(link, calls)
        if args.only in (None, "scale"):
            timer = partial(time_step, seconds=4 * args.seconds)
            report[link]["scale"] = scale = measure_scale(
                TCP_ONLY if link == "tcp" else {}, args.rounds, timer
            )
            if not args.json:
                print_scale(link, scale)
        if args.only in (None, "mesh"):
            report[link]["mesh"] = chains = measure_mesh(TCP_ONLY if link == "tcp" else {}, args.rounds)
            if not args.json:
                print_mesh(link, chains)
        if args.only in (None, "transfers"):
            report[link]["transfers"] = moved = measure_transfers(
                TCP_ONLY if link == "tcp" else {}, args.rounds
            )
            if not args.json:
                print_transfers(link, moved)
    if args.json:
        print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
