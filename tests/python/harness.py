"""Starts real worker processes, on loopback."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tensorway import rpc

PATIENCE = 90

# Workers are forked from a clean process that has paid for the imports once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "torch._dynamo", "tensorway.rpc", "tensorway.torch_backend"])


def options(folder, **more):
    return rpc.BackendOptions(**{"init_method": f"file://{folder}/store", "interface": "lo"} | more)


def join(rank, size, folder, **more):
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, rpc_backend_options=options(folder, **more))


def serve(rank, size, folder, more, join=join, shutdown=rpc.shutdown):
    join(rank, size, folder, **more)
    shutdown()


def _main(body, *args):
    torch.set_num_threads(1)
    body(*args)


@contextmanager
def started(body, ranks, *args, may_fail=()):
    """Runs `body(rank, *args)` in a process for each rank. On leaving, all must end well."""
    processes = {rank: PROCESSES.Process(target=_main, args=(body, rank, *args)) for rank in ranks}
    for process in processes.values():
        process.start()
    try:
        yield
        waiting = {process.sentinel: rank for rank, process in processes.items()}
        while waiting:
            ended = wait(list(waiting), PATIENCE)
            assert ended, f"ranks {list(waiting.values())} hang"
            for rank in map(waiting.pop, ended):
                processes[rank].join()
                assert rank in may_fail or processes[rank].exitcode == 0, f"rank {rank} failed"
    finally:
        for process in processes.values():
            process.kill()
            process.join()


def run_workers(body, size, *args, may_fail=()):
    with started(body, range(size), *args, may_fail=may_fail):
        pass


@contextmanager
def group(size, folder, join=join, shutdown=rpc.shutdown, **more):
    """This process is w0, and the others serve."""
    with started(serve, range(1, size), size, folder, more, join, shutdown):
        join(0, size, folder, **more)
        try:
            yield
        finally:
            shutdown(timeout=PATIENCE)


def run_script(source, *args, **variables):
    """For what needs an interpreter's real start or end."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE
    )


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def freeze(pid):
    """Returns once all threads have stopped, which is some time after the signal."""

    def has_stopped_or_ended(thread):
        try:
            return (thread / "stat").read_text().rpartition(") ")[2][0] == "T"
        except (FileNotFoundError, ProcessLookupError):
            return True

    os.kill(pid, signal.SIGSTOP)
    until(lambda: all(map(has_stopped_or_ended, Path(f"/proc/{pid}/task").iterdir())))


@contextmanager
def frozen(pid):
    try:
        freeze(pid)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def extremes(values):
    return float(values.min()), float(values.max())


def memory(field):
    """In MiB: "VmRSS" or "VmHWM"."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def count_threads():
    return len(os.listdir("/proc/self/task"))


def peak_growth():
    """The peak above what the process has now, from here on."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmHWM")
    return lambda: memory("VmHWM") - before


def echo(value):
    return value
