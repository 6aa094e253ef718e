"""Trains a small transformer on a 2 x 2 mesh: data-parallel along "dp", and tensor-parallel along "tp".

Start it with: ./run exec python examples/mesh_transformer.py
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tensorway import mesh

VOCABULARY, WIDTH, HEADS, LAYERS = 16, 32, 4, 2
STEPS, BATCH, LENGTH = 30, 8, 12
DP, TP = 2, 2
# The axis along which "tp" splits a layer's weights. Each rank has all of the others.
SPLIT = {"attend": 0, "mix": 1, "expand": 0, "contract": 1}


class Block(nn.Module):
    """One of `parts` shares of the heads and of the hidden units. `combine` adds up the shares' results."""

    def __init__(self, parts: int, combine: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.heads, self.combine = HEADS // parts, combine
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attend = nn.Linear(WIDTH, 3 * WIDTH // parts, bias=False)
        self.mix = nn.Linear(WIDTH // parts, WIDTH, bias=False)
        self.expand = nn.Linear(WIDTH, 4 * WIDTH // parts)
        self.contract = nn.Linear(4 * WIDTH // parts, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(self.first_norm(x)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=3)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.combine(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.combine(self.contract(functional.gelu(self.expand(self.second_norm(x)))))


class Transformer(nn.Module):
    def __init__(self, parts: int = 1, combine: Callable[[Any], Tensor] = lambda whole: whole) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block(parts, combine) for _ in range(LAYERS)))
        self.guess = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of guessing each next token."""
        guesses = self.guess(self.blocks(self.words(tokens[:, :-1]) + self.places.weight))
        return functional.cross_entropy(guesses.flatten(0, 1), tokens[:, 1:].flatten())


def make_model() -> Transformer:
    torch.manual_seed(0)
    return Transformer()


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)


def make_batches() -> Iterator[Tensor]:
    """Each row counts up by 1, 2 or 3."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
        yield (
            starts + torch.randint(1, 4, (BATCH, 1), generator=generator) * torch.arange(LENGTH + 1)
        ) % VOCABULARY


def load(end: Any, coordinates: dict[str, int]) -> None:
    """Runs in a helper process beside each rank."""
    for batch in make_batches():
        end.push(batch.chunk(DP)[coordinates["dp"]])


def split_axis(parameter: str) -> int | None:
    return SPLIT.get(parameter.split(".")[-2])


def own_share(name: str, whole: Tensor) -> Tensor:
    """Copies a local weight to the mesh, where each rank gets its part."""
    if (axis := split_axis(name)) is None:
        return mesh.replicate(whole)
    return mesh.scatter(whole.transpose(0, axis), "tp").transpose(0, axis)


def train(ranks: mesh.DeviceMesh, weights: dict[str, Tensor]) -> Iterator[mesh.Future[Tensor]]:
    batches = mesh.create_pipe(load)
    model = Transformer(TP, lambda share: share.reduce("tp"))
    model.load_state_dict({name: own_share(name, whole) for name, whole in weights.items()})
    optimizer = make_optimizer(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(batches.pop((BATCH // DP, LENGTH + 1), dtype=torch.int64))
        # Backward differentiates the sum over all ranks, and the job's loss is their mean.
        (loss / ranks.size()).backward()
        for name, parameter in model.named_parameters():
            gradient: Any = parameter.grad
            # Ranks that hold the same weight each have a part of its gradient.
            gradient.reduce_("dp")
            if split_axis(name) is None:
                gradient.reduce_("tp")
        optimizer.step()
        yield mesh.fetch_shard(loss.detach().reduce("dp", "avg"))


def main() -> None:
    weights = make_model().state_dict()
    with mesh.Context() as context:
        ranks = mesh.world_mesh(context, context.request_hosts(DP), TP).rename(host="dp", gpu="tp")
        with mesh.active_mesh(ranks):
            losses = list(train(ranks, weights))
        for step, loss in enumerate(losses):
            print(f"step {step:2}: loss {loss.result().item():.6f}")


if __name__ == "__main__":
    main()
