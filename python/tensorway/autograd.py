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
    """Records remote calls for a backward pass, as in `with autograd.context() as context_id`.

    It covers this thread's calls and the calls that those lead to. When the block ends, the graph and the
    gradients are freed on every worker.
    """

    def __enter__(self) -> int:
        self._open = current().autograd.begin()
        return self._open.id()

    def __exit__(self, *error: object) -> None:
        self._open.end()


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Runs a backward pass across workers, and returns when all of them have finished.

    Gradients go to the context, not to `.grad`: read them with `get_gradients`.

    Args:
        context_id: The context in which the forward pass ran.
        roots: The scalars to differentiate, such as `[loss]`.
        retain_graph: Keeps the graph for another backward pass.
    """
    current().autograd.backward(context_id, roots, retain_graph)


def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """Returns a dict from this worker's leaf tensors to their gradients in the context."""
    return current().autograd.gradients(context_id, True)


def _gradients_here(context_id: int) -> dict[Tensor, Tensor]:
    """The same, but empty on a worker that has had no part in the context."""
    return current().autograd.gradients(context_id, False)
