"""An actor keeps the weights, and several trainers compute gradients on data that only they have.

The server takes a step once every trainer has pushed its gradients, and answers each with the new weights.
It needs no locks, because an actor's methods interleave only where they await. All traffic stays on loopback.
"""

from __future__ import annotations

import asyncio
import tempfile

import torch
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

from tensorway import rpc

TRAINERS = 3
ROUNDS = 30


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def make_data(trainer: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(trainer))
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


class ParameterServer:
    def __init__(self) -> None:
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, ROUNDS)
        self.pushed: dict[int, tuple[float, list[Tensor]]] = {}
        self.stepped = asyncio.Event()

    def weights(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    async def push(self, trainer: int, loss: float, gradients: list[Tensor]) -> dict[str, Tensor]:
        """Returns the weights after the step that uses these gradients."""
        self.pushed[trainer] = loss, gradients
        if len(self.pushed) < TRAINERS:
            await self.stepped.wait()
        else:
            self.step()
            self.stepped.set()
            self.stepped = asyncio.Event()
        return self.weights()

    def step(self) -> None:
        # In the trainers' order, so that the sums do not depend on who came first.
        losses, gradients = zip(*map(self.pushed.pop, range(TRAINERS)), strict=True)
        for parameter, *parts in zip(self.model.parameters(), *gradients, strict=True):
            parameter.grad = torch.stack(parts).mean(dim=0)
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
        print(f"round {self.scheduler.last_epoch:2}: loss {sum(losses) / TRAINERS:.6f}", flush=True)
        self.optimizer.step()
        self.scheduler.step()


def train(index: int, server: rpc.RRef[ParameterServer]) -> None:
    model = make_model()
    inputs, targets = make_data(index)
    model.load_state_dict(server.rpc_sync().weights())
    for _ in range(ROUNDS):
        loss = nn.functional.mse_loss(model(inputs), targets)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        model.load_state_dict(server.rpc_sync().push(index, loss.item(), gradients))


def worker(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    options = rpc.BackendOptions(init_method=f"file://{folder}/store", interface="lo")
    name = f"trainer{rank - 1}" if rank else "server"
    rpc.init_rpc(name, rank=rank, world_size=1 + TRAINERS, rpc_backend_options=options)
    if name == "server":
        server = rpc.actor("server", ParameterServer)
        trainers = [rpc.rpc_async(f"trainer{index}", train, (index, server)) for index in range(TRAINERS)]
        torch.futures.wait_all(trainers)
    rpc.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Forking saves each worker the import of torch.
        start_processes(worker, (folder,), nprocs=1 + TRAINERS, start_method="fork")  # type: ignore[no-untyped-call]
