"""Keeps a function or class of `__main__` from running as another worker has it, if that differs.

It travels by name, as pickle would send it, so that it works on the receiver's own globals. With the name go
digests of its code, and of all in `__main__` that this code uses.
"""

from __future__ import annotations

import bisect
import builtins
import dis
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .. import InvalidArgument
from . import _native

_MAIN = ("__main__", "__mp_main__")
_LITERALS = (type(None), bool, int, float, complex, str, bytes)
_IGNORED_OPCODES = frozenset({"EXTENDED_ARG", "NOP", "PUSH_NULL"})

# (dict or class, name, its value there), or (function, None, its code). A cached result holds while these do.
Binding = tuple[Any, str | None, Any]

# What `__main__` had defined when this process first joined a group.
_first_definitions: dict[str, object] = {}


class Version(NamedTuple):
    code: bytes
    # These may differ between workers that run the same lines, so they count only after a redefinition.
    defaults: bytes
    redefined: bool


def note_definitions() -> None:
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if _is_definition(value):
            _first_definitions.setdefault(name, value)


def _is_cached(value: object) -> bool:
    return type(value).__name__ == "_lru_cache_wrapper"


def _is_definition(value: object) -> bool:
    return (_is_cached(value) or issubclass(type(value), FunctionType | type)) and value.__module__ in _MAIN


def _interpreter_and_script() -> tuple[str, str]:
    """What decides the bytecode for a source, and the name of the script if there is one."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return f"{sys.implementation.cache_tag}-{sys.flags.optimize}", os.path.basename(script)


def _canonical(constant: object) -> object:
    """A form of a constant or code object that ignores line numbers, file names and the order of sets."""
    if isinstance(constant, CodeType):
        names = constant.co_varnames, constant.co_argcount, constant.co_kwonlyargcount
        return _instructions(constant), names
    if type(constant) is frozenset:
        return sorted(repr(_canonical(item)) for item in constant)
    if type(constant) is tuple:
        return tuple(map(_canonical, constant))
    return constant if type(constant) in _LITERALS else ...


def _instructions(code: CodeType) -> list[tuple[str, object]]:
    """The bytecode, without the details that depend on which imports were compiled along with it."""
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED_OPCODES]
    offsets = [each.offset for each in instructions]

    def argument(instruction: dis.Instruction) -> object:
        if instruction.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, instruction.argval)
        # Python 3.11 does not look the names of keywords up.
        return _canonical(
            code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else instruction.argval
        )

    return [
        (instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(instruction))
        for instruction in instructions
    ]


def _digest(parts: object) -> bytes:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest()


def _globals_used(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant)


class _DependencyScan:
    """The versions of a definition and of those that it uses, by name, and the bindings behind them."""

    def __init__(self, qualified_name: str, definition: Any) -> None:
        self.versions: dict[str, Version] = {}
        self.bindings: list[Binding] = []
        scope: Any = vars(sys.modules["__main__"])
        for name in qualified_name.split("."):
            value = (scope if isinstance(scope, dict) else vars(scope)).get(name)
            if isinstance(scope, dict | type):
                self.bindings.append((scope, name, value))
            scope = value
            if not isinstance(scope, type):
                break
        self._pending = {qualified_name: definition}
        while self._pending:
            self._add(*self._pending.popitem())

    def _add(self, name: str, definition: Any) -> None:
        redefined = _first_definitions.get(name, definition) is not definition
        self.versions[name] = Version(b"", b"", redefined)
        functions = list(self._functions_in(definition, set()))
        for function in functions:
            self.bindings.append((function, None, function.__code__))
            for used in set(_globals_used(function.__code__)):
                value = function.__globals__.get(used)
                if self._is_named(used, value) or (value is None and not hasattr(builtins, used)):
                    self.bindings.append((function.__globals__, used, value))
                self._enqueue(used, value)
        code = sorted(ascii(_canonical(function.__code__)) for function in functions)
        defaults = [
            (_canonical(each.__defaults__), _canonical(tuple((each.__kwdefaults__ or {}).items())))
            for each in functions
        ]
        self.versions[name] = Version(_digest(code), _digest(defaults), redefined)

    def _is_named(self, name: str, value: Any) -> bool:
        """Whether it was defined under that name. A variable is state, and may differ between workers."""
        if _is_definition(value) and value.__qualname__ == name:
            return True
        # A decorator may have put a function of another name in its place.
        inner = self._functions_in(value, set()) if type(value) is FunctionType else ()
        return any(function.__qualname__ == name for function in inner)

    def _enqueue(self, name: str, value: Any) -> None:
        if name not in self.versions and self._is_named(name, value):
            self._pending[name] = value

    def _functions_in(self, value: Any, seen: set[int]) -> Iterator[FunctionType]:
        """The functions of `__main__` in `value`: itself, those that it wraps, and its methods."""
        if id(value) in seen:
            return
        seen.add(id(value))
        if type(value) is FunctionType and value.__globals__.get("__name__") in _MAIN:
            yield value
        for part in self._members_of(value) if issubclass(type(value), type) else _wrapped_by(value):
            yield from self._functions_in(part, seen)

    def _members_of(self, kind: type) -> Iterator[Any]:
        for base in kind.__bases__:
            self._enqueue(base.__qualname__, base)
        for name, member in list(vars(kind).items()):
            # `typing` copies a base's `__init__` at the first instance.
            if any(vars(base).get(name) is member for base in kind.__mro__[1:]):
                continue
            inner_class = _is_definition(member) and member.__qualname__ == f"{kind.__qualname__}.{name}"
            if inner_class or type(member) is FunctionType or _wrapped_by(member):
                self.bindings.append((kind, name, member))
                yield member


def _wrapped_by(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        parts = [vars(value).get("__wrapped__")]
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                parts += [cell.cell_contents] if type(cell.cell_contents) is FunctionType else []
        return parts
    if type(value) is property:
        return [value.fget, value.fset, value.fdel]
    if type(value) is functools.cached_property:
        return [value.func]
    return [value.__wrapped__] if type(value) in (staticmethod, classmethod) or _is_cached(value) else []


def _by_name(name: str) -> Any:
    """Looks a name up in `__main__` through pickle, so that a missing one raises pickle's own error."""
    return pickle.loads(b"\x80\x04c__main__\n" + name.encode() + b"\n.")


