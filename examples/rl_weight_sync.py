"""Trains distilgpt2 under FSDP2 on two ranks, and keeps two inference processes current.

Start it with: ./run exec python examples/rl_weight_sync.py
The trainer has float32 shards, and each server a whole model in bfloat16. The first server copies from shared
memory. The second joins late, and takes TCP as it would on another host, so it gets only what has changed.
"""

import argparse
import multiprocessing
import tempfile
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tensorway import weights

RANKS = 2
# Of each server: the version at which it joins, and its configuration.
SERVERS: list[tuple[int, dict[str, Any]]] = [(1, {}), (3, {"transports": ["tls"]})]
TEXTS = [
    "The trainer publishes a version after each step.",
    "A server takes the newest one when it is ready.",
]
PROMPT = torch.tensor([[3, 1, 4, 1, 5]])


def empty_model(name: str) -> Any:
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16).eval()


@torch.no_grad()
def logits_of(model: Any) -> list[float]:
    return list(model(PROMPT).logits[0, -1].tolist())


def serve(name: str, trainer: Connection, config: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    model = empty_model(name)
    with weights.Subscriber(trainer.recv(), model.state_dict(), **config) as subscriber:
        # A real server calls `update()` between batches. This one is told when, so that it can be checked.
        while version := trainer.recv():
            before = subscriber.metrics()["bytes_received"]
            subscriber.update(version)
            trainer.send((logits_of(model), subscriber.metrics()["bytes_received"] - before))


def check_servers(version: int, url: str, reference: Any, servers: list[Connection]) -> None:
    expected = logits_of(reference)
    for index, (server, (first_version, _)) in enumerate(zip(servers, SERVERS, strict=True)):
        if version == first_version:
            server.send(url)
        if version >= first_version:
            server.send(version)
            logits, received = server.recv()
            assert logits == expected, f"server {index} differs from the trainer"
            path = f"{received / 2**20:.1f} MiB over TCP" if received else "shared memory"
            print(f"  server {index} has the trainer's logits ({path})", flush=True)


def train(args: argparse.Namespace, rank: int, store: str, servers: list[Connection]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXTS[rank], return_tensors="pt").input_ids

    # With a fixed port, every rank would simply pass the same URL.
    url: list[Any] = [None]
    if rank == 0:
        publisher = weights.Publisher(model.state_dict(), rank=0, world_size=RANKS)
        url, reference = [publisher.url], empty_model(args.model)
    dist.broadcast_object_list(url)
    if rank != 0:
        publisher = weights.Publisher(model.state_dict(), url[0], rank=rank, world_size=RANKS)

    for _ in range(args.steps):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        version = publisher.publish()

        # The rest only checks: it gathers the weights, which is what publishing avoids.
        changed = 0
        for name, parameter in model.named_parameters():
            whole = parameter.detach().full_tensor().bfloat16()
            if rank == 0:
                changed += int((reference.get_parameter(name) != whole).sum())
                reference.get_parameter(name).detach().copy_(whole)
        if rank == 0:
            share = f": {changed / reference.num_parameters():.1%} of the bfloat16 weights have changed"
            print(f"version {version}{share if version > 1 else ''}", flush=True)
            check_servers(version, publisher.url, reference, servers)
    # A rank's shards go with its publisher.
    dist.barrier()
    publisher.close()
    dist.destroy_process_group()
    for server in servers:
        server.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=6, help="at least 3; default: %(default)s")
    parser.add_argument(
        "--learning-rate", type=float, default=1e-6, help="default: %(default)s, as is usual in RL"
    )
    args = parser.parse_args()
    if args.steps < 3:
        parser.error("--steps must be at least 3, for the second server to join")
    fork = multiprocessing.get_context("fork")
    trainer_ends, server_ends = zip(*(fork.Pipe() for _ in SERVERS), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            fork.Process(
                target=train,
                args=(args, rank, f"{folder}/store", [] if rank else list(trainer_ends)),
                daemon=True,
            )
            for rank in range(RANKS)
        ] + [
            fork.Process(target=serve, args=(args.model, end, config), daemon=True)
            for end, (_, config) in zip(server_ends, SERVERS, strict=True)
        ]
        for process in processes:
            process.start()
        running = {process.sentinel: process for process in processes}
        while running:
            ended = running.pop(wait(list(running))[0])  # type: ignore[arg-type]
            ended.join()
            if ended.exitcode != 0:
                raise SystemExit("a process has failed")


if __name__ == "__main__":
    main()
