"""Relays, and trainers and subscribers that are killed, frozen, slow or restarted."""

import ctypes
import gc
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from harness import PATIENCE, freeze, frozen, peak_growth, run_script, until
from weights_peers import MIB, TCP, Copy, Trainer, free_url, remote, values_in

import tensorway

# Nobody is given up by the core during a test. A silent relay is, after a tenth of this.
PATIENT = {"peer_timeout_s": 2 * PATIENCE}


@pytest.fixture(params=[{}, TCP], ids=["shm", "tcp"])
def link(request):
    return request.param


def on_host(index, **more):
    return TCP | {"host_id": f"host{index}"} | more


@pytest.mark.parametrize("in_place", [False, True])
def test_the_publisher_sends_six_hosts_the_model_once(stack, in_place):
    # Larger than what a subscriber in place keeps for relaying.
    mib = 24
    trainer = Trainer(None, mib, **TCP)
    copies = [
        Copy(trainer.publisher.url, mib, in_place=in_place, **on_host(index, **PATIENT)) for index in range(6)
    ]
    trainer.step()
    assert [copy.update() for copy in copies] == [(1, {1})] * 6
    assert trainer.metrics()["bytes_sent"] == mib * MIB

    def update_together(version):
        threads = [threading.Thread(target=copy.subscriber.update, args=(version,)) for copy in copies]
        for thread in threads:
            thread.start()
        trainer.publisher.publish()
        for thread in threads:
            thread.join()
        for copy in copies:
            assert all((copy.tensors[name] == array).all() for name, array in trainer.tensors.items())

    for array in trainer.tensors.values():
        array += 0x10001
    update_together(2)
    assert trainer.metrics()["bytes_sent"] == 2 * mib * MIB
    trainer.tensors["layer1"][::50] = 9
    update_together(3)
    delta = trainer.metrics()["bytes_sent"] - 2 * mib * MIB
    assert 0 < delta < mib * MIB / 50
    assert {copy.metrics()["bytes_received"] for copy in copies} == {2 * mib * MIB + delta}


def test_one_subscriber_fetches_for_its_host():
    trainer = Trainer(None, **TCP)
    trainer.step()
    copies = [Copy(trainer.publisher.url, **on_host(host, **PATIENT)) for host in (0, 1, 1, 1)]
    assert [copy.update() for copy in copies] == [(1, {1})] * 4
    assert trainer.metrics()["bytes_sent"] == copies[0].metrics()["bytes_relayed"] == 4 * MIB


@pytest.mark.parametrize("fate", ["frozen", "killed"])
def test_a_lost_relay_costs_a_retry(stack, fate):
    trainer = Trainer(None, **TCP, **PATIENT)
    trainer.step()
    url = trainer.publisher.url
    relay = stack.enter_context(remote(Copy, url, **on_host(0)))
    relay.call("update")
    stack.enter_context(frozen(relay.pid)) if fate == "frozen" else relay.kill()
    copy = Copy(url, **on_host(1))
    assert copy.update() == (1, {1})
    assert fate != "frozen" or copy.metrics()["retries"] == 1


def test_a_relay_in_place_passes_on_nothing_that_its_user_has_written():
    trainer = Trainer(None, 24, **TCP)
    trainer.step()
    relay, copy = (
        Copy(trainer.publisher.url, 24, in_place=True, **on_host(host, **PATIENT)) for host in range(2)
    )
    relay.update()
    relay.tensors["layer0"][-1] = 5
    assert copy.update() == (1, {1})
    assert copy.metrics()["retries"] == 1 and copy.metrics()["bytes_from_relays"] > 0


def test_frozen_subscribers_hold_up_nobody_and_the_publishers_memory_stays_bounded(stack, link):
    mib = 16
    trainer = Trainer(None, mib, **link, **PATIENT)
    url = trainer.publisher.url
    healthy = Copy(url, mib, **link, peer_timeout_s=3)
    others = [stack.enter_context(remote(Copy, url, mib, **link, **PATIENT)) for _ in range(3)]
    with ExitStack() as freezes:
        for other in others:
            trainer.step()
            other.start("prefetch")
            # On one host it then has the version pinned, and else it is somewhere in its transfer.
            sent = trainer.metrics()["bytes_sent"]
            until(lambda: other.connection.poll() or trainer.metrics()["bytes_sent"] > sent)  # noqa: B023
            freezes.enter_context(frozen(other.pid))
            for _ in range(2):
                version = trainer.step()
                assert healthy.update() == (version, {version})
                assert trainer.metrics()["snapshot_bytes"] <= 3 * mib * MIB
    for other in others:
        other.result()
        assert other.call("update") == (version, {version})
    until(lambda: trainer.step() and trainer.metrics()["snapshot_bytes"] == 2 * mib * MIB)


def test_a_pinned_version_stays_whole_whatever_the_publisher_does():
    url = free_url()
    with remote(Trainer, url) as trainer:
        copies = [Copy(url) for _ in range(4)]
        for copy in copies:
            assert trainer.call("step") == copy.prefetch()
        for _ in range(4):
            trainer.call("step")
    assert [copy.update() for copy in copies] == [(version, {version}) for version in (1, 2, 3, 4)]


def test_subscribers_that_are_slower_than_the_trainer_finish(stack):
    url = free_url()
    ranks = [stack.enter_context(remote(Trainer, url, 16, rank=rank, world_size=2)) for rank in range(2)]
    copy = Copy(url, 16, **TCP)
    stop = threading.Event()

    def train():
        while not stop.is_set():
            for rank in ranks:
                rank.start("step")
            for rank in ranks:
                rank.result()

    thread = threading.Thread(target=train)
    thread.start()
    stack.callback(thread.join)
    stack.callback(stop.set)
    for _ in range(10):
        version, values = copy.update(copy.subscriber.version + 1)
        assert values == {version}


@pytest.mark.parametrize("options", [{}, TCP, TCP | {"in_place": True}], ids=["shm", "tcp", "tcp-in-place"])
def test_one_version_or_nothing_whenever_the_trainer_dies(options):
    draw, url = random.Random(3), free_url()
    copy = Copy(url, 16, **options)
    expected = {0}
    for bias in range(100_000, 600_000, 100_000):
        with remote(Trainer, url, 16, bias) as trainer:
            trainer.start("train")
            version, expected = copy.update(1)
            assert expected == {bias + version}
            threading.Timer(draw.uniform(0, 0.05), os.kill, (trainer.pid, signal.SIGKILL)).start()
            with suppress(tensorway.TimedOut, tensorway.PeerLost):
                while True:
                    version = copy.subscriber.update(version + 1, timeout=0.2)
                    expected = {bias + version}
                    assert values_in(copy.tensors) == expected
            trainer.process.join()
        if copy.subscriber.version != 0 or "in_place" not in options:
            assert (copy.subscriber.version, values_in(copy.tensors)) == (version, expected)


def time_out(subscriber):
    with pytest.raises(tensorway.TimedOut):
        subscriber.update(timeout=0.1)


def press_ctrl_c(subscriber):
    # A shell ignores the signal for its background jobs.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        subscriber.update()
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("fail", [time_out, press_ctrl_c])
def test_an_update_that_ends_halfway(stack, fail, in_place):
    url = free_url()
    ranks = [Trainer(url, rank=rank, world_size=2, **PATIENT) for rank in range(2)]
    copy = Copy(url, in_place=in_place, **TCP, peer_timeout_s=20 * PATIENCE)
    assert [rank.step() for rank in ranks] == [1, 1] and copy.update() == (1, {1})
    assert [rank.step() for rank in ranks] == [2, 2]
    # Rank 1's half is to come through this relay, so only rank 0's arrives.
    relay = stack.enter_context(remote(Copy, url, rank=1, world_size=2, **TCP, **PATIENT))
    relay.call("update", 2)
    with frozen(relay.pid):
        until(lambda: fail(copy.subscriber) or copy.metrics()["bytes_received"] >= 6 * MIB)
        assert (copy.subscriber.version, values_in(copy.tensors)) == ((0, {1, 2}) if in_place else (1, {1}))
    assert copy.update() == (2, {2})
    assert copy.metrics()["bytes_received"] == 8 * MIB, "what had arrived is kept"


def test_an_update_in_place_fails_if_the_trainer_goes_halfway(stack):
    url = free_url()
    ranks = [
        stack.enter_context(remote(Trainer, url, rank=rank, world_size=2, **PATIENT)) for rank in range(2)
    ]
    assert [rank.call("step") for rank in ranks] == [1, 1]
    relay = stack.enter_context(remote(Copy, url, rank=1, world_size=2, **TCP, **PATIENT))
    relay.call("update")
    copy = Copy(url, in_place=True, **TCP, peer_timeout_s=20 * PATIENCE)
    freeze(relay.pid)
    updating = stack.enter_context(ThreadPoolExecutor()).submit(copy.update)
    until(lambda: copy.metrics()["bytes_received"] > 0)
    for process in *ranks, relay:
        process.kill()
    with pytest.raises(tensorway.PeerLost, match="during an update in place"):
        updating.result()
    assert copy.subscriber.version == 0


def test_a_frozen_trainer_keeps_nobody_from_the_version_at_hand(link):
    url = free_url()
    with remote(Trainer, url) as trainer:
        # The second has less time for an update than it would otherwise wait for an answer.
        copies = Copy(url, **link, peer_timeout_s=3), Copy(url, **link, **PATIENT)
        assert trainer.call("step") == copies[0].prefetch() == copies[1].prefetch() == 1
        with frozen(trainer.pid):
            assert [copy.subscriber.update(timeout=2) for copy in copies * 3] == [1] * 6
        assert [values_in(copy.tensors) for copy in copies] == [{1}] * 2
        assert trainer.call("step") == 2
        assert [copy.update(2) for copy in copies] == [(2, {2})] * 2


def test_a_prefetched_version_outlasts_a_newer_one_that_cannot_be_had(link):
    url = free_url()
    with remote(Trainer, url) as trainer:
        copy = Copy(url, **link, peer_timeout_s=2)
        assert trainer.call("step") == copy.prefetch() == 1
        trainer.call("step")
        until(lambda: copy.metrics()["newest_version"] == 2)
        with frozen(trainer.pid):
            assert copy.update(1) == (1, {1})
        assert copy.update(2) == (2, {2})


@pytest.mark.parametrize("first", [0, 1])
def test_idle_subscribers_get_the_last_version_of_ranks_that_close_at_once(stack, link, first):
    url = free_url()
    ranks = [Trainer(url, rank=rank, world_size=2, **PATIENT) for rank in range(2)]
    copies = [Copy(url, **link) for _ in range(3)]
    assert [rank.step() for rank in ranks] == [1, 1] and copies[0].update() == (1, {1})
    until(lambda: ranks[0].metrics()["subscribers"] == 3)
    ranks[first].step()
    closing = stack.enter_context(ThreadPoolExecutor()).submit(ranks[first].publisher.close)
    ranks[1 - first].step()
    ranks[1 - first].publisher.close()
    closing.result(PATIENCE)
    assert values_in(copies[0].tensors) == {1}, "only an update writes"
    assert [copy.update() for copy in copies] == [(2, {2})] * 3


@pytest.mark.parametrize("in_place", [False, True])
def test_a_waiting_subscriber_gets_the_version_with_which_its_trainer_exits(stack, in_place):
    url = free_url()
    copy = Copy(url, 64, in_place=in_place, **TCP)
    updating = stack.enter_context(ThreadPoolExecutor()).submit(copy.update)
    run = run_script(f"""
        import time
        import numpy as np
        from tensorway import weights

        model = {{f"layer{{index}}": np.full({4 * MIB}, 7, np.int32) for index in range(4)}}
        publisher = weights.Publisher(model, "{url}")
        while publisher.metrics()["subscribers"] == 0:
            time.sleep(0.01)
        publisher.publish()
    """)
    assert (run.returncode, run.stderr) == (0, "")
    assert updating.result() == (1, {7})


def test_closing_waits_for_no_subscriber_that_cannot_fetch():
    trainer = Trainer(None, **PATIENT)
    url = trainer.publisher.url
    copies = Copy(url, in_place=True, **TCP), Copy(url, mib=8)
    until(lambda: trainer.metrics()["subscribers"] == len(copies))
    trainer.step()
    closing = threading.Thread(target=trainer.publisher.close, daemon=True)
    closing.start()
    closing.join(PATIENCE)
    assert not closing.is_alive()


def test_closing_gives_a_frozen_subscriber_up(stack):
    trainer = Trainer(None, peer_timeout_s=1)
    copy = stack.enter_context(remote(Copy, trainer.publisher.url))
    assert copy.call("update", trainer.step()) == (1, {1})
    with frozen(copy.pid):
        trainer.step()
        trainer.publisher.close()
    assert copy.call("update") == (1, {1})


def test_a_rank_that_was_given_up_joins_again(stack):
    url = free_url()
    first = Trainer(url, world_size=2, peer_timeout_s=1)
    second = stack.enter_context(remote(Trainer, url, rank=1, world_size=2))
    assert first.step() == second.call("step") == 1
    copy = Copy(url)
    with frozen(second.pid):
        until(lambda: first.metrics()["newest_version"] == 0)
        with pytest.raises(tensorway.TimedOut):
            copy.subscriber.update(timeout=0.1)
    assert copy.update() == (1, {1})


def test_a_subscriber_outlives_a_restart_and_tells_the_runs_apart(link):
    gc.collect()
    url = free_url()
    copy = Copy(url, **link)
    with remote(Trainer, url) as trainer:
        assert [trainer.call("step") for _ in range(3)] == [1, 2, 3]
        assert copy.update() == (3, {3})
    assert copy.update() == (3, {3})
    with open("/proc/self/maps") as maps:
        assert "tensorway-weights" not in maps.read(), "it keeps a dead trainer's memory"
    with remote(Trainer, url, bias=100) as trainer:
        trainer.call("step")
        with pytest.raises(tensorway.TimedOut):
            copy.subscriber.update(3, timeout=0.2)
        until(lambda: copy.metrics()["lag"] == trainer.call("metrics")["lag"] == 1)
        assert [trainer.call("step") for _ in range(2)] == [2, 3]
        assert copy.update(3) == (3, {103})
    with remote(Trainer, url, bias=200) as trainer:
        trainer.call("step")
        assert copy.update() == (1, {201})


def test_ranks_of_two_runs_never_make_a_version():
    url = free_url()
    old = [Trainer(url, rank=rank, world_size=2) for rank in range(2)]
    assert [rank.step() for rank in old] == [1, 1]
    old[0].publisher.close()
    first = Trainer(url, bias=100, rank=0, world_size=2)
    first.step()
    with pytest.raises(tensorway.InvalidArgument, match="rank 0 has been restarted"):
        old[1].step()
    copy = Copy(url)
    with pytest.raises(tensorway.TimedOut):
        copy.subscriber.update(timeout=0.2)
    second = Trainer(url, bias=100, rank=1, world_size=2)
    second.step()
    assert copy.update() == (1, {101})


class HogsTheGil:
    def hog(self):
        # Unlike `CDLL`, this keeps the GIL during the call.
        ctypes.PyDLL(None).sleep(2 * PATIENCE)


class BusyTrainer(Trainer, HogsTheGil):
    pass


class BusyCopy(Copy, HogsTheGil):
    pass


def test_a_trainer_and_a_relay_serve_while_their_python_stands_still(stack):
    url = free_url()
    trainer = stack.enter_context(remote(BusyTrainer, url, **TCP))
    trainer.call("step")
    trainer.start("hog")
    relay = stack.enter_context(remote(BusyCopy, url, **on_host(0)))
    assert relay.call("update") == (1, {1})
    relay.start("hog")
    copy = Copy(url, **on_host(1, **PATIENT))
    assert copy.update() == (1, {1}) and copy.metrics()["bytes_from_relays"] == 4 * MIB


class MeasuredCopy(Copy):
    def __init__(self, *args, **config):
        super().__init__(*args, **config)
        self.growth = peak_growth()


@pytest.mark.parametrize("in_place", [False, True])
def test_a_subscribers_memory_with_many_ranks_a_relay_and_deltas_of_all_sizes(stack, in_place):
    mib, url = 96, free_url()
    ranks = [Trainer(url, mib, rank=rank, world_size=8) for rank in range(8)]
    copies = [stack.enter_context(remote(MeasuredCopy, url, mib, in_place=in_place, **TCP)) for _ in range(2)]
    for version, gap in enumerate([1, 50, 7, 9, 1], 1):
        for rank in ranks:
            for array in rank.tensors.values():
                array[::gap] = version * 0x10001
            rank.publisher.publish()
        for copy in copies:
            copy.start("update")
        assert [copy.result()[0] for copy in copies] == [version] * 2
    assert max(copy.call("growth") for copy in copies) < 64 + (0 if in_place else mib)
