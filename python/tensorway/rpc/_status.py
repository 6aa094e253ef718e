"""A view of what each worker is doing."""

from __future__ import annotations

import json
from typing import Any

from .. import InvalidArgument
from . import _native
from ._session import current

_LONGEST_TIMEOUT = 86_400


class Status(dict[str, Any]):
    """The dictionary that `tensorway status --json` prints. `print` shows it as `tensorway status` does."""

    def __str__(self) -> str:
        return _native.format_status(json.dumps(self)).rstrip()


def status(timeout: float = 2.0) -> Status:
    """Asks every worker what it is doing. That needs neither a handler thread nor the GIL there.

    Args:
        timeout: Seconds to wait. A worker that has not answered by then is listed as silent.
    """
    if not 0 < timeout <= _LONGEST_TIMEOUT:
        raise InvalidArgument(f"timeout must be over 0 and at most {_LONGEST_TIMEOUT} seconds, not {timeout}")
    return Status(json.loads(current().worker.status(timeout)))
