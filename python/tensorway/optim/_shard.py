"""An owner's part of a `DistributedOptimizer`: an ordinary optimizer over the parameters that it has.

It has every group, even one that is empty here, so that a group has the same index on all workers.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import InvalidArgument, autograd, rpc
from ..rpc import _native
from ._groups import Group, Options, apply, changes, comparable, on_cpu, options_of
from ._owners import wait_for_devices

# One for the process, since different optimizers may have parameters, or only their memory, in common.
_lock = threading.RLock()


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


@dataclass(frozen=True)
class Recipe:
    optimizer_class: Callable[..., Optimizer]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Report:
    """What an optimizer made of its arguments: a subclass may reorder or regroup the parameters.

    In `groups`, a parameter is its position among those that this worker was just given.
    """

    shard: rpc.RRef[Optimizer]
    defaults: Options
    groups: list[Group]


def create(recipe: Recipe, groups: list[Group], flat: bool) -> Report:
    """`flat` says that the user gave parameters and not groups, which is all that some subclasses take."""
    given, groups = _resolve(groups)
    with _lock:
        optimizer = recipe.optimizer_class(
            groups[0]["params"] if flat else groups, *recipe.args, **recipe.kwargs
        )
        wait_for_devices(_parameters(optimizer))
        try:
            inspect.signature(optimizer.step).bind()
        except TypeError:
            raise InvalidArgument(
                f"{type(optimizer).__name__} cannot be distributed: its step() needs an argument, such as a "
                "closure that evaluates the whole model again. Run it as a local optimizer"
            ) from None
        return Report(
            rpc.RRef(optimizer), on_cpu(optimizer.defaults), _describe(optimizer.param_groups, given)
        )


def extend(shard: rpc.RRef[Optimizer] | None, recipe: Recipe, groups: list[Group]) -> Report:
    """Adds the last of `groups`, and reports on it alone. The others are for a worker that is new."""
    if shard is None:
        report = create(recipe, groups, flat=False)
        return Report(report.shard, report.defaults, report.groups[len(groups) - 1 :])
    given, (group,) = _resolve(groups[-1:])
    with _exclusive(shard) as optimizer:
        optimizer.add_param_group(group)
        return Report(shard, {}, _describe(optimizer.param_groups[len(groups) - 1 :], given))


def truncate(shard: rpc.RRef[Optimizer], count: int) -> None:
    """Removes the groups from `count` on, after another worker has refused one."""
    with _exclusive(shard) as optimizer:
        for group in optimizer.param_groups[count:]:
            for parameter in group["params"]:
                optimizer.state.pop(parameter, None)
        del optimizer.param_groups[count:]


def step(shard: rpc.RRef[Optimizer], context_id: int, changed: list[Options]) -> list[Options]:
    """Takes the options that the caller has changed, and returns those that the step did."""
    gradients = autograd._gradients_here(context_id)
    with _exclusive(shard) as optimizer:
        for group, options in zip(optimizer.param_groups, changed, strict=True):
            apply(group, options)
        before = [comparable(options_of(group)) for group in optimizer.param_groups]
        own = {parameter: parameter.grad for parameter in _parameters(optimizer)}
        try:
            for parameter in own:
                parameter.grad = gradients.get(parameter)
            optimizer.step()
        finally:
            for parameter, gradient in own.items():
                parameter.grad = gradient
        return [changes(group, old) for group, old in zip(optimizer.param_groups, before, strict=True)]


def save(shard: rpc.RRef[Optimizer]) -> dict[str, Any]:
    with _exclusive(shard) as optimizer:
        saved: dict[str, Any] = on_cpu(optimizer.state_dict())
        return saved


def load(shard: rpc.RRef[Optimizer], saved: dict[str, Any]) -> list[Options]:
    """Returns the options, to which the optimizer adds those that an old checkpoint lacks."""
    with _exclusive(shard) as optimizer:
        optimizer.load_state_dict(saved)
        return [on_cpu(options_of(group)) for group in optimizer.param_groups]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def _exclusive(shard: rpc.RRef[Optimizer]) -> Iterator[Optimizer]:
    optimizer = shard.local_value()
    with _lock, _native.ParameterUpdate(_parameters(optimizer)):
        try:
            yield optimizer
        finally:
            wait_for_devices(_parameters(optimizer))


def _resolve(groups: list[Group]) -> tuple[list[Tensor], list[Group]]:
    """The values behind the references: all in a row, and in groups as an optimizer takes them."""
    given: list[Tensor] = []
    resolved = []
    for group in groups:
        values = [reference.local_value() for reference in group["params"]]
        for value in values:
            if not isinstance(value, Tensor):
                raise TypeError(f"a parameter must be an RRef to a tensor, not to a {type(value).__name__}")
        given += values
        named = "param_names" in group
        resolved.append(
            group | {"params": list(zip(group["param_names"], values, strict=True)) if named else values}
        )
    return given, resolved


def _describe(groups: list[Group], given: list[Tensor]) -> list[Group]:
    positions: dict[Tensor, list[int]] = defaultdict(list)
    for position, parameter in enumerate(given):
        positions[parameter].append(position)

    def position_of(parameter: Tensor) -> int:
        if not positions[parameter]:
            raise InvalidArgument(
                "cannot distribute an optimizer that puts other tensors in its groups than it was given"
            )
        return positions[parameter].pop(0)

    return [on_cpu(group | {"params": list(map(position_of, group["params"]))}) for group in groups]
