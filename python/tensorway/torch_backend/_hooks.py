"""What the backend changes inside torch's RPC. Under other backends it behaves as before."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from . import _options  # isort: skip (it checks that torch is there, and the right one)

from torch.distributed import rpc
from torch.distributed.rpc import api, backend_registry, internal
from torch.distributed.rpc.internal import RPCExecMode
from torch.nn.parallel import DistributedDataParallel

from ..rpc._native import call_from_torch, expect_wait
from . import _agent

NAME = "TENSORWAY"

# For the others to drop their references to this worker's values. Torch would wait 100 s, although those that
# were lost with a timed-out call never go.
_PATIENCE_FOR_REFERENCES = timedelta(seconds=5)
_SECONDS_ONCE_ALL_HAVE_COME = 60.0


def _register() -> None:
    """Extends the enum in place. `register_backend` makes a new one, which voids every imported member."""
    backends: Any = backend_registry.BackendType
    member = object.__new__(backends)
    member._name_ = NAME
    member._value_ = backend_registry.BackendValue(_options.construct, _agent.init_backend)
    setattr(backends, NAME, member)
    backends._member_names_.append(NAME)
    backends._member_map_[NAME] = backends._value2member_map_[member._value_] = member
    # It is stale if another backend has been registered.
    vars(rpc)["BackendType"] = backends


def _invoke_rpc(
    original: Callable[..., Any], to: Any, func: Any, rpc_type: Any, *args: Any, **kwargs: Any
) -> Any:
    """Lets the caller of `rpc_sync` poll for its answer, and heed Ctrl-C."""
    expect_wait(rpc_type is RPCExecMode.SYNC)
    try:
        return original(to, func, rpc_type, *args, **kwargs)
    finally:
        expect_wait(False)


def _wait_all_workers(original: Callable[[float], None], timeout: float = 0) -> None:
    """Torch's barrier waits for ever for a dead worker, so ours comes first. An open group has neither."""
    agent = _agent.current()
    if agent is None:
        original(timeout)
    elif agent.is_static_group:
        agent.join(shutdown=False, timeout=timeout)
        original(timeout or _SECONDS_ONCE_ALL_HAVE_COME)


def _delete_all_user_and_unforked_owner_rrefs(original: Callable[..., None], *args: Any) -> None:
    """In an open group calls are still under way, and may need the references."""
    agent = _agent.current()
    if agent is None:
        original(*args)
    elif agent.is_static_group:
        original(*args or [_PATIENCE_FOR_REFERENCES])


def _keep_groups_beyond_reducers() -> None:
    """A reducer that has the last reference to its group ends Gloo's threads under the GIL.

    That hangs if one of them still needs the GIL, a race that TensorPipe's busy threads happen to hide. The
    group's own Python object lets go of the GIL first.
    """
    original = DistributedDataParallel._ddp_init_helper

    def make_reducer(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)  # type: ignore[no-untyped-call]
        weakref.finalize(self.reducer, lambda _group: None, self.process_group)

    DistributedDataParallel._ddp_init_helper = make_reducer  # type: ignore[method-assign]


def install() -> None:
    _register()
    _keep_groups_beyond_reducers()
    for hook in _invoke_rpc, _wait_all_workers, _delete_all_user_and_unforked_owner_rrefs:
        setattr(api, hook.__name__, functools.partial(hook, getattr(api, hook.__name__)))
    internal._run_function = functools.partial(call_from_torch, internal._run_function)
