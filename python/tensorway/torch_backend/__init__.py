"""Importing this adds `BackendType.TENSORWAY` to `torch.distributed.rpc`.

`python -m tensorway.torch_backend script.py` runs a script on it unchanged.
"""

from . import _hooks
from ._options import BackendOptions

from ..rpc import borrowed  # isort: skip (the backend checks torch first)

__all__ = ["BackendOptions", "borrowed"]

_hooks.install()
