"""Runs the commands that need Python. The native executor calls `run_command` for each."""

from __future__ import annotations

import io
import pickle
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ..._torch_compat import tree_leaves, tree_map_only
from ...rpc._operators import by_name
from .._shared.modes import Modes
from .._shared.packing import resolve, unpack
from .._shared.results import deliver, in_promised_order
from .._shared.settings import CONTROLLER
from .state import FailedElsewhere, WorkerMesh, running, this
from .writes import noticing_writes, storage_of

Outputs = list[torch.Tensor | None]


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


def coordinate(mesh: WorkerMesh, dim: str) -> torch.Tensor:
    return torch.tensor(mesh.rank(dim))
