"""What tensorway raises."""

from concurrent.futures import CancelledError


class Error(RuntimeError):
    """Base of tensorway's own errors. An exception raised by a remote function keeps its own type."""


class TimedOut(Error):
    """The deadline passed. The call may have started."""


class NotReady(TimedOut, TimeoutError):
    """A wait timed out, but the operation is still running. You can wait for it again."""


class Cancelled(Error, CancelledError):
    """The operation was cancelled before it started, and will never run."""


class PeerLost(Error):
    """The peer died, left or cannot be reached. The call may have run."""


class Overloaded(Error):
    """A queue or memory is full, and nothing ran. Try again later."""


class InvalidMessage(Error):
    """A message is malformed or over a limit. Sending it again will not help."""


class Closed(Error):
    """The pipe, context or worker is closed, the exposure is revoked, or the object came through a fork."""


class InvalidArgument(Error, ValueError):
    """The call or the configuration is wrong."""


class RemoteError(Error):
    """The peer failed in a way that no exception of the called function describes."""
