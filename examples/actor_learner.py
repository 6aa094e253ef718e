"""A learner trains a policy on what its actors play. Midway one actor is killed, and then started again.

Before each batch of games an actor receives the learner's weights straight into its own model.
Start it with: ./run exec python examples/actor_learner.py
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import threading
from collections import Counter

import torch
from torch import Tensor, nn

import tensorway
from tensorway import rpc

ACTORS, CHOICES, GAMES = 2, 4, 64
KILL_AT, ROUNDS_AFTER_RETURN = 20, 40

policy = nn.Sequential(nn.Linear(CHOICES, 32), nn.Tanh(), nn.Linear(32, CHOICES))


def weights() -> dict[str, Tensor]:
    """The learner changes them only between rounds, so they can be sent from where they lie."""
    return rpc.borrowed(policy.state_dict())


@torch.no_grad()
def play() -> tuple[Tensor, Tensor, Tensor]:
    """On an actor. A game is won by pointing at the largest of a few numbers."""
    rpc.rpc_sync("learner", weights, out=policy.state_dict())
    numbers = torch.randn(GAMES, CHOICES)
    choices = torch.multinomial(policy(numbers).softmax(1), 1)[:, 0]
    return numbers, choices, (choices == numbers.argmax(1)).float()


def act(rank: int, store: str) -> None:
    gone = threading.Event()

    def on_change(event: rpc.MemberEvent) -> None:
        if event.worker.name == "learner" and event.change in ("left", "lost"):
            gone.set()

    torch.set_num_threads(1)
    torch.manual_seed(os.getpid())
    options = rpc.BackendOptions(init_method=store, interface="lo", on_member_change=on_change)
    rpc.init_rpc(f"actor{rank}", rank=rank, rpc_backend_options=options)
    gone.wait()
    rpc.shutdown()


def learn(games: list[tuple[Tensor, Tensor, Tensor]], optimizer: torch.optim.Optimizer) -> float:
    numbers, choices, rewards = map(torch.cat, zip(*games, strict=True))
    surprise = nn.functional.cross_entropy(policy(numbers), choices, reduction="none")
    optimizer.zero_grad()
    ((rewards - rewards.mean()) * surprise).mean().backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    return rewards.mean().item()


def run_learner(store: str) -> None:
    def start(rank: int) -> multiprocessing.process.BaseProcess:
        actor = multiprocessing.get_context("spawn").Process(target=act, args=(rank, store), daemon=True)
        actor.start()
        return actor

    news = threading.Semaphore(0)

    def on_change(event: rpc.MemberEvent) -> None:
        print(f"{event.worker.name}: {event.change}", flush=True)
        news.release()

    actors = {rank: start(rank) for rank in range(1, ACTORS + 1)}
    options = rpc.BackendOptions(init_method=store, interface="lo", on_member_change=on_change)
    rpc.init_rpc("learner", rank=0, rpc_backend_options=options)
    while len(rpc.get_worker_infos()) <= ACTORS:
        news.acquire()

    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    played: Counter[str] = Counter()
    rounds = 0
    while rounds <= KILL_AT or played["actor1"] < ROUNDS_AFTER_RETURN:
        calls = {worker.name: rpc.rpc_async(worker.id, play) for worker in rpc.get_worker_infos()[1:]}
        if (rounds := rounds + 1) == KILL_AT:
            actors[1].kill()
            actors[1].join()
            actors[1] = start(1)
        games = []
        for name, call in calls.items():
            try:
                games.append(call.wait())
                played[name] += rounds > KILL_AT
            except tensorway.PeerLost:
                print(f"round {rounds} goes on without {name}")
        won = learn(games, optimizer)
        if rounds in (1, KILL_AT):
            print(f"round {rounds}: {won:.0%} won")
    print(f"round {rounds}: {won:.0%} won, with {len(games)} actors")
    rpc.shutdown()
    for actor in actors.values():
        actor.join()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        run_learner(f"file://{folder}/store")
