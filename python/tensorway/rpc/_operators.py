"""Which callables go by name, so that the callee can run them in C++."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable
from functools import cache, partial
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch

from .. import InvalidArgument, _torch_compat
from .._torch_compat import OpOverload, OpOverloadPacket, tree_map_only
from . import _native
from ._rref import RRef

_NAME = re.compile(r"\w+::\w+(\.\w+)?|\w+(\.\w+)*", re.ASCII)

# Operators whose Python bindings do more than pass the arguments on, such as inferring a dtype.
_HANDWRITTEN_BINDINGS = re.compile(r"_?sparse_\w*tensor\w*|range|tensor|as_tensor|asarray")


class Operator(NamedTuple):
    name: str
    is_torch_function: bool = False
    named_results: type | None = None


class ArgumentMismatch(TypeError, RuntimeError):
    """A local call raises the first base, and `torch.distributed.rpc` the second."""


@cache
def _torch_functions() -> dict[object, Operator]:
    return {
        getattr(owner, name): Operator(f"aten::{name}", True, getattr(torch.return_types, name, None))
        for owner in _torch_compat.BINDING_MODULES
        for name in dir(owner)
        if f"aten::{name}" in _dispatcher_names() and not _HANDWRITTEN_BINDINGS.fullmatch(name)
    }


def qualified_name(op: Any) -> str:
    if isinstance(op, OpOverloadPacket):
        return _torch_compat.packet_name(op)
    schema = _torch_compat.schema_of(op)
    return f"{schema.name}.{schema.overload_name or 'default'}"


def by_name(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    found = getattr(torch.ops, namespace)
    for part in rest.split("."):
        found = getattr(found, part)
    return found


@cache
def _aten_operator(op: Any) -> Operator | None:
    """Other libraries' operators may be written in Python, and then only a Python call keeps their errors."""
    name = qualified_name(op)
    in_dispatcher = name.partition(".")[0] in _dispatcher_names() and (
        isinstance(op, OpOverloadPacket) or _torch_compat.dispatcher_has_kernel(op.name())
    )
    return Operator(name) if in_dispatcher and name.startswith("aten::") else None


@cache
def _dispatcher_names() -> frozenset[str]:
    """`torch.ops` also has operators that exist only in TorchScript."""
    return frozenset(name.partition(".")[0] for name in _torch_compat.dispatcher_operator_names())


def _find(func: object) -> Operator | None:
    if isinstance(func, BuiltinFunctionType):
        return _torch_functions().get(func)
    if isinstance(func, str):
        if not _NAME.fullmatch(func):
            raise InvalidArgument(f'{func!r} is not the qualified name of an operator, such as "aten::add"')
        return Operator(func)
    if isinstance(func, torch.jit.ScriptFunction):
        return Operator(func.qualified_name)
    return _aten_operator(func) if isinstance(func, OpOverload | OpOverloadPacket) else None


def _call_by_name(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return (by_name(name) if "::" in name else function_named(name))(*args, **kwargs)


def function_named(name: str) -> Any:
    """A TorchScript function that this worker has compiled, or "module.function"."""
    if (script := _torch_compat.find_script_function(name)) is not None:
        return partial(_call_with_values, script)
    if "." not in name or name.startswith("__torch__."):
        raise InvalidArgument(
            f'there is no function "{name}". Name it like "aten::add" or "module.function", and compile a '
            "TorchScript function on the worker that runs it too"
        )
    return pkgutil.resolve_name(name)


def _call_with_values(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(RRef, RRef.to_here, (args, kwargs))
    return func(*args, **kwargs)


def _with_values(func: Any, fallback: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in Python when there are RRefs among the arguments: an operator gets their values."""
    if isinstance(func, str):
        is_operator = "::" in func
    elif isinstance(func, BuiltinFunctionType | MethodDescriptorType):
        owner = getattr(func, "__objclass__", func)
        is_operator = (owner.__module__ or "").partition(".")[0] == "torch"
    else:
        is_operator = isinstance(func, OpOverload | OpOverloadPacket)
    return partial(_call_with_values, fallback) if is_operator else fallback


def _describe(func: Any) -> bytes:
    while isinstance(func, partial):
        func = func.func
    if isinstance(func, tuple):
        name = func[1]
    elif (operator := _find(func)) is not None:
        name = operator.name
    else:
        name = getattr(func, "__qualname__", type(func).__qualname__)
    return str(name).encode(errors="backslashreplace")


def _call_unmatched(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return func(*args, **kwargs)
    except TypeError as error:
        text = f"Overloaded torch operator invoked from Python failed to match any schema: {error}"
        raise ArgumentMismatch(text) from None


def _fallback(func: Any, mismatch: bool) -> Any:
    """What to call in Python when the operator cannot take the arguments."""
    if isinstance(func, str | torch.jit.ScriptFunction):
        return partial(_call_by_name, func if isinstance(func, str) else func.qualified_name)
    return partial(_call_unmatched, func) if mismatch else func


def install() -> None:
    _native.install_operators(_find, _fallback, _with_values, _describe)
