"""What the backend changes inside torch, from the start of a group on it to the shutdown."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .. import _torch_compat
from ..rpc._native import call_from_torch
from . import _fast_paths

# How long a shutdown waits for the others to drop their references to this worker's values. Torch would wait
# 100 s, although references that were lost with a timed-out call are never dropped.
_RREF_RELEASE_TIMEOUT = timedelta(seconds=5)
# Seconds for torch's barrier, once ours has shown that every worker has come.
_TORCH_BARRIER_TIMEOUT = 60.0

# The group's `WorkerInfo`s by name and by rank. Empty for an open group, where those pass to other workers.
_fixed_workers: dict[str | int, object] = {}


def _wait_all_workers(original: Callable[[float], None], agent: Any, timeout: float = 0) -> None:
    """Torch's barrier waits for ever for a dead worker, so ours comes first. An open group has neither."""
    if not _torch_compat.is_current_agent(agent):
        original(timeout)
    elif agent.is_static_group:
        agent.join(shutdown=False, timeout=timeout)
        original(timeout or _TORCH_BARRIER_TIMEOUT)


def _delete_rrefs(original: Callable[..., None], agent: Any, *args: Any) -> None:
    """An open group skips this: its calls are still under way, and may need the references."""
    if not _torch_compat.is_current_agent(agent):
        original(*args)
    elif agent.is_static_group:
        original(*args or [_RREF_RELEASE_TIMEOUT])


def _keep_group_beyond_reducer(model: Any) -> None:
    """A reducer that has the last reference to its process group joins Gloo's threads under the GIL.

    That hangs if one of them still needs the GIL, a race that TensorPipe's busy threads happen to hide. The
    group's own Python object releases the GIL first, so it is made to outlive the reducer.
    """
    weakref.finalize(model.reducer, lambda _group: None, model.process_group)


def _wrap_make_reducer(original: Callable[..., None]) -> Callable[..., None]:
    def make_reducer(model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        _keep_group_beyond_reducer(model)

    return make_reducer


def apply(agent: Any) -> None:
    """Call it before `agent` becomes torch's current one."""
    if agent.is_static_group:
        _fixed_workers.update(
            (key, info) for info in agent.get_worker_infos() for key in (info.name, info.id)
        )
    _torch_compat.INVOKE_RPC.apply(partial(_fast_paths.wrap_invoke_rpc, workers=_fixed_workers))
    _torch_compat.SERIALIZE.apply(_fast_paths.wrap_serialize)
    _torch_compat.DESERIALIZE.apply(_fast_paths.wrap_deserialize)
    _torch_compat.WAIT_ALL_WORKERS.apply(lambda original: partial(_wait_all_workers, original, agent))
    _torch_compat.DELETE_RREFS.apply(lambda original: partial(_delete_rrefs, original, agent))
    _torch_compat.RUN_FUNCTION.apply(lambda original: partial(call_from_torch, original))
    _torch_compat.DDP_MAKE_REDUCER.apply(_wrap_make_reducer)
    if torch.distributed.is_initialized():
        for model in _torch_compat.live_instances(DistributedDataParallel):
            if {"reducer", "process_group"} <= vars(model).keys():
                _keep_group_beyond_reducer(model)


def restore() -> None:
    """Undoes `apply`, except for `RUN_FUNCTION`, whose wrapper does nothing on another backend's threads.

    Torch's C++ code caches that function at its first use after a shutdown, which may be a late `wait()`. The
    next group would then run without the wrapper.
    """
    _fixed_workers.clear()
    _torch_compat.INVOKE_RPC.restore()
    _torch_compat.SERIALIZE.restore()
    _torch_compat.DESERIALIZE.restore()
    _torch_compat.WAIT_ALL_WORKERS.restore()
    _torch_compat.DELETE_RREFS.restore()
    _torch_compat.DDP_MAKE_REDUCER.restore()
