"""Generates text with the prompt read by one process and the new tokens made by another.

The decoder gets the key-value cache straight out of the prefiller's memory, and checks its tokens against one
process's. It needs `transformers`. Start it with: ./run exec python examples/prefill_decode.py
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorway
from tensorway import rpc


@cache
def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name).eval()


@torch.no_grad()
def step(model: Any, tokens: Tensor, past: Any) -> Tensor:
    """Adds to `past`, and gives the likeliest next token."""
    logits: Tensor = model(tokens, past_key_values=past, use_cache=True).logits
    return logits[:, -1:].argmax(2)


def decode(model: Any, first: Tensor, past: Any, count: int) -> list[int]:
    tokens = [first]
    while len(tokens) < count:
        tokens.append(step(model, tokens[-1], past))
    return [int(token) for token in tokens]


# On the prefiller: the caches that have not been fetched.
waiting: dict[tensorway.Handle, tensorway.Exposure] = {}


def prefill(
    name: str, prompt: Tensor
) -> tuple[Tensor, tensorway.Handle, list[tuple[torch.Size, torch.dtype]]]:
    past = DynamicCache()
    first = step(load(name), prompt, past)
    blocks = [block.contiguous() for layer in past.layers for block in (layer.keys, layer.values)]
    exposure = rpc.get_context().expose(blocks)
    handle = exposure.handle
    waiting[handle] = exposure
    exposure.next_notice().add_done_callback(lambda _: waiting.pop(handle))
    return first, handle, [(block.shape, block.dtype) for block in blocks]


def fetch_cache(handle: tensorway.Handle, layouts: list[tuple[torch.Size, torch.dtype]]) -> Any:
    blocks = [torch.empty(shape, dtype=dtype) for shape, dtype in layouts]
    rpc.get_context().prepare_get(handle, blocks).wait().post(notice=b"fetched").wait()
    print(f"fetched {len(blocks)} blocks of the cache, {sum(block.nbytes for block in blocks):,} bytes")
    past = DynamicCache()
    for layer, (keys, values) in enumerate(zip(blocks[::2], blocks[1::2], strict=True)):
        past.update(keys, values, layer)
    return past


def join(rank: int, store: str) -> None:
    # The first call loads the model, and may download it.
    options = rpc.BackendOptions(init_method=store, interface="lo", rpc_timeout=0)
    rpc.init_rpc(("decoder", "prefiller")[rank], rank=rank, world_size=2, rpc_backend_options=options)


def serve(store: str) -> None:
    join(1, store)
    rpc.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a name on the hub, or a folder; default: %(default)s",
    )
    parser.add_argument("--prompt", default="The fastest way to move a tensor between two machines is")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate; default: %(default)s")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        prefiller = multiprocessing.get_context("spawn").Process(target=serve, args=(store,), daemon=True)
        prefiller.start()
        try:
            tokenizer, model = AutoTokenizer.from_pretrained(args.model), load(args.model)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot load {args.model}: {error}")
        prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
        room = model.config.max_position_embeddings
        if prompt.numel() == 0 or not 0 < args.tokens <= room - prompt.numel():
            parser.error(f"the prompt and the new tokens must each be 1 or more, and together at most {room}")

        join(0, store)
        first, handle, layouts = rpc.rpc_sync("prefiller", prefill, (args.model, prompt))
        tokens = decode(model, first, fetch_cache(handle, layouts), args.tokens)
        rpc.shutdown()
        prefiller.join()

    print(args.prompt + tokenizer.decode(tokens))
    past = DynamicCache()
    if tokens != decode(model, step(model, prompt, past), past, args.tokens):
        sys.exit("these tokens differ from those of one process")
    print(f"the same {len(tokens)} tokens as in one process")


if __name__ == "__main__":
    main()
