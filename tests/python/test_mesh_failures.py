"""Failed commands, lost workers and controllers, and the life of a context."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeout
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import PATIENCE, freeze, until
from meshes import (
    block_where,
    fail_where,
    fetch,
    fetch_all,
    has_ended,
    launchers_rank,
    next_line,
    numbers,
    process_id,
    touch,
    wait_for_file,
)

import tensorway
from tensorway import mesh


def test_an_operators_failure_names_the_line_and_spares_the_rest(world):
    source = torch.ones(3)
    line = next_line()
    bad = source.index_select(0, numbers(world)[None])
    with pytest.raises(mesh.RemoteException, match=r"(?s)rank 3.*index_select.*out of range") as caught:
        fetch(bad.reduce("gpu") + 1)
    assert (caught.value.rank, caught.value.controller_frames[-1].lineno) == (3, line)
    assert fetch_all(source.reduce("gpu")) == [[2, 2, 2]] * 4


def test_a_collective_without_memory_spares_the_next(world):
    for _ in range(2):
        with pytest.raises(mesh.RemoteException, match="allocate"):
            fetch(torch.empty(2**46).reduce("gpu"))
        assert fetch_all(torch.ones(()).reduce("gpu")) == [2] * 4


def test_uploads_and_transfers_wait_for_a_slow_worker(world, tmp_path):
    source, slow = world(host=0, gpu=0), world(host=1, gpu=1)
    with mesh.active_mesh(slow):
        wait_for_file(torch.tensor(True), tmp_path / "go")
        target = torch.empty(1 << 25)
    with mesh.active_mesh(source):
        large = torch.ones(1 << 25)
        moved = [large.to_mesh(slow) for _ in range(3)]
        behind = mesh.fetch_shard(None)

    def upload():
        local = torch.ones(1 << 25)
        with mesh.active_mesh(slow):
            for _ in range(3):
                target.copy_(local)

    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload)
        try:
            for waiting in uploading, behind:
                with pytest.raises((TimeoutError, FutureTimeout)):
                    waiting.result(1)
        finally:
            (tmp_path / "go").touch()
        uploading.result(PATIENCE)
    with mesh.active_mesh(slow):
        assert (moved[2] + target).min().item() == 2


def test_a_future_waits_for_a_failure_that_may_still_come(world, tmp_path):
    late = wait_for_file(numbers(world) == 3, tmp_path / "go")
    future = mesh.fetch_shard(fail_where(late, torch.ones(1)))
    # The fetching rank has done its part by the time that it has done this.
    with mesh.active_mesh(world(host=0, gpu=0)):
        torch.ones(()).item()
    assert not future.done()
    (tmp_path / "go").touch()
    assert future.exception(PATIENCE).rank == 3


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_lost_in_a_collective_fails_its_dependents(loss):
    with mesh.Context(peer_timeout_s=10 if loss == signal.SIGKILL else 3) as context:
        world = mesh.world_mesh(context, context.request_hosts(1), 3)(host=0)
        survivors = world(gpu=slice(2))
        with mesh.active_mesh(survivors):
            kept = torch.ones(1)
        with mesh.active_mesh(world):
            victim = fetch_all(process_id())[2]
            assert fetch_all(torch.ones(()).reduce("gpu")) == [3] * 3
            late = block_where(world.rank("gpu") == 2).long()
            reduced = mesh.fetch_shard(late.reduce("gpu"))
            # This group has yet to connect.
            with mesh.active_stream(side := mesh.Stream("side")):
                connecting = mesh.fetch_shard(side.borrow(late).reduce("gpu"))
            moved = late.slice_mesh(gpu=2).to_mesh(survivors)
            # More than a source keeps for a living receiver.
            for _ in range(3):
                torch.empty(1 << 25).slice_mesh(gpu=0).to_mesh(world(gpu=2))
            with pytest.raises(TimeoutError):
                reduced.result(0.2)
            os.kill(victim, loss)
            for future in reduced, connecting, mesh.fetch_shard(torch.ones(1).reduce("gpu")):
                error = future.exception(PATIENCE)
                assert error.rank == 2 and "rank2" in error.worker_traceback
        with mesh.active_mesh(survivors):
            assert mesh.fetch_shard(moved).exception(PATIENCE).rank == 2
            assert fetch_all(kept.reduce("gpu")) == [[2]] * 2
    assert has_ended(victim)


@pytest.mark.parametrize("how", ["sum", "in place", "stack", "scatter", "empty", "gradients", "transfer"])
def test_nothing_runs_on_what_a_failed_rank_could_not_give(world, tmp_path, how):
    class Saver:
        def save(self, value):
            (tmp_path / "saved").touch()

    def save(end, coordinates):
        end.pop()
        (tmp_path / "saved").touch()

    def averaged(bad):
        weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
        weights[0].grad, weights[1].grad = torch.ones(2), bad
        mesh.average_gradients(weights, "gpu")
        return weights[0].grad

    with mesh.active_mesh(ranks := world(host=0)):
        bad = fail_where(ranks.rank("gpu") == 1, torch.ones(2))
        value = {
            "sum": lambda: bad.reduce("gpu"),
            "in place": lambda: bad.clone().reduce_("gpu", "avg"),
            "stack": lambda: bad.reduce("gpu", "stack"),
            "scatter": lambda: bad.reduce("gpu", "sum", scatter=True),
            "empty": lambda: bad[:0].reduce("gpu"),
            "gradients": lambda: averaged(bad),
            "transfer": lambda: bad.slice_mesh(gpu=1).to_mesh(ranks),
        }[how]()
        touch(value + 1, tmp_path / "saved")
        futures = [mesh.fetch_shard(value), ranks.spawn(Saver).save(value)]
        if how == "sum":
            (pipe := mesh.create_pipe(save)).push(value)
            # It would get the helper's end, if the push had been made.
            futures.append(mesh.fetch_shard(pipe.pop([])))
        for future in futures:
            error = future.exception(PATIENCE)
            assert error.rank == 1 and "as asked" in error.worker_traceback
        assert torch.ones(()).reduce("gpu").item() == 2
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP])
def test_a_new_mesh_goes_on_from_a_survivors_shards(loss):
    class Summer:
        def __init__(self, ranks):
            self.group = ranks.group("gpu")

        def total(self):
            torch.distributed.all_reduce(total := torch.ones(()), group=self.group)
            return total.item()

    with mesh.Context(peer_timeout_s=10 if loss == signal.SIGKILL else 3) as context:
        hosts = context.request_hosts(1)
        old = mesh.world_mesh(context, hosts, 2)(host=0)
        with mesh.active_mesh(old):
            weight, summer = torch.ones(2).reduce("gpu"), old.spawn(Summer, old)
            assert summer.total().result(PATIENCE) == [2, 2]
            pid = fetch_all(process_id())[1]
            freeze(pid)
            os.kill(pid, loss)
            weight *= 3
            waiting = summer.total()
            unfinished = weight.clone().reduce_("gpu")
            for future in waiting, mesh.fetch_shard(weight):
                assert future.exception(PATIENCE).rank == 1
        new = mesh.world_mesh(context, context.request_hosts(1), 2)(host=0)
        with mesh.active_mesh(new):
            weight, unfinished = (each.slice_mesh(gpu=0).to_mesh(new) for each in (weight, unfinished))
            assert mesh.fetch_shard(unfinished).exception(PATIENCE).rank == 1
            assert weight.tolist() == [6, 6]
            context.return_hosts(hosts)
            assert weight.reduce("gpu").tolist() == [12, 12]
            assert new.spawn(Summer, new).total().result(PATIENCE) == [2, 2]


def test_hosts_are_returned_and_a_context_shuts_down(caplog):
    with mesh.Context() as context:
        hosts = context.request_hosts(2)
        first, second = (mesh.world_mesh(context, [host], 1) for host in hosts)
        with mesh.active_mesh(first):
            number = process_id()
            moved = number.to_mesh(second)
            assert fetch_all(moved) == (processes := fetch_all(number))
            fail_where(torch.tensor(True), number, "unseen").to_mesh(second)
            torch.ones(()).item()
        context.return_hosts(hosts[:1])
        assert has_ended(processes[0])
        with pytest.raises(ValueError, match="returned"):
            mesh.world_mesh(context, hosts, 1)
        with mesh.active_mesh(second):
            processes = fetch_all(process_id())
            pending = mesh.fetch_shard(moved * 0)
            nested = mesh.Stream("inner").borrow(mesh.Stream("outer").borrow(moved))
    del nested
    assert pending.result(0).item() == 0
    assert has_ended(processes[0])
    assert "unseen" in caplog.text
    for too_late in lambda: fetch_all(moved), lambda: context.request_hosts(1):
        with pytest.raises(tensorway.Closed):
            too_late()


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="carrier_pigeon"):
        mesh.Context(transports=["carrier_pigeon"])
    with pytest.raises(ValueError, match="tcp://HOST:PORT"):
        mesh.Context(listen="29600")
    with (
        mesh.Context(listen="tcp://127.0.0.1:0") as context,
        pytest.raises(tensorway.TimedOut, match="only 0 of 1"),
    ):
        context.request_hosts(1, timeout=0.01)


@contextmanager
def process(*arguments, **more):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-u", *arguments], text=True, env=environment, **more) as started:
        try:
            yield started
        finally:
            started.kill()


STUCK_CONTROLLER = textwrap.dedent("""
    import os, signal, time, torch
    from meshes import block_where, fetch_all, process_id
    from tensorway import mesh

    # A shell's background job inherits it as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    class Sleeper:
        def sleep(self):
            time.sleep(1000)

    def helper(end, coordinates):
        end.push(torch.tensor(os.getpid()))
        time.sleep(1000)

    context = mesh.Context()
    with context, mesh.active_mesh(world := mesh.world_mesh(context, context.request_hosts(1), 2)):
        pipe = mesh.create_pipe(helper)
        processes = *fetch_all(process_id()), *fetch_all(pipe.pop([], dtype=torch.int64))
        # Plans `~` now: inference runs weakref callbacks, in which Python would drop a KeyboardInterrupt.
        stuck = ~block_where(torch.tensor(True))
        with mesh.active_stream(mesh.Stream("side")):
            sleeping = world.spawn(Sleeper).sleep()
        try:
            print(*processes)
            sleeping.result()
        except KeyboardInterrupt:
            pass
        try:
            print("interrupted")
            stuck.item()
        except KeyboardInterrupt:
            # Now it waits for room.
            print("interrupted")
            while True:
                stuck = ~stuck
