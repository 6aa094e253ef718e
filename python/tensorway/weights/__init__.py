"""Copies a trainer's weights to the processes that serve the model, from any sharding to any other.

The trainer makes a `Publisher`, and each copy of the model a `Subscriber`. Neither needs torch.
"""

from ._publisher import Publisher
from ._shards import Shard
from ._subscriber import Subscriber

__all__ = ["Publisher", "Shard", "Subscriber"]

# So that tracebacks and pickles have the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
