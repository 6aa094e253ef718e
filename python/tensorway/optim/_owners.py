"""Runs work on the workers that own some parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import rpc

T = TypeVar("T")


def owner_of(parameter: object) -> rpc.WorkerInfo:
    if not isinstance(parameter, rpc.RRef):
        raise TypeError(
            f"a parameter must be an RRef to a tensor, not a {type(parameter).__name__}; "
            "wrap one of this worker's own in rpc.RRef(...)"
        )
    return parameter.owner()


def on_owners(
    function: Callable[..., T], arguments: Mapping[rpc.WorkerInfo, tuple[Any, ...]]
) -> dict[rpc.WorkerInfo, T]:
    """Runs `function` on all these workers at once. An error is raised only after all have finished."""
    own = rpc.get_worker_info()
    futures: dict[rpc.WorkerInfo, torch.futures.Future[T]] = {}
    try:
        for owner, args in arguments.items():
            if owner != own:
                futures[owner] = rpc.rpc_async(owner, function, args)
        # A call to ourselves would need a thread, and all of them may be waiting for our caller's lock.
        here = {own: function(*arguments[own])} if own in arguments else {}
        return {owner: here[owner] if owner == own else futures[owner].wait() for owner in arguments}
    except Exception:
        for future in futures.values():
            with suppress(Exception):
                future.wait()
        raise


class Sequencer:
    """An actor. What goes through it reaches all owners in the same order, whichever worker it comes from."""

    def on_owners(
        self, function: Callable[..., T], arguments: Mapping[rpc.WorkerInfo, tuple[Any, ...]]
    ) -> dict[rpc.WorkerInfo, T]:
        return on_owners(function, arguments)


def wait_for_devices(tensors: Iterable[Tensor]) -> None:
    """Waits for the current streams, since the next call to touch these tensors runs on other ones."""
    for device in {tensor.device for tensor in tensors}:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.current_stream(device).synchronize()
