"""The memory of an array of any framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import _core
from ._layouts import Layout

# (address space, start, size in bytes). The space is a GPU's index, -1 for the CPU, or an exposed array's.
Span = tuple[int, int, int]


class View(NamedTuple):
    """`buffer` starts at the first element, and keeps the memory allocated and in its place."""

    buffer: _core.Buffer
    layout: Layout
    # In bytes. None if the elements are in row-major order, without gaps.
    strides: tuple[int, ...] | None


def byte_extent(shape: Sequence[int], strides: Sequence[int], width: int) -> tuple[int, int]:
    """Where the bytes of an array that is not empty begin and end, counted from its first element."""
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + width


def refuse_extra_state(array: object, harmless: frozenset[str], advice: str) -> None:
    """Refuses a subclass whose attributes would be lost, such as a masked array or a quantity with a unit."""
    if extra := sorted(getattr(array, "__dict__", {}).keys() - harmless):
        raise BufferError(
            f"it is a {type(array).__name__}, a subclass with more to it than its bytes "
            f"({', '.join(extra[:3])}); {advice}"
        )