""")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_controller(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with process("-c", STUCK_CONTROLLER, start_new_session=True, **pipes) as controller:
        others = list(map(int, controller.stdout.readline().split()))
        assert len(others) == 4, controller.stderr.read()
        for _ in range(2 if ending == signal.SIGINT else 0):
            os.killpg(controller.pid, ending)
            assert controller.stdout.readline() == "interrupted\n"
            assert not any(map(has_ended, others))
        os.killpg(controller.pid, ending)
        _, errors = controller.communicate(timeout=PATIENCE)
        assert controller.returncode == -ending, errors
    until(lambda: all(map(has_ended, others)))


def test_torchrun_starts_hosts():
    with mesh.Context(listen="tcp://127.0.0.1:0") as context:
        launcher = (
            "-m",
            "torch.distributed.run",
            "--master-addr=127.0.0.1",
            "--master-port=0",
            "--nproc-per-node=2",
        )
        with process(*launcher, "-m", "tensorway.mesh.host", "--controller", context.url) as torchrun:
            world = mesh.world_mesh(context, context.request_hosts(2, PATIENCE), 1)
            with mesh.active_mesh(world):
                assert fetch_all(launchers_rank().reduce("host", "stack")) == [[0, 1]] * 2
            context.shutdown()
            assert torchrun.wait(PATIENCE) == 0


def test_a_mesh_over_two_hosts():
    with process(Path(__file__).parents[1] / "failure/mesh_hosts.py", stdout=subprocess.PIPE) as run:
        output, _ = run.communicate(timeout=PATIENCE)
    assert run.returncode == 0
    if output.startswith("skipped"):
        pytest.skip(output)
    assert output == "passed\n"
