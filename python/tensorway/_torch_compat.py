"""Every private name of torch that the package uses. A new release of torch should need changes only here.

Importing this module imports torch and looks all the names up. Each part of the package then calls `require`,
so a name that only the mesh needs does not stop pipes or calls. Whatever a hot path uses is an alias or an
`attrgetter`, which adds no Python frame. `tests/python/test_torch_compat.py` keeps private names out of the
other modules.
"""

from __future__ import annotations

import functools
import gc
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from operator import attrgetter
from typing import Any, Literal, TypeVar

import torch

_T = TypeVar("_T")
Part = Literal["pipes", "rpc", "torch_backend", "mesh"]

# For each part that this torch cannot serve, the first lookup that failed.
_failures: dict[Part, Exception] = {}


def require(part: Part) -> None:
    """Raises `ImportError` if this torch lacks a name that `part` uses."""
    if (failure := _failures.get(part)) is not None:
        raise ImportError(
            f"tensorway ({part}) cannot use torch {torch.__version__}, which lacks a private name that it "
            f"needs: {failure}. Install a release that tensorway's docs/install.md lists"
        ) from failure


@contextmanager
def _needed_by(part: Part) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        _failures.setdefault(part, error)


def _look_up(owner: object, *paths: str) -> None:
    """Checks names that are not used until later."""
    attrgetter(*paths)(owner)


class Patch:
    """A function of torch that can be wrapped and restored. Making this object changes nothing."""

    def __init__(self, owner: object, name: str) -> None:
        _look_up(owner, name)
        self._owner, self._name = owner, name
        self._original: Any = None
        self._wrapper: Callable[..., Any] | None = None

    def apply(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        """Replaces the function with `wrap(function)`, unless the wrapper is in place already."""
        if self._wrapper is None:
            self._original = getattr(self._owner, self._name)
            self._wrapper = functools.update_wrapper(wrap(self._original), self._original)
            setattr(self._owner, self._name, self._wrapper)

    def restore(self) -> None:
        """Puts the original back, unless that would also remove a wrapper that someone else has added.

        Ours then stays under theirs, so it must be harmless once its job is done.
        """
        if getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._original)
        self._wrapper = None


def live_instances(kind: type[_T]) -> list[_T]:
    """Finds the objects that were made before a `Patch` could see them. It walks the whole heap."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


# Tensors in pipes, gets and puts.

with _needed_by("pipes"):
    _look_up(torch, "Tensor._cdata", "Tensor._version", "UntypedStorage._cdata")
    DisableTorchDispatch: Any = torch._C._DisableTorchDispatch

# The addresses of the `TensorImpl` and the `StorageImpl`.
tensor_id: Callable[[torch.Tensor], int] = attrgetter("_cdata")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
# Attributes that torch and `transformers` put on ordinary tensors, and that say nothing about the values.
MARKER_ATTRIBUTES = frozenset({"_is_param", "_is_buffer", "_is_hf_initialized"})


# Calls: pickling, operators, profiles and optimizers.

schema_of: Callable[[Any], Any] = attrgetter("_schema")
packet_name: Callable[[Any], str] = attrgetter("_qualified_op_name")
untyped_storage_of: Callable[[Any], torch.UntypedStorage] = attrgetter("_untyped_storage")
# `torch.distributed.rpc` knows an `async_execution` function by this attribute.
ASYNC_FUNCTION_MARK = "_wrapped_async_rpc_function"
# Each gives an optimizer's dict of hooks.
state_dict_pre_hooks = attrgetter("_optimizer_state_dict_pre_hooks")
state_dict_post_hooks = attrgetter("_optimizer_state_dict_post_hooks")
load_state_dict_pre_hooks = attrgetter("_optimizer_load_state_dict_pre_hooks")
load_state_dict_post_hooks = attrgetter("_optimizer_load_state_dict_post_hooks")


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """Makes a `TypedStorage` without its deprecation warning."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


