"""A server keeps the weights, and several trainers compute the loss on data that only they have.

In each round the trainers fetch the weights. The backward pass takes their gradients to the server, which
adds them up, clips them and takes one step. All traffic stays on loopback.
"""

from __future__ import annotations

import tempfile

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.multiprocessing.spawn import start_processes

from tensorway import autograd, optim, rpc

TRAINERS = 3
ROUNDS = 30


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))


def make_data(trainer: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(trainer))
    return inputs, inputs.sin().sum(dim=1, keepdim=True)


class Trainer:
    def __init__(self, index: int, weights: dict[str, rpc.RRef[Tensor]]) -> None:
        self.weights = weights
        self.model = make_model().to("meta")  # Only its shape: the weights are the server's.
        self.inputs, self.targets = make_data(index)

    def loss(self) -> Tensor:
        weights = {name: reference.to_here() for name, reference in self.weights.items()}
        return nn.functional.mse_loss(functional_call(self.model, weights, self.inputs), self.targets)


def serve(model: nn.Module) -> list[float]:
    """Trains `model` with the workers "trainer0", "trainer1" and so on, and returns each round's loss."""
    weights: dict[str, rpc.RRef[Tensor]] = {name: rpc.RRef(p) for name, p in model.named_parameters()}
    trainers = [rpc.remote(f"trainer{index}", Trainer, (index, weights)) for index in range(TRAINERS)]
    optimizer = optim.DistributedOptimizer(torch.optim.Adam, weights.values(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ROUNDS)

    losses = []
    for _ in range(ROUNDS):
        with autograd.context() as context:
            pending = [trainer.rpc_async().loss() for trainer in trainers]
            loss = torch.stack([future.wait() for future in pending]).mean()
            autograd.backward(context, [loss])
            optim.clip_grad_norm_(context, weights.values(), max_norm=1.0)
            optimizer.step(context)
        scheduler.step()
        losses.append(loss.item())
    return losses


def worker(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    options = rpc.BackendOptions(init_method=f"file://{folder}/store", interface="lo")
    name = f"trainer{rank - 1}" if rank else "server"
    rpc.init_rpc(name, rank=rank, world_size=1 + TRAINERS, rpc_backend_options=options)
    if name == "server":
        for index, loss in enumerate(serve(make_model())):
            print(f"round {index:2}: loss {loss:.6f}")
    rpc.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Forking saves each worker the import of torch.
        start_processes(worker, (folder,), nprocs=1 + TRAINERS, start_method="fork")  # type: ignore[no-untyped-call]
