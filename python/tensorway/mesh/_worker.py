"""A worker of a mesh: the Python beside its executor."""

from __future__ import annotations

import io
import os
import pickle
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..rpc import _native
from ..rpc._operators import by_name
from ._fetch import deliver
from ._functions import RemoteFunction
from ._inference import in_promised_order
from ._launch import CONTROLLER, Settings
from ._packing import unpack

# A stream takes a thread while it has work, and a pipe up to two.
_MOST_THREADS = 4096


@dataclass(frozen=True)
class Worker:
    agent: _native.Worker
    rank: int
    settings: Settings
    # Tells the executor of a lost rank.
    lose: Callable[[int], None]


_this: Worker | None = None
running = threading.local()


def this() -> Worker:
    assert _this is not None
    return _this


@dataclass(frozen=True)
class WorkerMesh:
    """What a `DeviceMesh` among a remote function's arguments becomes on a worker."""

    names: tuple[str, ...]
    processes: _native.NDSlice

    def size(self, dim: str) -> int:
        return self.processes.sizes[self.names.index(dim)]

    def rank(self, dim: str) -> int:
        """This worker's coordinate."""
        return self.processes.coordinates(this().rank)[self.names.index(dim)]


@cache
def resolve(path: str) -> Callable[..., Any]:
    function: Callable[..., Any] = pkgutil.resolve_name(path)
    # A function may be its own stand-in.
    return function._stand_in if isinstance(function, RemoteFunction) else function


def _run(packed: bytes, inputs: list[torch.Tensor | None], stream: int) -> list[torch.Tensor | None] | bytes:
    running.stream = stream
    try:
        rest = io.BytesIO(packed)
        keys = pickle.load(rest)
        path, args, kwargs = unpack(rest.read(), inputs, WorkerMesh)
        result = resolve(path)(*args, **kwargs)
        if path == f"{__name__}.fetch":
            return []
        if not isinstance(result, torch.Tensor):
            result = in_promised_order(result, iter(keys))
        return [leaf.detach() if isinstance(leaf, torch.Tensor) else None for leaf in tree_leaves(result)]
    except BaseException:
        return traceback.format_exc().encode(errors="backslashreplace")


def coordinate(mesh: WorkerMesh, dim: str) -> torch.Tensor:
    return torch.tensor(mesh.rank(dim))


def fetch(
    token: int, function: Callable[..., Any] | str | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if isinstance(function, str):
        function = by_name(function)
    value = args[0] if function is None else function(*args, **kwargs)
    value = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)
    # It waits, so that later commands do not change what is being sent.
    this().agent.call_sync(CONTROLLER[1], deliver, (token, value), None, 0)


def meet(others: list[tuple[str, int, str]]) -> None:
    this().agent.extend([other for other in others if other[1] != this().rank])


def _leave() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _on_member_change(name: str, rank: int, change: str, *more: object) -> None:
    if rank == CONTROLLER[1] and change in ("left", "lost"):
        _leave()


def start(settings: Settings, rank: int, gpu_number: int, seed: int, threads: int) -> tuple[str, int | None]:
    """Gives its URL and the index of its GPU. It serves on threads of its own."""
    global _this
    gpus = torch.cuda.device_count()
    gpu = torch.device("cuda", gpu_number % gpus) if gpus else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
        # By default torch ends a process whose peer in a collective has died.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    torch.manual_seed((seed + rank) % 2**64)
    name = f"rank{rank}"
    agent = settings.agent(name, _MOST_THREADS, gpu)
    _this = Worker(agent, rank, settings, _native.serve_commands(agent, rank, gpu, _run))
    agent.on_member_change(_on_member_change)
    agent.start_as((name, rank, agent.url()))
    agent.extend([CONTROLLER])
    return agent.url(), None if gpu is None else gpu.index
