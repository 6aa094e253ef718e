"""What pipes and exposures know of the `Context` that made them, whose own module imports theirs."""

from typing import Protocol

from . import _core


class ContextOwner(Protocol):
    """Holding it keeps the native context open."""

    _native: _core.Context
