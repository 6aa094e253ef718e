"""A host's side of starting workers for a controller, which may be in this process or on another machine."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlparse

from ... import InvalidArgument, PeerLost, TimedOut
from .launch import LaunchRequest, WorkerProcesses
from .settings import AgentSettings

CONTROLLER_HOST_ID = 0
_RETRY_SECONDS = 0.2


class HostLauncher:
    """Starts and stops one host's workers. They listen on an address that `peer_host` can reach."""

    def __init__(self, peer_host: str) -> None:
        self._peer_host = peer_host
        self._workers: list[WorkerProcesses] = []

    def start(self, settings: AgentSettings, request: LaunchRequest) -> None:
        self._workers.append(WorkerProcesses(replace(settings, peer_host=self._peer_host), request))

    def wait_started(self) -> list[tuple[str, int | None]]:
        return self._workers[-1].wait_started()

    def stop(self) -> None:
        while self._workers:
            self._workers.pop().stop()


_launcher: HostLauncher | None = None


def call_launcher(method: Callable[..., Any], *args: object) -> Any:
    """Runs in the host program, called by the controller."""
    return method(_launcher, *args)


def check_url(url: str) -> str:
    """Returns the URL's host, or raises if it has none."""
    if (host := urlparse(url).hostname) is None:
        raise InvalidArgument(f"the controller's address must be like tcp://HOST:PORT: got {url!r}")
    return host


def serve_controller(url: str, rank: int, timeout: float) -> bool:
    """Starts workers for the controller until that ends. Returns whether it shut down cleanly."""
    global _launcher
    peer_host = check_url(url)
    _launcher = HostLauncher(peer_host)
    gone, changes = threading.Event(), []

    def on_change(name: str, number: int, change: str, *more: object) -> None:
        if number == CONTROLLER_HOST_ID and change in ("left", "lost"):
            changes.append(change)
            gone.set()

    agent = AgentSettings({}, peer_host).agent(f"host:{rank:08}:{secrets.token_hex(4)}")
    agent.on_member_change(on_change)
    agent.start_open(1 + secrets.randbelow(2**32 - 1))
    deadline = time.monotonic() + timeout
    try:
        while True:
            try:
                agent.introduce([url], timeout)
                break
            except PeerLost as error:
                if time.monotonic() > deadline:
                    raise TimedOut(
                        f"no controller has answered at {url} within {timeout:g} s: {error}"
                    ) from None
                time.sleep(_RETRY_SECONDS)
        gone.wait()
    finally:
        _launcher.stop()
    return changes[0] == "left"
