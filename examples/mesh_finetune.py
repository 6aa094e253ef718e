"""Fine-tunes distilgpt2 on two ranks, and goes on from its last checkpoint if a worker dies.

Start it with: ./run exec python examples/mesh_finetune.py
With --kill-at 3 it kills a worker in that step, and prints the same losses.
"""

from __future__ import annotations

import argparse
import itertools
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorway import mesh

MODEL = "distilbert/distilgpt2"
RANKS, BATCH = 2, 4
SAVE_EVERY = 2
MOST_RESTARTS = 3
TEXTS: Any = [
    "A mesh has ranks.",
    "Each rank holds one shard of every tensor.",
    "The controller knows shapes, but it never sees the data.",
    "Gradients are averaged.",
    "A stream runs its commands in the order in which they were issued.",
    "Only a fetch waits for the workers.",
    "When a worker dies, a new mesh starts from the last checkpoint.",
    "Ranks draw different random numbers.",
]


def batches() -> Iterator[dict[str, torch.Tensor]]:
    """Local, padded and shuffled, in an order that is the same in every run."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    def pad(texts: list[str]) -> dict[str, torch.Tensor]:
        batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    order = torch.Generator().manual_seed(0)
    loader = DataLoader(TEXTS, BATCH, shuffle=True, drop_last=True, collate_fn=pad, generator=order)
    while True:
        yield from loader


@mesh.remote_function("signal.raise_signal")
def raise_signal(number: int) -> None:
    pass


def train(ranks: mesh.DeviceMesh, checkpoint: Path, steps: int, kill_at: int | None) -> None:
    # The default attention asks whether anything is padded, on which the ranks need not agree.
    local = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    saved = torch.load(checkpoint, mmap=True) if checkpoint.exists() else None
    with mesh.active_mesh(ranks):
        model = mesh.replicate(local).train()
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        torch.manual_seed(0)
        first = 0
        if saved is not None:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            torch.set_rng_state(saved["random"])
            first = saved["step"]
        for step, batch in itertools.islice(enumerate(batches()), first, steps):
            optimizer.zero_grad()
            loss = model(**mesh.scatter(batch, "gpu"), use_cache=False).loss
            loss.backward()
            if step == kill_at:
                with mesh.active_mesh(ranks(gpu=1)):
                    raise_signal(signal.SIGKILL)
            mesh.average_gradients(model.parameters(), "gpu")
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            print(f"step {step}: loss {loss.detach().reduce('gpu', 'avg').item()!r}", flush=True)
            if (step + 1) % SAVE_EVERY == 0 and step + 1 < steps:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
                save(mesh.fetch_shard(state).result() | {"random": torch.get_rng_state()}, checkpoint)


def save(state: dict[str, Any], checkpoint: Path) -> None:
    """The last one stays whole until this one is."""
    torch.save(state, partial := checkpoint.with_suffix(".partial"))
    partial.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6, help="default: %(default)s")
    parser.add_argument("--kill-at", type=int, metavar="STEP")
    args = parser.parse_args()
    with mesh.Context() as context, tempfile.TemporaryDirectory() as folder:
        for restarts in itertools.count():
            hosts = context.request_hosts(1)
            ranks = mesh.world_mesh(context, hosts, RANKS)(host=0)
            try:
                return train(ranks, Path(folder, "state.pt"), args.steps, None if restarts else args.kill_at)
            except mesh.RemoteException as error:
                if restarts == MOST_RESTARTS:
                    raise
                print(f"starting a new mesh, since {error}", file=sys.stderr)
                context.return_hosts(hosts)


if __name__ == "__main__":
    main()
