"""Wrong targets, ranks that disagree, and strangers. Both ends are in this process."""

import numpy as np
import pytest
import torch
from harness import PATIENCE
from weights_peers import fetch, model, publish_all

import tensorway
from tensorway.weights import Publisher, Shard, Subscriber


def test_ranks_that_disagree_on_the_version(stack):
    first, second = publish_all(stack, {}, {})
    first.publish(10)
    for call in lambda: second.publish(11), lambda: fetch(first.url, {}):
        with pytest.raises(
            tensorway.InvalidArgument, match="rank 0 has published 10, and rank 1 has gone from 1 to 11"
        ):
            call()


def test_a_rank_whose_publish_has_failed_must_say_which_version_is_next(stack):
    models = {"a": np.ones(1)}, {"b": np.ones(1)}
    first, second = publish_all(stack, *models)
    models[1]["b"] = np.ones(2)
    with pytest.raises(tensorway.InvalidArgument, match="no longer"):
        second.publish()
    assert first.publish() == 2
    models[0]["a"], models[1]["b"] = np.full(1, 3.0), np.full(1, 3.0)
    with pytest.raises(tensorway.InvalidArgument, match=r"pass the version.*no longer"):
        second.publish()
    assert first.publish() == second.publish(3) == 3
    fetch(first.url, target := {"a": np.zeros(1), "b": np.zeros(1)})
    assert target == {"a": 3, "b": 3}
    assert first.publish() == second.publish() == 4


SAME = np.zeros(4)


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"nope": np.zeros(4)}, 'publishes no tensor "nope"'),
        ({"a": np.zeros(5)}, r'tensor "a" is float64\[4\] at the trainer, and float64\[5\] here'),
        ({"a": np.zeros(4, np.int64)}, 'tensor "a" .* only floating-point types are cast'),
        ({"half": np.zeros(4)}, r'part of tensor "half" of shape \[2\] at offset \[2\]'),
        ({"a": SAME, "b": SAME}, 'tensor "a" and tensor "b" are tied, but their sources are not'),
        ({"a": SAME, "b": SAME[::-1]}, 'tensor "." and tensor "." overlap'),
        ({"a": torch.zeros(1).expand(4)}, 'target of tensor "a" overlap'),
        ({"a": Shard(np.zeros(2), [3], [4])}, 'shard of tensor "a", .* does not lie within'),
        ({"a": np.broadcast_to(0.0, 4)}, "'a'.*read-only"),
    ],
)
def test_a_wrong_target_is_named_before_anything_is_written(stack, wrong, message):
    source = {name: np.ones(4) for name in ("good", "a", "b")} | {"half": Shard(np.ones(2), [0], [4])}
    good = np.zeros(4)
    with pytest.raises(tensorway.InvalidArgument, match=message):
        fetch(publish_all(stack, source)[0].url, {"good": good} | wrong, in_place=True)
    assert not good.any()


@pytest.mark.parametrize("other", [np.ones(5), np.ones(4, np.float32)])
def test_ranks_that_disagree_on_a_tensor(stack, other):
    first = stack.enter_context(Publisher({"w": np.ones(4)}, world_size=2))
    second = stack.enter_context(Publisher({"w": other}, first.url, rank=1, world_size=2))
    for call in second.publish, first.publish, lambda: fetch(first.url, {}):
        with pytest.raises(
            tensorway.InvalidArgument, match=r'disagree on tensor "w": it is float64\[4\] on rank 0'
        ):
            call()


def test_ranks_that_do_not_belong(stack):
    url = publish_all(stack, {}, {})[0].url
    for arguments, message in [
        ({"rank": 1, "world_size": 3}, "disagree on world_size"),
        ({"rank": 1, "world_size": 2}, "has joined as rank 1 already"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size"),
    ]:
        with (
            pytest.raises(tensorway.InvalidArgument, match=message),
            Publisher({}, url, **arguments) as other,
        ):
            other.publish()
    with pytest.raises(tensorway.InvalidArgument, match="needs the URL"):
        Publisher({}, rank=1, world_size=2)
    with pytest.raises(tensorway.InvalidArgument, match="not a URL"):
        Subscriber("trainer0", {})


def test_the_secret_applies(stack):
    publisher = stack.enter_context(Publisher(model(1), secret="the trainer's secret"))
    publisher.publish()
    with pytest.raises(tensorway.InvalidArgument, match="secret"):
        fetch(publisher.url, model(), secret="somebody else's secret")
    fetch(publisher.url, model(), secret="the trainer's secret")


def test_a_stranger_is_refused_and_the_publisher_goes_on(stack, context):
    (publisher,) = publish_all(stack, model(1))
    pipe = context.connect(publisher.url)
    pipe.send([], metadata=b"hello")
    assert b"does not speak" in pipe.receive(timeout=PATIENCE).metadata
    fetch(publisher.url, model())
