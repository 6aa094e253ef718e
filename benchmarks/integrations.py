"""Each module of `tensorway.integrations` beside its framework's own way, on one host.

Start it with: ./run bench integrations [ray] [torchrl] [pytorch] [fused]

A figure is a median, and in brackets its ratio to tensorway's. Every result is checked.
"""

from __future__ import annotations

import argparse
import importlib
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from tensorway import weights
from tensorway.integrations import fused

MIB = 1 << 20
Figures = dict[str, dict[str, float]]
spawn: Any = importlib.import_module("torch.multiprocessing.spawn").spawn


def medians(steps: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each step returns the seconds that count. The first two rounds warm up."""
    samples = [{name: step() for name, step in steps.items()} for _ in range(2 + rounds)][2:]
    return {name: 1e3 * statistics.median(sample[name] for sample in samples) for name in steps}


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size >> 10} KiB"


class RayActor:
    def fill(self, size: int, value: int) -> None:
        self.tensor = torch.full([size // 4], value, dtype=torch.int32)

    def give(self) -> torch.Tensor:
        return self.tensor

    def take(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def check(self, size: int, value: int) -> None:
        assert self.tensor.nbytes == size and self.tensor.min() == self.tensor.max() == value
        del self.tensor


def bench_ray(rounds: int) -> Figures:
    """From the call that returns a tensor in one actor until a method of another has it as its argument."""
    import ray
    from ray.experimental.collective import create_collective_group

    importlib.import_module("tensorway.integrations.ray")
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=2 << 30, log_to_driver=False)
    source, target = (ray.remote(enable_tensor_transport=True)(RayActor).remote() for _ in range(2))
    create_collective_group([source, target], backend="torch_gloo")
    values = iter(range(1 << 30))

    def step(transport: str | None, size: int) -> float:
        ray.get(source.fill.remote(size, value := next(values)))
        give = source.give.options(tensor_transport=transport)
        taken = seconds(lambda: ray.get(target.take.remote(give.remote())))
        ray.get(target.check.remote(size, value))
        return taken

    ways = {name: name for name in ("tensorway", "tensorway_borrowed", "gloo")} | {"object store": None}
    figures: Figures = {}
    for size in 4096, 4 * MIB, 256 * MIB:
        steps: dict[str, Callable[[], float]] = {name: partial(step, way, size) for name, way in ways.items()}
        figures[size_text(size)] = {name: medians({name: steps[name]}, rounds)[name] for name in steps}

    def after_idling(name: str) -> float:
        time.sleep(5)
        return steps[name]()

    # As between the steps of a job. By then, memory that was freed is slow to get again.
    figures["256 MiB after 5 s"] = {
        name: 1e3 * statistics.median(after_idling(name) for _ in range(3)) for name in steps
    }
    ray.shutdown()
    return figures


class Ballast(torch.nn.Module):
    """A policy of 256 MiB in 64 tensors, whose action is the last of its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.zeros(MIB) for _ in range(64))

    def forward(self, angle: torch.Tensor) -> torch.Tensor:
        return torch.zeros(1) + self.layers[-1][-1:]  # type: ignore[no-any-return]


def bench_torchrl(rounds: int) -> Figures:
    """`update_policy_weights_` of a `MultiSyncCollector` with two workers, after all weights have changed."""
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import MultiSyncCollector
    from torchrl.envs import PendulumEnv
    from torchrl.weight_update import MultiProcessWeightSyncScheme, SharedMemWeightSyncScheme

    from tensorway.integrations.torchrl import TensorwayWeightSyncScheme

    def step(policy: torch.nn.Module, collector: Any) -> float:
        for parameter in policy.parameters():
            value = parameter.data.add_(1)[-1]
        taken = seconds(collector.update_policy_weights_)
        assert collector.next()["action"].eq(value).all()
        return taken

    steps: dict[str, Callable[[], float]] = {}
    with ExitStack() as stack:
        for name, scheme in {
            "tensorway": TensorwayWeightSyncScheme(),
            "shared memory, atomic": SharedMemWeightSyncScheme(atomic=True),
            "shared memory, not atomic": SharedMemWeightSyncScheme(atomic=False),
            "multiprocessing": MultiProcessWeightSyncScheme(),
        }.items():
            policy = TensorDictModule(Ballast(), ["th"], ["action"])
            collector = MultiSyncCollector(
                [PendulumEnv] * 2, policy, frames_per_batch=2, weight_sync_schemes={"policy": scheme}
            )
            stack.callback(collector.shutdown)
            steps[name] = partial(step, policy, collector)
        return {"256 MiB": medians(steps, rounds)}


