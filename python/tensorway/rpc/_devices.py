"""The devices and device maps of a worker: parsing them, and checking them against the group's."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from .. import InvalidArgument
from . import _native

DeviceLike = int | str | torch.device
DeviceMap = dict[torch.device, torch.device]


def to_device(given: DeviceLike) -> torch.device:
    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise InvalidArgument(f"{given!r} names no device: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None:
        raise InvalidArgument(f'the device {given!r} needs an index, as in "{device.type}:0"')
    return device


def to_devices(given: Iterable[DeviceLike]) -> list[torch.device]:
    if isinstance(given, DeviceLike):
        raise TypeError(f"devices must be a list, such as [{given!r}]")
    devices = [to_device(device) for device in given]
    if any(device.type == "cpu" for device in devices):
        raise InvalidArgument("devices lists CUDA devices: leave the CPU out, since every worker has it")
    return devices


def to_map(to: str, *parts: Mapping[Any, Any]) -> DeviceMap:
    """The union of `parts`, which must be one-to-one."""
    if not isinstance(to, str) or not all(isinstance(part, Mapping) for part in parts):
        raise TypeError("a device map is a dict, and belongs to a worker's name, as in {'worker1': {0: 1}}")
    forward: DeviceMap = {}
    backward: DeviceMap = {}
    for source, target in ((to_device(a), to_device(b)) for part in parts for a, b in part.items()):
        if forward.setdefault(source, target) != target:
            clash = f"{source} to both {forward[source]} and {target}"
        elif backward.setdefault(target, source) != source:
            clash = f"both {backward[target]} and {source} to {target}"
        else:
            continue
        raise InvalidArgument(f'the device map for worker "{to}" must be 1-to-1, but it maps {clash}')
    return forward


@dataclass(frozen=True)
class DeviceSettings:
    """What one worker's options say about devices, spelled for the store."""

    name: str
    devices: list[str]
    maps: dict[str, dict[str, str]]

    @staticmethod
    def of(name: str, devices: Iterable[DeviceLike], maps: Mapping[str, Mapping[Any, Any]]) -> DeviceSettings:
        """Checks all that needs no other worker."""
        device_settings = DeviceSettings(
            name,
            [str(device) for device in to_devices(devices)],
            {to: {str(a): str(b) for a, b in to_map(to, part).items()} for to, part in maps.items()},
        )
        device_settings.own_devices([])
        return device_settings

    def own_devices(self, group: list[DeviceSettings]) -> list[torch.device]:
        """Those that it lists, or else all that its own maps and the others' name on it."""
        reasons = dict.fromkeys(self.devices, "is in its devices")
        for to, part in self.maps.items():
            if group and all(other.name != to for other in group):
                raise InvalidArgument(f'worker "{self.name}" has a device map for "{to}", but no such worker')
            reasons |= dict.fromkeys(part, f'is in its device map for "{to}"')
        for other in group:
            targets = other.maps.get(self.name, {}).values()
            reasons |= dict.fromkeys(targets, f'is a target in the device map of "{other.name}"')
        reasons.pop("cpu", None)

        for device, reason in reasons.items():
            if self.devices and device not in self.devices:
                problem = f"its devices are only {', '.join(self.devices)}; add it, or leave them empty"
            elif (problem := _why_missing(device)) == "":
                continue
            raise InvalidArgument(f'worker "{self.name}" cannot use {device}, which {reason}: {problem}')
        return [torch.device(device) for device in reasons]

    def own_maps(self) -> dict[str, list[tuple[torch.device, torch.device]]]:
        return {to: list(to_map(to, part).items()) for to, part in self.maps.items()}


def _why_missing(name: str) -> str:
    """Why this process lacks the device, if it does. Makes no context on it."""
    kind, _, index = name.partition(":")
    module = getattr(torch, kind, None)
    count = module.device_count() if module is not None and hasattr(module, "device_count") else 0
    return "" if int(index) < count else f"torch sees {count} {kind} devices there"


def _tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors that `value` holds, at any depth. Unlike pickling, it cannot fail or run user code."""
    tensors, seen, pending = [], set(), [value]
    while pending:
        item = pending.pop()
        # These lead to everything else in the process.
        if id(item) in seen or issubclass(type(item), type | ModuleType | FunctionType | FrameType):
            continue
        seen.add(id(item))
        if issubclass(type(item), torch.Tensor):
            tensors.append(item)
        pending += gc.get_referents(item)
    return tensors  # type: ignore[return-value]


def install() -> None:
    _native.install_devices(_tensors_in)
