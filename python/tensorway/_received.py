"""Memory that a receive has allocated, for any framework to take."""

from __future__ import annotations

import importlib
from typing import Any

from . import _core
from ._layouts import DLPACK_TYPES, Layout, numpy_type, width_of
from ._streams import device_name
from ._view import View

# DLPack's device types, and its special stream numbers.
_CPU, _CUDA = 1, 2
_LEGACY_STREAM, _NO_STREAM = 1, -1


class Array:
    """An array in memory that a receive has allocated.

    Any framework's `from_dlpack` takes it without a copy, and so does `numpy.asarray` on the CPU.
    `jax.numpy.asarray` takes it too.

    Attributes:
        dtype (str): The name of its type, such as "float32".
        shape (tuple[int, ...]): Its shape.
        device (str): Where it is, such as "cpu" or "cuda:0".
    """

    def __init__(self, context: _core.Context, buffer: _core.Buffer, layout: Layout) -> None:
        self._context, self._buffer = context, buffer
        self.dtype, self.shape = layout
        self.device = device_name(buffer.gpu)

    def __repr__(self) -> str:
        return f"<Array {Layout(self.dtype, self.shape)} on {self.device}>"

    @property
    def _view(self) -> View:
        return View(self._buffer, Layout(self.dtype, self.shape), None)

    @property
    def data(self) -> memoryview:
        """The array's bytes. Only an array on the CPU has them."""
        return memoryview(self._buffer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        if self._buffer.gpu is not None:
            raise TypeError(f'it is on {self.device}; use from_dlpack, or have it sent with device="cpu"')
        array: Any = numpy.ndarray(self.shape, numpy_type(self.dtype), self.data)
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ValueError(f"it is {self.dtype}, and cannot become {dtype} without a copy")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __jax_array__(self) -> Any:
        jnp = importlib.import_module("jax.numpy")
        return jnp.asarray(self.__array__()) if self._buffer.gpu is None else jnp.from_dlpack(self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self._buffer.gpu is None else (_CUDA, self._buffer.gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("it can be exported only as it is, without a copy")
        # It is complete, so no stream has to wait. But its memory must outlast that stream's work.
        if self._buffer.gpu is not None and stream != _NO_STREAM:
            _core.record_use(self._context, self._buffer, stream or _LEGACY_STREAM)
        export = (
            self._buffer.versioned_capsule if max_version and max_version[0] >= 1 else self._buffer.capsule
        )
        if self.dtype not in DLPACK_TYPES:
            return export(*DLPACK_TYPES["uint8"], (*self.shape, width_of(self.dtype)))
        return export(*DLPACK_TYPES[self.dtype], self.shape)
