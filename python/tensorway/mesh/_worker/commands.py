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
from .._shared.modes import ThreadModes
from .._shared.packing import resolve, unpack
from .._shared.results import deliver, in_stand_in_order
from .._shared.settings import CONTROLLER
from .state import FailedElsewhere, WorkerMesh, current_command, this_worker
from .writes import detecting_writes, storage_of

Outputs = list[torch.Tensor | None]
# A command's outputs, and the pickle of a small value for its future or else no bytes.
Result = tuple[Outputs, bytes]

# These are small and immutable, so the ranks that have an equal one can share it.
_SCALARS = type(None), bool, int, float, complex


def run_command(command: bytes, inputs: Outputs, stream: int) -> Result | bytes | None:
    current_command.stream = stream
    try:
        rest = io.BytesIO(command)
        runner, details = pickle.load(rest)
        result: Result = resolve(runner)(rest.read(), inputs, *details)
        return result
    except FailedElsewhere:
        return None
    except BaseException:
        return traceback.format_exc().encode(errors="backslashreplace")


@contextmanager
def _forbidding_writes(
    inputs: Sequence[Any], unwritten: Mapping[int, str], function: str, advice: str
) -> Iterator[None]:
    """Raises, and poisons the input, if the block writes one of `unwritten`: the inputs' names by index."""
    declared = {storage_of(tensor) for index, tensor in enumerate(inputs) if index not in unwritten}
    watched = {index: inputs[index] for index in unwritten if storage_of(inputs[index]) not in declared}
    written: list[int] = []
    try:
        with detecting_writes(watched, written):
            yield
    finally:
        texts = [f"{function} wrote {unwritten[index]}, {advice}" for index in written]
        for index, text in zip(written, texts, strict=True):
            this_worker().poison(inputs[index], text)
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
    modes: ThreadModes | None,
    unwritten: Mapping[int, str],
) -> Result:
    path, args, kwargs = unpack(packed, inputs, WorkerMesh)
    if modes is None:
        result = resolve(path)(*args, **kwargs)
    else:
        advice = "which its stand-in does not write. Write it there too, or clone it first"
        with _forbidding_writes(inputs, unwritten, path, advice), modes.applied():
            result = resolve(path)(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return [_as_output(result)], b""
    return list(map(_as_output, tree_leaves(in_stand_in_order(result, iter(keys))))), b""


def run_fetch(packed: bytes, inputs: Outputs, modes: ThreadModes | None, token: int) -> Result:
    """Sends the controller a value. `modes` is None unless the user's `preprocess` makes that value."""
    function, args, kwargs = unpack(packed, inputs, WorkerMesh)
    if function is None:
        (value,) = args
    elif modes is None:
        value = (by_name(function) if isinstance(function, str) else function)(*args, **kwargs)
    else:
        unwritten = dict.fromkeys(range(len(inputs)), "a tensor of the fetch")
        with _forbidding_writes(inputs, unwritten, "preprocess", "which it may only read"), modes.applied():
            value = function(*args)
    return send_value(token, value)


def send_value(token: int, value: object) -> Result:
    """Gets a value to the command's future, and returns the result of that command, which has no outputs."""
    if type(value) in _SCALARS:
        # It goes in the batch's answer, where a relay merges equal values.
        return [], pickle.dumps(value)
    value = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), value)
    # Blocks, so that later commands cannot change the value while it is being sent.
    this_worker().agent.call_sync(CONTROLLER[1], deliver, (token, this_worker().rank, value), None, 0)
    return [], b""


def coordinate(mesh: WorkerMesh, dim: str) -> torch.Tensor:
    return torch.tensor(mesh.rank(dim))
