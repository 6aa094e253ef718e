"""The types and shapes of arrays, under names that are the same in every framework."""

from __future__ import annotations

import ast
import functools
import importlib
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from . import _core
from ._errors import InvalidMessage

# By DLPack's type codes.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_EIGHT_BITS = {6: "bool"} | {
    code: f"float8_{name}"
    for code, name in enumerate(
        ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"], 7
    )
}
DLPACK_NAMES = {
    (code, bits): f"{family}{bits}" for code, family in _FAMILIES.items() for bits in (8, 16, 32, 64, 128)
} | {(code, 8): name for code, name in _EIGHT_BITS.items()}
DLPACK_TYPES = {name: key for key, name in DLPACK_NAMES.items()}

_FORMATS = (
    dict.fromkeys("bhilqn", 0)
    | dict.fromkeys("BHILQNc", 1)
    | dict.fromkeys("efd", 2)
    | {"Zf": 5, "Zd": 5, "?": 6}
)
_TIME = re.compile(r"(datetime|timedelta)64(\[\w{1,12}\])?")
_OPAQUE = re.compile(r"opaque([0-9]{1,18}):(.*)", re.DOTALL)


class Layout(NamedTuple):
    """An array's type and shape. The type has the same name in every framework, such as "float32"."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@functools.lru_cache(maxsize=256)
def width_of(dtype: str) -> int:
    if dtype in DLPACK_TYPES:
        return DLPACK_TYPES[dtype][1] // 8
    if _TIME.fullmatch(dtype):
        return 8
    if (opaque := _OPAQUE.fullmatch(dtype)) is None:
        raise InvalidMessage("an array has an unknown type")
    return int(opaque[1])


def checked_layout(dtype: str, shape: Sequence[int], size: int) -> Layout:
    """Validates a layout that a peer has sent, for an array of `size` bytes."""
    for length in shape:
        if type(length) is not int or not 0 <= length < 2**63:
            raise InvalidMessage("an array has an impossible shape")
    if math.prod(shape) * width_of(dtype) != size:
        raise InvalidMessage("an array's description does not fit its bytes")
    return Layout(dtype, tuple(shape))


@functools.lru_cache(maxsize=256)
def name_of_format(format: str, width: int) -> str:
    """Our name for a format of the buffer protocol, whose elements have `width` bytes."""
    if "O" in re.sub(r":[^:]*:", "", format):
        raise BufferError("it holds Python objects")
    return DLPACK_NAMES.get((_FORMATS.get(format.lstrip("@=<"), -1), 8 * width)) or f"opaque{width}:{format}"


@functools.lru_cache(maxsize=256)
def name_of_numpy_type(dtype: Any) -> str:
    numpy = sys.modules["numpy"]
    if dtype.hasobject:
        raise BufferError("it holds Python objects")
    if dtype.kind in "Mm" and dtype.isnative:
        return str(dtype.name)
    if dtype.type.__module__ == "ml_dtypes":
        if not dtype.isnative:
            raise BufferError("its bytes are swapped; convert it with astype")
        name: str = dtype.name
        return name if name in DLPACK_TYPES else f"opaque{dtype.itemsize}:ml_dtypes:{name}"
    # The buffer protocol's format lets other exporters match. But it has no dates, and loses some padding.
    with suppress(ValueError, RuntimeError):
        view = memoryview(numpy.empty(2, dtype))
        if numpy.asarray(view).dtype == dtype:
            return name_of_format(view.format, view.itemsize)
    if dtype.names is None and dtype.kind not in "MmV":
        raise BufferError(f"its type, {dtype}, is unknown; view it as bytes")
    description = dtype.descr if dtype.names else dtype.str
    if numpy.lib.format.descr_to_dtype(description) != dtype:
        raise BufferError(f"its type, {dtype}, has fields that cannot be described; send them one by one")
    return f"opaque{dtype.itemsize}:numpy:{description!r}"


def _from_ml_dtypes(name: str) -> Any:
    try:
        return getattr(importlib.import_module("ml_dtypes"), name)
    except ImportError:
        raise TypeError(f"NumPy needs the package ml_dtypes for {name}; install that") from None


@functools.lru_cache(maxsize=256)
def numpy_type(name: str) -> Any:
    """The opposite of `name_of_numpy_type`, for a name that a peer has sent."""
    import numpy

    opaque = _OPAQUE.fullmatch(name)
    source, _, text = opaque[2].partition(":") if opaque else ("", "", "")
    try:
        if opaque is None:
            dtype = numpy.dtype(_from_ml_dtypes(name) if name.startswith(("bfloat", "float8_")) else name)
        elif source == "ml_dtypes":
            dtype = numpy.dtype(_from_ml_dtypes(text))
        elif source == "numpy":
            dtype = numpy.lib.format.descr_to_dtype(ast.literal_eval(text))
        else:
            dtype = numpy.asarray(memoryview(_core.EmptyArray(opaque[2], int(opaque[1])))).dtype
    except (AttributeError, RuntimeError, SyntaxError, ValueError) as error:
        raise TypeError(f"NumPy has no type for {name} ({error}); use the array's `data`") from None
    if dtype.hasobject or dtype.itemsize != width_of(name):
        raise TypeError(f"NumPy has no type for {name}; use the array's `data`")
    return dtype
