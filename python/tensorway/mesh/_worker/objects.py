"""A spawned object on its worker."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ... import PeerLost
from ...rpc import _native
from .._shared.modes import ThreadModes
from .._shared.packing import TensorArgument, unpack
from .commands import Result, send_value
from .object_groups import ObjectGroups
from .state import FailedElsewhere, WorkerMesh, call_on_ranks, current_command, this_worker
from .writes import detecting_writes


class SpawnedObject:
    """Used by its stream's thread. Other threads only record failures and abort its groups."""

    def __init__(self) -> None:
        self.value: Any = None
        self.groups: ObjectGroups
        # Calls count from 1. All ranks count the same.
        self.call = 0
        self.first_failed_call = math.inf
        self.random_states: list[torch.Tensor] = []
        # Set once the object's code has seeded, saved or restored them. That ends all reseeding.
        self.owns_random_states = False
        # Set if the object's code has changed torch's default dtype.
        self.default_dtype: torch.dtype | None = None

    @property
    def failed(self) -> bool:
        return self.call >= self.first_failed_call

    @contextmanager
    def active(self, reseeds: bool) -> Iterator[None]:
        """Restores the random state, default dtype and default process group that the last call left."""
        generators, dtype = _native.command_generators(), torch.get_default_dtype()
        if self.owns_random_states or not reseeds:
            for generator, state in zip(generators, self.random_states, strict=False):
                generator.set_state(state)
        if self.default_dtype is not None:
            torch.set_default_dtype(self.default_dtype)
        current_command.spawned = self
        try:
            with self.groups.as_default():
                yield
        finally:
            current_command.spawned = None
            self.random_states = [generator.get_state() for generator in generators]
            self.default_dtype = None if torch.get_default_dtype() == dtype else torch.get_default_dtype()
            if self.default_dtype is not None:
                torch.set_default_dtype(dtype)


_objects: dict[int, SpawnedObject] = {}


def reserve(number: int, mesh: WorkerMesh) -> torch.Tensor:
    _objects.setdefault(number, SpawnedObject()).groups = ObjectGroups(number, mesh)
    placeholder = torch.empty(0)
    weakref.finalize(placeholder.untyped_storage(), lambda: _objects.pop(number).groups.close())
    return placeholder


def on_random_state_change(by_program: bool) -> None:
    if by_program and (spawned := getattr(current_command, "spawned", None)) is not None:
        spawned.owns_random_states = True


def abort_groups_with(rank: int) -> None:
    for spawned in list(_objects.values()):
        if spawned.call > 0 and rank in spawned.groups.mesh.processes:
            spawned.groups.abort(f"peer lost: rank {rank} of the spawned object")


def _note_failure(number: int, call: int) -> None:
    spawned = _objects.setdefault(number, SpawnedObject())
    spawned.first_failed_call = min(spawned.first_failed_call, call)


def _abort_groups(number: int, rank: int) -> None:
    if (spawned := _objects.get(number)) is not None and spawned.failed:
        spawned.groups.abort(f"the call has failed on rank {rank}")


def _invoke(
    spawned: SpawnedObject,
    packed: bytes,
    shards: Sequence[Any],
    arguments: Sequence[TensorArgument],
    modes: ThreadModes,
) -> object:
    tensors = [argument.make(shard) for argument, shard in zip(arguments, shards, strict=True)]
    copies = {index: tensors[index] for index, each in enumerate(arguments) if each.name is not None}
    target, args, kwargs = unpack(packed, tensors, WorkerMesh)
    written: list[int] = []
    with detecting_writes(copies, written), modes.applied():
        if not isinstance(target, str):
            spawned.value = target(*args, **kwargs)
            return None
        result = getattr(spawned.value, target)(*args, **kwargs)
    if written:
        raise ValueError(
            f"the method {target} wrote {arguments[written[0]].name}, which is a copy, so the mesh tensor "
            "has not changed. Clone it first, or give it to the constructor, whose tensors it may write"
        )
    return result


def run(
    packed: bytes,
    inputs: Sequence[torch.Tensor | None],
    number: int,
    first_argument: int,
    arguments: Sequence[TensorArgument],
    modes: ThreadModes,
    reseeds: bool,
    token: int,
) -> Result:
    """Runs one call. It starts on poisoned inputs too, to release ranks that wait in a collective."""
    spawned = _objects[number]
    spawned.call += 1
    try:
        if spawned.failed or any(tensor is None for tensor in inputs):
            raise FailedElsewhere
        with spawned.active(reseeds):
            result = _invoke(spawned, packed, inputs[first_argument:], arguments, modes)
        return send_value(token, result)
    except BaseException:
        if spawned.failed:
            raise FailedElsewhere from None
        # Two rounds: all must know the cause before any closes a connection, whose error would hide it.
        for function, detail in (_note_failure, spawned.call), (_abort_groups, this_worker().rank):
            with suppress(PeerLost):
                call_on_ranks(spawned.groups.mesh.processes, function, number, detail)
        raise
