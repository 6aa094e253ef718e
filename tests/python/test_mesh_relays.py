"""One rank of each host passes the controller's batches on to the others, and may be busy, stall or die."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import contextmanager

import pytest
import torch
from harness import PATIENCE, freeze, until
from meshes import fail_where, fetch_all, is_real, numbers, process_id, remote, wait_for_file

from tensorway import Context, mesh
from tensorway.mesh._worker.state import this_worker

MIB = 1 << 20


@contextmanager
def two_hosts_of_three(**settings):
    """Ranks 0 and 3 are the relays of the whole mesh."""
    context = mesh.Context(**settings)
    try:
        with mesh.active_mesh(ranks := mesh.world_mesh(context, context.request_hosts(2), 3)):
            yield ranks
    finally:
        context.shutdown(timeout=0)


@remote
def hold_the_gil_where(condition, fifo):
    """Until someone opens the FIFO for writing."""
    if is_real(condition) and condition:
        os.close(ctypes.PyDLL(None).open(bytes(fifo), os.O_RDONLY))


@remote
def log_step(number, folder, step):
    if is_real(number):
        with (folder / f"log{number.item()}").open("a") as log:
            log.write(f"{step} ")


def logged(folder, rank):
    path = folder / f"log{rank}"
    return list(map(int, path.read_text().split())) if path.exists() else []


def metrics_of(agent):
    return Context._of_worker(agent.context()).metrics()


class Probe:
    def peers(self):
        return sorted(metrics_of(this_worker().agent).keys() - {f"rank{this_worker().rank}"})

    def rank_modulo(self, divisor):
        return this_worker().rank % divisor


def traffic(ranks, key):
    """One of the controller's metrics, for each rank."""
    metrics = metrics_of(ranks._workers._agent)
    return [metrics[f"rank{rank}"][key] for rank in ranks.processes]


