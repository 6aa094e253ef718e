"""Weight sync beside stock RPC and Gloo, a scattered get beside a contiguous one, and what metrics cost."""

from __future__ import annotations

import os
import random
import re
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from groups import NATIVE, STOCK, Figures, identity, in_processes, join, prepare_worker

import tensorway
from tensorway import rpc

TENSORS, MIB = 300, 500
BLOCKS, BLOCK_BYTES = 4096, 16 << 10
METRICS_PAIRS = 6
GLOO = "gloo"
LIBRARIES = NATIVE, STOCK, GLOO


def median_seconds(step: Callable[[], object], count: int) -> float:
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        step()
        samples.append(time.perf_counter() - began)
    return statistics.median(samples)


@cache
def model() -> torch.nn.Module:
    """As in a real one, half of the tensors are large and half are tiny."""
    large = (MIB << 20) // 4 // (TENSORS // 2) - 1024
    return torch.nn.ParameterList([torch.zeros(size) for _ in range(TENSORS // 2) for size in (large, 1024)])


def weights() -> dict[str, torch.Tensor]:
    return model().state_dict()


def borrowed_weights() -> dict[str, torch.Tensor]:
    """Neither peer takes a copy either."""
    return rpc.borrowed(weights())


def memory_mib(kind: str) -> float:
    return int(re.findall(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def sync_weights(rank: int, store: str, link: str, library: str) -> Figures:
    prepare_worker(link)
    own = weights()
    for index, tensor in enumerate(own.values()):
        tensor.fill_(index if rank == 1 else -1)
    if library == GLOO:
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
    else:
        joined = join(library, link, rank, 2, store)

    def step() -> None:
        if library == GLOO:
            start: Any = dist.isend if rank == 1 else dist.irecv
            for work in [start(tensor, 1 - rank) for tensor in own.values()]:
                work.wait()
        elif rank == 0 and library == STOCK:
            model().load_state_dict(joined.rpc_sync("1", weights))
        elif rank == 0:
            rpc.rpc_sync("1", borrowed_weights, out=own)

    try:
        Path("/proc/self/clear_refs").write_text("5")
        before = memory_mib("VmHWM")
        figures = {"ms": median_seconds(step, 7) * 1e3, "peak_mib": memory_mib("VmHWM") - before}
        assert all(tensor.eq(index).all() for index, tensor in enumerate(own.values()))
        return figures
    finally:
        (dist.destroy_process_group if library == GLOO else joined.shutdown)()


@cache
def exposed_pool() -> tensorway.Exposure:
    """Four times the blocks that are fetched, each filled with its number."""
    return rpc.get_context().expose(
        torch.arange(4 * BLOCKS, dtype=torch.int32).repeat_interleave(BLOCK_BYTES // 4)
    )


def pool_handle() -> tensorway.Handle:
    return exposed_pool().handle


def get_blocks(rank: int, store: str, link: str) -> Figures:
    join(NATIVE, link, rank, 2, store)
    try:
        if rank == 1:
            return {}
        prepare = partial(rpc.get_context().prepare_get, rpc.rpc_sync("1", pool_handle))
        pool = torch.zeros(4 * BLOCKS, BLOCK_BYTES // 4, dtype=torch.int32)
        sources, targets = (random.Random(seed).sample(range(4 * BLOCKS), BLOCKS) for seed in (1, 2))
        pieces = [
            (0, source * BLOCK_BYTES, 0, target * BLOCK_BYTES, BLOCK_BYTES)
            for source, target in zip(sources, targets, strict=True)
        ]
        gets = {
            "scattered": prepare(pool, pieces).wait(),
            "contiguous": prepare(pool, [(0, 0, 0, 0, BLOCKS * BLOCK_BYTES)]).wait(),
        }
        gets["scattered"].post().wait()
        assert pool[targets].eq(torch.tensor(sources)[:, None]).all()
        samples: dict[str, list[float]] = {name: [] for name in gets}
        for _ in range(30):
            for name, get in gets.items():
                samples[name].append(median_seconds(lambda get=get: get.post().wait(), 1))  # type: ignore[misc]
        return {
            name: BLOCKS * BLOCK_BYTES / statistics.median(times) / 1e9 for name, times in samples.items()
        }
    finally:
        rpc.shutdown()


def time_metrics(rank: int, store: str, link: str) -> Figures:
    """The same two processes form a group with metrics and one without, in turns."""
    samples: dict[str, list[float]] = {"true": [], "false": []}
    for turn, metrics in enumerate(["true", "false", "false", "true"] * METRICS_PAIRS):
        os.environ["TENSORWAY_METRICS"] = metrics
        join(NATIVE, link, rank, 2, f"{store}{turn}")
        samples[metrics].append(
            median_seconds(partial(rpc.rpc_sync, "1", identity), 10_000) if rank == 0 else 0
        )
        rpc.shutdown()
    return {
        "with_us": statistics.median(samples["true"]) * 1e6,
        "without_us": statistics.median(samples["false"]) * 1e6,
    }


def measure_transfers(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    runs = [
        {library: in_processes(2, sync_weights, link, library) for library in LIBRARIES}
        for _ in range(rounds)
    ]
    figures = {library: min((run[library] for run in runs), key=lambda row: row["ms"]) for library in runs[0]}
    return figures | {
        "get_gb_per_s": in_processes(2, get_blocks, link),
        "metrics": in_processes(2, time_metrics, link),
    }


def print_transfers(link: str, figures: dict[str, Figures]) -> None:
    ours, gets, metrics = figures[NATIVE], figures["get_gb_per_s"], figures["metrics"]
    print(
        f"\n{f'{MIB} MiB in {TENSORS} tensors, {link}':36}{'ms':>10}{'slower by':>12}{'peak growth, MiB':>20}"
    )
    for library in LIBRARIES:
        row = figures[library]
        print(f"{library:36}{row['ms']:10.1f}{row['ms'] / ours['ms']:11.1f}x{row['peak_mib']:20.1f}")
    print(f"targets on one host: stock 5x, gloo 1x, growth under {MIB * 0.05:g} MiB")
    share = gets["scattered"] / gets["contiguous"]
    print(f"get of {BLOCKS} blocks: {gets['scattered']:.2f} GB/s, {share:.0%} of one buffer's (target: 70%)")
    cost = metrics["with_us"] / metrics["without_us"] - 1
    print(f"empty call with metrics: {metrics['with_us']:.2f} us, {cost:+.1%} (target: under 3%)", flush=True)
