"""Weights from and to GPUs, on real ones or on the stand-in."""

import pytest
import torch
from devices import Gpus, capturing, stalled
from harness import PATIENCE, run_workers
from test_array_devices import sharing
from weights_peers import TCP

import tensorway
from tensorway import weights

LINKS = [{}, TCP, TCP | {"in_place": True}]


def check_views_and_casts(rank, kind):
    gpus = Gpus(kind)
    sharing(kind, "torch")
    torch.manual_seed(0)
    wholes = {
        name: torch.randn(shape) for name, shape in [("large", (700, 600)), ("q", (8, 4)), ("k", (8, 4))]
    }
    source = {
        "large": wholes["large"].to(gpus[0]),
        "q": wholes["q"].T.contiguous().to(gpus[1]).T,
        "k": wholes["k"],
    }
    with weights.Publisher(source) as publisher:
        for options in LINKS:
            fused = torch.zeros(8, 16, dtype=torch.bfloat16).to(gpus[0])
            part = torch.zeros(600, 500, dtype=torch.float64).to(gpus[1]).T
            target = {
                "q": fused[:, :4],
                "k": fused[:, 8::2],
                "large": weights.Shard(part, (200, 0), (700, 600)),
            }
            with weights.Subscriber(publisher.url, target, **options) as subscriber:
                for _ in range(2):
                    wholes["large"][300:303] = float(subscriber.version)
                    source["large"][300:303].fill_(subscriber.version)
                    subscriber.update(publisher.publish(), PATIENCE)
                    expected = torch.zeros(8, 16)
                    expected[:, :4], expected[:, 8::2] = wholes["q"], wholes["k"]
                    assert torch.equal(fused.cpu(), expected.bfloat16())
                    assert torch.equal(part.cpu(), wholes["large"][200:].double())


def test_views_and_casts_on_gpus(kind):
    run_workers(check_views_and_casts, 1, kind)


def check_stream_order(rank, kind, way):
    device, share = Gpus(kind)[0], sharing(kind, way)
    source, target, copy = (torch.empty(1 << 18, device=device).fill_(0) for _ in range(3))
    with weights.Publisher({"w": share(source)}) as publisher:
        for options in LINKS:
            with weights.Subscriber(publisher.url, {"w": share(target)}, **options) as subscriber:
                # On a stream of its own, which no copy follows by accident.
                with torch.Stream(device) as stream:
                    Gpus(kind).slow_kernel(device)
                    source.fill_(3)
                    publisher.publish()
                    source.fill_(4)

                    with stalled(device):
                        target.fill_(5)
                        copy.copy_(target)
                        with pytest.raises(tensorway.TimedOut):
                            subscriber.update(timeout=0.1)
                    Gpus(kind).slow_kernel(device)
                    target.fill_(6)
                    subscriber.update(timeout=PATIENCE)
                    stream.synchronize()
                assert [tensor.cpu().unique().tolist() for tensor in (copy, target)] == [[5], [3]]


@pytest.mark.parametrize("way", ["torch", "dlpack"])
def test_weights_are_ordered_by_the_current_stream(kind, way):
    if (kind, way) == ("cuda", "dlpack"):
        pytest.skip("our own producer is for the stand-in")
    run_workers(check_stream_order, 1, kind, way)


def check_beside_a_capture(rank, kind):
    gpus = Gpus(kind)
    sharing(kind, "torch")
    target = torch.empty(1000, device=gpus[0])
    with weights.Publisher({"w": torch.ones(1000)}) as publisher:
        subscriber = weights.Subscriber(publisher.url, {"w": target})
        with capturing(gpus, gpus[0]):
            subscriber.update(publisher.publish(), PATIENCE)
    assert target.cpu().unique().tolist() == [1]


def test_an_update_spoils_no_other_threads_capture(kind):
    run_workers(check_beside_a_capture, 1, kind)
