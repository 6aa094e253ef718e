"""The plain values of the public interface."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

from .. import InvalidArgument
from .._settings import Setting
from ._devices import DeviceLike, to_devices, to_map


class BackendType(Enum):
    """The type of `init_rpc`'s `backend` argument. Both names mean tensorway."""

    TENSORWAY = TENSORPIPE = "tensorway"


@dataclass(frozen=True)
class WorkerInfo:
    """Identifies a worker.

    Attributes:
        name: The name that it gave to `init_rpc`.
        id: Its rank.
    """

    name: str
    id: int

    def __post_init__(self) -> None:
        check_name(self.name)


@dataclass(frozen=True)
class MemberEvent:
    """Reports that another worker has come or gone. The `on_member_change` callback gets these.

    Attributes:
        worker: The other worker.
        change: It has "joined", has "left" by shutting down, or is "lost". A lost worker may later have
            "returned" with its memory intact, or been "restarted" under the same name.
        incarnation: Tells a restarted worker from its predecessor: each `init_rpc` draws a new number.
        epoch: Counts the times that this worker has made contact with that name, from 1.
        reason: Why it was lost, or the exception that made it leave.
    """

    worker: WorkerInfo
    change: Literal["joined", "left", "lost", "returned", "restarted"]
    incarnation: int
    epoch: int
    reason: str


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a worker's name is a str, not {type(name).__name__}")
    if not 0 < len(name) < 128:
        raise InvalidArgument(
            f"Worker name must be non-empty and shorter than 128 characters: got {len(name)}"
        )
    if not re.fullmatch(r"[A-Za-z0-9_:-]+", name):
        raise InvalidArgument(f"Worker name must match [A-Za-z0-9_:-]+: got {name!r}")


class Options:
    """What the options of both front ends have in common."""

    if not TYPE_CHECKING:
        # Torch's options keep some of the attributes themselves, so each subclass makes room for them.
        __slots__ = ()

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = 60.0,
        init_method: str = "env://",
        init_timeout: float = 1800.0,
        device_maps: Mapping[str, Mapping[Any, Any]] | None = None,
        devices: Sequence[DeviceLike] | None = None,
        on_member_change: Callable[[MemberEvent], object] | None = None,
        config_file: str | os.PathLike[str] | None = None,
        _transports: object = None,
        _channels: object = None,
        **settings: Setting,
    ) -> None:
        self.num_worker_threads = num_worker_threads
        self.rpc_timeout = rpc_timeout
        self.init_method = init_method
        self.init_timeout = init_timeout
        self.device_maps = {to: to_map(to, part) for to, part in (device_maps or {}).items()}
        self.devices = to_devices(devices or [])
        self.on_member_change = on_member_change
        self.config_file = config_file
        self.settings = settings

    def set_device_map(self, to: str, device_map: Mapping[Any, Any]) -> None:
        """Says on which of a callee's devices the tensors of calls arrive. Results come back the same way.

        Args:
            to: The callee's name.
            device_map: Maps this worker's devices one-to-one to the callee's, and adds to any earlier map.
                Each device is an index, a string or a `torch.device`, and may be the CPU.
        """
        self.device_maps[to] = to_map(to, self.device_maps.get(to, {}), device_map)

    def set_devices(self, devices: Sequence[DeviceLike]) -> None:
        """Sets the devices on which tensors may arrive, and on which functions and callbacks get streams.

        By default they are all devices of this worker that appear in any worker's device map.
        """
        self.devices = to_devices(devices)


class BackendOptions(Options):
    """Options for `init_rpc`. Each is also an attribute, which you may change until then.

    Args:
        num_worker_threads: How many functions this worker runs at once. One that is waiting for a call of its
            own does not count.
        rpc_timeout: The default time-out of a call in seconds, or 0 for no limit.
        init_method: Where the workers meet: `env://`, `tcp://HOST:PORT` or `file:///PATH`. With
            `worker+tcp://HOST:PORT`, this worker joins the open group of the worker that listens there.
        init_timeout: Seconds that `init_rpc` waits for the other workers.
        device_maps: For each callee's name, a map as for `set_device_map`.
        devices: As for `set_devices`.
        on_member_change: Called with each `MemberEvent`, in order, on one of tensorway's threads.
        config_file: A TOML file to read in place of the one that `TENSORWAY_CONFIG` names.
        **settings: Any configuration key, such as `transports=["tcp"]`. These win over the environment and
            the file, and are kept in the dict `settings`. TensorPipe's `_transports` and `_channels` are
            accepted and ignored.
    """

    __slots__ = (
        "config_file",
        "device_maps",
        "devices",
        "init_method",
        "init_timeout",
        "num_worker_threads",
        "on_member_change",
        "rpc_timeout",
        "settings",
    )


def check_options(options: Options) -> None:
    if not isinstance(options.num_worker_threads, int) or options.num_worker_threads < 1:
        raise InvalidArgument(f"num_worker_threads must be 1 or more: got {options.num_worker_threads!r}")
    if not isinstance(options.rpc_timeout, int | float) or not options.rpc_timeout >= 0:
        raise InvalidArgument(f"rpc_timeout must be seconds, or 0 for no limit: got {options.rpc_timeout!r}")
    if options.on_member_change is not None and not callable(options.on_member_change):
        raise TypeError(f"on_member_change must be callable, not {type(options.on_member_change).__name__}")
    if not isinstance(options.init_timeout, int | float) or not 0 < options.init_timeout < 1e9:
        raise InvalidArgument(
            f"init_timeout must be a positive number of seconds: got {options.init_timeout!r}"
        )
