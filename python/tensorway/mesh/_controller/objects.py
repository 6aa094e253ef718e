"""The controller's handle on an ordinary Python object on each rank."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...rpc import _native
from .._shared.modes import ThreadModes
from .._shared.packing import TensorArgument, pack
from .active import active_target, current
from .errors import TensorArgumentError, by_parameter, names_of
from .fetch import Future, issue_with_future
from .functions import internal_function
from .grid import RankGrid
from .inference import plan_writing
from .uploads import upload

_numbers = itertools.count(1)
# How often the controller's random state has been seeded, saved or restored.
_random_state_changes = 0


def on_random_state_change(by_program: bool) -> None:
    global _random_state_changes
    _random_state_changes += 1


@internal_function("objects.reserve")
def _reserve(number: int, mesh: RankGrid) -> torch.Tensor:
    """An empty tensor represents the object. Each call writes it, so a failed call fails the next."""
    return torch.empty(0)


class ObjectHandle:
    """Refers to one Python object on each rank. `DeviceMesh.spawn` makes it.

    Calling a method on the handle calls it on every rank, and returns a `Future` of the results, as a list in
    rank order. Calls run on the stream that was active at `spawn`. The objects are freed with the handle.
    """

    def __init__(
        self, mesh: RankGrid, cls: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not callable(cls):
            raise TypeError(f"spawn takes a class, not {type(cls).__name__}")
        self._class, self._mesh, self._stream, self._number = cls, mesh, current().stream, next(_numbers)
        self._name = getattr(cls, "__qualname__", repr(cls))
        self._seeded_at = -1
        with active_target(mesh, self._stream):
            # What each call writes: this tensor, and later the constructor's mesh tensors.
            self._written: list[torch.Tensor] = [_reserve(self._number, mesh)]
        self._call(None, args, kwargs)

    def __repr__(self) -> str:
        return f"<{self._name} on {self._mesh}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("the handle of a spawned object stays on the controller; pass its methods' results")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[list[Any]]:
        return self._call("__call__", args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Future[list[Any]]]:
        if name.startswith("_"):
            raise AttributeError(name)
        if isinstance(self._class, type) and not callable(getattr(self._class, name, None)):
            raise AttributeError(f"{self._name} has no method {name!r}")
        return functools.wraps(getattr(self._class, name, object), updated=())(
            lambda *args, **kwargs: self._call(name, args, kwargs)
        )

    def _call(self, method: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[list[Any]]:
        """Calls a method on every rank, or the constructor if `method` is None."""
        mesh, stream = self._mesh, self._stream
        function = self._class if method is None else getattr(self._class, method, None)
        named = by_parameter(
            functools.partial(function, None) if method and function else function, args, kwargs
        )
        if method and inspect.isfunction(inspect.getattr_static(self._class, method, None)):
            # Checks the arguments here, since an error on the workers would fail the object for good.
            inspect.signature(getattr(self._class, method), follow_wrapped=False).bind(None, *args, **kwargs)
        packed, given = pack((method or self._class, args, kwargs))
        on_mesh = list(filter(_native.is_on_mesh, given))
        arguments = [
            TensorArgument(
                name if method and _native.is_on_mesh(tensor) else None,
                tensor.requires_grad and tensor.is_leaf,
                isinstance(tensor, torch.nn.Parameter),
            )
            for tensor, name in zip(given, names_of(given, named), strict=True)
        ]
        written = self._written if method else self._written + on_mesh
        seeded_at = _random_state_changes
        reseeds = seeded_at != self._seeded_at
        try:
            sent = [each if _native.is_on_mesh(each) else upload(each, mesh, stream) for each in given]
            future = issue_with_future(
                mesh,
                stream,
                written + sent,
                ("objects.run", self._number, len(written), arguments, ThreadModes.current(), reseeds),
                packed,
                plan_writing(len(written)),
                collective=True,
                # Any seed makes the command's generators, into which the object then loads its own state.
                seed=_native.draw_seed() if reseeds else 1,
            )
        except TensorArgumentError as error:
            called = self._name if method is None else f"{self._name}.{method}"
            raise error.for_user(called, named | {"of its constructor": self._written}) from None
        self._written, self._seeded_at = written, seeded_at
        torch.autograd.graph.increment_version(written)
        # Keeps the object alive until all ranks are done, or one could close a process group that is in use.
        future._outcome.on_done(lambda: written)
        mesh._workers.controller.flush_and_throttle()
        return future
