"""Shorter ways through torch's Python for ordinary calls. They send the same bytes as torch would.

A worker that has slept runs with cold caches, and then torch's Python takes longer than the transport. Each
function here wraps one of torch's, and passes on to it whatever needs the steps that it leaves out.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.distributed.rpc.constants import UNSET_RPC_TIMEOUT
from torch.distributed.rpc.internal import PythonUDF, RPCExecMode

from .._torch_compat import (
    ASYNC_FUNCTION_MARK,
    current_rpc_pickler,
    find_builtin,
    is_profiler_on_this_thread,
    send_python_call,
    to_worker_info,
    uses_standard_pickle,
)
from ..rpc._native import expect_wait

# Pickle writes these itself, so they cannot lead to a tensor, an RRef or a registered reducer.
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SYNC = RPCExecMode.SYNC


def wrap_invoke_rpc(original: Callable[..., Any], workers: dict[str | int, object]) -> Callable[..., Any]:
    """Also lets the caller of `rpc_sync` poll for its answer, and be interrupted by Ctrl-C.

    Args:
        workers: The `WorkerInfo`s, by name and by rank, that need no look-up.
    """

    def invoke_rpc(
        to: Any,
        func: Any,
        rpc_type: RPCExecMode,
        args: Any = None,
        kwargs: Any = None,
        rpc_timeout: float = UNSET_RPC_TIMEOUT,
    ) -> Any:
        expect_wait(rpc_type is _SYNC)
        try:
            if (
                type(func) is not FunctionType
                or hasattr(func, ASYNC_FUNCTION_MARK)
                or find_builtin(func) is not None
                or is_profiler_on_this_thread()
            ):
                return original(to, func, rpc_type, args, kwargs, rpc_timeout)
            info = (type(to) in (str, int) and workers.get(to)) or to_worker_info(to)
            payload, tensors = current_rpc_pickler().serialize(PythonUDF(func, args or (), kwargs or {}))
            return send_python_call(info, payload, tensors, rpc_timeout, False)
        finally:
            expect_wait(False)

    return invoke_rpc


def _is_call_with_scalars(value: Any) -> bool:
    if type(value) is not PythonUDF:
        return False
    func, args, kwargs = value
    return (
        type(func) is FunctionType
        and type(args) in (tuple, list)
        and type(kwargs) is dict
        and _SCALARS.issuperset(map(type, (*args, *kwargs, *kwargs.values())))
    )


def wrap_serialize(original: Callable[..., Any]) -> Callable[..., Any]:
    """Spares a value that cannot hold a tensor the set-up of a pickler and of its tensor table."""

    def serialize(self: object, obj: Any) -> Any:
        if (type(obj) in _SCALARS or _is_call_with_scalars(obj)) and uses_standard_pickle():
            return pickle.dumps(obj), []
        return original(self, obj)

    return serialize


def wrap_deserialize(original: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a message that has no tensors."""

    def deserialize(self: object, binary_data: bytes, tensor_table: list[Any]) -> Any:
        if tensor_table or not uses_standard_pickle():
            return original(self, binary_data, tensor_table)
        try:
            return pickle.loads(binary_data)
        except AttributeError as error:
            # Torch returns this error, and raises it where it would have called the function. Programs
            # written for PyTorch look for "RPC pickler does not serialize".
            missing = AttributeError(
                f"{error}. The default RPC pickler does not serialize the code of a function or class, so "
                "both workers must define it"
            )
            missing.__cause__ = error
            return missing

    return deserialize
