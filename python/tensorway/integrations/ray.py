"""Tensor transports for Ray Direct Transport. Importing this module registers them.

With `tensor_transport="tensorway"`, receivers get the values that the tensors had when they were returned.
`"tensorway_borrowed"` saves the copy that this takes, and follows the rule of Ray's own transports: do not
write the tensors before `ray.experimental.wait_tensor_freed` has returned.
"""

from __future__ import annotations

import copy
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from .._context import Context
from .._errors import Error, InvalidArgument, TimedOut
from .._futures import Future
from .._one_sided import Exposure, Handle, Transfer
from ._spare_buffers import SpareBuffers

__all__ = ["BorrowingTransport", "Transport"]

_DEVICE_TYPES = ["cpu", "cuda"]
# From this size on, torch maps new memory for each tensor, and faulting that in takes longer than the copy.
_MIN_CACHED_BYTES = 1 << 20
_MAX_SPARE_BYTES, _SPARE_SECONDS = 1 << 30, 60


@dataclass
class _Metadata(TensorTransportMetadata):
    """What Ray hands from the source to each receiver: a handle, or else why there is none."""

    device_types: list[str] = field(default_factory=list)
    handle: Handle | None = None
    error: Exception | None = None


@dataclass
class _Fetch(FetchRequest):
    prepared: Future[Transfer] | None


def _bytes_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Views of contiguous tensors, so that every type of torch can travel."""
    return [tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8) for tensor in tensors]


def _check_plain(index: int, tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidArgument(f"tensor {index} is sparse, nested or quantized; return its dense parts")
    if tensor.device.type not in _DEVICE_TYPES:
        raise InvalidArgument(f"tensor {index} is on {tensor.device}, which is neither the CPU nor a GPU")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidArgument(f"the storage of tensor {index} has been freed, as FSDP does between uses")


class Transport(TensorTransportManager):
    """The source exposes a copy of each object, and receivers get from it. Ray makes one in each process."""

    def __init__(self) -> None:
        self._context = Context()
        # Exposures are served at the address of the first listener, which other nodes must be able to reach.
        address = ray.util.get_node_ip_address()
        url = f"tcp://[{address}]:0" if ":" in address else f"tcp://{address}:0"
        self._listener = self._context.listen("" if os.environ.get("TENSORWAY_INTERFACE") else url)
        self._exposures: dict[str, Exposure] = {}
        self._buffers = SpareBuffers(self._context._native, _MAX_SPARE_BYTES, _SPARE_SECONDS)

    def tensor_transport_backend(self) -> str:
        return "TENSORWAY"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        """Otherwise Ray would kill both actors when a transfer fails."""
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        """There is nothing to do: a get from a source that is dead or frozen fails by itself."""

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or size < _MIN_CACHED_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.frombuffer(self._buffers.take(size), dtype=dtype).view(shape).detach()

    def _to_expose(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> TensorTransportMetadata:
        try:
            for index, tensor in enumerate(rdt_object):
                _check_plain(index, tensor)
            # A task that Ray has retried comes here again, and receivers may have the first handle.
            if rdt_object and obj_id not in self._exposures:
                sources = [self._to_expose(tensor.detach()) for tensor in rdt_object]
                self._exposures[obj_id] = self._context.expose(_bytes_of(sources))
        except RuntimeError as error:
            # Ray would never free an object for which this method raises. So the receivers raise instead.
            kind = type(error) if isinstance(error, Error) else Error
            return _Metadata([], error=kind(f"the source cannot send the object: {error}"))
        return _Metadata(
            [(tensor.shape, tensor.dtype) for tensor in rdt_object],
            rdt_object[0].device.type if rdt_object else None,
            [tensor.device.type for tensor in rdt_object],
            self._exposures[obj_id].handle if rdt_object else None,
        )

    def garbage_collect(self, obj_id: str, tensor_transport_meta: _Metadata, tensors: list[Any]) -> None:
        if (exposure := self._exposures.pop(obj_id, None)) is not None:
            exposure.revoke().wait()

    def send_multiple_tensors(self, tensors: list[Any], *metadata: Any) -> None:
        raise NotImplementedError("the transport is one-sided: receivers read the source's memory")

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> _Fetch:
        """Only prepares the get. Posting it needs the time-out, after which no target may be written."""
        metadata = tensor_transport_metadata
        if metadata.error is not None:
            # Ray keeps the metadata, and a traceback in it would keep the caller's reference for ever.
            raise copy.copy(metadata.error)
        if metadata.handle is None:
            return _Fetch(obj_id, [], None)
        targets = target_buffers or [
            self._empty(shape, dtype, torch.device(device))
            for (shape, dtype), device in zip(metadata.tensor_meta, metadata.device_types, strict=True)
        ]
        return _Fetch(obj_id, targets, self._context.prepare_get(metadata.handle, _bytes_of(targets)))

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[torch.Tensor]:
        deadline = time.monotonic() + timeout

        def seconds_left() -> float | None:
            return None if timeout < 0 else max(0.0, deadline - time.monotonic())

        try:
            if fetch_request.prepared is not None:
                fetch_request.prepared.wait(seconds_left()).post(timeout=seconds_left()).wait()
        except TimedOut as error:
            raise TimeoutError(str(error)) from error
        return list(fetch_request.tensors)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        return self.wait_fetch_complete(
            self.fetch_multiple_tensors(
                obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
            )
        )


class BorrowingTransport(Transport):
    """Exposes the tensors themselves, unless they are not contiguous."""

    def tensor_transport_backend(self) -> str:
        return "TENSORWAY_BORROWED"

    def _to_expose(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.resolve_conj().resolve_neg().contiguous()


# At import, so that a process which only unpickles a reference to an object can fetch it too.
register_tensor_transport("TENSORWAY", _DEVICE_TYPES, Transport, torch.Tensor)
register_tensor_transport("TENSORWAY_BORROWED", _DEVICE_TYPES, BorrowingTransport, torch.Tensor)
