"""What the tests of the mesh share. Workers import it for its remote functions."""

import os
import sys
import time
from pathlib import Path

import torch
from harness import PATIENCE, until

from tensorway import mesh


def remote(function):
    """For a function that is its own stand-in."""
    return mesh.remote_function(f"{function.__module__}.{function.__name__}")(function)


def is_real(tensor):
    return not isinstance(tensor, torch._subclasses.FakeTensor)


def fetch(value, **coordinates):
    return mesh.fetch_shard(value, coordinates or None).result(PATIENCE)


def coordinates_of(ranks):
    return [
        dict(zip(ranks.names, ranks.processes.coordinates(rank), strict=True)) for rank in ranks.processes
    ]


def fetch_all(tensor):
    """Each rank's shard, as nested lists."""
    with mesh.active_mesh(tensor.mesh), mesh.active_stream(tensor.stream):
        futures = [mesh.fetch_shard(tensor, where) for where in coordinates_of(tensor.mesh)]
    with mesh.active_mesh(None):
        return [future.result(PATIENCE).tolist() for future in futures]


def numbers(ranks):
    """Each rank's position in the mesh."""
    with mesh.active_mesh(ranks):
        number = torch.tensor(0)
        for name in ranks.names:
            number = number * ranks.size(name) + ranks.rank(name)
        return number


def next_line():
    return sys._getframe(1).f_lineno + 1


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@remote
def fail_where(condition, tensor, text="as asked"):
    if is_real(condition) and condition:
        raise ArithmeticError(text)
    return tensor.clone()


@remote
def fail_writing_where(condition, tensor, text="as asked"):
    tensor.add_(1)
    if is_real(condition) and condition:
        raise ArithmeticError(text)


@remote
def wait_for_file(condition, path):
    if is_real(condition) and condition:
        until(Path(path).exists)
    return condition.clone()


@remote
def touch(tensor, path):
    if is_real(tensor):
        Path(path).touch()


@remote
def block_where(condition):
    if is_real(condition) and condition:
        time.sleep(10 * PATIENCE)
    return condition.clone()


@remote
def process_id():
    return torch.tensor(os.getpid())


@remote
def launchers_rank():
    return torch.tensor(int(os.environ.get("RANK", 0)))
