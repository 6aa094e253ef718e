import math

import pytest
import torch
from harness import PATIENCE, echo, until
from prometheus_client.parser import text_string_to_metric_families

import tensorway
from tensorway import rpc

SIZE = 1 << 20


def test_calls_are_counted_by_peer_and_channel(workers, tmp_path):
    for _ in range(5):
        rpc.rpc_sync("w1", echo, (torch.ones(SIZE, dtype=torch.uint8),))
    waiting = rpc.rpc_async("w2", until, ((tmp_path / "go").exists,))
    with pytest.raises(tensorway.TimedOut):
        rpc.rpc_sync("w2", until, ((tmp_path / "go").exists,), timeout=0.01)
    metrics = rpc.get_context().metrics()
    (tmp_path / "go").touch()
    waiting.wait()

    assert (metrics["w2"]["calls_in_flight"], metrics["w2"]["call_errors"]) == (1, 1)
    peer = metrics["w1"]
    assert (peer["transport"], peer["calls_in_flight"], peer["call_errors"], peer["pipes_lost"]) == (
        "shm",
        0,
        0,
        0,
    )
    assert peer["messages_sent"] >= 5 and 5 * SIZE < peer["bytes_received"] < 6 * SIZE
    latency = peer["call_latency"]
    assert (
        latency["count"] == latency["buckets"][math.inf] == 5
        and latency["buckets"][1e-6] == 0 < latency["sum"]
    )
    channel = peer["channels"]["shm"]
    assert (channel["messages_sent"], channel["bytes_received"], channel["latency"]["count"]) == (
        5,
        5 * SIZE,
        5,
    )

    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(rpc.get_context().prometheus())
        for sample in family.samples
    }
    assert samples["tensorway_channel_bytes_sent_total", "w1", "shm"] == 5 * SIZE
    assert samples["tensorway_call_latency_seconds_bucket", "w1", "+Inf"] == 5
    assert any(key[:3] == ("tensorway_route_info", "w1", "shm") for key in samples)


def test_queues_and_errors():
    with (
        tensorway.Context(channels=["local", "basic"]) as here,
        tensorway.Context(channels=["local", "basic"]) as there,
    ):
        listener = there.listen()
        sender = here.connect(listener.url)
        receiver = listener.accept().wait(PATIENCE)
        sends = [sender.send(bytes(SIZE)) for _ in range(3)]
        until(lambda: here.metrics()[listener.url]["channels"].get("local", {}).get("queue_depth") == 3)
        until(lambda: [peer["receive_queue_depth"] for peer in there.metrics().values()] == [3])
        assert here.metrics()[listener.url]["send_queue_depth"] == 3
        for send in sends:
            receiver.receive()
            send.wait(PATIENCE)
        with pytest.raises(tensorway.TimedOut):
            sender.send(bytes(SIZE), timeout=0.01).wait(PATIENCE)
        peer = here.metrics()[listener.url]
        assert (peer["send_queue_depth"], peer["channels"]["local"]["errors"]) == (0, 1)
        assert peer["routes"][0] == {"source": "cpu", "target": "cpu", "min_bytes": 0, "channel": "local"}


def test_they_can_be_switched_off():
    with (
        tensorway.Context(metrics=False) as context,
        context.listen() as listener,
        context.connect(listener.url) as pipe,
    ):
        pipe.send().wait(PATIENCE)
        assert (context.metrics(), context.prometheus()) == ({}, "")
