"""The caller's side of an optimizer whose parameters and state are on other workers."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import InvalidArgument, _torch_compat, autograd, rpc
from . import _shard
from ._groups import PER_PARAMETER, Group, Options, apply, changes, comparable, on_cpu, options_of
from ._owners import Sequencer, on_owners, owner_of


@dataclass
class _Part:
    """An owner's optimizer, and for each group the indices that its parameters have in a state dict."""

    shard: rpc.RRef[Optimizer]
    indices: list[list[int]] = field(default_factory=list)


class DistributedOptimizer(Optimizer):
    """Runs `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of the parameters.

    `param_groups` holds the references and the options. A changed option takes effect with the next step, so
    torch's learning-rate schedulers work. `state` is empty: use `state_dict`. Any thread may call the
    methods, and they run one at a time.

    Args:
        optimizer_class: An optimizer whose `step` needs no closure, such as `torch.optim.AdamW`.
        params_rref: References to the parameters, `(name, reference)` pairs, or parameter groups of either.
            Wrap a parameter of this worker in `rpc.RRef`.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Optimizer],
        params_rref: Iterable[rpc.RRef[Tensor]] | Iterable[tuple[str, rpc.RRef[Tensor]]] | Iterable[Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        given = _as_list(params_rref)
        flat = not any(isinstance(item, dict) for item in given)
        groups = [_normalized_group(group) for group in ([{"params": given}] if flat else given)]
        owners = _owners(groups)
        if not owners:
            raise InvalidArgument("the optimizer got an empty parameter list")
        recipe = _shard.Recipe(optimizer_class, args, kwargs)
        reports = on_owners(
            _shard.create, {owner: (recipe, _groups_for_owner(groups, owner), flat) for owner in owners}
        )

        self._recipe = recipe
        self._parts: dict[rpc.WorkerInfo, _Part] = {}
        # For each group, the options that every owner is known to have.
        self._delivered: list[Options] = []
        # Used once there are copies, which `_lock` does not cover.
        self._sequencer, self._has_copies = rpc.actor(owners[0], Sequencer), False
        # The base's constructor would insist on tensors.
        self.__setstate__(
            {"defaults": reports[owners[0]].defaults, "state": defaultdict(dict), "param_groups": []}
        )
        self._append_groups(groups, reports)

    def __getstate__(self) -> dict[str, Any]:
        """A copy that is sent to another worker drives the same optimizers on the owners."""
        with self._lock:
            self._has_copies = True
        own = "_recipe", "_parts", "_delivered", "_sequencer", "_has_copies"
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._lock = threading.RLock()

    def step(self, context_id: int) -> None:  # type: ignore[override]
        """Updates the parameters that have a gradient in this context, and waits for all their owners.

        If one owner raises, the others may have taken the step.
        """
        # Checks the id here: an owner cannot tell a wrong context from one in which it had no part.
        autograd.get_gradients(context_id)
        with self._lock:
            sent = self._changes()
            for delivered, options in zip(self._delivered, sent, strict=True):
                for key in options:
                    delivered.pop(key, None)  # After an error, the owners may have either value.
            answers = self._on_parts(_shard.step, context_id, sent)
            for index, group in enumerate(self.param_groups):
                received = answers[self._options_owner(index)][index]
                apply(group, received)
                self._delivered[index] |= comparable(sent[index] | received)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing, since each context starts without gradients."""

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters of any workers. If one worker refuses them, no worker keeps them."""
        group = _normalized_group(param_group)
        with self._lock:
            groups = [*self.param_groups, group]
            shards = dict.fromkeys(_owners([group])) | {owner: p.shard for owner, p in self._parts.items()}
            try:
                arguments = {
                    owner: (s, self._recipe, _groups_for_owner(groups, owner)) for owner, s in shards.items()
                }
                self._append_groups([group], self._on_owners(_shard.extend, arguments))
            except Exception:
                with suppress(Exception):
                    self._on_parts(_shard.truncate, len(self.param_groups))
                raise

    def state_dict(self) -> dict[str, Any]:
        """Returns what a local optimizer would, as a copy on the CPU that is taken between two steps."""
        for before in _torch_compat.state_dict_pre_hooks(self).values():
            before(self)
        with self._lock:
            whole = self._merge(self._on_parts(_shard.save))
        for after in _torch_compat.state_dict_post_hooks(self).values():
            whole = after(self, whole) or whole
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state of a local or distributed optimizer whose parameters were in the same order."""
        whole = dict(state_dict)
        for before in _torch_compat.load_state_dict_pre_hooks(self).values():
            whole = before(self, whole) or whole
        with self._lock:
            theirs, ours = _sizes(whole["param_groups"]), _sizes(self.param_groups)
            if theirs != ours:
                raise InvalidArgument(
                    f"the state dict has groups of {theirs} parameters, but this optimizer's have {ours}"
                )
            arguments = {
                owner: (part.shard, _owner_state_dict(whole, part)) for owner, part in self._parts.items()
            }
            answers = self._on_owners(_shard.load, arguments)
            for index, (group, saved) in enumerate(
                zip(self.param_groups, whole["param_groups"], strict=True)
            ):
                options = answers[self._options_owner(index)][index]
                for key in options_of(group):
                    del group[key]
                group |= options
                if "param_names" in saved:
                    group["param_names"] = list(saved["param_names"])
                self._delivered[index] = comparable(options)
        for after in _torch_compat.load_state_dict_post_hooks(self).values():
            after(self)

    def _on_owners(
        self, function: Callable[..., Any], arguments: dict[rpc.WorkerInfo, Any]
    ) -> dict[rpc.WorkerInfo, Any]:
        run = self._sequencer.rpc_sync().on_owners if self._has_copies else on_owners
        return run(function, arguments)

    def _on_parts(self, function: Callable[..., Any], *args: Any) -> dict[rpc.WorkerInfo, Any]:
        return self._on_owners(function, {owner: (part.shard, *args) for owner, part in self._parts.items()})

    def _changes(self) -> list[Options]:
        return [changes(group, old) for group, old in zip(self.param_groups, self._delivered, strict=True)]

    def _options_owner(self, index: int) -> rpc.WorkerInfo:
        """The owner whose options stand for a group: one that has parameters in it, if any does."""
        return max(self._parts, key=lambda owner: bool(self._parts[owner].indices[index]))

    def _append_groups(self, groups: list[Group], reports: dict[rpc.WorkerInfo, _shard.Report]) -> None:
        """Appends to `param_groups` what the owners made of `groups`."""
        counts = {owner.name: len(report.groups) for owner, report in reports.items()}
        if len(set(counts.values())) > 1:
            raise InvalidArgument(
                f"the optimizer made a different number of groups on each worker: {counts}. "
                "Give it the groups, or make it keep those that are empty"
            )
        given = [parameter for group in groups for parameter in group["params"]]
        owned: dict[rpc.WorkerInfo, list[int]] = defaultdict(list)
        for position, parameter in enumerate(given):
            owned[parameter.owner()].append(position)
        for owner, report in reports.items():
            self._parts.setdefault(owner, _Part(report.shard, [[] for _ in self.param_groups]))

        for pieces in zip(*(report.groups for report in reports.values()), strict=True):
            by_owner = dict(zip(reports, pieces, strict=True))
            positions = {
                owner: [owned[owner][i] for i in piece["params"]] for owner, piece in by_owner.items()
            }
            order = sorted(position for some in positions.values() for position in some)
            indices = {position: n for n, position in enumerate(order, sum(_sizes(self.param_groups)))}
            names: dict[int, str] = {}
            for owner, piece in by_owner.items():
                self._parts[owner].indices.append([indices[position] for position in positions[owner]])
                names.update(zip(positions[owner], piece.get("param_names", ()), strict=False))

            group = by_owner[self._options_owner(len(self.param_groups))]
            group["params"] = [given[position] for position in order]
            if names:
                group["param_names"] = [names[position] for position in order]
            self.param_groups.append(group)
            self._delivered.append(comparable(options_of(group)))

    def _merge(self, saved: dict[rpc.WorkerInfo, dict[str, Any]]) -> dict[str, Any]:
        """What belongs to no parameter is taken from the first owner that has it."""
        whole: dict[str, Any] = {}
        by_index: dict[int, Any] = {}
        others: dict[Any, Any] = {}
        for owner, piece in saved.items():
            whole = piece | whole
            indices = [number for group in self._parts[owner].indices for number in group]
            index_of = dict(zip(_keys(piece), indices, strict=True))
            for key, state in piece["state"].items():
                if key in index_of:
                    by_index[index_of[key]] = state
                else:
                    others.setdefault(key, state)

        groups: list[Group] = []
        for index, (group, pending) in enumerate(zip(self.param_groups, self._changes(), strict=True)):
            first = sum(_sizes(groups))
            groups.append(options_of(saved[self._options_owner(index)]["param_groups"][index]) | pending)
            if "param_names" in group:
                groups[-1]["param_names"] = list(group["param_names"])
            groups[-1]["params"] = list(range(first, first + len(group["params"])))
        return whole | {"state": dict(sorted(by_index.items())) | others, "param_groups": groups}


