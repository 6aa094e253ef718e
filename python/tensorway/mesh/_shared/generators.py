"""Replaces the generator behind `torch.manual_seed`, `get_rng_state` and `set_rng_state`.

mesh/random.h says where a command's random numbers come from.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ...rpc import _native

_SEEDING = "manual_seed", "seed"
_SAVING = "get_state", "set_state"


class _DefaultGenerator:
    """Forwards to the running command's generator, or else to the process's own."""

    def __init__(self, own: torch.Generator, on_change: Callable[[bool], None]) -> None:
        self._own, self._on_change = own, on_change

    def __getattr__(self, name: str) -> Any:
        if name in _SEEDING or name in _SAVING:
            # Torch itself saves and restores it for a moment, as in activation checkpointing.
            caller = getattr(sys._getframe(1).f_back, "f_globals", {}).get("__name__", "")
            self._on_change(name in _SEEDING or not caller.startswith("torch."))
        running = (each for each in _native.command_generators() if each.device == self._own.device)
        return getattr(next(running, self._own), name)


def replace_cpu_generator(on_change: Callable[[bool], None]) -> None:
    """Calls `on_change(by_program)` whenever the state is seeded, saved or restored."""
    torch.random.default_generator = _DefaultGenerator(torch.default_generator, on_change)  # type: ignore[attr-defined,assignment]


def replace_gpu_generators(on_change: Callable[[bool], None]) -> None:
    gpus: Any = tuple(_DefaultGenerator(own, on_change) for own in torch.cuda.default_generators)
    torch.cuda.default_generators = gpus
