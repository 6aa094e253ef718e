"""A worker of a mesh: the Python beside its executor."""

from __future__ import annotations

import io
import pickle
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import PeerLost
from ..rpc import _native
from ..rpc._operators import by_name
from ._fetch import deliver
from ._functions import resolve
from ._inference import in_promised_order
from ._launch import CONTROLLER, Settings
from ._modes import Modes
from ._packing import unpack
from ._writes import noticing_writes, storage_of

Outputs = list[torch.Tensor | None]


@dataclass(frozen=True)
class Worker:
    agent: _native.Worker
    rank: int
    settings: Settings
    # Tells the executor of a lost rank.
    lose: Callable[[int], None]
    # Fails each later use of a tensor's memory, with a text.
    spoil: Callable[[torch.Tensor, str], None]
    lost: set[int] = field(default_factory=set)


_this: Worker | None = None
running = threading.local()


def this() -> Worker:
    assert _this is not None
    return _this


def become(worker: Worker) -> None:
    global _this
    _this = worker


class FailedElsewhere(Exception):
    """Poisons a command's results for a failure that another command or rank reports."""


@dataclass(frozen=True)
class WorkerMesh:
    """What a `DeviceMesh` among the arguments of a remote function or a method becomes on a worker."""

    names: tuple[str, ...]
    processes: _native.NDSlice

    def size(self, dim: str | None = None) -> int:
        return len(self.processes) if dim is None else self.processes.sizes[self._axis(dim)]

    def rank(self, dim: str) -> int:
        """This worker's coordinate."""
        return self.processes.coordinates(this().rank)[self._axis(dim)]

    def group(self, dim: str) -> Any:
        """The c10d process group of the ranks that differ only along `dim`. All ranks must ask for it."""
        if (spawned := getattr(running, "spawned", None)) is None:
            raise RuntimeError("only the constructor and methods of an object from spawn can use group")
        return spawned.groups.of(self._ranks_along(dim))

    def _axis(self, dim: str) -> int:
        if dim not in self.names:
            raise KeyError(f"the mesh has no dimension {dim!r}, only {self.names}")
        return self.names.index(dim)

    def _ranks_along(self, dim: str) -> tuple[int, ...]:
        stride = self.processes.strides[self._axis(dim)]
        first = this().rank - self.rank(dim) * stride
        return tuple(range(first, first + self.size(dim) * stride, stride))


def run_command(command: bytes, inputs: Outputs, stream: int) -> Outputs | bytes | None:
    running.stream = stream
    try:
        rest = io.BytesIO(command)
        runner, details = pickle.load(rest)
        outputs: Outputs = resolve(runner)(rest.read(), inputs, *details)
        return outputs
    except FailedElsewhere:
        return None
    except BaseException:
        return traceback.format_exc().encode(errors="backslashreplace")


@contextmanager
def _refusing_writes(
    inputs: Sequence[Any], unwritten: Mapping[int, str], function: str, way_out: str
) -> Iterator[None]:
    """`unwritten` has the names of the inputs that the controller takes for unchanged, by index."""
    declared = {storage_of(tensor) for index, tensor in enumerate(inputs) if index not in unwritten}
    watched = {index: inputs[index] for index in unwritten if storage_of(inputs[index]) not in declared}
    written: list[int] = []
    try:
        with noticing_writes(watched, written):
            yield
    finally:
        texts = [f"{function} wrote {unwritten[index]}, {way_out}" for index in written]
        for index, text in zip(written, texts, strict=True):
            this().spoil(inputs[index], text)
    if texts:
        raise ValueError(texts[0])


def _as_output(leaf: object) -> torch.Tensor | None:
    if not isinstance(leaf, torch.Tensor):
        return None
    # Later commands could not write an inference tensor.
    return leaf.clone() if leaf.is_inference() else leaf.detach()


def run_function(
    packed: bytes,
    inputs: Outputs,
    keys: list[list[object]],
    modes: Modes | None,
    unwritten: Mapping[int, str],
) -> Outputs:
    path, args, kwargs = unpack(packed, inputs, WorkerMesh)
    if modes is None:
        result = resolve(path)(*args, **kwargs)
    else:
        way_out = "which its stand-in does not write. Write it there too, or clone it first"
        with _refusing_writes(inputs, unwritten, path, way_out), modes.applied():
            result = resolve(path)(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return [_as_output(result)]
    return list(map(_as_output, tree_leaves(in_promised_order(result, iter(keys)))))


def run_fetch(packed: bytes, inputs: Outputs, modes: Modes | None, token: int) -> Outputs:
    """`modes` are for a function of the program's."""
    function, args, kwargs = unpack(packed, inputs, WorkerMesh)
    if function is None:
        (value,) = args
    elif modes is None:
        value = (by_name(function) if isinstance(function, str) else function)(*args, **kwargs)
    else:
        unwritten = dict.fromkeys(range(len(inputs)), "a tensor of the fetch")
        with _refusing_writes(inputs, unwritten, "preprocess", "which it may only read"), modes.applied():
            value = function(*args)
    send_value(token, value)
    return []


def send_value(token: int, value: object) -> None:
    value = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)
    # It waits, so that later commands do not change what is being sent.
    this().agent.call_sync(CONTROLLER[1], deliver, (token, this().rank, value), None, 0)


def tell(ranks: Iterable[int], function: Callable[..., None], *args: object, waits: bool = True) -> None:
    """Runs it here, and on those of the ranks that are not lost. Raises `PeerLost` once it has tried all."""
    function(*args)
    others = set(ranks) - this().lost - {this().rank}
    calls = [this().agent.call_async(rank, function, args, None, 0) for rank in others]
    errors = []
    for call in calls if waits else ():
        try:
            call.wait()
        except PeerLost as error:
            errors.append(error)
    if errors:
        raise errors[0]


def coordinate(mesh: WorkerMesh, dim: str) -> torch.Tensor:
    return torch.tensor(mesh.rank(dim))


def meet(others: list[tuple[str, int, str]]) -> None:
    this().agent.extend([other for other in others if other[1] != this().rank])
