"""Importing this adds `BackendType.TENSORWAY` to `torch.distributed.rpc`.

`python -m tensorway.torch_backend script.py` runs a script on it unchanged.
"""

from . import _hooks
from ._options import BackendOptions

__all__ = ["BackendOptions"]

_hooks.install()
