"""All that the controller changes in torch. Programs that use no mesh see no difference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._torch_compat import DATA_LOADER_NEXT, OPTIMIZER_CAST_STATE
from ...rpc import _native
from .._shared.generators import replace_cpu_generator
from . import objects, operators
from .active import following_tensors, state, stream_of
from .grid import mesh_of
from .uploads import upload


def _loading_locally(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A sampler draws one order for all ranks, and a data set makes the tensors that `scatter` takes."""

    @functools.wraps(method)
    def load(self: object) -> Any:
        if state.target.mesh is None:
            return method(self)
        with following_tensors():
            return method(self)

    return load


def _uploading_state(cast: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """An optimizer moves loaded state to its parameter's device, which does not say that it is on a mesh."""

    @functools.wraps(cast)
    def cast_on_mesh(param: Any, value: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not _native.is_on_mesh(param):
            return cast(param, value, *args, **kwargs)
        if not _native.is_on_mesh(value):
            value = upload(value, mesh_of(param), stream_of(param))
        with following_tensors():
            return cast(param, value, *args, **kwargs)

    return cast_on_mesh


@functools.cache
def install() -> None:
    operators.install_fast_path()
    replace_cpu_generator(objects.on_random_state_change)
    for owner, name in (DataLoader, "__iter__"), DATA_LOADER_NEXT:
        setattr(owner, name, _loading_locally(getattr(owner, name)))
    setattr(*OPTIMIZER_CAST_STATE, staticmethod(_uploading_state(getattr(*OPTIMIZER_CAST_STATE))))
