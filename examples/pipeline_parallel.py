"""A model is cut into stages, one on each worker, and a driver feeds it micro-batches.

While a stage works on one micro-batch, the stage before it is free for the next. Activations go straight from
stage to stage, since the driver passes on only references to them. All traffic stays on loopback.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

from tensorway import autograd, optim, rpc

STAGES = 2
MICRO_BATCHES = 4
STEPS = 30


def make_model() -> nn.Sequential:
    """Its children are the stages."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Sequential(nn.Linear(8, 32), nn.Tanh()),
        nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)),
    )


def make_batches() -> Iterator[tuple[Tensor, Tensor]]:
    for inputs in torch.randn(STEPS, 64, 8, generator=torch.Generator().manual_seed(0)):
        yield inputs, inputs.sin().sum(dim=1, keepdim=True)


class Stage:
    def __init__(self, layers: nn.Module) -> None:
        self.layers = layers

    def forward(self, inputs: rpc.RRef[Tensor]) -> Tensor:
        outputs: Tensor = self.layers(inputs.to_here())
        return outputs

    def parameters(self) -> list[rpc.RRef[Tensor]]:
        return [rpc.RRef(parameter) for parameter in self.layers.parameters()]


def forward(stages: list[rpc.RRef[Stage]], inputs: Tensor) -> Tensor:
    flowing = [rpc.RRef(part) for part in inputs.chunk(MICRO_BATCHES)]
    for stage in stages:
        flowing = [stage.remote().forward(part) for part in flowing]  # Returns at once.
    return torch.cat([part.to_here() for part in flowing])


def drive(model: nn.Sequential) -> list[float]:
    """Trains a copy of `model` on the workers "stage0", "stage1" and so on, and returns each step's loss."""
    stages = [rpc.remote(f"stage{index}", Stage, (layers,)) for index, layers in enumerate(model)]
    parameters = [parameter for stage in stages for parameter in stage.rpc_sync().parameters()]
    optimizer = optim.DistributedOptimizer(torch.optim.SGD, parameters, lr=0.02, momentum=0.9)

    losses = []
    for inputs, targets in make_batches():
        with autograd.context() as context:
            loss = nn.functional.mse_loss(forward(stages, inputs), targets)
            autograd.backward(context, [loss])
            optimizer.step(context)
        losses.append(loss.item())
    return losses


def worker(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    options = rpc.BackendOptions(init_method=f"file://{folder}/store", interface="lo")
    name = f"stage{rank - 1}" if rank else "driver"
    rpc.init_rpc(name, rank=rank, world_size=1 + STAGES, rpc_backend_options=options)
    if name == "driver":
        for index, loss in enumerate(drive(make_model())):
            print(f"step {index:2}: loss {loss:.6f}")
    rpc.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # Forking saves each worker the import of torch.
        start_processes(worker, (folder,), nprocs=1 + STAGES, start_method="fork")  # type: ignore[no-untyped-call]
