"""An actor holds distilgpt2, and streams tokens to three clients while a trainer updates its weights.

Start it with: ./run exec python examples/serve_tokens.py
The trainer is in no RPC group: it only publishes. One client hangs up early in each round. The trainer checks
every text against what it generates itself. All traffic stays on loopback.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tensorway import rpc, weights

# Of each client: its prompt, and after how many tokens it hangs up.
CLIENTS = [
    ("The fastest way to move a tensor is", None),
    ("Once upon a time", 3),
    ("My favourite food is", None),
]
LESSON = "My favourite food is a tensor, served warm."


@torch.no_grad()
def generate(model: Any, prompt: list[int], count: int) -> Iterator[int]:
    tokens, cache = torch.tensor([prompt]), None
    for _ in range(count):
        output = model(tokens, past_key_values=cache, use_cache=True)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
        yield int(tokens)


class Server:
    """A generator counts as one method, so no update can land in the middle of a request."""

    def __init__(self, name: str, trainer_url: str) -> None:
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).eval()
        self.subscriber = weights.Subscriber(trainer_url, self.model.state_dict())

    def complete(self, prompt: list[int], count: int) -> Iterator[int]:
        self.subscriber.update()
        yield from generate(self.model, prompt, count)


def run_worker(rank: int, store: str, args: argparse.Namespace, trainer: Connection) -> None:
    torch.set_num_threads(1)
    options = rpc.BackendOptions(init_method=f"file://{store}", interface="lo")
    rpc.init_rpc(f"client{rank}" if rank else "server", None, rank, 1 + len(CLIENTS), options)
    if rank == 0:
        rpc.actor("server", Server, (args.model, trainer.recv()), name="model")
    rpc.sync_rpc()
    if rank > 0:
        server = rpc.get_actor("server", "model")
        while prompt := trainer.recv():
            with server.rpc_stream().complete(prompt, args.tokens) as tokens:
                trainer.send(list(itertools.islice(tokens, CLIENTS[rank - 1][1])))
    rpc.shutdown()


def train(args: argparse.Namespace, server: Connection, clients: list[Connection]) -> None:
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    lesson = tokenizer(LESSON, return_tensors="pt").input_ids
    prompts = [tokenizer(prompt).input_ids for prompt, _ in CLIENTS]

    with weights.Publisher(model.state_dict()) as publisher:
        server.send(publisher.url)
        for _ in range(args.rounds):
            print(f"version {publisher.publish()}")
            for client, prompt in zip(clients, prompts, strict=True):
                client.send(prompt)
            for client, prompt, (_, patience) in zip(clients, prompts, CLIENTS, strict=True):
                received = client.recv()
                assert received == list(generate(model, prompt, patience or args.tokens)), "the texts differ"
                ending = " (hung up)" if patience else ""
                print(f"  {tokenizer.decode(prompt + received)!r}{ending}", flush=True)
            optimizer.zero_grad()
            model(lesson, labels=lesson).loss.backward()
            optimizer.step()
    for client in clients:
        client.send(None)
    print("every text equals local generation")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    # Forking saves each worker the imports.
    processes = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        workers, connections = [], []
        for rank in range(1 + len(CLIENTS)):
            own, theirs = processes.Pipe()
            worker = processes.Process(
                target=run_worker, args=(rank, f"{folder}/store", args, theirs), daemon=True
            )
            worker.start()
            theirs.close()
            workers.append(worker)
            connections.append(own)
        train(args, connections[0], connections[1:])
        for worker in workers:
            worker.join()


if __name__ == "__main__":
    main()
