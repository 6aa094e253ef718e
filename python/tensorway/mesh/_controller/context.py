"""The controller's hosts and workers, from their start to their end."""

from __future__ import annotations

import atexit
import logging
import operator
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from ... import Closed, Error, InvalidArgument, PeerLost
from ..._settings import Setting, as_text
from ...rpc import _native
from .._shared.hosts import HostLauncher
from .._shared.launch import LaunchRequest
from .._shared.settings import AgentSettings
from . import torch_hooks
from .errors import RemoteException
from .host_registry import HostRegistry
from .tensor import DeviceMesh
from .worker_group import WorkerGroup

_HELPER_EXIT_SECONDS = 2.0

_log = logging.getLogger("tensorway.mesh")


class Host:
    """A machine on which a `Context` may start workers. It comes from `request_hosts`."""

    def __init__(self, context: Context, number: int | None) -> None:
        self._context = context
        # Its id in the `HostRegistry`; None for this machine.
        self._number = number
        self._launcher = HostLauncher("127.0.0.1")
        self._ranks: list[int] = []

    def __repr__(self) -> str:
        return f"<Host with ranks {self._ranks}>"

    def _call(self, method: Callable[..., Any], *args: object) -> Any:
        if self._context._registry is None or self._number is None:
            return method(self._launcher, *args)
        return self._context._registry.call(self._number, method, *args)


class Context:
    """Starts and controls the workers of a mesh. They end when it shuts down, or when this process ends.

    Args:
        listen: The address that `python -m tensorway.mesh.host` connects to from each machine, such as
            "tcp://node0:29600". Without it, all workers start on this machine.
        **settings: Any configuration key, for the controller and its workers.
    """

    def __init__(self, listen: str | None = None, **settings: Setting) -> None:
        torch_hooks.install()
        config = as_text(settings)
        self._registry = None if listen is None else HostRegistry(AgentSettings(config), listen)
        config["secret"] = _native.Config(None, config).secret or secrets.token_hex(32)
        # The controller limits the commands in flight itself. A full queue must never refuse a batch.
        config |= {"max_queued_messages": str(2**20), "max_queued_bytes": "1GiB"}
        self._workers = WorkerGroup(AgentSettings(config))
        self._hosts: list[Host] = []
        self._closed = False
        self._process = os.getpid()
        atexit.register(self.shutdown, 0)

    def __enter__(self) -> Context:
        return self

    def __exit__(self, error: object, *more: object) -> None:
        self.shutdown() if error is None else self.shutdown(0)

    @property
    def url(self) -> str | None:
        """The `listen` address, with the real port if that was 0."""
        return None if self._registry is None else self._registry.url

    def request_hosts(self, n: int, timeout: float = 1800) -> list[Host]:
        """Returns `n` more hosts. With `listen`, waits up to `timeout` seconds for them to connect."""
        self._require_open()
        if operator.index(n) < 1:
            raise InvalidArgument(f"the number of hosts must be positive: got {n}")
        taken = {host._number for host in self._hosts}
        numbers = [None] * n if self._registry is None else self._registry.wait_for(n, taken, timeout)
        hosts = [Host(self, number) for number in numbers]
        self._hosts += hosts
        return hosts

    def return_hosts(self, hosts: Iterable[Host]) -> None:
        """Ends the hosts' workers at once, so that commands which need them fail.

        The hosts can be requested again.
        """
        for host in self._check_owned(list(hosts)):
            self._hosts.remove(host)
            self._workers.in_service.difference_update(host._ranks)
            with suppress(PeerLost):
                host._call(HostLauncher.stop)

    def shutdown(self, timeout: float = 60) -> None:
        """Waits for up to `timeout` seconds for the commands that were issued, and ends the workers.

        If a command has failed and no future has raised a failure, the first failure is logged.
        """
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        atexit.unregister(self.shutdown)
        try:
            if timeout > 0 and not self._workers.controller.drain(timeout):
                _log.warning("the mesh is shut down with commands that have not ended within %g s", timeout)
            elif timeout > 0:
                with suppress(Error):
                    self._workers.call(
                        self._workers.living(), "pipes.close_all", _HELPER_EXIT_SECONDS, timeout=timeout
                    )
        finally:
            if (fault := self._workers.controller.close()) is not None and not self._workers.failure_seen:
                _log.warning("nothing has fetched this failure: %s", RemoteException(*fault))
            self._workers.disconnect()
            self.return_hosts(self._hosts)
            if self._registry is not None:
                self._registry.close()

    def _require_open(self) -> None:
        if self._closed:
            raise Closed("the mesh's context has been shut down")

    def _check_owned(self, hosts: Sequence[Host]) -> Sequence[Host]:
        if any(host not in self._hosts for host in hosts) or len(set(hosts)) < len(hosts):
            raise InvalidArgument("the hosts must differ, be this context's, and not have been returned")
        return hosts


def world_mesh(ctx: Context, hosts: Sequence[Host], gpu_per_host: int) -> DeviceMesh:
    """Starts `gpu_per_host` workers on each host, and returns a mesh with the dimensions "host" and "gpu".

    Each worker gets one GPU. On a host without GPUs, the workers use the CPU.
    """
    ctx._require_open()
    if operator.index(gpu_per_host) < 1 or not ctx._check_owned(hosts):
        raise InvalidArgument("world_mesh needs at least one host, and gpu_per_host must be positive")
    workers = ctx._workers
    first, earlier = len(workers.members), workers.living()
    for index, host in enumerate(hosts):
        if host._number is None:
            before, total = len(earlier) + index * gpu_per_host, len(earlier) + len(hosts) * gpu_per_host
        else:
            before, total = len(host._ranks), len(host._ranks) + gpu_per_host
        request = LaunchRequest(
            first + index * gpu_per_host,
            gpu_per_host,
            before,
            total,
            torch.initial_seed(),
            workers.torch_settings,
        )
        host._call(HostLauncher.start, workers.settings, request)
    ranks = workers.add([host._call(HostLauncher.wait_started) for host in hosts])
    workers.introduce(ranks)
    for index, host in enumerate(hosts):
        host._ranks += ranks[index * gpu_per_host : (index + 1) * gpu_per_host]
    return DeviceMesh._of(
        workers, ("host", "gpu"), _native.NDSlice(first, [len(hosts), gpu_per_host], [gpu_per_host, 1])
    )
