"""Mappings and lists of arrays, nested to any depth, as flat lists and back."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# A key of the outermost mapping, or else the keys and indices that lead to an array.
Name = str | tuple[str | int, ...]
# None for a single array and for a plain list of them.
Names = list[Name] | None
# The same nesting, made of dicts and lists, with None for each array.
Tree = dict[str, "Tree"] | list["Tree"] | None

_SEQUENCES = list, tuple


@functools.lru_cache(maxsize=256)
def _is_container(kind: type) -> bool:
    return issubclass(kind, (*_SEQUENCES, Mapping))


def _has_containers(children: Iterable[Any]) -> bool:
    return any(map(_is_container, map(type, children)))


def _keys_of(mapping: Mapping[Any, Any]) -> list[str]:
    for key in (keys := list(mapping)):
        if not isinstance(key, str):
            raise TypeError(f"the names of arrays must be strings: got {key!r}")
    return keys


def _walk(node: Any, path: tuple[str | int, ...], names: list[Name], arrays: list[Any]) -> Tree:
    if isinstance(node, _SEQUENCES):
        return [_walk(child, (*path, index), names, arrays) for index, child in enumerate(node)]
    if isinstance(node, Mapping):
        return {key: _walk(node[key], (*path, key), names, arrays) for key in _keys_of(node)}
    names.append(path[0] if len(path) == 1 and isinstance(path[0], str) else path)
    arrays.append(node)
    return None


def flatten(nested: Any) -> tuple[Tree, Names, list[Any]]:
    """Takes one array, or lists, tuples and mappings of them. Lists the arrays in depth-first order."""
    if not _has_containers((nested,)):
        return None, None, [nested]
    is_sequence = isinstance(nested, _SEQUENCES)
    arrays = list(nested if is_sequence else nested.values())
    names: list[Name] = []
    if _has_containers(arrays):
        arrays.clear()
        return _walk(nested, (), names, arrays), names, arrays
    if is_sequence:
        return [None] * len(arrays), None, arrays
    names += (keys := _keys_of(nested))
    return dict.fromkeys(keys), names, arrays


def unflatten(tree: Tree, arrays: Iterator[Any]) -> Any:
    if tree is None:
        return next(arrays)
    if isinstance(tree, list):
        return [next(arrays) if child is None else unflatten(child, arrays) for child in tree]
    return {key: next(arrays) if child is None else unflatten(child, arrays) for key, child in tree.items()}


def array_label(names: Names, index: int) -> str:
    """Names an array in an error message."""
    return f"array {names[index] if names else index!r}"
