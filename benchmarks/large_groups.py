"""What a large group costs: store operations, pipes, and CPU time to join and to leave.

The stand-in workers are real agents that join as `init_rpc` does, each from a thread, 32 to a process.
"""

from __future__ import annotations

import resource
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import repeat
from typing import Any

from groups import Figures, identity, in_processes, least, prepare_worker
from torch.distributed import FileStore, Store, TCPStore

from tensorway.rpc import BackendOptions, _native, _session
from tensorway.rpc._directory import Directory
from tensorway.rpc._joining import WorkerSetup
from tensorway.rpc._rendezvous import Rendezvous

SIZES = 64, 512
# With many more threads than this, a process does little but pass the GIL around.
PER_PROCESS = 32
SECONDS = 600.0


class CountingStore:
    """Counts each key that an operation names."""

    def __init__(self, inner: Store) -> None:
        self._inner = inner
        self.operations = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def counted(keys: str | list[str], *more: object) -> Any:
            self.operations += len(keys) if isinstance(keys, list) else 1
            return getattr(self._inner, name)(keys, *more)

        return counted


def join_stand_in(store: Any, rank: int, size: int | None) -> _native.Worker:
    # So many workers share the cores that any may be slow to answer, and spinning would take others' time.
    options = BackendOptions(
        init_timeout=SECONDS, peer_timeout_s=SECONDS, connect_timeout_s=SECONDS, spin_us=0
    )
    setup = WorkerSetup.of(f"w{rank}", options)
    if size is None:
        with setup.joining_open(Directory(store)) as worker:
            worker.start_open(rank)
    else:
        with setup.joining_fixed(Rendezvous(store, rank, size, SECONDS)) as (worker, group):
            worker.start(group)
    return worker


def pipes_of(worker: _native.Worker, size: int) -> int:
    return sum(worker.route(rank) is not None for rank in range(size))


def share_port(rank: int, tally: Store) -> TCPStore | None:
    """Process 0 hosts the group's store. Left to itself that would listen on every interface."""
    if rank != 0:
        return None
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    host = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    tally.set("port", str(port))
    return host


def run_process(index: int, url: str, size: int, is_open: bool, link: str) -> Figures:
    prepare_worker(link)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Each thread that waits for the GIL wakes once per interval, and hundreds of them would do little else.
    sys.setswitchinterval(SECONDS)
    tally = FileStore(url.removeprefix("file://"))
    host = share_port(index, tally)
    port = int(tally.get("port"))

    def total(name: str, value: float) -> float:
        """The sum over all processes, divided by the group's size. It is a barrier too."""
        tally.add(name, round(value * 1000))
        if tally.add(f"{name}/added", 1) == size // PER_PROCESS:
            tally.set(f"{name}/done", "")
        tally.wait([f"{name}/done"], timedelta(seconds=SECONDS))
        return int(tally.get(name)) / 1000 / size

    ranks = range(index * PER_PROCESS, (index + 1) * PER_PROCESS)
    # An open group never waits on its store, so one connection serves all of a process's workers.
    shared = TCPStore("127.0.0.1", port) if is_open else None
    stores = [CountingStore(shared or TCPStore("127.0.0.1", port)) for _ in ranks]
    total("connected", 0)
    with ThreadPoolExecutor(PER_PROCESS) as threads:
        began = time.process_time()
        workers = list(threads.map(join_stand_in, stores, ranks, repeat(None if is_open else size)))
        figures = {"store operations": total("operations", sum(store.operations for store in stores))}
        figures["CPU to join, ms"] = total("join", (time.process_time() - began) * 1e3)
        assert all(len(worker.members()) == size for worker in workers)
        figures["pipes"] = total("pipes", sum(pipes_of(worker, size) for worker in workers) / 2)
        for rank, worker in zip(ranks, workers, strict=True):
            assert worker.call_sync((rank + 1) % size, identity, (rank,), None, SECONDS) == rank
        total("called", 0)
        began = time.process_time()
        list(threads.map(lambda worker: worker.join(SECONDS), workers))
        figures["CPU to leave, ms"] = total("leave", (time.process_time() - began) * 1e3)
    for worker in workers:
        _session.stop(worker)
    del host
    return figures


def measure_large_groups(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    return {
        f"{size} {kind}": least(
            in_processes(size // PER_PROCESS, run_process, size, kind == "open", link) for _ in range(rounds)
        )
        for kind in ("fixed", "open")
        for size in SIZES
    }


def print_large_groups(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'For each worker, {link}':36}" + "".join(f"{group:>12}" for group in figures))
    for name in next(iter(figures.values())):
        print(f"{name:36}" + "".join(f"{group[name]:12.1f}" for group in figures.values()), flush=True)
