"""Arrays that share their memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise

from ._errors import InvalidArgument
from ._view import Span, View


def find_ties(views: Sequence[View]) -> dict[int, int]:
    """Maps the index of each view that is the same memory as an earlier one to the index of the first."""
    spans = [view.buffer.span for view in views]
    if len(set(spans)) == len(spans):
        return {}
    first: dict[Hashable, int] = {}
    ties = {}
    for index, (span, (_, layout, strides)) in enumerate(zip(spans, views, strict=True)):
        earlier = first.setdefault(span if strides is None else (span, layout, strides), index)
        if earlier != index and span[2]:
            ties[index] = earlier
    return ties


def repeated_targets(
    targets: Sequence[Span], sources: Sequence[Hashable], describe: Callable[[int], str]
) -> list[int]:
    """The indices of the targets that repeat an earlier one: the same memory, from the same source.

    Raises `InvalidArgument` if any others share a byte, which would get whichever value lands last.
    """
    order = sorted([index for index, span in enumerate(targets) if span[2]], key=targets.__getitem__)
    repeated = []
    for before, after in pairwise(order):
        (device, start, size), (next_device, next_start, _) = targets[before], targets[after]
        if device != next_device or start + size <= next_start:
            continue
        both = f"the targets of {describe(min(before, after))} and {describe(max(before, after))}"
        if targets[before] != targets[after]:
            raise InvalidArgument(f"{both} overlap; give each its own memory")
        if sources[before] != sources[after]:
            raise InvalidArgument(
                f"{both} are tied, but their sources are not; tie those too, or give each its own memory"
            )
        repeated.append(after)
    return repeated
