"""Maps a trainer's names onto the fused, tensor-parallel parameters of vLLM and SGLang.

It covers unquantized models that are laid out like Llama. It follows the source of vLLM 0.36 and SGLang 1.0,
but has not been run in either.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._errors import InvalidArgument
from ..weights import Shard

__all__ = ["shards"]


class _Part(NamedTuple):
    """What a rank holds of one of the trainer's layers: `length` of `whole` rows or columns, from `start`."""

    layer: str
    start: int
    length: int
    whole: int


def _parts_by_layer(config: Any, rank: int, world_size: int) -> dict[str, tuple[int, list[_Part]]]:
    """For each of the engine's linear layers: the dimension that is split, and its parts in order."""

    def split(layer: str, units: int, unit_length: int = 1) -> _Part:
        if units % world_size and world_size % units:
            raise InvalidArgument(f"{world_size} ranks cannot share the {units} heads or rows of {layer}")
        # Where there are fewer heads than ranks, neighbours hold the same one.
        start, count = rank * units // world_size, max(1, units // world_size)
        return _Part(layer, start * unit_length, count * unit_length, units * unit_length)

    heads, inner = config.num_attention_heads, config.intermediate_size
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    qkv = [split("q_proj", heads, width), split("k_proj", kv_heads, width), split("v_proj", kv_heads, width)]
    return {
        "qkv_proj": (0, qkv),
        "o_proj": (1, [split("o_proj", heads, width)]),
        "gate_up_proj": (0, [split("gate_proj", inner), split("up_proj", inner)]),
        "down_proj": (1, [split("down_proj", inner)]),
    }


def _shard(view: torch.Tensor, dim: int, part: _Part) -> Shard:
    offset, shape = [0] * view.ndim, list(view.shape)
    offset[dim], shape[dim] = part.start, part.whole
    return Shard(view, offset, shape)


def shards(model: torch.nn.Module, config: Any, rank: int = 0, world_size: int = 1) -> dict[str, Any]:
    """Views of an engine's parameters under the names of Hugging Face's model, for a `weights.Subscriber`.

    A parameter of any other layer keeps its name and counts as whole. If the trainer has no such tensor, the
    subscriber's `update` raises and writes nothing.

    Args:
        model: The engine's model, on one tensor-parallel rank.
        config: Its Hugging Face configuration.
        rank: This process's rank among the `world_size` tensor-parallel ones.
    """
    if not 0 <= rank < world_size:
        raise InvalidArgument(f"rank must be from 0 to world_size - 1: got {rank} of {world_size}")
    linear_layers = _parts_by_layer(config, rank, world_size)
    views: dict[str, Any] = {}
    for name, parameter in model.named_parameters():
        # The engines' subclasses of `Parameter` carry loaders, which have no bearing on the bytes.
        tensor = parameter.detach().as_subclass(torch.Tensor)
        path = name.split(".")
        layer = path[-2] if len(path) > 1 and path[-1] in ("weight", "bias") else ""
        if layer in ("embed_tokens", "lm_head"):
            # The vocabulary is padded at its end, and then split evenly.
            if len(tensor) * world_size < config.vocab_size:
                raise InvalidArgument(f"{world_size} ranks with the {len(tensor)} rows of {name} lack tokens")
            start = min(rank * len(tensor), config.vocab_size)
            length = min(len(tensor), config.vocab_size - start)
            views[name] = _shard(tensor[:length], 0, _Part(layer, start, length, config.vocab_size))
        # The bias of a layer that is split by columns is whole.
        elif layer in linear_layers and linear_layers[layer][0] < tensor.ndim:
            dim, parts = linear_layers[layer]
            lengths = [part.length for part in parts]
            if tensor.shape[dim] != sum(lengths):
                raise InvalidArgument(
                    f"{name} has the shape {list(tensor.shape)}, but with {world_size} ranks its dimension "
                    f"{dim} should be {sum(lengths)}; is the model quantized, or split in another way?"
                )
            for part, view in zip(parts, torch.split(tensor, lengths, dim), strict=True):
                views[".".join([*path[:-2], part.layer, path[-1]])] = _shard(view, dim, part)
        else:
            views[name] = tensor
    return views
