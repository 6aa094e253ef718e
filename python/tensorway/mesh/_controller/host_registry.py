"""Where the host programs report to a controller."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from ... import TimedOut
from ...rpc import _session
from .._shared.hosts import CONTROLLER_HOST_ID, call_launcher, check_url
from .._shared.settings import AgentSettings


class HostRegistry:
    """Listens at the `Context`'s address, as the first member of an open RPC group that the hosts join."""

    def __init__(self, settings: AgentSettings, url: str) -> None:
        check_url(url)
        self._changed = threading.Condition()
        self._agent = settings.agent("controller", url=url)
        self._agent.on_member_change(self._on_change)
        self._agent.start_open(CONTROLLER_HOST_ID)
        self.url = self._agent.url()

    def _on_change(self, *event: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, count: int, taken: set[int | None], timeout: float) -> list[int]:
        """The ids of `count` hosts that are not `taken`, in the order of their launcher's ranks."""

        def free() -> list[int]:
            members = sorted(self._agent.members())
            return [
                number for _, number, _ in members if number != CONTROLLER_HOST_ID and number not in taken
            ]

        with self._changed:
            if not self._changed.wait_for(lambda: len(free()) >= count, timeout):
                raise TimedOut(
                    f"only {len(free())} of {count} hosts have come within {timeout:g} s. Start on each: "
                    f"python -m tensorway.mesh.host --controller {self.url}"
                )
            return free()[:count]

    def call(self, host: int, method: Callable[..., Any], *args: object) -> Any:
        """Runs a method of that host's `HostLauncher`."""
        return self._agent.call_sync(host, call_launcher, (method, *args), None, 0)

    def close(self) -> None:
        _session.stop(self._agent)
