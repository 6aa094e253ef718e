"""What the controller raises."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

from ... import RemoteError
from ..._torch_compat import keystr, tree_flatten_with_path

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class RemoteException(RemoteError):
    """A command has failed on a worker, or the worker is lost.

    Attributes:
        rank: The rank of that worker.
        controller_frames: Where the program issued the command, outermost first.
        worker_traceback: The worker's error, or why the worker is lost.
    """

    def __init__(self, rank: int, text: bytes, frames: list[tuple[CodeType, int]]) -> None:
        super().__init__()
        self.rank = rank
        self.worker_traceback = text.decode(errors="backslashreplace").rstrip()
        self.controller_frames = traceback.StackSummary.from_list(
            traceback.FrameSummary(code.co_filename, line, code.co_name)
            for code, line in reversed(frames)
            if not code.co_filename.startswith(PACKAGE_FOLDER)
        )

    def __str__(self) -> str:
        issued = "".join(self.controller_frames.format())
        return f"a command failed on rank {self.rank}. It was issued at:\n{issued}{self.worker_traceback}"


class TensorArgumentError(Exception):
    """The extension raises it for a tensor that it cannot take. `for_user` adds the argument's name."""

    def __init__(self, tensor: object, reason: str, by_borrow: bool) -> None:
        super().__init__()
        self._tensor, self._reason, self._kind = tensor, reason, ValueError if by_borrow else TypeError

    def for_user(self, function: object, arguments: Mapping[str, object]) -> Exception:
        return self._kind(f"{function} cannot take {names_of([self._tensor], arguments)[0]}: {self._reason}")


def names_of(tensors: Sequence[object], arguments: Mapping[str, object]) -> list[str]:
    """Names each tensor by where it is in `arguments`, as in "argument batch['ids']"."""
    names: dict[int, str] = {}
    for name, value in arguments.items() if tensors else ():
        for path, leaf in tree_flatten_with_path(value)[0]:
            names.setdefault(id(leaf), f"argument {name}{keystr(path)}")
    return [names.get(id(tensor), "a tensor in its arguments") for tensor in tensors]


def by_parameter(function: Any, args: Sequence[object], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return {"args": args} | kwargs