def transport_peer(rank: int, path: str, backend: str, rounds: int, results: Any) -> None:
    from torch.distributed._transport import new_transport, register_transport

    importlib.import_module("tensorway.integrations.pytorch")
    if backend == "nixl":
        nixl = importlib.import_module("torch.distributed._transport.nixl")
        register_transport("nixl", nixl.NIXLTransport, replace=True)
    store = dist.FileStore(path, 2)
    with new_transport(backend, "cpu") as transport:
        transport.connect_rank(1 - rank, store=store, rank=rank, tag="benchmark")
        tensor = torch.full([256 * MIB], rank, dtype=torch.uint8)
        memory = transport.register_memory(tensor)
        own = memory.to_remote_buffer()
        store.set(str(rank), own.serialize())
        remote = type(own).deserialize(store.get(str(1 - rank)))
        if rank == 1:
            store.wait(["done"])
            return

        def step(size: int) -> float:
            tensor[:size] = 0
            taken = seconds(partial(transport.read, memory.to_mutable_view(0, size), remote))
            assert tensor[:size].min() == 1
            return taken

        counts = {4096: 100 * rounds, 4 * MIB: 10 * rounds, 256 * MIB: rounds}
        results.put({size: medians({"": partial(step, size)}, count)[""] for size, count in counts.items()})
        store.set("done", "")


def bench_pytorch(rounds: int) -> Figures:
    """A read from another process. One backend runs after the other, since NIXL's threads poll."""
    figures: Figures = {}
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    for backend in "tensorway", "nixl":
        with tempfile.TemporaryDirectory() as folder:
            spawn(transport_peer, (f"{folder}/store", backend, rounds, results), nprocs=2)
        for size, figure in results.get().items():
            figures.setdefault(size_text(size), {})[backend] = figure
    return figures


LLAMA = SimpleNamespace(
    hidden_size=2048, num_attention_heads=32, num_key_value_heads=8, intermediate_size=8192
)
LAYERS, ENGINE_RANKS = 2, 2


def bfloat16_layers(**shapes: tuple[int, int]) -> torch.nn.Module:
    def linear(rows: int, columns: int) -> torch.nn.Module:
        return torch.nn.Linear(columns, rows, bias=False, dtype=torch.bfloat16).requires_grad_(False)

    return torch.nn.ModuleList(
        torch.nn.ModuleDict({f"{name}_proj": linear(*shape) for name, shape in shapes.items()})
        for _ in range(LAYERS)
    )


def fused_peer(rank: int, path: str, rounds: int, results: Any) -> None:
    """Rank 0 is the trainer, and the others are the engine's."""
    torch.set_num_threads(1)
    store = dist.FileStore(path, 1 + ENGINE_RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=1 + ENGINE_RANKS)
    hidden, inner, kv = LLAMA.hidden_size, LLAMA.intermediate_size, LLAMA.hidden_size // 4
    square, wide, narrow = (hidden, hidden), (inner, hidden), (kv, hidden)
    whole = bfloat16_layers(q=square, k=narrow, v=narrow, o=square, gate=wide, up=wide, down=wide[::-1])
    tensors, views = whole.state_dict(), {}
    sync: Callable[[], object]
    if rank == 0:
        publisher = weights.Publisher(tensors)
        store.set("url", publisher.url)
        sync = publisher.publish
    else:
        engine = bfloat16_layers(
            qkv=((hidden + 2 * kv) // ENGINE_RANKS, hidden),
            o=(hidden, hidden // ENGINE_RANKS),
            gate_up=(2 * inner // ENGINE_RANKS, hidden),
            down=(hidden, inner // ENGINE_RANKS),
        )
        views = fused.shards(engine, LLAMA, rank - 1, ENGINE_RANKS)
        subscriber = weights.Subscriber(store.get("url").decode(), views)

        def sync() -> None:
            subscriber.update(subscriber.version + 1)

    def broadcast() -> None:
        for name, tensor in tensors.items():
            dist.broadcast(tensor, 0)
            if shard := views.get(name):
                (row, column), (rows, columns) = shard.offset, shard.array.shape
                shard.array.copy_(tensor[row : row + rows, column : column + columns])

    values = iter(range(1 << 30))

    def step(way: Callable[[], object]) -> float:
        value = next(values)
        for tensor in tensors.values() if rank == 0 else ():
            tensor.fill_(value)
        dist.barrier()
        taken = seconds(way) + seconds(dist.barrier)
        assert all(shard.array.eq(value).all() for shard in views.values())
        return taken

    figures = medians({"tensorway": partial(step, sync), "gloo broadcast": partial(step, broadcast)}, rounds)
    if rank == 0:
        results.put({size_text(sum(tensor.nbytes for tensor in tensors.values())): figures})
    dist.destroy_process_group()


def bench_fused(rounds: int) -> Figures:
    """Until both ranks of an engine are current. Its own way is to broadcast each tensor and keep a slice."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        spawn(fused_peer, (f"{folder}/store", rounds, results), nprocs=1 + ENGINE_RANKS)
    figures: Figures = results.get()
    return figures


BENCHMARKS = {"ray": bench_ray, "torchrl": bench_torchrl, "pytorch": bench_pytorch, "fused": bench_fused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if unknown := set(args.parts) - BENCHMARKS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("it needs a network with only loopback: use ./run bench integrations")
    for part in args.parts or BENCHMARKS:
        for size, figures in BENCHMARKS[part](args.rounds).items():
            ratios = {name: figure / figures["tensorway"] for name, figure in figures.items()}
            cells = [f"{name} {figure:.3f} ms ({ratios[name]:.1f}x)" for name, figure in figures.items()]
            print(f"{part:8}{size:>18}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
