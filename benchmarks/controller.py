"""What a mesh's controller costs: a chain of small operators, beside the same through torch's rpc.remote."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from groups import FORK, STOCK, Figures, in_processes, join, settings_of

from tensorway import mesh
from tensorway.mesh._shared.settings import CONTROLLER, AgentSettings
from tensorway.rpc import _native

CHAIN = 10_000
# Hosts, and ranks on each.
STAND_INS = (1, 1), (1, 8), (8, 8), (32, 8)


def in_new_process(function: Callable[..., Figures], *args: object) -> Figures:
    with ProcessPoolExecutor(1, FORK) as pool:
        return pool.submit(function, *args).result()


def cost_of(chain: Callable[[], object], rounds: int) -> Figures:
    """Microseconds for each operator: the least of the rounds, after one to warm up."""
    walls, cpus = [], []
    for _ in range(rounds + 1):
        wall, cpu = time.perf_counter(), time.process_time()
        chain()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    return {"wall_us": min(walls[1:]) / CHAIN * 1e6, "cpu_us": min(cpus[1:]) / CHAIN * 1e6}


def issue_chain() -> torch.Tensor:
    value = torch.zeros(16)
    for _ in range(CHAIN):
        value = torch.add(value, 1)
    return value


def run_chain() -> None:
    assert issue_chain().tolist() == [CHAIN] * 16


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def on_workers(settings: dict[str, str], workers: int, rounds: int) -> Figures:
    os.environ.update(settings)
    with (
        mesh.Context() as context,
        mesh.active_mesh(mesh.world_mesh(context, context.request_hosts(1), workers)),
    ):
        figures = cost_of(run_chain, rounds)
        if workers == 1:
            value = torch.zeros(16)
            for done in range(1, 1_000_001):
                value = torch.add(value, 1)
                if done in (100_000, 1_000_000):
                    figures[f"mib_after_{done}"] = resident_mib()
            assert value.tolist() == [1_000_000] * 16
    return figures


def stand_in_host(ranks: range, urls: Any) -> None:
    """Real agents, which relay and answer batches. Their executors have a rank that no command is for."""
    # All hosts share this machine's cores, so they must not poll.
    agents = {rank: AgentSettings({"spin_us": "0"}).agent(f"rank{rank}") for rank in ranks}
    members = {rank: (f"rank{rank}", rank, agent.url()) for rank, agent in agents.items()}
    for rank, agent in agents.items():
        _native.serve_commands(agent, CONTROLLER[1], None, lambda *_: None)
        agent.start_as(members[rank])
        agent.extend([CONTROLLER, *(members[other] for other in ranks if other != rank)])
    urls.send([agent.url() for agent in agents.values()])
    threading.Event().wait()


def on_stand_ins(settings: dict[str, str], hosts: int, per_host: int, rounds: int) -> Figures:
    os.environ.update(settings, TENSORWAY_SECRET=os.urandom(16).hex())
    with ExitStack() as stack:
        started = []
        for first in range(0, hosts * per_host, per_host):
            reading, writing = FORK.Pipe(duplex=False)
            host = FORK.Process(target=stand_in_host, args=(range(first, first + per_host), writing))
            host.start()
            stack.callback(host.kill)
            writing.close()
            started.append([(url, None) for url in reading.recv()])
        workers = stack.enter_context(mesh.Context())._workers
        ranks = mesh.NDSlice(0, [len(workers.add(started))], [1])
        # Opens a pipe to each rank, as `world_mesh` does.
        workers.in_service.update(ranks)
        workers.send_torch_settings()

        def chain() -> None:
            issue_chain()
            assert workers.controller.drain(600)

        with mesh.active_mesh(mesh.DeviceMesh._of(workers, ["all"], ranks)):
            figures = cost_of(chain, rounds)
        assert workers.controller.close() is None
        return figures


def add_one(value: Any) -> torch.Tensor:
    return torch.add(value.local_value(), 1)


def stock_worker(rank: int, store: str, link: str, rounds: int) -> Figures:
    rpc = join(STOCK, link, rank, 2, store)

    def chain() -> None:
        value = rpc.remote("1", torch.zeros, ([16],))
        for _ in range(CHAIN):
            value = rpc.remote("1", add_one, (value,))
        assert value.to_here().tolist() == [CHAIN] * 16

    try:
        return cost_of(chain, rounds) if rank == 0 else {}
    finally:
        rpc.shutdown()


def measure_mesh(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    settings = settings_of(link)
    figures = {"stock rpc.remote": in_processes(2, stock_worker, link, rounds)}
    for workers in 1, 8:
        figures[f"mesh of {workers}"] = in_new_process(on_workers, settings, workers, 3 * rounds)
    for hosts, ranks in STAND_INS:
        figures[f"stand-ins: {hosts} x {ranks}"] = in_new_process(
            on_stand_ins, settings, hosts, ranks, 3 * rounds
        )
    return figures


def print_mesh(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'Chain of {CHAIN:,}, {link}':36}{'us per operator':>20}{'of its own CPU':>20}")
    for name, row in figures.items():
        print(f"{name:36}{row['wall_us']:20.1f}{row['cpu_us']:20.1f}")
    stock, one, eight = figures["stock rpc.remote"], figures["mesh of 1"], figures["mesh of 8"]
    print(f"speed-up over stock: {stock['wall_us'] / one['wall_us']:.1f}x (target: 10x)")
    print(f"controller's CPU, 8 workers to 1: {eight['cpu_us'] / one['cpu_us']:.2f}x (target: under 1.5x)")
    few, many = figures["stand-ins: 1 x 8"]["cpu_us"], figures["stand-ins: 32 x 8"]["cpu_us"]
    print(f"controller's CPU, 256 stand-ins on 32 hosts to 8 on one: {many / few:.2f}x (target: under 2x)")
    early, late = one["mib_after_100000"], one["mib_after_1000000"]
    print(f"controller's MiB: {early:.1f} after 100,000 operators, {late:.1f} after 1,000,000", flush=True)
