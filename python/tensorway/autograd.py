"""Backward passes across workers, with the names and signatures of `torch.distributed.autograd`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .rpc import is_available
from .rpc._session import current

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["backward", "context", "get_gradients", "is_available"]


class context:
    """Records the calls of this thread, and those that they lead to, for a backward pass.

    `with` gives its id. At the end its graph and gradients are dropped on every worker.
    """

    def __enter__(self) -> int:
        self._open = current().autograd.begin()
        return self._open.id()

    def __exit__(self, *error: object) -> None:
        self._open.end()


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Adds the gradients of `roots`, which are scalars, to the context on each worker that has a leaf.

    Returns once all have theirs. No `.grad` of a leaf is changed.
    """
    current().autograd.backward(context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """This worker's leaves that have a gradient in the context, each with that gradient."""
    return current().autograd.gradients(context_id, True)


def _gradients_here(context_id: int) -> dict[Tensor, Tensor]:
    """The same, but empty on a worker that has had no part in the context."""
    return current().autograd.gradients(context_id, False)
