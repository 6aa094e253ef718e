"""What the controller raises."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from types import CodeType

from torch.utils._pytree import keystr, tree_flatten_with_path

from .. import RemoteError

_PACKAGE = os.path.dirname(__file__)


class RemoteException(RemoteError):
    """A command has failed on a worker, or the worker is lost.

    Attributes:
        rank: The worker's.
        controller_frames: Where the program issued the command, outermost first.
        worker_traceback: What the worker has said, or why it is lost.
    """

    def __init__(self, rank: int, text: bytes, frames: list[tuple[CodeType, int]]) -> None:
        super().__init__()
        self.rank = rank
        self.worker_traceback = text.decode(errors="backslashreplace").rstrip()
        self.controller_frames = traceback.StackSummary.from_list(
            traceback.FrameSummary(code.co_filename, line, code.co_name)
            for code, line in reversed(frames)
            if os.path.dirname(code.co_filename) != _PACKAGE
        )

    def __str__(self) -> str:
        issued = "".join(self.controller_frames.format())
        return f"a command failed on rank {self.rank}. It was issued at:\n{issued}{self.worker_traceback}"


class Refused(Exception):
    """From the extension, which knows the tensor but not what the program calls it."""

    def __init__(self, tensor: object, reason: str, by_borrow: bool) -> None:
        super().__init__()
        self._tensor, self._reason, self._kind = tensor, reason, ValueError if by_borrow else TypeError

    def naming(self, function: object, arguments: Mapping[str, object]) -> Exception:
        names = (
            f"argument {name}{keystr(path)}"
            for name, value in arguments.items()
            for path, leaf in tree_flatten_with_path(value)[0]
            if leaf is self._tensor
        )
        return self._kind(
            f"{function} cannot take {next(names, 'a tensor in its arguments')}: {self._reason}"
        )
