"""What publishers and subscribers have in common: a context of their own, their arrays, and metrics."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from .. import _core
from .._context import Context
from .._errors import Closed, InvalidArgument
from . import _native
from ._binding import ArrayFields, Binding, Model, mapping_of

_Native = TypeVar("_Native", _native.Publisher, _native.Subscriber)
_Self = TypeVar("_Self", bound="Endpoint[Any]")


def checked_integer(name: str, value: int, least: int, bits: int) -> int:
    if not least <= operator.index(value) < 2**bits:
        raise InvalidArgument(f"{name} must be at least {least} and below 2**{bits}: got {value}")
    return operator.index(value)


def _close(native: _native.Publisher | _native.Subscriber, context: Context) -> None:
    # `context` is only kept alive. The extension closes it, after the calls that are under way have ended.
    try:
        if isinstance(native, _native.Publisher):
            # In a forked child it counts as closed.
            with suppress(Closed):
                native.finish()
    finally:
        native.close()


class Endpoint(Generic[_Native]):
    def __init__(
        self,
        tensors: Mapping[str, Any] | Model,
        writes: bool,
        config: dict[str, Any],
        make: Callable[[_core.Context, list[ArrayFields]], _Native],
    ) -> None:
        self._tensors, self._writes = tensors, writes
        self._context = Context(**config)
        try:
            self._binding = Binding(self._context._native, mapping_of(tensors))
            arrays = self._binding.describe(writes)
            is_model = not isinstance(tensors, Mapping)
            if writes and is_model and not self._binding.is_current(mapping_of(tensors)):
                raise InvalidArgument(
                    "this model's state_dict() makes new tensors, so an update might not reach the model; "
                    "pass a mapping of its own tensors"
                )
            self._native: _Native = make(self._context._native, arrays)
        except BaseException:
            self._context.close()
            raise
        self._rebinding = threading.Lock()
        self._finalizer: weakref.finalize[..., Any] = weakref.finalize(
            self, _close, self._native, self._context
        )

    def _current_binding(self) -> Binding:
        """Follows the mapping if its arrays have been replaced, since the old ones would be stale."""
        with self._rebinding:
            if not self._finalizer.alive:
                return self._binding
            if self._binding.is_current(tensors := mapping_of(self._tensors)):
                self._binding.refuse_stale_aliases()
            else:
                binding = Binding(self._context._native, tensors)
                self._native.set_arrays(binding.describe(self._writes))
                self._binding = binding
            return self._binding

    def metrics(self) -> dict[str, int]:
        """Returns the versions, the lag between them, and counts of the bytes that have moved."""
        return self._native.metrics()

    def prometheus(self) -> str:
        """Returns the metrics in Prometheus's text format."""
        lines = []
        for key, value in self.metrics().items():
            counts = key.startswith("bytes_") or key == "retries"
            name = (
                f"tensorway_weights_{'subscriber' if self._writes else 'publisher'}_{key}{'_total' * counts}"
            )
            lines.append(f"# TYPE {name} {'counter' if counts else 'gauge'}\n{name} {value}\n")
        return "".join(lines)

    def close(self) -> None:
        """Frees its memory and connections. Calls that are waiting, and later ones, raise `Closed`."""
        self._finalizer()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
