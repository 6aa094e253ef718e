"""How a command's results get from a worker to the controller."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from ..._torch_compat import tree_leaves, tree_map

_tokens = itertools.count()
_awaited: weakref.WeakValueDictionary[int, RankValues] = weakref.WeakValueDictionary()


class RankValues:
    """On the controller: receives the values that the ranks send under `token`, for as long as it lives."""

    def __init__(self) -> None:
        self.token = next(_tokens)
        self.by_rank: dict[int, Any] = {}
        _awaited[self.token] = self


def deliver(token: int, rank: int, value: object) -> None:
    """Runs on the controller. A worker calls it before it reports the command as done."""
    if (values := _awaited.get(token)) is not None:
        values.by_rank[rank] = value


def _is_dict(value: object) -> bool:
    return isinstance(value, dict)


def dict_keys_in(value: object) -> Iterator[list[object]]:
    for part in filter(_is_dict, tree_leaves(value, _is_dict)):
        yield list(part)
        yield from dict_keys_in(list(part.values()))


def in_stand_in_order(result: object, keys: Iterator[list[object]]) -> object:
    """On a worker: turns each dict into a list of its values, in the order of the stand-in's keys."""

    def reorder(part: Any) -> object:
        if not _is_dict(part):
            return part
        if set(promised := next(keys, [])) != set(part):
            raise ValueError(f"a result has the keys {list(part)}, but the stand-in's has {promised}")
        return [in_stand_in_order(part[key], keys) for key in promised]

    return tree_map(reorder, result, is_leaf=_is_dict)
