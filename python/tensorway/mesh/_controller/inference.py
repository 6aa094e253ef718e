"""Shape inference: runs a call on fake tensors to find its results, views and writes."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from ..._torch_compat import (
    FAKE_TENSOR_LOGGER,
    DataDependentOutputException,
    DispatchMode,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
    copy_lazy_bits,
    disable_dispatch_modes,
    schema_of,
    storage_id,
    tree_flatten,
    tree_leaves,
    tree_unflatten,
)
from ...rpc._native import Plan
from .._shared.results import dict_keys_in

_NEW_STORAGE = -1
_ON_WORKERS = "run this code in a remote function, in the preprocess of a fetch or with spawn"

# The fake mode has state, which the threads would share.
_fake_mode_lock = threading.RLock()


@cache
def plan_writing(count: int) -> Plan:
    """The plan of a command that has no results and writes its first `count` inputs."""
    return Plan([], {}, list(range(count)), {}, lambda leaves: None, False)


NO_EFFECTS = plan_writing(0)


class Inferred(NamedTuple):
    plan: Plan
    mutated: list[int]
    # The keys of each dict in the result. Workers return a flat list, so they must use the same order.
    keys: list[list[object]]


@cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_fallback_kernels=False)


@contextmanager
def _without_data() -> Iterator[None]:
    # Torch would log each error that the program is about to get.
    log = logging.getLogger(FAKE_TENSOR_LOGGER)
    was_disabled, log.disabled = log.disabled, True
    try:
        with torch.inference_mode(False), torch.no_grad(), _fake_mode():
            yield
    except DynamicOutputShapeException as error:
        raise TypeError(
            f"the shape of the result of {error.func} depends on the data, so it may differ between ranks. "
            f"Keep the shape, as torch.where does in place of a boolean index, or {_ON_WORKERS}"
        ) from None
    except (DataDependentOutputException, UnsupportedOperatorException) as error:
        raise TypeError(
            f"torch cannot tell the results of {error.func} without data; {_ON_WORKERS}"
        ) from None
    finally:
        log.disabled = was_disabled


def named_arguments(func: Any, args: Sequence[object], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """An operator's arguments, by the names of its parameters."""
    return {each.name: value for each, value in zip(schema_of(func).arguments, args, strict=False)} | (
        kwargs or {}
    )


class _WriteRecorder(DispatchMode):  # type: ignore[no-untyped-call]
    """Records the storages that operators write. Version counters would miss some writes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        named = named_arguments(func, args, kwargs)
        writes = {
            each.name for each in schema_of(func).arguments if each.alias_info and each.alias_info.is_write
        }
        # The schemas of batch norm do not declare that it writes its running statistics.
        if "batch_norm" in schema_of(func).name and named.get("training"):
            writes |= {"running_mean", "running_var"}
        written = filter(torch.is_tensor, tree_leaves([named.get(name) for name in writes]))
        self.storages.update(storage_id(tensor.untyped_storage()) for tensor in written)
        return func(*args, **kwargs or {})


def layout_of(tensor: torch.Tensor) -> tuple[object, ...]:
    bits = tensor.is_conj(), tensor.is_neg()
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device, bits


def _fake(tensor: torch.Tensor) -> torch.Tensor:
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    # More than any view needs, since a plan also serves tensors with larger storages.
    memory = torch.empty(max(elements, 2**40), dtype=tensor.dtype, device=tensor.device)
    fake = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    copy_lazy_bits(tensor, fake)
    return fake


def infer(
    inputs: Sequence[torch.Tensor], run: Callable[[list[torch.Tensor]], object], draws: bool = False
) -> Inferred:
    """Calls `run` with a fake tensor for each input. `draws` says that an operator needs a random seed."""
    with _fake_mode_lock, disable_dispatch_modes():
        return _infer(inputs, run, draws)


def _infer(
    inputs: Sequence[torch.Tensor], run: Callable[[list[torch.Tensor]], object], draws: bool
) -> Inferred:
    with _without_data():
        fakes = [_fake(tensor) for tensor in inputs]
        storages = [fake.untyped_storage() for fake in fakes]
        with _WriteRecorder() as written:
            result = run(fakes)
    leaves, structure = tree_flatten(result)

    bases = {storage_id(fake.untyped_storage()): index for index, fake in enumerate(fakes)}
    mutated = {index for index, storage in enumerate(storages) if storage_id(storage) in written.storages}
    # An input that is returned but not written becomes a new view, so that a failure has an output to poison.
    identities = {id(fakes[index]): index for index in mutated}
    outputs: list[tuple[torch.Tensor | None, int]] = []
    returned, constants = {}, {}
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            constants[index] = leaf
        elif id(leaf) in identities:
            returned[index] = identities[id(leaf)]
        elif leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            raise TypeError(f"a mesh has only dense tensors; {_ON_WORKERS}")
        else:
            base = bases.setdefault(storage_id(leaf.untyped_storage()), len(fakes) + index)
            outputs.append((leaf, _NEW_STORAGE if base == len(fakes) + index else base))
            continue
        outputs.append((None, _NEW_STORAGE))

    def rebuild(made: list[Any]) -> Any:
        return tree_unflatten([constants.get(index, leaf) for index, leaf in enumerate(made)], structure)

    reshaped = {
        index: fake for index, fake in enumerate(fakes) if layout_of(fake) != layout_of(inputs[index])
    }
    plain = isinstance(result, torch.Tensor)
    plan = Plan(outputs, returned, sorted(mutated), reshaped, None if plain else rebuild, draws)
    return Inferred(plan, sorted(mutated), list(dict_keys_in(result)))
