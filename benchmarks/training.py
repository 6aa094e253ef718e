"""A data-parallel training step on two ranks: under torchrun, through `spawn`, and operator by operator."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from controller import in_new_process
from groups import Figures
from torch.nn.parallel import DistributedDataParallel

from tensorway import mesh

RANKS = 2
WARM_UP = 2
# For each rank: sequences, and tokens in each.
BATCHES = {"distilgpt2": (2, 64), "tiny": (4, 16)}
STEPS_A_ROUND = {"distilgpt2": 3, "tiny": 50}


def make_model(name: str) -> Any:
    """With random weights, which take as long as trained ones and need no download."""
    # Here, since it takes seconds that the other parts need not spend.
    import transformers

    torch.manual_seed(0)
    if name == "distilgpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **sizes))


def make_batch(name: str, ranks: int) -> torch.Tensor:
    sequences, length = BATCHES[name]
    return torch.randint(128, (ranks * sequences, length))


class Trainer:
    def __init__(self, model: Any, average: Callable[[], None] = lambda: None) -> None:
        self.model, self.average = model, average
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(self, tokens: torch.Tensor) -> Any:
        self.optimizer.zero_grad()
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.average()
        self.optimizer.step()
        return loss.detach()


def ddp_trainer(name: str, ranks: Any = None) -> Trainer:
    return Trainer(DistributedDataParallel(make_model(name), process_group=ranks and ranks.group("gpu")))


def time_steps(step: Callable[[], object], name: str, rounds: int) -> Figures:
    times = []
    for _ in range(WARM_UP + rounds * STEPS_A_ROUND[name]):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return {"ms": statistics.median(times[WARM_UP:]) * 1e3}


def threads_of_a_rank() -> str:
    return os.environ.get("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // RANKS)))


def under_torchrun(name: str, rounds: int) -> Figures:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--standalone"]
    command += ["--local-addr=127.0.0.1", __file__, name, str(rounds)]
    environment = os.environ | {"OMP_NUM_THREADS": threads_of_a_rank(), "GLOO_SOCKET_IFNAME": "lo"}
    return {"ms": float(subprocess.check_output(command, env=environment, text=True).split()[-1])}


def torchrun_rank(name: str, rounds: int) -> None:
    dist.init_process_group("gloo")
    trainer, tokens = ddp_trainer(name), make_batch(name, RANKS).chunk(RANKS)[dist.get_rank()]
    figures = time_steps(lambda: trainer.step(tokens), name, rounds)
    dist.barrier()
    if dist.get_rank() == 0:
        print(figures["ms"])
    dist.destroy_process_group()


def on_mesh(name: str, rounds: int, spawned: bool) -> Figures:
    """Each step scatters its batch, and waits until both ranks have updated their weights."""
    with mesh.Context() as context:
        ranks = mesh.world_mesh(context, context.request_hosts(1), RANKS)(host=0)
        tokens, local = make_batch(name, RANKS), None if spawned else make_model(name)
        with mesh.active_mesh(ranks):
            if spawned:
                handle = ranks.spawn(ddp_trainer, name, ranks)
                return time_steps(lambda: handle.step(mesh.scatter(tokens, "gpu")).result(), name, rounds)
            model: Any = mesh.replicate(local)
            trainer = Trainer(model, lambda: mesh.average_gradients(model.parameters(), "gpu"))
            return time_steps(
                lambda: trainer.step(mesh.scatter(tokens, "gpu")).reduce("gpu", "avg").item(), name, rounds
            )


def alone(name: str, rounds: int) -> Figures:
    torch.set_num_threads(int(threads_of_a_rank()))
    trainer, tokens = Trainer(make_model(name)), make_batch(name, 1)
    return time_steps(lambda: trainer.step(tokens), name, rounds)


def measure_training(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    return {
        "distilgpt2, DDP under torchrun": under_torchrun("distilgpt2", rounds),
        "distilgpt2, DDP through spawn": in_new_process(on_mesh, "distilgpt2", rounds, True),
        "distilgpt2, operator by operator": in_new_process(on_mesh, "distilgpt2", rounds, False),
        "tiny, one local process": in_new_process(alone, "tiny", rounds),
        "tiny, operator by operator": in_new_process(on_mesh, "tiny", rounds, False),
    }


def print_training(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'Training on {RANKS} ranks':36}{'ms a step':>20}")
    for name, row in figures.items():
        print(f"{name:36}{row['ms']:20.1f}")
    ddp, spawned, driven, _, tiny = (row["ms"] for row in figures.values())
    print(f"spawn over torchrun: {spawned / ddp:.2f}x (target: at most 1.05x)")
    print(f"operator by operator over torchrun: {driven / ddp:.2f}x (target: at most 1.25x)")
    print(f"tiny model: {tiny:.1f} ms (target: at most 27.5)", flush=True)


if __name__ == "__main__":
    torchrun_rank(sys.argv[1], int(sys.argv[2]))
