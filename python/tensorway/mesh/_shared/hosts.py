"""A machine that has been lent to a controller, and how the controller reaches it."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlparse

from ... import InvalidArgument, PeerLost, TimedOut
from .launch import Order, Workers
from .settings import Settings

CONTROLLER_HOST_ID = 0
_RETRY_SECONDS = 0.2


class Machine:
    """The workers that one host has started."""

    def __init__(self, towards: str) -> None:
        self._towards = towards
        self._workers: list[Workers] = []

    def start(self, settings: Settings, order: Order) -> None:
        self._workers.append(Workers(replace(settings, towards=self._towards), order))

    def wait_started(self) -> list[tuple[str, int | None]]:
        return self._workers[-1].wait_started()

    def stop(self) -> None:
        while self._workers:
            self._workers.pop().stop()


_this_machine: Machine | None = None


def call_launcher(method: Callable[..., Any], *args: object) -> Any:
    return method(_this_machine, *args)


def check_url(url: str) -> str:
    """Gives its host."""
    if (host := urlparse(url).hostname) is None:
        raise InvalidArgument(f"the controller's address must be like tcp://HOST:PORT: got {url!r}")
    return host


def serve_controller(url: str, order: int, patience: float) -> bool:
    """Lends this machine until the controller has gone. Gives whether that shut down in order."""
    global _this_machine
    towards = check_url(url)
    _this_machine = Machine(towards)
    gone, changes = threading.Event(), []

    def on_change(name: str, number: int, change: str, *more: object) -> None:
        if number == CONTROLLER_HOST_ID and change in ("left", "lost"):
            changes.append(change)
            gone.set()

    agent = Settings({}, towards).agent(f"host:{order:08}:{secrets.token_hex(4)}")
    agent.on_member_change(on_change)
    agent.start_open(1 + secrets.randbelow(2**32 - 1))
    deadline = time.monotonic() + patience
    try:
        while True:
            try:
                agent.introduce([url], patience)
                break
            except PeerLost as error:
                if time.monotonic() > deadline:
                    raise TimedOut(
                        f"no controller has answered at {url} within {patience:g} s: {error}"
                    ) from None
                time.sleep(_RETRY_SECONDS)
        gone.wait()
    finally:
        _this_machine.stop()
    return changes[0] == "left"
