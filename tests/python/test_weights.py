"""What arrives: shards, views, casts, ties, deltas and versions. Both ends are in this process."""

import asyncio
import gc
import itertools
import os
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import PATIENCE, run_script, until
from weights_peers import MIB, TCP, fetch, fill, free_url, model, publish_all, values_in

import tensorway
from tensorway.weights import Publisher, Shard, Subscriber

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.fixture(params=[{}, TCP, TCP | {"in_place": True}], ids=["shm", "tcp", "tcp-in-place"])
def options(request):
    """A subscriber's."""
    return request.param


def run_unshared(namespaces, script):
    """Returns what it writes to its standard error."""
    unshare = ["unshare", "--map-root-user", *namespaces]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make namespaces")
    command = [*unshare, sys.executable, "-c", textwrap.dedent(script)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr
    return run.stderr


def bits(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def random_view(draw, shape, dtype):
    """Zeros in some order of the dimensions, with gaps and reversals."""
    order = draw.sample(range(len(shape)), len(shape))
    steps = [draw.choice([1, 1, 2, -1]) for _ in shape]
    memory = np.zeros([shape[dim] * abs(steps[dim]) for dim in order], dtype).transpose(np.argsort(order))
    return memory[(..., *(slice(None, None, step) for step in steps))]


def test_any_sharding_reaches_any_box_of_any_view(stack, options):
    draw, numbers = random.Random(1), np.random.default_rng(1)
    shapes = [
        (),
        (0, 3),
        (700, 900),
        *([draw.randint(1, 9) for _ in range(draw.randint(1, 4))] for _ in range(60)),
    ]
    by_rank, targets, expected = [{} for _ in range(4)], {}, {}
    for name, shape in ((str(index), shape) for index, shape in enumerate(shapes)):
        whole = np.asarray(numbers.standard_normal(shape), draw.choice(["f2", "f4"]))
        boxes = [[(0, length) for length in shape]]
        for dim in draw.sample(range(len(shape)), min(len(shape), draw.randint(0, 2))):
            cut = draw.randint(0, shape[dim])
            boxes = [
                [*box[:dim], part, *box[dim + 1 :]] for box in boxes for part in [(0, cut), (cut, shape[dim])]
            ]
        for tensors, box in zip(by_rank, itertools.cycle(boxes)):
            part = whole[(..., *itertools.starmap(slice, box))]
            source = random_view(draw, part.shape, whole.dtype)
            source[...] = part
            tensors[name] = Shard(source, [start for start, _ in box], shape)
        box = [(draw.randint(0, length // 3), length - draw.randint(0, length // 3)) for length in shape]
        expected[name] = whole[(..., *itertools.starmap(slice, box))].astype(draw.choice(["f2", "f4", "f8"]))
        target = random_view(draw, expected[name].shape, expected[name].dtype)
        targets[name] = Shard(target, [start for start, _ in box], shape)
    del targets["3"]
    fetch(publish_all(stack, *by_rank)[0].url, targets, **options)
    for name, target in targets.items():
        np.testing.assert_array_equal(target.array, expected[name], name)


def test_a_fused_tensor_is_views_under_the_trainers_names(stack, options):
    parts = {name: torch.randn(6, 4) for name in "qkv"}
    fused = torch.zeros(6, 12, dtype=torch.bfloat16)
    fetch(publish_all(stack, parts)[0].url, dict(zip("qkv", fused.split(4, dim=1), strict=True)), **options)
    assert torch.equal(fused, torch.cat(list(parts.values()), dim=1).bfloat16())


@pytest.mark.parametrize("stored", FLOATS, ids=str)
def test_casts_round_as_torch_does(stack, stored):
    if stored.itemsize <= 2:
        source = torch.arange(256**stored.itemsize).to(INTEGERS[stored.itemsize]).view(stored)
    else:
        # Every tie of every narrower type, and the neighbours of each.
        ties = torch.arange(1 << 20) << 12
        source = torch.cat([ties - 1, ties, ties + 1]).to(torch.int32).view(torch.float32).to(stored)
        source = torch.cat([source, source[::16] * (1 + 2**-30), source[::4096] ** 9])
    (publisher,) = publish_all(stack, {"all": source})
    for wanted in FLOATS:
        target, expected = torch.zeros(len(source), dtype=wanted), source.to(wanted)
        fetch(publisher.url, {"all": target})
        same = (bits(target) == bits(expected)) | (target.double().isnan() & expected.double().isnan())
        assert same.all(), f"to {wanted}: {source.double()[~same][:3]} gave {target.double()[~same][:3]}"


@pytest.mark.parametrize("stored, wanted", [("f4", "f2"), ("f2", "f4")])
def test_the_narrower_type_travels(stack, stored, wanted):
    (publisher,) = publish_all(stack, {"w": np.ones(1000, stored)})
    assert fetch(publisher.url, {"w": np.zeros(1000, wanted)}, **TCP)["bytes_received"] == 2000


def test_other_types_arrive_as_they_are(stack, options):
    source = {
        "steps": np.array(7),
        "mask": np.array([True, False, True]),
        "z": np.array([1 + 2j]),
        "b": b"abc",
    }
    target = {name: np.zeros_like(source[name]) for name in ("steps", "mask", "z")} | {"b": bytearray(3)}
    fetch(publish_all(stack, source)[0].url, target, **options)
    assert all(np.all(target[name] == source[name]) for name in source)


@pytest.mark.parametrize("tied_here", [False, True])
def test_tied_weights_are_kept_and_sent_once(stack, tied_here):
    embedding = torch.randn(100, 10)
    (publisher,) = publish_all(stack, {"embedding": embedding, "head": embedding.detach()})
    first = torch.zeros(100, 10)
    target = {"head": first, "embedding": first if tied_here else torch.zeros(10, 100).T}
    assert (
        fetch(publisher.url, target, **TCP)["bytes_received"] == publisher.metrics()["snapshot_bytes"] == 4000
    )
    assert all(torch.equal(tensor, embedding) for tensor in target.values())


def test_replicas_share_the_load(stack):
    ranks = publish_all(stack, model(1), model(1))
    fetch(ranks[0].url, model(), **TCP)
    assert [rank.metrics()["bytes_sent"] for rank in ranks] == [2 * MIB] * 2


def test_statistics_that_differ_between_replicas_all_come_from_the_lowest_rank(stack, options):
    replicas = [torch.nn.BatchNorm1d(4096) for _ in range(3)]
    for rank, replica in enumerate(replicas):
        replica(torch.arange(2.0 * 4096).view(2, 4096) * (rank + 1))
    ranks = publish_all(stack, *replicas)
    for names in replicas[0].state_dict(), ["weight", "running_var"]:
        expected = {name: replicas[0].state_dict()[name] for name in names}
        got = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        fetch(ranks[0].url, got, **options)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_model_of_100_000_tensors(stack):
    source, target = np.arange(300_000, dtype=np.float32).reshape(-1, 3), np.zeros((100_000, 3), np.float32)
    (publisher,) = publish_all(stack, {f"expert.{index}": row for index, row in enumerate(source)})
    with Subscriber(
        publisher.url, {f"expert.{index}": row for index, row in enumerate(target)}, **TCP
    ) as copy:
        copy.update()
        source[5] = -1
        assert copy.update(publisher.publish()) == 2
    np.testing.assert_array_equal(target, source)


@pytest.mark.parametrize("in_place", [False, True])
def test_only_changed_bits_travel(stack, in_place):
    numbers = np.random.default_rng(2)
    # Random bits have NaNs with every payload.
    words = numbers.integers(0, 1 << 16, 3 * MIB + 1, np.uint16)
    target = np.zeros(len(words), np.float16)
    (publisher,) = publish_all(stack, {"w": words.view(np.float16)})
    subscriber = stack.enter_context(Subscriber(publisher.url, {"w": target}, in_place=in_place, **TCP))

    def share_sent():
        before = subscriber.metrics()["bytes_received"]
        subscriber.update()
        np.testing.assert_array_equal(target.view(np.uint16), words)
        return (subscriber.metrics()["bytes_received"] - before) / words.nbytes

    def step(share):
        words[numbers.random(len(words)) < share] ^= 0x8001
        publisher.publish()

    assert share_sent() == 1
    for share, least, most in (0.02, 0.03, 0.05), (0, 0, 0.001), (1, 1, 1):
        step(share)
        assert least <= share_sent() <= most
    assert subscriber.metrics()["bytes_saved"] == publisher.metrics()["bytes_saved"] > 1.9 * words.nbytes

    step(0.02)
    step(0.02)
    assert share_sent() == 1, "it is two versions behind"

    # Staged, the base of a delta is not the target. The next test has the other case.
    if not in_place:
        target[::100_000] = 1
    step(0.02)
    assert share_sent() < 0.05


def test_a_delta_that_meets_what_the_user_has_written_in_place_is_replaced_by_all(stack):
    # Larger than the recent chunks that it keeps.
    source, target = model(1, 24), model(0, 24)
    (publisher,) = publish_all(stack, source)
    with Subscriber(publisher.url, target, in_place=True, **TCP) as subscriber:
        subscriber.update()
        target["layer0"][5] = 9
        subscriber.update(publisher.publish())
        assert values_in(target) == {1} and 25 * MIB <= subscriber.metrics()["bytes_received"] < 26 * MIB


def test_deltas_are_between_the_values_that_the_subscriber_sees(stack):
    source, target = torch.ones(1 << 16), torch.zeros(1 << 16, dtype=torch.bfloat16)
    (publisher,) = publish_all(stack, {"w": source})
    with Subscriber(publisher.url, {"w": target}, **TCP) as subscriber:
        subscriber.update()
        source += 1e-4
        source[9] = 2
        subscriber.update(publisher.publish())
        assert subscriber.metrics()["bytes_received"] < target.nbytes + 100
    assert torch.equal(target, source.bfloat16())


def test_versions(stack, options):
    url, source, target = free_url(), model(), model()
    subscriber = stack.enter_context(Subscriber(url, target, **options))
    with pytest.raises(tensorway.TimedOut, match="refused"):
        subscriber.update(timeout=0.2)
    waiting = stack.enter_context(ThreadPoolExecutor()).submit(subscriber.update, 5, PATIENCE)
    publisher = stack.enter_context(Publisher(source, url))
    assert [publisher.publish(), publisher.publish(), subscriber.version] == [1, 2, 0]
    fill(source, 7)
    assert publisher.publish(7) == 7
    fill(source, 8)
    assert waiting.result() == subscriber.update() == subscriber.update(3) == subscriber.version == 7
    with pytest.raises(tensorway.TimedOut, match="rank 0 has last published version 7"):
        subscriber.update(8, timeout=0.05)
    assert subscriber.version == 7 and values_in(target) == {7}
    for version in 7, 0, -1, 2**63:
        with pytest.raises(tensorway.InvalidArgument, match="version"):
            publisher.publish(version)
    assert publisher.publish() == subscriber.update() == 8 and values_in(target) == {8}


def test_a_version_exists_once_all_ranks_have_published_it(stack, options):
    url, halves, whole = free_url(), [np.zeros(2), np.zeros(2)], np.zeros(4)

    def start(rank):
        return stack.enter_context(
            Publisher({"w": Shard(halves[rank], [2 * rank], [4])}, url, rank=rank, world_size=2)
        )

    def step(rank, version):
        halves[rank][:] = version
        assert ranks[rank].publish() == version

    ranks = {1: start(1)}
    step(1, 1)
    ranks[0] = start(0)
    step(0, 1)
    subscriber = stack.enter_context(Subscriber(url, {"w": whole}, **options))
    assert subscriber.update(timeout=PATIENCE) == 1
    for version in range(2, 9):
        step(0, version)
    assert subscriber.update() == 1 and ranks[0].metrics()["snapshot_bytes"] == 3 * halves[0].nbytes
    for version in range(2, 9):
        step(1, version)
        assert set(whole) == {subscriber.version} and subscriber.update() in (2, version)
    assert subscriber.version == 8 and set(whole) == {8}


def test_a_prefetched_version_is_written_only_by_update_and_outlives_its_publisher(stack):
    for options in {}, TCP:
        target = model()
        with Publisher(model(1)) as publisher:
            subscriber = stack.enter_context(Subscriber(publisher.url, target, **options))
            future = subscriber.prefetch()
            with pytest.raises(tensorway.NotReady):
                future.wait(0.05)
            publisher.publish()
            assert future.wait(PATIENCE) == 1
        assert subscriber.version == 0 and values_in(target) == {0}
        assert subscriber.update(timeout=PATIENCE) == 1 and values_in(target) == {1}


def test_a_prefetch_of_a_later_version_holds_up_no_update(stack):
    (publisher,) = publish_all(stack, model(1))
    subscriber = stack.enter_context(Subscriber(publisher.url, model()))
    later = subscriber.prefetch(2)
    assert subscriber.update(timeout=PATIENCE) == 1
    publisher.publish()

    async def awaited():
        return await later

    assert asyncio.run(awaited()) == 2


def test_replaced_arrays_are_followed(stack):
    source = {"a": np.zeros(2), "b": torch.zeros(2)}
    target = {"a": np.zeros(2), "b": torch.zeros(2)}
    (publisher,) = publish_all(stack, source)
    subscriber = stack.enter_context(Subscriber(publisher.url, target))
    source["a"] = np.ones(2)
    subscriber.update(publisher.publish())
    source["b"].data = torch.ones(2)
    target["b"].share_memory_()
    subscriber.update(publisher.publish())
    assert values_in(target) == {1}
    source["a"] = np.ones(3)
    with pytest.raises(tensorway.InvalidArgument, match='from tensor "a" on'):
        publisher.publish()


def test_a_model_is_followed_wherever_its_parameters_go(stack):
    trainer, engine = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    publisher = stack.enter_context(Publisher(trainer))
    subscriber = stack.enter_context(Subscriber(publisher.url, engine))
    for change in (
        engine.double,
        lambda: trainer.double().float(),
        lambda: trainer.load_state_dict(torch.nn.Linear(3, 2).state_dict(), assign=True),
        lambda: engine.load_state_dict(torch.nn.Linear(3, 2).state_dict(), assign=True),
    ):
        change()
        torch.nn.init.normal_(trainer.weight)
        subscriber.update(publisher.publish(), PATIENCE)
        assert torch.equal(engine.weight.float(), trainer.weight)

    engine.register_state_dict_post_hook(lambda _, state, *rest: state.update(bias=state["bias"].clone()))
    with pytest.raises(tensorway.InvalidArgument, match="makes new tensors"):
        Subscriber(publisher.url, engine)


def test_aliases_of_a_parameter_that_has_moved_are_refused(stack):
    trainer, engine = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    sources = trainer.state_dict()
    publisher = stack.enter_context(Publisher(sources))
    row = {"weight": Shard(engine.weight.detach()[1:], (1, 0), (2, 3))}
    subscriber = stack.enter_context(Subscriber(publisher.url, row))
    loss = trainer(engine(torch.ones(3, 3)).T).sum()
    assert subscriber.update(publisher.publish(), PATIENCE) == 1 and loss.grad_fn

    del loss
    for module, call in (trainer, publisher.publish), (engine, subscriber.update):
        module.double().float()
        with pytest.raises(tensorway.InvalidArgument, match='"weight" is no longer the memory of its param'):
            call()
    sources.update(trainer.state_dict())
    assert publisher.publish() == 2

    # Neither a model that is gone nor one that moved beforehand has left anything stale.
    masters = engine.state_dict()
    engine.half()
    del trainer, module
    assert publisher.publish() == 3 and stack.enter_context(Publisher(masters)).publish() == 1


def test_a_tensor_that_changes_its_layout_in_the_same_memory_is_followed(stack):
    source, target = torch.arange(4.0).view(2, 2), torch.zeros(2, 2)
    (publisher,) = publish_all(stack, {"w": source})
    subscriber = stack.enter_context(Subscriber(publisher.url, {"w": target}))
    for tensor in source, target:
        tensor.t_()
        subscriber.update(publisher.publish())
        assert torch.equal(source, target)


def test_autograd_learns_of_an_update(stack):
    weight = torch.ones(3, requires_grad=True)
    with Subscriber(publish_all(stack, {"w": torch.zeros(3)})[0].url, {"w": weight}) as subscriber:
        loss = (weight * weight).sum()
        subscriber.update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_ranks_that_listen_on_a_wildcard_are_reached_where_rank_0_is():
    script = """
        import subprocess
        import numpy as np
        from tensorway.weights import Publisher, Subscriber

        subprocess.run("PATH=$PATH:/usr/sbin:/sbin ip link set lo up", shell=True, check=True)
        ranks = [Publisher({str(n): np.ones(1)}, "tcp://0.0.0.0:9", rank=n, world_size=2) for n in range(2)]
        assert [rank.publish() for rank in ranks] == [1, 1]
        target = {"0": np.zeros(1), "1": np.zeros(1)}
        Subscriber("tcp://127.0.0.2:9", target).update()
        assert target == {"0": 1, "1": 1}
    """
    run_unshared(["--net"], script)


def test_a_subscriber_that_cannot_map_the_snapshot_says_so_and_takes_a_pipe(stack):
    (publisher,) = publish_all(stack, {"w": np.ones(1)})
    script = f"""
        import numpy as np
        from tensorway.weights import Subscriber

        Subscriber("{publisher.url}", target := {{"w": np.zeros(1)}}).update()
        assert target == {{"w": 1}}
    """
    assert "its weights go through a pipe" in run_unshared(["--pid", "--fork", "--mount-proc"], script)


def test_a_signal_handler_may_close_the_subscriber_that_it_interrupts():
    run = run_script("""
        import signal
        import tensorway
        from tensorway import weights

        publisher = weights.Publisher({})
        subscriber = weights.Subscriber(publisher.url, {})
        signal.signal(signal.SIGALRM, lambda *_: subscriber.close())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        subscriber.update()
    """)
    assert "Closed: the publisher or subscriber is closed" in run.stderr


@pytest.mark.parametrize("channel", ["basic", "striped"])
def test_over_tls(stack, channel):
    config, target = {"transports": ["tls"], "channels": [channel]}, model()
    publisher = stack.enter_context(Publisher(model(1), **config))
    publisher.publish()
    assert fetch(publisher.url, target, **config)["bytes_received"] == 4 * MIB and values_in(target) == {1}


def test_metrics_show_the_path_the_versions_and_the_lag(stack, options):
    (publisher,) = publish_all(stack, model(1))
    subscriber = stack.enter_context(Subscriber(publisher.url, model(), **options))
    subscriber.update()
    publisher.publish(4)
    until(lambda: subscriber.metrics()["lag"] == publisher.metrics()["lag"] == 3)
    metrics = subscriber.metrics()
    assert (metrics["version"], metrics["newest_version"], publisher.metrics()["subscribers"]) == (1, 4, 1)
    by_pipe = 4 * MIB if options else 0
    assert (metrics["bytes_received"], metrics["bytes_from_shared_memory"]) == (by_pipe, 4 * MIB - by_pipe)
    assert f"\ntensorway_weights_publisher_bytes_sent_total {by_pipe}\n" in publisher.prometheus()
    assert "\ntensorway_weights_subscriber_lag 3\n" in subscriber.prometheus()


def test_closing_ends_waits_and_frees_everything(options):
    def resources():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("tensorway-weights")

    def use_and_close():
        with Publisher(model(1)) as publisher, Subscriber(publisher.url, model(), **options) as subscriber:
            subscriber.update(publisher.publish())
            future = subscriber.prefetch(2)
        for call in future.wait, subscriber.update, publisher.publish:
            with pytest.raises(tensorway.Closed):
                call()
        assert subscriber.version == 1

    use_and_close()
    gc.collect()
    before = resources()
    use_and_close()
    assert resources() == (before[0], 0)


def test_it_needs_no_torch_and_survives_a_fork_and_an_exit_without_closing():
    run = run_script("""
        import os, sys, warnings
        import numpy as np
        import tensorway
        from tensorway import weights

        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        source, target = {"w": np.arange(3.0)}, {"w": np.zeros(3)}
        publisher = weights.Publisher(source)
        subscriber = weights.Subscriber(publisher.url, target)
        subscriber.update(publisher.publish())
        if os.fork() == 0:
            try:
                publisher.publish()
            except tensorway.Closed:
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        assert subscriber.update(publisher.publish()) == 2 and target["w"][2] == 2
        subscriber.prefetch(3)
        assert "torch" not in sys.modules
    """)
    assert (run.returncode, run.stderr) == (0, "")
