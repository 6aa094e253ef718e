"""Values that are sent without a snapshot."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeVar, cast

import torch

from .._torch_compat import tree_any, tree_map, tree_map_only
from . import _native

_T = TypeVar("_T")


class Borrowed:
    """What `borrowed` gives. Only a call can carry it."""

    __slots__ = ("value",)
    # How many exist. While none does, no result has to be searched for one.
    count = 0

    def __init__(self, value: Any) -> None:
        self.value = value
        Borrowed.count += 1

    def __del__(self) -> None:
        type(self).count -= 1

    def __repr__(self) -> str:
        return f"borrowed({self.value!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """For the pickler of `torch.distributed.rpc`; ours handles `Borrowed` itself, in any object."""
        return _first, (tree_map_only(torch.Tensor, _borrow_plain, self.value),)


def borrowed(value: _T) -> _T:
    """Marks an argument or a result to be sent without first copying its tensors and arrays.

    You must not write them until the call is done. The receiver gets the plain value.
    """
    return cast(_T, Borrowed(value))


def _borrow_plain(tensor: torch.Tensor) -> torch.Tensor:
    return _native.borrowed_alias(tensor) if type(tensor) is torch.Tensor and not vars(tensor) else tensor


def _first(value: _T, *_others: object) -> _T:
    return value


def _is_borrowed(value: object) -> bool:
    return type(value) is Borrowed


def without_borrowing(value: Any) -> Any:
    """Unwraps each `Borrowed` in a value that stays on its worker, except inside other objects or cycles."""
    with suppress(RecursionError):
        if Borrowed.count and tree_any(_is_borrowed, value):
            return tree_map(lambda leaf: without_borrowing(leaf.value) if _is_borrowed(leaf) else leaf, value)
    return value


def install() -> None:
    _native.install_borrowing(Borrowed, _first, without_borrowing)
