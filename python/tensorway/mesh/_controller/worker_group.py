"""The controller's connections to its workers."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ... import PeerLost
from ...rpc import _native, _session
from .._shared.packing import call_worker_function
from .._shared.settings import CONTROLLER, AgentSettings


def _warn(text: bytes) -> None:
    logging.getLogger("tensorway.mesh").warning("%s", text.decode(errors="backslashreplace"))


class WorkerGroup:
    """All the workers that one `Context` has started, and the native controller that sends them commands."""

    def __init__(self, settings: AgentSettings) -> None:
        self.settings = settings
        self.torch_settings = _native.current_torch_settings()
        # By rank: each worker's name, rank and URL, and the index of its GPU.
        self.members: list[tuple[str, int, str]] = []
        self.gpus: list[int | None] = []
        # The meshes made so far, by their names and ranks.
        self.meshes: dict[object, Any] = {}
        # Whether a future has handed a failure to the program.
        self.failure_seen = False
        # The ranks that are ready for commands, on hosts that have not been returned.
        self.in_service: set[int] = set()
        self._lost: set[int] = set()

        # The controller rarely waits for an answer, and polling for each would take a worker's core.
        self._agent = AgentSettings({"spin_us": "0"} | settings.config).agent(CONTROLLER[0])
        self._agent.on_member_change(self._on_member_change)
        self.controller = _native.Controller(self._agent, _warn)
        self._agent.start_as(CONTROLLER)

    def living(self) -> list[int]:
        return sorted(self.in_service - self._lost)

    def call(self, ranks: Iterable[int], name: str, *args: object, timeout: float = 0) -> None:
        """Runs "module.function" of the `_worker` package on those ranks, and waits for all."""
        for call in [self._start_call(rank, name, *args, timeout=timeout) for rank in ranks]:
            call.wait()

    def add(self, hosts: Sequence[Sequence[tuple[str, int | None]]]) -> range:
        """Gives the next ranks to the workers with these URLs and GPUs, which are listed by host."""
        started = [worker for host in hosts for worker in host]
        ranks = range(len(self.members), len(self.members) + len(started))
        new = [(f"rank{rank}", rank, url) for rank, (url, _) in zip(ranks, started, strict=True)]
        self.members += new
        self.gpus += [gpu for _, gpu in started]
        self._agent.extend(new)
        for host in hosts:
            self.controller.add_host(len(host))
        return ranks

    def introduce(self, ranks: range) -> None:
        """Tells newly added ranks and the earlier ones each other's addresses."""
        self.call(ranks, "state.add_peers", self.members, self.gpus)
        with suppress(PeerLost):
            self.call(self.living(), "state.add_peers", self.members[ranks.start :], self.gpus[ranks.start :])
        self.in_service.update(ranks)

    def send_torch_settings(self) -> None:
        self.torch_settings = _native.current_torch_settings()
        for rank in self.living():
            with suppress(PeerLost):
                self.call([rank], "state.apply_torch_settings", self.torch_settings)

    def disconnect(self) -> None:
        _session.stop(self._agent)

    def _start_call(self, rank: int, name: str, *args: object, timeout: float = 0) -> Any:
        return self._agent.call_async(rank, call_worker_function, (name, *args), None, timeout)

    def _on_member_change(
        self, name: str, rank: int, change: str, incarnation: int, epoch: int, reason: bytes
    ) -> None:
        if change in ("left", "lost") and rank not in self._lost:
            self._lost.add(rank)
            # It may have no call of its own to this rank, if a relay serves that.
            self.controller.on_rank_lost(rank, reason or f'peer lost: worker "{name}" has shut down'.encode())
            for other in self.living():
                self._start_call(other, "main.on_rank_lost", rank)
