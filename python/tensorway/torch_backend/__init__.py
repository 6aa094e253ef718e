"""Runs `torch.distributed.rpc` over tensorway.

Importing this module adds `BackendType.TENSORWAY` to `torch.distributed.rpc`, and changes nothing else in
torch. `python -m tensorway.torch_backend script.py` runs an unchanged script on that backend.
"""

# First, because it says what is wrong if torch is missing or is another version.
from ..rpc import borrowed  # isort: skip

from .. import _torch_compat

_torch_compat.require("torch_backend")

from . import _agent, _options
from ._options import BackendOptions

__all__ = ["BackendOptions", "borrowed"]

_torch_compat.add_rpc_backend("TENSORWAY", _options.construct, _agent.init_backend)
