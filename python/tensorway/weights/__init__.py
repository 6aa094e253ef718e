"""Keeps many copies of a model current, from any sharding to any other. It needs no torch.

See docs/weights.md.
"""

from ._publisher import Publisher
from ._shards import Shard
from ._subscriber import Subscriber

__all__ = ["Publisher", "Shard", "Subscriber"]

# So that tracebacks and pickles have the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
