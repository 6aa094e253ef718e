"""Values that reach the controller's Python without a fetch, on which all ranks must agree."""

from __future__ import annotations

import os
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._torch_compat import OpOverload, disable_dispatch_modes, tree_leaves
from ...rpc import _native
from ...rpc._operators import qualified_name
from .._shared.packing import pack
from .active import stream_of
from .errors import PACKAGE_FOLDER, TensorArgumentError
from .fetch import issue_with_future
from .grid import RankGrid, mesh_of

_MAX_VALUES_SHOWN = 4
_MAX_CHARACTERS_SHOWN = 200
_FRAMEWORKS = os.path.dirname(torch.__file__) + os.sep, PACKAGE_FOLDER
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


def read_agreed_value(function: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """Runs `function` on every rank of its tensors' mesh, and returns the result, on which all must agree.

    If `function` is None, the result is the one argument itself.
    """
    sent = qualified_name(function) if isinstance(function, OpOverload) else function
    packed, tensors = pack((sent, args, kwargs))
    first = next(filter(_native.is_on_mesh, tensors))
    mesh = mesh_of(first)
    try:
        values = issue_with_future(
            mesh, stream_of(first), tensors, ("commands.run_fetch", None), packed
        ).result()
    except TensorArgumentError as error:
        raise error.for_user(getattr(function, "__name__", "reading a value"), {"args": args}) from None
    with disable_dispatch_modes():
        if others := [index for index in range(1, len(values)) if not _same(values[0], values[index])]:
            shown = [
                f"  {_coordinates(mesh, index)}: {repr(values[index])[:_MAX_CHARACTERS_SHOWN]}\n"
                for index in (0, *others[: _MAX_VALUES_SHOWN - 1])
            ]
            raise RuntimeError(
                f"the program reads a value that differs between ranks:\n{''.join(shown)}"
                f"It does so at:\n{''.join(traceback.format_list(_reading_frames()))}"
                'Make the ranks agree first, as with reduce(dim, "avg"); or get one rank\'s value with '
                "fetch_shard; or keep it in tensors, as with torch.where or index_select; or run code that "
                "branches on its data with DeviceMesh.spawn"
            )
    return values[0]


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    for a, b in zip(tree_leaves(one), tree_leaves(other), strict=True):
        # NaN agrees with NaN.
        equal = (a == b) | ((a != a) & (b != b))
        if not (equal.all() if isinstance(equal, torch.Tensor) else equal):
            return False
    return True


def _coordinates(mesh: RankGrid, index: int) -> str:
    coordinates = mesh.processes.coordinates(mesh.processes[index])
    return ", ".join(f"{name}={at}" for name, at in zip(mesh.names, coordinates, strict=True))


def _reading_frames() -> Sequence[traceback.FrameSummary]:
    """The program's own line, and that of the library which reads the value for it."""
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_FRAMEWORKS)]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return frames[-1:] if own[-1:] == frames[-1:] else own[-1:] + frames[-1:]
