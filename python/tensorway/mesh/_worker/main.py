"""The process that forks a host's workers, and the start and end of each."""

from __future__ import annotations

import json
import os
import signal
import sys
import traceback
from typing import NoReturn
from urllib.parse import urlparse

import torch

from ..._core import interface_with
from ...rpc import _native
from .._shared.generators import replace_cpu_generator, replace_gpu_generators
from .._shared.launch import LaunchRequest, die_with_parent
from .._shared.settings import CONTROLLER, AgentSettings

# Imported before the fork, so that it is done once.
from . import collectives, lstm, objects, pipes, writes  # noqa: F401
from .commands import run_command
from .state import Worker, set_this_worker, this_worker

# A stream takes a thread while it has work, and a pipe up to two.
_MAX_THREADS = 4096


def on_rank_lost(rank: int) -> None:
    """The controller calls this on every living worker."""
    this_worker().lost.add(rank)
    this_worker().on_rank_lost(rank)
    collectives.abort_failed_groups()
    objects.abort_groups_with(rank)


def _exit() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _on_member_change(name: str, rank: int, change: str, *more: object) -> None:
    if rank == CONTROLLER[1] and change in ("left", "lost"):
        _exit()


def _bind_collectives(url: str) -> None:
    """Keeps Gloo and NCCL, whose sockets ask for no secret, to the interface that the agent listens on."""
    if interface := interface_with(urlparse(url).hostname or ""):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        # Without "=", NCCL takes every interface whose name starts so.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _start(
    settings: AgentSettings, rank: int, gpu_number: int, seed: int, threads: int
) -> tuple[str, int | None]:
    """Starts the worker's agent, which runs on its own threads. Returns its URL and the index of its GPU."""
    gpus = torch.cuda.device_count()
    gpu = torch.device("cuda", gpu_number % gpus) if gpus else None
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.cuda.init()  # type: ignore[no-untyped-call]
        # By default torch ends a process whose peer in a collective has died.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads)
    # For threads that a function starts. Commands have generators of their own.
    torch.manual_seed((seed + rank) % 2**64)
    replace_cpu_generator(objects.on_random_state_change)
    replace_gpu_generators(objects.on_random_state_change)
    writes.install()
    name = f"rank{rank}"
    agent = settings.agent(name, _MAX_THREADS, gpu)
    _bind_collectives(agent.url())
    controls = _native.serve_commands(agent, rank, gpu, run_command)
    set_this_worker(Worker(agent, rank, settings, *controls))
    agent.on_member_change(_on_member_change)
    agent.start_as((name, rank, agent.url()))
    agent.extend([CONTROLLER])
    return agent.url(), None if gpu is None else gpu.index


def _become_worker(settings: AgentSettings, request: LaunchRequest, index: int, reports: int) -> None:
    die_with_parent()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    rank, threads = (
        request.first_rank + index,
        max(1, len(os.sched_getaffinity(0)) // request.total_on_machine),
    )
    report: list[object]
    try:
        report = [rank, *_start(settings, rank, request.earlier_on_machine + index, request.seed, threads)]
    except Exception as error:
        report = [rank, "".join(traceback.format_exception_only(error))[:1000]]
    os.write(reports, json.dumps(report).encode() + b"\n")
    os.close(reports)
    while True:
        signal.pause()


def main() -> None:
    given_settings, given_request, reports = json.loads(sys.stdin.readline())
    settings, request = AgentSettings(**given_settings), LaunchRequest(**given_request)
    _native.apply_torch_settings(request.torch_settings)
    workers = []
    for index in range(request.count):
        if (pid := os.fork()) == 0:
            try:
                _become_worker(settings, request, index, reports)
            finally:
                os._exit(1)
        workers.append(pid)
    os.close(reports)
    sys.stdin.readline()
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    for pid in workers:
        os.waitpid(pid, 0)
    os._exit(0)
