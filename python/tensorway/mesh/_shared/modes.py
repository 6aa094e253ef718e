"""Torch's settings for a thread, which follow a function from the controller to the workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch

_DEVICES = "cpu", "cuda"


class ThreadModes(NamedTuple):
    grad: bool
    inference: bool
    # The device types for which autocast is on, each with its dtype.
    autocast: tuple[tuple[str, torch.dtype], ...]

    @staticmethod
    def current() -> ThreadModes:
        return ThreadModes(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((on, torch.get_autocast_dtype(on)) for on in _DEVICES if torch.is_autocast_enabled(on)),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield
