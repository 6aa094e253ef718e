"""A worker under load, short of descriptors, or left by its peers."""

import os
import resource
from contextlib import contextmanager, suppress

import backend
import numpy as np
import pytest
import torch
from harness import echo, extremes, frozen, group, join, memory, options, run_script, run_workers, until
from torch.distributed import rpc as torch_rpc

import tensorway
from tensorway import rpc

MIB = 1 << 20


def use(reference):
    return reference.local_value()


def check_users_of_a_reference(rank, folder, on_backend):
    api = torch_rpc if on_backend else rpc
    (backend.join if on_backend else join)(rank, 2, folder, num_worker_threads=2)
    if rank == 0:
        api.rpc_sync("w1", int)
        made = api.remote("w1", len, (torch.ones(256 * MIB, dtype=torch.uint8),))
        calls = [api.rpc_async("w1", use, (made,)) for _ in range(20 if on_backend else 600)]
        assert {call.wait() for call in calls} == {256 * MIB}
        del made
    api.shutdown()


@pytest.mark.parametrize("on_backend", [False, True])
def test_calls_that_wait_for_a_value_cannot_starve_its_creation(tmp_path, on_backend):
    run_workers(check_users_of_a_reference, 2, tmp_path, on_backend)


@contextmanager
def no_descriptors(spare=0):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    taken = []
    with suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(spare):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


starvation = []


def starve(spare):
    starvation.append(no_descriptors(spare))
    starvation[-1].__enter__()


def relieve():
    starvation.pop().__exit__(None, None, None)


def check_starved_end(rank, folder, starved, spare):
    join(rank, 2, folder, connect_timeout_s=1000)
    if rank == 0:
        kept, large = rpc.remote("w1", echo, (5,)), torch.ones(2 * MIB)
        assert kept.to_here() == 5
        rpc.rpc_sync("w1", starve, (spare,)) if starved == 1 else starve(spare)
        for _ in range(2):
            with pytest.raises(tensorway.Overloaded, match="Too many open files"):
                rpc.rpc_sync("w1", extremes, (large,))
        rpc.rpc_sync("w1", relieve) if starved == 1 else relieve()
        assert rpc.rpc_sync("w1", echo, (large,)).equal(large) and kept.to_here() == 5
        assert rpc.get_route("w1").bytes_sent["cma"] or "cma" in rpc.get_route("w1").unusable
    rpc.shutdown()


@pytest.mark.parametrize(("starved", "spare"), [(0, 0), (1, 0), (1, 1)])
def test_a_lack_of_descriptors_fails_a_call_at_once_and_passes(tmp_path, starved, spare):
    run_workers(check_starved_end, 2, tmp_path, starved, spare)


def listen():
    starvation.insert(0, rpc.get_context().listen())
    return starvation[0].url


def test_a_listener_without_descriptors_turns_newcomers_away_until_it_has_some(tmp_path):
    with group(2, tmp_path, peer_timeout_s=1000, connect_timeout_s=1000):
        url = rpc.rpc_sync("w1", listen)
        rpc.rpc_sync("w1", starve, (0,))
        with pytest.raises(tensorway.PeerLost):
            rpc.get_context().connect(url).send(np.ones(1)).wait()
        rpc.rpc_sync("w1", relieve)
        rpc.get_context().connect(url).send(np.ones(1)).wait()


def visit(rank, folder, count):
    for index in range(count):
        rpc.init_rpc(f"m{index}", rank=1 + index, rpc_backend_options=options(folder))
        rpc.remote("server", torch.ones, (MIB // 4,)).to_here()
        rpc.shutdown()


def check_departed_members(rank, folder):
    rpc.init_rpc("server", rank=0, rpc_backend_options=options(folder))
    rpc.rpc_sync("server", torch.ones, (MIB // 4,))
    before = memory("VmRSS")
    if (child := os.fork()) == 0:
        visit(1, folder, 100)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    until(lambda: memory("VmRSS") - before < 10)
    rpc.shutdown()


def test_members_that_have_left_leave_little_memory_behind(tmp_path):
    run_workers(check_departed_members, 1, tmp_path)


DYING = """
    import multiprocessing, sys, torch
    import tensorway.torch_backend
    from tensorway import rpc

    def join(rank):
        api, options, more = rpc, rpc.BackendOptions, {}
        if sys.argv[2] == "backend":
            api, options = torch.distributed.rpc, tensorway.torch_backend.BackendOptions
            more = {"backend": api.BackendType.TENSORWAY}
        options = options(init_method=f"file://{sys.argv[1]}/store", interface="lo")
        api.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options, **more)
        return api

    def fail():
        api = join(0)
        try:
            raise ValueError("bad " + "batch")
        finally:
            if sys.argv[2] == "finally":
                api.shutdown(graceful=False)

    def exit_from_the_handler():
        try:
            fail()
        except ValueError:
            sys.exit(1)

    def survive():
        api = join(1)
        try:
            api.shutdown()
        except tensorway.PeerLost as error:
            print(error, flush=True)

    fork = multiprocessing.get_context("fork")
    fork.Process(target=survive).start()
    if sys.argv[2] in ("child", "exit"):
        fork.Process(target=fail if sys.argv[2] == "child" else exit_from_the_handler).start()
    else:
        fail()
"""


@pytest.mark.parametrize("how", ["main", "backend", "finally", "child", "exit"])
def test_the_peers_of_a_worker_that_dies_of_an_exception_show_it(tmp_path, how):
    result = run_script(DYING, tmp_path, how)
    assert 'Worker "w0" had failed with ValueError: bad batch (at <string>:' in result.stdout, result.stderr


kept = torch.ones(MIB)
answered, waiting = [], []


def pull():
    answered.append(None)
    return kept


def check_unread_responses(rank, folder):
    join(rank, 3, folder, num_worker_threads=2, max_queued_bytes=MIB, channels=["shm"])
    if rank == 0:
        pid = rpc.rpc_sync("w1", os.getpid)
        rpc.rpc_sync("w1", pull_many, (1,))
        until(lambda: answered)
        gates = [rpc.rpc_async("w0", wait_for_file, (folder / "go",)) for _ in range(2)]
        until(lambda: len(waiting) == 2)
        rpc.rpc_sync("w1", pull_many, (20,))
        with frozen(pid):
            (folder / "go").touch()
            torch.futures.wait_all(gates)
            # Four copies fill the bound, and each further one takes a handler's place.
            until(lambda: len(answered) >= 1 + 6)
            assert rpc.rpc_sync("w2", int) == 0 and len(answered) <= 1 + 7
        until(lambda: len(answered) == 1 + 20)
    rpc.shutdown()


def pull_many(count):
    calls = [rpc.rpc_async("w0", pull) for _ in range(count)]
    return calls[0].wait() if count == 1 else None


def wait_for_file(path):
    waiting.append(None)
    until(path.exists)


def test_the_copies_of_results_that_nobody_reads_are_bounded(tmp_path):
    run_workers(check_unread_responses, 3, tmp_path)
