"""A job that starts on a store in which a killed one has left its keys."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import backend
import pytest
import torch.distributed as dist
from harness import PATIENCE, PROCESSES, echo, join, options, run_workers, started, until
from torch.distributed import rpc as torch_rpc

import tensorway
from tensorway import rpc

JOINS = {"native": join, "backend": backend.join}
front_ends = pytest.mark.parametrize("front_end", JOINS)


def work(rank, size, folder, front_end):
    JOINS[front_end](rank, size, folder)
    api = rpc if front_end == "native" else torch_rpc
    peer = (rank + 1) % size if size else rank
    assert api.rpc_sync(f"w{peer}", echo, (rank,)) == rank
    api.shutdown()


def linger(rank, size, folder, front_end, joined, settings):
    JOINS[front_end](rank, size, folder, **settings)
    joined.release()
    PROCESSES.Event().wait()


@contextmanager
def killed_afterwards(ranks, size, folder, front_end, **settings):
    joined = PROCESSES.Semaphore(0)
    with ExitStack() as stack:
        for rank in ranks:
            process = PROCESSES.Process(target=linger, args=(rank, size, folder, front_end, joined, settings))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield joined


@pytest.fixture
def posts(tmp_path):
    """Counts the workers' first records, in all rounds."""
    store = dist.FileStore(str(tmp_path / "store"))
    return lambda: sum(int(store.get(key)) for key in store.list_keys() if key.endswith("/devices"))


@front_ends
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("killed", [[0], [1], [0, 1]], ids=str)
def test_a_job_starts_on_the_file_of_a_killed_one(tmp_path, posts, front_end, killed, first):
    with killed_afterwards(killed, 2, tmp_path, front_end) as joined:
        until(lambda: posts() == len(killed))
        if len(killed) == 2:
            assert joined.acquire(timeout=PATIENCE)
    with started(work, [first], 2, tmp_path, front_end):
        until(lambda: posts() > len(killed))
        with started(work, [1 - first], 2, tmp_path, front_end):
            pass


def test_those_that_wait_go_on_when_a_killed_worker_is_started_again(tmp_path, posts):
    with killed_afterwards([1], 3, tmp_path, "native"):
        until(lambda: posts() == 1)
    with started(work, [0, 2], 3, tmp_path, "native"):
        until(lambda: posts() == 3)
        with started(work, [1], 3, tmp_path, "native"):
            pass


def twin(_, folder):
    with pytest.raises(tensorway.InvalidArgument, match="rank 1 is not unique"):
        rpc.init_rpc(f"p{os.getpid()}", None, 1, 2, options(folder))


def test_a_duplicate_rank_is_found_on_the_file_of_a_killed_job(tmp_path, posts):
    with killed_afterwards([0], 2, tmp_path, "native"):
        until(lambda: posts() == 1)
    run_workers(twin, 2, tmp_path)


@pytest.mark.parametrize("size", [1, None])
def test_an_open_group_starts_on_the_file_of_a_killed_job_with_another_secret(tmp_path, size):
    with killed_afterwards([0], size, tmp_path, "backend", secret="old") as joined:
        assert joined.acquire(timeout=PATIENCE)
    run_workers(work, 1, None, tmp_path, "backend")


JOB = """
import os, pathlib, signal, sys
from tensorway import rpc
rank, failed = int(os.environ["RANK"]), pathlib.Path(sys.argv[1])
is_restart = failed.exists()
rpc.init_rpc(f"w{rank}")
if not is_restart:
    if rank == 0:
        signal.pause()
    failed.touch()
    os._exit(1)
os.write(1, f"{os.environ['TORCHELASTIC_RESTART_COUNT']}\\n".encode())
rpc.shutdown()
"""


def test_torchrun_restarts_a_job_whose_agents_count_differently(tmp_path):
    """An agent counts only the failures of its own workers, and the store outlives them."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    (tmp_path / "job.py").write_text(JOB)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"]
    command += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}"]
    command += ["--rdzv-conf=is_host=false", tmp_path / "job.py", tmp_path / "failed"]
    agents = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        counts = [agent.communicate(timeout=PATIENCE)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert sorted(counts) == ["0\n", "1\n"]