with _needed_by("rpc"):
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.autograd.profiler import profile
    from torch.distributed import distributed_c10d
    from torch.utils._pytree import tree_any as tree_any
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only

    _C: Any = torch._C
    _c10d: Any = distributed_c10d
    _look_up(torch.ops.aten.add, "_qualified_op_name", "Tensor._schema")
    _empty_storage = torch.UntypedStorage(0, device="cpu")  # type: ignore[no-untyped-call]
    _look_up(typed_storage(_empty_storage, torch.uint8), "_untyped_storage")

    DisableTorchFunctionSubclass: Any = _C.DisableTorchFunctionSubclass
    get_object_state: Callable[[Any], Any] = torch._utils._get_obj_state
    set_object_state: Callable[[Any, Any], object] = torch._utils._set_obj_state
    make_subclass: Callable[[type[torch.Tensor], torch.Tensor, bool], torch.Tensor] = (
        torch.Tensor._make_subclass
    )

    # Where the generated bindings of operators are, such as `torch.add` and `torch.linalg.norm`.
    BINDING_MODULES = _C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special
    dispatcher_has_kernel: Callable[[str], bool] = _C._dispatch_has_kernel
    dispatcher_operator_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
    find_script_function: Callable[[str], Any] = torch.jit._state._python_cu.find_function

    foreach_norm = torch._foreach_norm
    foreach_mul_ = torch._foreach_mul_
    default_store: Callable[[], torch.distributed.Store] = _c10d._get_default_store

    is_profiler_on_this_thread: Callable[[], bool] = _C._autograd._profiler_enabled
    PROFILE_START = Patch(profile, "_start_trace")
    PROFILE_STOP = Patch(profile, "__exit__")
    PROFILE_PARSE = Patch(profile, "_parse_kineto_results")
    PROFILE_EXPORT = Patch(profile, "export_chrome_trace")


# The backend for `torch.distributed.rpc`.

with _needed_by("torch_backend"):
    from torch._C._distributed_rpc import (
        _get_current_rpc_agent,
        _is_current_rpc_agent_set,
        _TensorPipeRpcBackendOptionsBase,
    )
    from torch.distributed.rpc import api, backend_registry, internal

    TensorPipeOptionsBase = _TensorPipeRpcBackendOptionsBase
    start_as_current_agent: Callable[[Any], None] = api._init_rpc_states

    _api: Any = api
    _look_up(api, "_default_pickler")
    _look_up(internal, "_pickler", "_unpickler")
    current_rpc_pickler: Callable[[], Any] = functools.partial(getattr, api, "_default_pickler")
    find_builtin: Callable[[object], str | None] = torch.jit._builtins._find_builtin
    to_worker_info: Callable[[object], object] = api._to_worker_info
    # Takes the worker, the pickle, its tensors, the time-out and whether the function is `async_execution`.
    send_python_call: Callable[[object, bytes, list[Any], float, bool], Any] = _api._invoke_rpc_python_udf

    SERIALIZE = Patch(internal._InternalRPCPickler, "serialize")
    DESERIALIZE = Patch(internal._InternalRPCPickler, "deserialize")
    INVOKE_RPC = Patch(api, "_invoke_rpc")
    WAIT_ALL_WORKERS = Patch(api, "_wait_all_workers")
    DELETE_RREFS = Patch(api, "_delete_all_user_and_unforked_owner_rrefs")
    RUN_FUNCTION = Patch(internal, "_run_function")
    DDP_MAKE_REDUCER = Patch(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper")


def is_current_agent(agent: object) -> bool:
    return _is_current_rpc_agent_set() and _get_current_rpc_agent() is agent


def uses_standard_pickle() -> bool:
    """A program may give torch's RPC other pickler classes, such as dill's."""
    return internal._pickler is pickle.Pickler and internal._unpickler is pickle.Unpickler


def add_rpc_backend(name: str, construct_options: Callable[..., Any], init: Callable[..., Any]) -> None:
    """Extends the enum in place. `register_backend` makes a new one, which voids every imported member."""
    backends: Any = backend_registry.BackendType
    member = object.__new__(backends)
    member._name_, member._value_ = name, backend_registry.BackendValue(construct_options, init)
    setattr(backends, name, member)
    backends._member_names_.append(name)
    backends._member_map_[name] = backends._value2member_map_[member._value_] = member
    # The package's own name for the enum is stale if another backend has been registered.
    vars(torch.distributed.rpc)["BackendType"] = backends


# The mesh: Python dispatch, autograd and process groups.

with _needed_by("mesh"):
    from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
    from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
    from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
    from torch._subclasses.fake_tensor import UnsupportedOperatorException as UnsupportedOperatorException
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import keystr as keystr
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_flatten_with_path as tree_flatten_with_path
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_unflatten as tree_unflatten
    from torch.utils.data import dataloader

    _backends: Any = torch._C._distributed_c10d
    _eval_frame: Any = torch._C._dynamo.eval_frame
    _look_up(torch._C, "_set_conj", "_set_neg", "_SetExcludeDispatchKeyGuard", "_current_autograd_node")
    _look_up(torch.autograd.graph.Node, "_sequence_nr")
    _look_up(_eval_frame, "_FrameExecStrategy", "_FrameAction.SKIP", "set_code_exec_strategy")
    _look_up(_backends, "ProcessGroupGloo._Options._timeout", "ProcessGroupGloo._Options._devices")
    _look_up(_backends.Backend, "_allgather_base", "_reduce_scatter_base")
    _look_up(_backends.ProcessGroup, "_register_backend", "_set_default_backend", "_set_group_name")
    _look_up(torch.distributed.distributed_c10d, "_World", "_world", "_group_count")
    _look_up(torch.distributed.distributed_c10d, "_register_process_group")

    item_operator = torch.ops.aten._local_scalar_dense.default
    FAKE_TENSOR_LOGGER = FakeTensorMode.__module__
    disable_dispatch_modes = _disable_current_modes
    disabled_torch_function: Any = torch._C._disabled_torch_function_impl
    # Truthy while `torch.compile` traces this thread.
    dynamo_callback: Callable[[], object] = _eval_frame.get_eval_frame_callback
    # The id of the backward pass that this thread runs, or -1.
    current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
    next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]

    # Methods that a mesh's controller wraps, each as its class and name.
    DATA_LOADER_NEXT = dataloader._BaseDataLoaderIter, "__next__"
    OPTIMIZER_CAST_STATE = torch.optim.Optimizer, "_process_value_according_to_param_policy"
    _look_up(*OPTIMIZER_CAST_STATE)

    class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
        """A dispatch mode whose first use does not import dynamo."""

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False


