"""How the processes of a mesh make their agents."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

import torch

from ...rpc import _native, _session

# The controller's name, id and URL. Workers need no URL: they use the pipe that the controller has opened.
CONTROLLER = "controller", 2**32 - 1, ""


@dataclass(frozen=True)
class AgentSettings:
    """What the agents of one context have in common."""

    config: dict[str, str]
    # An agent listens on the local address through which it reaches this host.
    peer_host: str = "127.0.0.1"

    def agent(
        self, name: str, threads: int = 16, gpu: torch.device | None = None, url: str | None = None
    ) -> _native.Worker:
        config = _native.Config(None, self.config)
        if url is None:
            url = "" if config.interface else _native.url_towards(config, self.peer_host)
        agent = _native.Worker(name, config, url, threads, [] if gpu is None else [gpu], {}, 0)
        _session.running.add(agent)
        return agent

    @staticmethod
    def environment() -> dict[str, str]:
        """The environment for a child process that must be able to import what this one can."""
        return os.environ | {"PYTHONPATH": os.pathsep.join(entry or os.getcwd() for entry in sys.path)}
