"""Decorators for functions that are called remotely."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from .._torch_compat import ASYNC_FUNCTION_MARK

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_F = TypeVar("_F")


def async_execution(fn: Callable[_P, _F]) -> Callable[_P, _F]:
    """Marks a function that returns a `torch.futures.Future`. Its caller gets the value of that future.

    No thread waits for it on the callee. `staticmethod` or `classmethod` goes above this.
    """

    @wraps(fn)
    def marked(*args: _P.args, **kwargs: _P.kwargs) -> _F:
        return fn(*args, **kwargs)

    setattr(marked, ASYNC_FUNCTION_MARK, fn)
    return marked


def _follow(future: Any, on_done: Callable[[Callable[[], object]], None]) -> None:
    if not isinstance(future, torch.Future):
        # Programs written for PyTorch look for these words.
        raise RuntimeError(
            "Functions decorated with @rpc.async_function must return a torch.futures.Future object, "
            f"not {type(future).__name__}"
        )
    future.add_done_callback(lambda done: on_done(done.wait))