def copy_lazy_bits(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies the flags of a lazy conjugate and a lazy negation."""
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())


def never_compile(function: Callable[..., Any]) -> None:
    """Makes `torch.compile` skip the function's own frame."""
    skip = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT)
    _eval_frame.set_code_exec_strategy(function.__code__, skip)


@contextmanager
def python_dispatch_enabled() -> Iterator[None]:
    keys = torch.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.PythonTLSSnapshot, False),
    ):
        yield


def running_sequence_number() -> int | None:
    """The sequence number of the autograd node that this thread runs, if it runs one."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def new_nccl_backend(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    options = _backends.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _backends.ProcessGroupNCCL(store, rank, size, options)


def new_gloo_backend(store: Any, rank: int, size: int, timeout: timedelta, address: str | None) -> Any:
    """It listens only on `address`."""
    options = _backends.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [_backends.ProcessGroupGloo.create_device(hostname=address)]
    return _backends.ProcessGroupGloo(store, rank, size, options)


def start_all_gather(backend: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
    return backend._allgather_base(target, source)


def start_reduce_scatter(backend: Any, target: torch.Tensor, source: torch.Tensor, options: Any) -> Any:
    return backend._reduce_scatter_base(target, source, options)


def register_process_group(
    name: str, store: Any, rank: int, global_ranks: list[int], backends: dict[str, tuple[str, Any]]
) -> Any:
    """Does what `new_group` does, for backends that are connected already: each device's name and backend."""
    group, world = _c10d.ProcessGroup(store, rank, len(global_ranks)), _c10d._world
    for device, (kind, backend) in backends.items():
        group._register_backend(torch.device(device), _c10d.Backend.backend_type_map[kind], backend)
        group._set_default_backend(_c10d.Backend.backend_type_map[kind])
    config = ",".join(f"{device}:{kind}" for device, (kind, _) in backends.items())
    group._set_group_name(name)
    _c10d._register_process_group(name, group)
    world.pg_map[group] = _c10d.Backend("gloo" if len(backends) == 1 else config), store
    world.pg_names[group], world.pg_backend_config[group] = name, config
    world.pg_group_ranks[group] = {global_rank: index for index, global_rank in enumerate(global_ranks)}
    world.pg_to_tag[group] = f"ptd:{name}"
    for tag in "", f"ptd:{name}":
        world.tags_to_pg.setdefault(tag, []).append(group)
    return group


def destroy_process_group(group: Any) -> None:
    _c10d.destroy_process_group(group)
    _c10d._world.tags_to_pg.pop(f"ptd:{group.group_name}", None)


def process_group_names() -> dict[Any, str]:
    return dict(_c10d._world.pg_names)


def redirect_default_group(current: Callable[[], Any]) -> None:
    """While `current()` is not None, torch uses its `default` group and its `next_name` for new groups."""

    class World(_c10d._World):  # type: ignore[misc]
        @property
        def default_pg(self) -> Any:
            return owner.default if (owner := current()) else self._default_pg

        @default_pg.setter
        def default_pg(self, group: Any) -> None:
            if owner := current():
                owner.default = group
            else:
                self._default_pg = group

        @property
        def group_count(self) -> Any:
            return owner.next_name if (owner := current()) else _c10d._group_count

        @group_count.setter
        def group_count(self, count: int) -> None:
            if owner := current():
                owner.next_name = count
            else:
                _c10d._group_count = count

    _c10d._world.__class__ = World