def _as_list(parameters: Any) -> list[Any]:
    if isinstance(parameters, rpc.RRef | Tensor | dict | set | frozenset):
        raise TypeError(
            f"parameters must come in a list or in another fixed order, not as a {type(parameters).__name__}"
        )
    return list(parameters)


def _normalized_group(group: object) -> Group:
    """A copy of the user's group, with the references and their names in lists of their own."""
    if not isinstance(group, dict):
        raise TypeError(f"a parameter group must be a dict, not a {type(group).__name__}")
    given = group["params"]
    items = [given] if isinstance(given, rpc.RRef | Tensor) else _as_list(given)
    pairs = [item for item in items if isinstance(item, tuple)]
    if not pairs:
        return group | {"params": items}
    if len(pairs) < len(items):
        raise InvalidArgument("either all parameters have names or none")
    return group | {"params": [ref for _, ref in pairs], "param_names": [name for name, _ in pairs]}


def _owners(groups: list[Group]) -> list[rpc.WorkerInfo]:
    return list(dict.fromkeys(owner_of(parameter) for group in groups for parameter in group["params"]))


def _groups_for_owner(groups: list[Group], owner: rpc.WorkerInfo) -> list[Group]:
    """All the groups, with only this worker's parameters."""
    shares = []
    for group in groups:
        kept = [index for index, parameter in enumerate(group["params"]) if parameter.owner() == owner]
        lists = {key: [group[key][index] for index in kept] for key in PER_PARAMETER if key in group}
        shares.append(group | lists)
    return shares


def _sizes(groups: list[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _keys(saved: dict[str, Any]) -> list[Any]:
    """The key of each parameter's state in a state dict."""
    return [key for group in saved["param_groups"] for key in group["params"]]


def _owner_state_dict(whole: dict[str, Any], part: _Part) -> dict[str, Any]:
    """An owner's piece of a state dict. It includes all that belongs to no parameter."""
    keys = _keys(whole)
    known = set(keys)
    state = {key: value for key, value in whole["state"].items() if key not in known}
    groups: list[Group] = []
    for group, indices in zip(whole["param_groups"], part.indices, strict=True):
        own = dict(enumerate((keys[number] for number in indices), sum(_sizes(groups))))
        state |= {number: whole["state"][key] for number, key in own.items() if key in whole["state"]}
        groups.append(options_of(group) | {"params": list(own)})
    piece: dict[str, Any] = on_cpu(whole | {"state": state, "param_groups": groups})
    return piece
