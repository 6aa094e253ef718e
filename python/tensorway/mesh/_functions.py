"""Python functions that run on every rank of the active mesh."""

from __future__ import annotations

import functools
import inspect
import pickle
import re
from collections.abc import Callable
from typing import Any

import torch

from ._active import current
from ._errors import Refused
from ._inference import Inferred, infer, layout_of
from ._packing import pack, unpack

_MOST_PLANS = 1024
_LONGEST_KEY = 1 << 16


class RemoteFunction:
    """Calling it issues a command, and returns what its stand-in has promised."""

    def __init__(self, path: str, stand_in: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stand_in)
        self.path = path
        self._stand_in = stand_in
        self._collective = False
        self._plans: dict[object, Inferred] = {}

    def __repr__(self) -> str:
        return f"remote function {self.path}"

    def __reduce__(self) -> tuple[Any, ...]:
        from ._worker import resolve

        return resolve, (self.path,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mesh, stream, _ = current()
        if mesh is None:
            raise ValueError(f"{self} needs an active mesh; use active_mesh")
        packed, tensors = pack((self.path, args, kwargs))

        def run(fakes: list[torch.Tensor]) -> object:
            _, fake_args, fake_kwargs = unpack(packed, fakes, functools.partial(mesh._of, mesh._context))
            return self._stand_in(*fake_args, **fake_kwargs)

        try:
            mesh._place.check(stream._id, tensors)
            key = packed, torch.get_default_dtype(), *map(layout_of, tensors)
            if (known := self._plans.get(key)) is None:
                known = infer(tensors, run)
                if len(self._plans) == _MOST_PLANS:
                    self._plans.clear()
                if len(packed) <= _LONGEST_KEY:
                    self._plans[key] = known
            written = [tensors[index] for index in known.mutated]
            for tensor in written:
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise Refused(tensor, "autograd cannot follow this write; use no_grad", True)
            promise = pickle.dumps(known.keys)
            result = mesh._place.call(stream._id, tensors, known.plan, promise + packed, self._collective)
        except Refused as refused:
            raise refused.naming(self, self._by_name(args, kwargs)) from None
        torch.autograd.graph.increment_version(written)
        return result

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            return inspect.signature(self._stand_in).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            return {"args": args} | kwargs


def remote_function(path: str) -> Callable[[Callable[..., Any]], RemoteFunction]:
    """Decorates the stand-in of the function that workers import as `path`, such as "module.function".

    The stand-in runs on the controller, on tensors without data. Its results must have the structure, shapes
    and types of the real ones, be views where those are, and it must write the arguments that the function
    writes. Anything but a tensor in its results is returned as it is.
    """
    if not isinstance(path, str) or not re.fullmatch(r"\w+(\.\w+)+", path):
        raise ValueError(f'remote_function takes a dotted path such as "module.function": got {path!r}')
    if path.startswith("__main__."):
        raise ValueError(
            "workers do not run the main script; put the function in a module that they can import"
        )
    return functools.partial(RemoteFunction, path)