def _describe(definition: Any) -> tuple[Any, list[Binding], Any] | None:
    name = definition.__qualname__
    try:
        if "<" in name or _by_name(name) is not definition:
            return None
    except AttributeError:
        return None
    scan = _DependencyScan(name, definition)
    versions = {used: tuple(version) for used, version in scan.versions.items()}
    return (
        definition,
        scan.bindings,
        (_native.definition, (pickle.dumps((name, _interpreter_and_script(), versions)),)),
    )


def _find(description: bytes) -> tuple[Any, list[Binding]]:
    name, (bytecode, script), versions = pickle.loads(description)
    definition = _by_name(name)
    if not _is_definition(definition):
        # A binding that never holds, so that the result is not reused.
        return definition, [({}, name, ...)]
    scan = _DependencyScan(name, definition)
    own_bytecode, own_script = _interpreter_and_script()
    # Each of two programs may have its own function of that name, such as a stub and the real one.
    one_program = script == own_script or not (script and own_script)
    for used, own in scan.versions.items():
        other = Version(*versions.get(used, own))
        redefined = own.redefined or other.redefined
        differs = own.code != other.code or (redefined and own.defaults != other.defaults)
        if differs and (redefined or (one_program and bytecode == own_bytecode)):
            what = repr(used) if used == name else f"{used!r}, which {name!r} uses,"
            raise InvalidArgument(
                f"{what} is defined differently in the sender's __main__ and in the receiver's, so one of "
                "them has an old version. Define it again on every worker, or define it inside a function, "
                "so that its code travels with the call"
            )
    return definition, scan.bindings


def install() -> None:
    _native.install_main_module(_describe, _find)
