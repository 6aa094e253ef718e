"""Which mesh and stream a thread's operators go to."""

from __future__ import annotations

import bisect
import operator
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch

from ..._torch_compat import (
    DispatchMode,
    current_backward_pass,
    next_sequence_number,
    running_sequence_number,
)
from ...rpc import _native
from .errors import TensorArgumentError
from .grid import RankGrid, mesh_of

_T = TypeVar("_T", bound=torch.Tensor)

_MAX_TARGET_CHANGES = 100_000

_streams: list[Stream] = []


class Stream:
    """A queue of commands that each worker runs in order. Different streams run at the same time.

    A tensor belongs to the stream that made it. To use it on another stream, `borrow` it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        _streams.append(self)
        self._id = _streams.index(self)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    def borrow(self, tensor: _T, mutable: bool = False) -> _T:
        """Returns an alias of another stream's tensor for use on this stream, until you `drop` the alias.

        Its first use waits for the earlier work of the stream that owns the tensor.

        Args:
            tensor: A mesh tensor.
            mutable: Lets this stream write the tensor, and keeps all other streams from using it. Otherwise
                all may read it, and none may write it.
        """
        if mutable and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError("a tensor that requires a gradient can be borrowed mutably only under no_grad")
        try:
            borrowed: _T = _Borrow.apply(tensor, self, mutable)  # type: ignore[no-untyped-call]
        except TensorArgumentError as error:
            raise error.for_user("borrow", {"tensor": tensor}) from None
        if mutable:
            torch.autograd.graph.increment_version(tensor)
        return borrowed


def stream_of(tensor: torch.Tensor) -> Stream:
    return _streams[_native.mesh_and_stream(tensor)[1]]


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, stream: Stream, mutable: bool) -> Any:
        borrowed = _native.borrow(tensor, stream._id, mutable)
        context.owner = stream_of(tensor)
        return borrowed

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return context.owner.borrow(gradient).clone(), None, None


class Target(NamedTuple):
    mesh: RankGrid | None
    stream: Stream
    # The id of the backward pass that was running when this became active, or -1.
    backward_pass: int = -1


_DEFAULT = Target(None, Stream("main"))


class _State(threading.local):
    target = _DEFAULT
    # Whether a `MeshDispatchMode` is on this thread's stack.
    intercepting = False
    # Without an active mesh, an operator goes where its mesh tensors are.
    follows_tensors = False
    # The text of the last `TypeError` from an operator; see `_keep_type_errors`.
    last_type_error = ""

    def __init__(self) -> None:
        # Each target that this thread has had, with the autograd sequence number at which it became active.
        self.changes = [(0, _DEFAULT)]


state = _State()
# Autograd's own threads have no history, so they use that of the thread that changed its target last.
_latest_changes = state.changes


def current() -> Target:
    """The active mesh and stream. In a backward pass, those under which the running node was recorded."""
    if state.target.backward_pass == current_backward_pass():
        return state.target
    if (number := running_sequence_number()) is None:
        return state.target
    changes = state.changes if len(state.changes) > 1 else _latest_changes
    return changes[bisect.bisect(changes, number, key=operator.itemgetter(0)) - 1][1]


def method_stream(tensor: torch.Tensor) -> Stream:
    """The stream on which a method of `tensor` runs: the active one, or in a backward pass the tensor's."""
    return state.target.stream if state.target.backward_pass == current_backward_pass() else stream_of(tensor)


def _set_target(target: Target) -> None:
    global _latest_changes
    state.target = target
    _native.set_target(
        None if target.mesh is None else target.mesh._handle, target.stream._id, target.backward_pass
    )
    if current_backward_pass() != -1:
        return
    _latest_changes = changes = state.changes
    number = next_sequence_number()
    if len(changes) > 1 and changes[-1][0] == number:
        changes.pop()
    changes.append((number, target))
    if len(changes) > _MAX_TARGET_CHANGES:
        del changes[1 : _MAX_TARGET_CHANGES // 2]


def require_mesh(caller: object) -> tuple[RankGrid, Stream]:
    mesh, stream, _ = current()
    if mesh is None:
        raise ValueError(f"{caller} needs an active mesh; use active_mesh")
    return mesh, stream


class MeshDispatchMode(DispatchMode):  # type: ignore[no-untyped-call]
    """Catches operators without a mesh tensor too, such as factories. `operators.py` sets its handler."""

    supports_higher_order_operators = True


@contextmanager
def active_target(mesh: RankGrid | None, stream: Stream) -> Iterator[None]:
    outer, intercepting = state.target, state.intercepting
    _set_target(Target(mesh, stream, current_backward_pass()))
    state.intercepting = intercepting or mesh is not None
    try:
        with nullcontext() if intercepting or mesh is None else MeshDispatchMode():  # type: ignore[no-untyped-call]
            yield
    finally:
        state.intercepting = intercepting
        _set_target(outer)


@contextmanager
def active_mesh(mesh: RankGrid | None) -> Iterator[None]:
    """Runs this thread's torch operators, factories included, on `mesh`. None runs them locally again."""
    if mesh is not None and not isinstance(mesh, RankGrid):
        raise TypeError(f"active_mesh takes a DeviceMesh or None, not {type(mesh).__name__}")
    with active_target(mesh, current().stream):
        yield


@contextmanager
def following_tensors() -> Iterator[None]:
    """Operators run where their tensors are, and those without any run locally."""
    outer, state.follows_tensors = state.follows_tensors, True
    try:
        with active_mesh(None):
            yield
    finally:
        state.follows_tensors = outer


@contextmanager
def active_stream(stream: Stream) -> Iterator[None]:
    """Puts this thread's commands on `stream` for the length of a `with` block."""
    if not isinstance(stream, Stream):
        raise TypeError(f"active_stream takes a mesh.Stream, not {type(stream).__name__}")
    with active_target(current().mesh, stream):
        yield


def get_active_stream() -> Stream:
    """Returns the stream that this thread's commands go to."""
    return current().stream


def active_target_of(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Makes the tensor's mesh and stream the active ones."""
    return active_target(mesh_of(tensor), stream_of(tensor))
