"""Python functions that run on every rank of the active mesh."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ..._torch_compat import tree_map_only
from ...rpc import _native
from .._shared.modes import ThreadModes
from .._shared.packing import RemoteFunctionBase, command_header, pack, resolve, unpack, worker_path
from .active import require_mesh
from .errors import TensorArgumentError, by_parameter, names_of
from .inference import Inferred, infer, layout_of

_MAX_PLANS = 1024
_MAX_KEY_BYTES = 1 << 16


class RemoteFunction(RemoteFunctionBase):
    """A function that runs on every rank of the active mesh. `remote_function` makes one.

    A call returns at once, with mesh tensors shaped like the results of its stand-in.
    """

    def __init__(self, path: str, stand_in: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stand_in)
        self.path = path
        self._stand_in = stand_in
        # This package's own functions need no seed, thread modes or check for undeclared writes.
        self._internal = False
        self._collective = False
        self._plans: dict[object, tuple[Inferred, bytes]] = {}

    def __repr__(self) -> str:
        return f"remote function {self.path}"

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve, (self.path,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mesh, stream = require_mesh(self)
        packed, tensors = pack((self.path, args, kwargs))
        modes = None if self._internal else ThreadModes.current()

        def run(fakes: list[torch.Tensor]) -> object:
            _, fake_args, fake_kwargs = unpack(packed, fakes, functools.partial(mesh._of, mesh._workers))
            with (modes or ThreadModes(False, False, ())).applied():
                return self._stand_in(*fake_args, **fake_kwargs)

        try:
            mesh._handle.check(stream._id, tensors)
            key = packed, modes, torch.get_default_dtype(), *map(layout_of, tensors)
            if (plan := self._plans.get(key)) is None:
                inferred = infer(tensors, run)
                names = names_of(tensors, by_parameter(self._stand_in, args, kwargs))
                unwritten = {index: name for index, name in enumerate(names) if index not in inferred.mutated}
                plan = (
                    inferred,
                    command_header("commands.run_function", inferred.keys, modes, unwritten if modes else {}),
                )
                if len(self._plans) == _MAX_PLANS:
                    self._plans.clear()
                if len(packed) <= _MAX_KEY_BYTES:
                    self._plans[key] = plan
            inferred, command = plan
            written = [tensors[index] for index in inferred.mutated]
            requiring_grad = [
                tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()
            ]
            for tensor in written:
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise TensorArgumentError(tensor, "autograd cannot follow this write; use no_grad", True)
            seed = 0 if self._internal else _native.draw_seed()
            result = mesh._handle.call(
                stream._id, tensors, inferred.plan, command + packed, self._collective, seed
            )
        except TensorArgumentError as error:
            raise error.for_user(self, by_parameter(self._stand_in, args, kwargs)) from None
        torch.autograd.graph.increment_version(written)
        if not requiring_grad or self._internal:
            return result

        def guarded(output: torch.Tensor) -> Any:
            if any(output is tensor for tensor in written):
                return output
            return _NoGradient.apply(output, repr(self), *requiring_grad)  # type: ignore[no-untyped-call]

        return tree_map_only(torch.Tensor, guarded, result)


class _NoGradient(torch.autograd.Function):
    """Fails a backward pass that would otherwise leave out a remote function's share of a gradient."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, function: str, *inputs: torch.Tensor) -> Any:
        context.function = function
        return _native.detached(output)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"autograd cannot follow {context.function}. Call it from a torch.autograd.Function that gives "
            "its gradient, or detach its arguments if its results count as constants"
        )


def remote_function(path: str) -> Callable[[Callable[..., Any]], RemoteFunction]:
    """Makes a decorator for the stand-in of a function that the workers run.

    The stand-in runs on the controller, on tensors without data, to predict what the real function does. Its
    results must have the structure, shapes and types of the real ones, and be views where those are. It must
    write the arguments that the real function writes. Results other than tensors are returned as they are.

    Args:
        path: The name under which workers import the real function, such as "module.function".
    """
    if not isinstance(path, str) or not re.fullmatch(r"\w+(\.\w+)+", path):
        raise ValueError(f'remote_function takes a dotted path such as "module.function": got {path!r}')
    if path.startswith("__main__."):
        raise ValueError(
            "workers do not run the main script; put the function in a module that they can import"
        )
    return functools.partial(RemoteFunction, path)


def internal_function(name: str, collective: bool = False) -> Callable[[Callable[..., Any]], RemoteFunction]:
    """`remote_function` for `_worker`'s "module.function". A collective gets None for a poisoned input."""

    def decorate(stand_in: Callable[..., Any]) -> RemoteFunction:
        function = RemoteFunction(worker_path(name), stand_in)
        function._internal, function._collective = True, collective
        return function

    return decorate
