"""Encodes the names, nesting, types and shapes of a message's arrays, after the user's metadata.

    user metadata | JSON | JSON size | `_FLAT`           JSON: [is a single array, names, layouts]
    user metadata | JSON | JSON size | 0 | `_NESTED`     JSON: [tree, layouts, [tied index, first index]...]
    user metadata | JSON size | slot | `_NESTED`         the same JSON, too large, was sent before in parts
    part of that JSON | its offset | slot | `_PART`

A part is a message without buffers, which the user never sees. Threads that send at once use different slots.
An array is "tied" if it is the same memory as an earlier one; it has no buffer of its own. If the metadata
ends in no marker, as from C++, all of it is the user's, and each buffer is an array of bytes.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ._errors import InvalidMessage
from ._layouts import Layout, checked_layout
from ._nesting import Names, Tree, flatten

_FLAT, _NESTED, _PART = b"\0arrays1", b"\0arrays2", b"\0arrays+"
_FLAT_TRAILER = struct.Struct("<I8s")
_TRAILER = struct.Struct("<IH8s")
_MAX_METADATA_BYTES = 64 << 10
# Bounds all the descriptions that one pipe is assembling from parts.
_MAX_DESCRIPTION_BYTES = 256 << 20

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().decode


class Description(NamedTuple):
    tree: Tree
    names: Names
    layouts: list[Layout]
    # For each array that is the very same as an earlier one, the index of the first.
    ties: dict[int, int]


def encode_flat(metadata: bytes, description: Description) -> bytes | None:
    """The metadata in the `_FLAT` form, or None if the arrays are nested, tied or too many for that."""
    tree, names, layouts, ties = description
    is_flat = names is None or (type(tree) is dict and list(tree) == names)
    if ties or not is_flat or len(layouts) > _MAX_METADATA_BYTES // 8:
        return None
    text = _to_json([tree is None, names, layouts]).encode()
    whole = b"".join((metadata, text, _FLAT_TRAILER.pack(len(text), _FLAT)))
    return whole if len(whole) <= _MAX_METADATA_BYTES else None


def encode(metadata: bytes, description: Description, slot: int) -> tuple[list[bytes], bytes]:
    """The `_NESTED` form: the parts to send first, if any, and the metadata. `slot` must not be 0."""
    room, size = _MAX_METADATA_BYTES - _TRAILER.size, memoryview(metadata).nbytes
    if size > room:
        raise InvalidMessage(
            f"the metadata takes {size} bytes, over the limit of {room}; send it as an array"
        )
    text = _to_json([description.tree, description.layouts, list(description.ties.items())]).encode()
    if size + len(text) <= room:
        return [], b"".join((metadata, text, _TRAILER.pack(len(text), 0, _NESTED)))
    if len(text) > _MAX_DESCRIPTION_BYTES:
        raise InvalidMessage(
            f"the arrays' names and shapes take {len(text)} bytes, over the limit of "
            f"{_MAX_DESCRIPTION_BYTES}; split the message"
        )
    parts = [text[at : at + room] + _TRAILER.pack(at, slot, _PART) for at in range(0, len(text), room)]
    return parts, b"".join((metadata, _TRAILER.pack(len(text), slot, _NESTED)))


class PartAssembler:
    """The descriptions that are arriving on a pipe. One thread at a time gives it each message, in order."""

    def __init__(self) -> None:
        self._slots: dict[int, bytearray] = {}
        self._size = 0

    def _take(self, slot: int) -> bytearray:
        text = self._slots.pop(slot, bytearray())
        self._size -= len(text)
        return text

    def add_if_part(self, metadata: bytes) -> bool:
        """Returns whether it is a part. One that is out of order or over the limit fails its message."""
        if not metadata.endswith(_PART) or len(metadata) < _TRAILER.size:
            return False
        offset, slot, _ = _TRAILER.unpack(metadata[-_TRAILER.size :])
        text = self._take(slot)
        # A send that has failed may have left its first parts.
        del text[offset:]
        if (
            len(text) == offset
            and self._size + offset + len(metadata) - _TRAILER.size <= _MAX_DESCRIPTION_BYTES
        ):
            text += metadata[: -_TRAILER.size]
            self._slots[slot] = text
            self._size += len(text)
        return True

    def take_for(self, metadata: bytes) -> bytearray | None:
        """Removes and returns the JSON that came in parts for this message. None if it uses no parts."""
        if not metadata.endswith(_NESTED) or len(metadata) < _TRAILER.size:
            return None
        slot = _TRAILER.unpack(metadata[-_TRAILER.size :])[1]
        return self._take(slot) if slot else None


def _split(metadata: bytes, trailer: struct.Struct, description_parts: bytearray | None) -> tuple[bytes, str]:
    length, end = trailer.unpack(metadata[-trailer.size :])[0], len(metadata) - trailer.size
    start = end if description_parts is not None else max(end - length, 0)
    text = metadata[start:end] if description_parts is None else description_parts
    if len(text) != length:
        raise ValueError("it is incomplete")
    return metadata[:start], text.decode()


def _decode(
    metadata: bytes, description_parts: bytearray | None, sizes: Sequence[int]
) -> tuple[bytes, Description]:
    tree: Tree
    if metadata.endswith(_FLAT):
        metadata, text = _split(metadata, _FLAT_TRAILER, None)
        (single, names, layouts), ties = _from_json(text), {}
        tree = None if single else [None] * len(layouts) if names is None else dict.fromkeys(names)
        count = 1 if tree is None else len(tree)
        if names is not None and (single or type(names) is not list or len(names) != count):
            raise ValueError("its names are not those of a mapping")
    else:
        metadata, text = _split(metadata, _TRAILER, description_parts)
        tree, layouts, pairs = _from_json(text)
        (tree, names, leaves), ties = flatten(tree), dict(pairs)
        count = len(leaves)
        if not all(type(index) is type(first) is int for index, first in ties.items()) or not all(
            0 <= first < index < count and first not in ties for index, first in ties.items()
        ):
            raise ValueError("an array is tied to none before it")
    if count != len(layouts) or count != len(sizes) + len(ties):
        raise ValueError("the counts differ")
    if ties:
        sizes = [sizes[buffer] for buffer in buffer_of_each(count, ties)]
    checked = [
        checked_layout(dtype, shape, size) for (dtype, shape), size in zip(layouts, sizes, strict=True)
    ]
    return metadata, Description(tree, names, checked, ties)


def decode(
    metadata: bytes, description_parts: bytearray | None, sizes: Sequence[int]
) -> tuple[bytes, Description]:
    """Splits off the user's metadata, and checks the description against the buffers' `sizes`.

    Args:
        description_parts: From `PartAssembler.take_for`.
    """
    if not metadata.endswith((_FLAT, _NESTED)):
        return metadata, Description([None] * len(sizes), None, [Layout("uint8", (n,)) for n in sizes], {})
    try:
        return _decode(metadata, description_parts, sizes)
    except (TypeError, ValueError, RecursionError, struct.error) as error:
        raise InvalidMessage(f"a message's description of its arrays is malformed: {error}") from None


def buffer_of_each(count: int, ties: dict[int, int]) -> list[int]:
    """For each of `count` arrays, the index of the buffer that carries it."""
    buffers: list[int] = []
    unused = iter(range(count))
    for index in range(count):
        buffers.append(buffers[ties[index]] if index in ties else next(unused))
    return buffers
