"""Moves arrays between processes: pipes, gets and puts, and the errors of the whole package.

This module needs no torch. Remote calls are in `tensorway.rpc`, and weight sync in `tensorway.weights`.
"""

from ._context import Context
from ._core import __version__ as __version__
from ._errors import (
    Cancelled,
    Closed,
    Error,
    InvalidArgument,
    InvalidMessage,
    NotReady,
    Overloaded,
    PeerLost,
    RemoteError,
    TimedOut,
)
from ._futures import Future
from ._layouts import Layout
from ._one_sided import Exposure, Handle, Notice, Piece, Transfer
from ._pipes import Incoming, Listener, Message, Pipe
from ._received import Array

__all__ = [
    "Array",
    "Cancelled",
    "Closed",
    "Context",
    "Error",
    "Exposure",
    "Future",
    "Handle",
    "Incoming",
    "InvalidArgument",
    "InvalidMessage",
    "Layout",
    "Listener",
    "Message",
    "NotReady",
    "Notice",
    "Overloaded",
    "PeerLost",
    "Piece",
    "Pipe",
    "RemoteError",
    "TimedOut",
    "Transfer",
]

# So that tracebacks and pickles have the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
