"""Parameter groups, whose options exist both at the caller and on each owner.

Only changes travel, in either direction: a scheduler changes options at the caller, and some optimizers keep
counters among them, which the caller's older values must not overwrite.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from .._torch_compat import tree_map

Group = dict[str, Any]
Options = dict[str, Any]

PER_PARAMETER = ("params", "param_names")


def options_of(group: Group) -> Options:
    return {key: value for key, value in group.items() if key not in PER_PARAMETER}


def on_cpu(value: Any) -> Any:
    """A copy that later steps leave alone, and that needs no device map."""

    def copy_leaf(leaf: Any) -> Any:
        return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return tree_map(copy_leaf, value)


def comparable(value: Any) -> Any:
    """What `value` is now, in a form for `==`. Schedulers change a tensor in place."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def changes(group: Group, before: Options) -> Options:
    """The options that differ from `before`, which came from `comparable`."""
    return {
        key: on_cpu(value)
        for key, value in options_of(group).items()
        if key not in before or comparable(value) != before[key]
    }


def apply(group: Group, changed: Options) -> None:
    """A tensor stays on the device that it was on."""
    for key, value in changed.items():
        old = group.get(key)
        group[key] = value.to(old.device) if isinstance(value, Tensor) and isinstance(old, Tensor) else value
