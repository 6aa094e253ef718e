"""Carries an exception to the caller with as much of its type, fields and traceback as can travel."""

from __future__ import annotations

import contextlib
import logging
import traceback
from functools import cache
from typing import Any, NamedTuple, cast

from torch import Tensor

from .. import RemoteError
from . import _native

_log = logging.getLogger("tensorway.rpc")

Pickled = tuple[bytes, list[Tensor], list[Any]]


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised elsewhere, so that its traceback is printed."""


class PackedError(NamedTuple):
    """Each form is pickled apart, so that the caller can go on to the next when one does not load."""

    summary: str
    traceback: str
    whole: Pickled | None
    fields: Pickled | None
    from_callback: bool


def _try_dumps(value: object) -> Pickled | None:
    try:
        return _native.dumps(value)
    except Exception:
        return None


def _sendable(value: object) -> object:
    return value if _try_dumps(value) else f"<{type(value).__qualname__} that cannot be sent>"


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def _pack(error: BaseException, worker: str, stage: str) -> PackedError:
    where = f'on worker "{worker}"' if worker else "in a callback"
    text = f"raised {where}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    if worker:
        _log.warning("tensorway: a called function %s", text)

    if not isinstance(error, Exception):
        # Raised as it is, a SystemExit would end the caller.
        error = RemoteError(f"{_summary(error)} was raised {where}")
    elif stage == "load" and isinstance(error, AttributeError | ImportError):
        error = RemoteError(
            f"cannot load the call {where}: {error}. The RPC pickler does not serialize the code of a "
            "function or class that has an importable name, so that worker must be able to import it too"
        )
    fields = {name: _sendable(value) for name, value in vars(error).items()}
    return PackedError(
        _summary(error),
        text,
        whole=_try_dumps((error, error.args)),
        fields=_try_dumps((type(error), tuple(map(_sendable, error.args)), fields)),
        from_callback=stage == "callback" and not isinstance(error.__cause__, RemoteTraceback),
    )


@cache
def _also_runtime_error(kind: type[Exception]) -> type[Exception]:
    """A subclass of `kind` and RuntimeError, for where `torch.distributed.rpc` raises only the latter."""
    if issubclass(kind, RuntimeError):
        return kind
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    bases = (RuntimeError,) if kind is Exception else (kind, RuntimeError)
    return type(kind.__name__, bases, names)


@cache
def _stand_in_class(kind: Any) -> type[Exception]:
    """The class to raise in place of one that pickle cannot construct."""
    if issubclass(kind, RuntimeError):
        return cast(type[Exception], kind)

    def describe(error: Exception) -> str:
        return f"{kind.__str__(error)} (Original exception on remote side was {kind.__qualname__})"

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__str__": describe}
    return type(kind.__name__, (_also_runtime_error(kind),), names)


def _from_whole(packed: PackedError, whole: Pickled) -> Exception:
    error: Exception
    error, args = _native.loads(*whole)
    if packed.from_callback:
        _, arguments, *state = error.__reduce__()
        kind: Any = type(error)
        error = _also_runtime_error(kind)(*arguments)
        error.__setstate__(*state or [None])
    # Pickle passed these to the constructor, which may have wrapped them a second time.
    error.args = args
    return error


def _from_fields(packed: PackedError, fields: Pickled) -> Exception:
    original, args, state = _native.loads(*fields)
    kind = _also_runtime_error(original) if packed.from_callback else original
    if packed.whole:
        kind = _stand_in_class(original)
    error: Exception = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def _unpack(packed: PackedError) -> Exception:
    error: Exception = RemoteError(f"Original exception on remote side was {packed.summary}")
    for restore, pickled in (_from_whole, packed.whole), (_from_fields, packed.fields):
        if pickled:
            with contextlib.suppress(Exception):
                error = restore(packed, pickled)
                break
    # A frozen dataclass would refuse a plain assignment.
    object.__setattr__(error, "__cause__", RemoteTraceback(packed.traceback))
    return error


def install() -> None:
    _native.install_errors(_pack, _unpack)
