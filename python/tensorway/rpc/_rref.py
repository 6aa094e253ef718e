"""References to values that stay on their owners."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import torch

from .. import InvalidArgument
from . import _native
from ._calls import DEFAULT_TIMEOUT, rpc_async, rpc_sync
from ._options import WorkerInfo
from ._session import current
from ._streams import rpc_stream

_T = TypeVar("_T", covariant=True)
# The object whose `__init__` is running as an actor's constructor.
_unmade_actor: ContextVar[object] = ContextVar("unmade actor")


class RRef(Generic[_T]):
    """A reference to a value that stays on one worker, its owner, for as long as any worker refers to it.

    `remote` returns one, and `RRef(value)` makes one that this worker owns. Pass it anywhere in the arguments
    or the result of a call. Two are equal if they refer to the same value.
    """

    __slots__ = ("__weakref__", "_handle", "_missing_method")
    _handle: _native.Handle
    # The name of a method that the value was last found to lack, and the text of that error.
    _missing_method: tuple[str, str] | None

    def __init__(self, value: _T, type_hint: object = None) -> None:
        self._handle = current().worker.own(value, value is _unmade_actor.get(_unmade_actor))
        self._missing_method = None

    def to_here(self, timeout: float | None = DEFAULT_TIMEOUT, *, out: Any = None) -> _T:
        """Waits for the value and returns a copy of it. On the owner it returns the value itself.

        It raises what the function that made the value raised, or `PeerLost` if the owner is lost or has
        restarted. `timeout` and `out` are as for `rpc_sync`.
        """
        if timeout == DEFAULT_TIMEOUT or timeout is None:
            timeout = current().timeout
        value: _T = self._handle.to_here(timeout, out)
        return value

    def local_value(self) -> _T:
        """Waits for the value and returns it. Only the owner may call this."""
        if not self._handle.is_owner():
            name, rank, fork = self._handle.holder()
            owner_name, owner_rank = self._handle.owner()
            # Programs written for PyTorch look for this wording.
            raise InvalidArgument(
                f"For UserRRef(rref_id={_id(*self._handle.id()[:2])}, fork_id={_id(rank, fork)}), can't call "
                f"localValue() on user WorkerInfo(id={rank}, name={name}). "
                f"Call it on owner WorkerInfo(id={owner_rank}, name={owner_name}), or use to_here()"
            )
        value: _T = self._handle.local_value()
        return value

    def owner(self) -> WorkerInfo:
        """Returns the worker that holds the value."""
        return WorkerInfo(*self._handle.owner())

    def owner_name(self) -> str:
        """Returns the name of the worker that holds the value."""
        return self._handle.owner()[0]

    def is_owner(self) -> bool:
        """Returns whether this worker holds the value."""
        return self._handle.is_owner()

    def confirmed_by_owner(self) -> bool:
        """Returns whether the owner has acknowledged this worker's reference."""
        return self._handle.confirmed()

    def rpc_sync(self, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Returns a proxy: `rref.rpc_sync().method(x)` runs the value's method on the owner, and waits."""
        return _Proxy(self, rpc_sync, timeout)

    def rpc_async(self, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Returns a proxy whose methods return a future, without waiting for the value to be made."""
        return _Proxy(self, rpc_async, timeout)

    def remote(self, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Returns a proxy whose methods leave their result on the owner, and return an `RRef` to it.

        A missing method raises `AttributeError` when the result is used, or at once if a call through
        `rpc_sync()` has just found it missing.
        """
        return _Proxy(self, remote, timeout)

    def rpc_stream(self, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """The same through `rpc_stream`, for methods that yield."""
        return _Proxy(self, rpc_stream, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value, which must be a scalar tensor.

        Args:
            dist_autograd_ctx_id: An autograd context. The owner may omit it, for a local backward pass.
            retain_graph: Keeps the graph for another backward pass.
        """
        if not self.is_owner():
            if dist_autograd_ctx_id == -1:
                raise InvalidArgument("User RRefs require 'dist_autograd_ctx_id' to be specified")
            rpc_sync(self.owner(), RRef.backward, (self, dist_autograd_ctx_id, retain_graph))
            return
        root = self.local_value()
        if not isinstance(root, torch.Tensor):
            raise InvalidArgument(f"RRef should contain a tensor for .backward(), not {type(root).__name__}")
        if dist_autograd_ctx_id == -1:
            torch.autograd.backward(root, retain_graph=retain_graph)
        else:
            current().autograd.backward(dist_autograd_ctx_id, [root], retain_graph)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            hint = f"to call its value's method, write .rpc_sync().{name}()"
            raise AttributeError(f"'RRef' object has no attribute {name!r}; {hint}")

    def __eq__(self, other: object) -> bool:
        return self._handle.id() == other._handle.id() if isinstance(other, RRef) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._handle.id())

    def __repr__(self) -> str:
        value = _id(*self._handle.id()[:2])
        if self.is_owner():
            return f"OwnerRRef({value})"
        return f"UserRRef(RRefId = {value}, ForkId = {_id(*self._handle.holder()[1:])})"

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("Can not pickle rref in python pickler: only a call can carry an RRef")

    def __copy__(self) -> RRef[_T]:
        return self

    def __deepcopy__(self, memo: object) -> RRef[_T]:
        return self


def constructor_of(cls: Any) -> Any:
    """What to call in place of an actor's class, so that `RRef(self)` in its `__init__` gives the actor."""
    if type(cls).__call__ is not type.__call__:
        return cls

    def construct(*args: Any, **kwargs: Any) -> Any:
        made = cls.__new__(cls, *args, **kwargs)
        if isinstance(made, cls):
            _unmade_actor.set(made)
            made.__init__(*args, **kwargs)
        return made

    return construct


def _id(creator: int, number: int) -> str:
    return f"GloballyUniqueId(created_on={creator}, local_id={number})"


class _Proxy:
    __slots__ = ("_proxy_target",)

    def __init__(self, rref: RRef[Any], call: Callable[..., Any], timeout: float | None) -> None:
        self._proxy_target = rref, call, timeout

    # `__getattr__` would be called only after an `AttributeError`, which takes a twentieth of a small call.
    def __getattribute__(self, name: str) -> Any:
        if name in _PROXY_ATTRIBUTES:
            return object.__getattribute__(self, name)
        return partial(_call_method, object.__getattribute__(self, "_proxy_target"), name)


_PROXY_ATTRIBUTES = frozenset([*dir(_Proxy), "__deepcopy__", "__setstate__"])


def _call_method(
    target: tuple[RRef[Any], Callable[..., Any], float | None], name: str, /, *args: Any, **kwargs: Any
) -> Any:
    rref, call, timeout = target
    owner = rref._handle.checked_owner()
    if (missing := rref._missing_method) is not None:
        if call is remote and missing[0] == name:
            raise AttributeError(missing[1])
        if call in (rpc_sync, remote):
            rref._missing_method = None
    try:
        return call(owner, (rref, name), args, kwargs or None, timeout)
    except AttributeError as error:
        if f"has no attribute {name!r}" in str(error):
            rref._missing_method = name, str(error)
        raise


def remote(
    to: str | int | WorkerInfo,
    func: Callable[..., Any] | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> RRef[Any]:
    """Starts a call like `rpc_async`, but leaves the result on the callee and returns a reference to it.

    If the call fails or takes longer than `timeout`, using the reference raises that error.
    """
    session = current()
    if timeout == DEFAULT_TIMEOUT or timeout is None:
        timeout = session.timeout
    rref: RRef[Any] = session.worker.remote(session.ranks[to], func, args, kwargs, timeout)
    return rref


def collect_cycles(timeout: float | None = DEFAULT_TIMEOUT) -> int:
    """Frees the group's values that keep each other alive only through RRefs, and returns their number.

    Any one worker may call it, while the others go on working. Each of them pauses to look at all of its
    objects, as for `gc.collect()`.
    """
    session = current()
    if timeout == DEFAULT_TIMEOUT or timeout is None:
        timeout = session.timeout
    return session.worker.collect_cycles(timeout)
