"""Updates parameters on the workers that own them, with the gradients of a `tensorway.autograd` context."""

# First, because it says what is wrong if torch is missing or is another version.
from .. import rpc as _rpc  # noqa: F401
from ._clipping import clip_grad_norm_
from ._optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "clip_grad_norm_"]