def test_the_controller_talks_to_one_rank_of_each_host():
    with two_hosts_of_three() as ranks:
        with mesh.active_mesh(None):
            local, parts = torch.ones(MIB), torch.arange(3 * MIB, dtype=torch.int32)
        before = {key: traffic(ranks, key) for key in ("bytes_sent", "messages_received")}
        assert mesh.replicate(local).sum().item() == MIB
        probe = ranks.spawn(Probe)
        assert probe.rank_modulo(2).result(PATIENCE) == [0, 1] * 3
        sent, received = (
            [new - old for new, old in zip(traffic(ranks, key), before[key], strict=True)] for key in before
        )
        assert [size // MIB for size in sent] == [4, 0, 0] * 2
        assert [count > 0 for count in received] == [True, False, False] * 2

        peers = [{1, 2}, {0}, {0}, {4, 5}, {3}, {3}]
        expected = [["controller", *(f"rank{rank}" for rank in sorted(each))] for each in peers]
        assert probe.peers().result(PATIENCE) == expected

        # A relay hands each rank only its part.
        firsts = mesh.scatter(parts, "gpu")[0]
        assert fetch_all(firsts) == [0, MIB, 2 * MIB] * 2
        # `firsts` stays: dropping it is a command for both hosts, and could share a batch with the upload.
        with mesh.active_mesh(ranks(host=1)):
            before = traffic(ranks, "bytes_sent")
            assert mesh.replicate(local).sum().item() == MIB
        sent = [new - old for new, old in zip(traffic(ranks, "bytes_sent"), before, strict=True)]
        assert [size // MIB for size in sent] == [0, 0, 0, 4, 4, 4]


def test_a_busy_relay_holds_up_no_other_rank(world, tmp_path):
    number, others = numbers(world), world(gpu=1)
    assert fetch_all(number) == [0, 1, 2, 3]
    os.mkfifo(fifo := tmp_path / "fifo")
    with mesh.active_mesh(world(host=0, gpu=0)):
        hold_the_gil_where(torch.tensor(True), fifo)
        mesh.fetch_shard(None)
    try:
        for step in range(20):
            log_step(number, tmp_path, step)
            # Most of these share a batch with the line above, which the relay itself cannot answer yet.
            with mesh.active_mesh(others):
                assert mesh.fetch_shard(step).result(PATIENCE) == step
        until(lambda: logged(tmp_path, 1) == list(range(20)))
        everyone = mesh.fetch_shard(number + 1, {"host": 0, "gpu": 0})
        assert logged(tmp_path, 0) == [] and not everyone.done()
    finally:
        fifo.open("w").close()
    assert everyone.result(PATIENCE).item() == 1
    assert logged(tmp_path, 0) == list(range(20))


def test_uploads_wait_for_a_slow_rank_behind_a_relay(world, tmp_path):
    wait_for_file(numbers(world) == 1, tmp_path / "go")
    target = torch.empty(24 * MIB)

    def upload():
        local = torch.ones(24 * MIB)
        with mesh.active_mesh(world):
            for _ in range(3):
                target.copy_(local)

    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload)
        try:
            with pytest.raises((TimeoutError, FutureTimeout)):
                uploading.result(2)
        finally:
            (tmp_path / "go").touch()
        uploading.result(PATIENCE)
    assert target.min().item() == 1


@pytest.mark.parametrize(
    ("victim", "loss"), [(0, signal.SIGKILL), (0, signal.SIGSTOP), (2, signal.SIGKILL), (2, signal.SIGSTOP)]
)
def test_survivors_run_each_command_once_and_in_order(tmp_path, caplog, victim, loss):
    """The victim is a relay, or a rank behind one. Some batches have passed it, and some are stuck in it."""
    with two_hosts_of_three(peer_timeout_s=30 if loss == signal.SIGKILL else 4) as ranks:
        survivors = ranks(gpu=slice(1, 3) if victim == 0 else slice(2))
        number, process = numbers(ranks), fetch_all(process_id())[victim]
        with mesh.active_mesh(survivors):
            failing = numbers(survivors) == 1 - victim // 2
        futures = []

        def issue(steps):
            for step in steps:
                log_step(number, tmp_path, step)
                with mesh.active_mesh(survivors):
                    futures.append(mesh.fetch_shard(fail_where(failing, torch.ones(()), f"step {step}")))

        # Rank 1 keeps the relay from answering, so the other survivor's failures are with it when it dies.
        wait_for_file(number == 1, tmp_path / "go")
        issue(range(5))
        until(lambda: logged(tmp_path, 0) == logged(tmp_path, 2) == list(range(5)))
        freeze(process)
        issue(range(5, 10))
        everyone = mesh.fetch_shard(number + 1, {"host": 1, "gpu": 0})
        os.kill(process, loss)
        issue(range(10, 15))
        (tmp_path / "go").touch()

        error = everyone.exception(PATIENCE)
        assert error.rank == victim and f"rank{victim}" in error.worker_traceback
        issue(range(15, 20))
        for step, future in enumerate(futures):
            error = future.exception(PATIENCE)
            assert error.rank == 2 - victim and error.worker_traceback.endswith(f"step {step}")
        with mesh.active_mesh(survivors):
            assert torch.ones(()).reduce("gpu").reduce("host").item() == 4
        for rank in survivors.processes:
            assert logged(tmp_path, rank) == list(range(20))
    assert "could not pass" not in caplog.text


def test_a_full_queue_to_a_slow_rank_behind_a_relay_loses_nobody(tmp_path):
    with two_hosts_of_three(max_queued_messages=8) as ranks:
        number = numbers(ranks)
        wait_for_file(number == 1, tmp_path / "go")
        for step in range(40):
            log_step(number, tmp_path, step)
            with mesh.active_mesh(ranks(host=1)):
                mesh.fetch_shard(None).result(PATIENCE)
        (tmp_path / "go").touch()
        assert fetch_all(number) == list(range(6))
        assert [logged(tmp_path, rank) for rank in range(6)] == [list(range(40))] * 6
