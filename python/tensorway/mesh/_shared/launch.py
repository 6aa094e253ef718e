"""Starts a host's workers. One process imports torch and forks them all, and they end with it."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass

from ... import Error
from .settings import AgentSettings

_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class LaunchRequest:
    first_rank: int
    count: int
    # The number of workers on the machine before these, and with them. For GPUs and thread counts.
    earlier_on_machine: int
    total_on_machine: int
    seed: int
    torch_settings: int


def python_command(module: str) -> list[str]:
    return [sys.executable, "-u", "-c", f"from tensorway.mesh._worker.{module} import main; main()"]


def die_with_parent() -> None:
    parent = os.getppid()
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


class WorkerProcesses:
    """One host's workers of one `world_mesh`. They run until `stop`, or until this process ends."""

    def __init__(self, settings: AgentSettings, request: LaunchRequest) -> None:
        self._count = request.count
        reading, writing = os.pipe()
        self._reports = os.fdopen(reading)
        try:
            # A session of their own keeps Ctrl-C from reaching them.
            self._process = subprocess.Popen(
                python_command("main"),
                stdin=subprocess.PIPE,
                env=settings.environment(),
                pass_fds=[writing],
                start_new_session=True,
            )
        finally:
            os.close(writing)
        assert self._process.stdin is not None
        # On stdin, since anybody could read the secret from a command line.
        self._process.stdin.write(json.dumps([asdict(settings), asdict(request), writing]).encode() + b"\n")
        self._process.stdin.flush()

    def wait_started(self) -> list[tuple[str, int | None]]:
        """Returns each worker's URL and GPU index, in rank order."""
        with self._reports:
            reports = sorted(map(json.loads, self._reports))
        problems = [report[1] for report in reports if len(report) == 2]
        if problems or len(reports) < self._count:
            raise Error(
                f"a worker of the mesh could not start: {problems[0] if problems else 'see its output'}"
            )
        return [(url, gpu) for _, url, gpu in reports]

    def stop(self) -> None:
        self._reports.close()
        # Sends a line rather than closing stdin, which a forked child of this process may hold open.
        self._process.communicate(b"\n")
