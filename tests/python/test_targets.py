"""The rules for what receives, gets and puts may read and write."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from harness import PATIENCE, run_script

import tensorway
from tensorway._arrays import host_targets

LARGE = 1 << 20


@pytest.fixture(params=["receive", "get", "put"])
def move(request, pair, context):
    """Moves `source` into `target` in one of the three ways."""

    def move(source, target):
        if request.param == "receive":
            pair[0].send(source)
            pair[1].next().wait(PATIENCE).receive(target).wait(PATIENCE)
        elif request.param == "get":
            with context.expose(source) as exposure:
                context.prepare_get(exposure.handle, target).wait(PATIENCE).post().wait(PATIENCE)
        else:
            with context.expose(target, writable=True) as exposure:
                handle = pickle.loads(pickle.dumps(exposure.handle))
                context.prepare_put(handle, source).wait(PATIENCE).post().wait(PATIENCE)

    return move


@pytest.mark.parametrize(
    "alias",
    [
        lambda weight: weight,
        lambda weight: weight.detach()[:],
        lambda weight: weight.detach().numpy(),
        torch.Tensor.share_memory_,
    ],
)
def test_a_write_fails_the_backward_pass_that_needs_the_old_value(move, alias):
    weight = torch.nn.Parameter(torch.ones(4))
    target = alias(weight)
    loss = weight.square().sum()
    move(torch.full((4,), 5.0), target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    weight.square().sum().backward()
    assert weight.grad.tolist() == [10] * 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_counts_in_any_mode(pair, mode):
    weight = torch.nn.Parameter(torch.ones(4))
    loss = weight.square().sum()
    with mode():
        pair[0].send(torch.zeros(4))
        pair[1].receive(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_put_counts_when_it_lands_and_only_for_its_target(context):
    weights = [torch.nn.Parameter(torch.ones(4)) for _ in range(2)]
    exposure = context.expose(weights, writable=True)
    put = context.prepare_put(exposure.handle, torch.zeros(4), [(1, 0, 0, 0, 16)]).wait(PATIENCE)
    for _ in range(2):
        losses = [weight.square().sum() for weight in weights]
        put.post().wait(PATIENCE)
        losses[0].backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[1].backward()


def test_a_get_counts_both_when_it_is_posted_and_when_it_has_landed(context):
    weight = torch.nn.Parameter(torch.ones(LARGE))
    exposure = context.expose(torch.zeros(LARGE))
    before = weight._version
    context.prepare_get(exposure.handle, weight).wait(PATIENCE).post().wait(PATIENCE)
    # The second is for a graph that was recorded meanwhile.
    assert weight._version >= before + 2


def test_reading_counts_as_no_write(move):
    weight = torch.nn.Parameter(torch.ones(4))
    loss = weight.square().sum()
    move(weight, torch.zeros(4))
    loss.backward()
    assert weight.grad.tolist() == [2] * 4


def test_inference_tensors_are_targets(move):
    with torch.inference_mode():
        target = torch.zeros(4)
        move(torch.ones(4), target)
    move(torch.full((2,), 2.0), target[2:])
    assert target.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("size", [4, LARGE])
@pytest.mark.parametrize("tied_target", [True, False])
def test_tied_weights_land(move, size, tied_target):
    source, first = torch.arange(float(size)), torch.zeros(size)
    target = {
        "embedding": first,
        "norm": torch.zeros(2),
        "head": first[:] if tied_target else torch.zeros(size),
    }
    sent = {"embedding": source, "norm": torch.ones(2), "head": source.detach()}
    move(sent, target)
    torch.testing.assert_close(target, sent)


def test_tied_weights_travel_once(pair):
    sender, receiver = pair
    source = np.ones(LARGE, np.uint8)
    sender.send({"embedding": source, "head": source[:]})
    incoming = receiver.next().wait(PATIENCE)
    assert incoming._descriptor.buffers() == [(LARGE, None)]
    embedding, head = map(np.asarray, incoming.receive().wait(PATIENCE).arrays.values())
    assert embedding.all() and head.all() and not np.shares_memory(embedding, head)


@pytest.mark.parametrize("direction", ["prepare_get", "prepare_put"])
def test_tied_weights_are_got_and_put_once(direction):
    with tensorway.Context(metrics=True) as owner, tensorway.Context(metrics=True) as peer:
        exposure = owner.expose([np.ones(LARGE, np.uint8)] * 2, writable=True)
        local = [np.ones(LARGE, np.uint8)] * 2
        getattr(peer, direction)(exposure.handle, local).wait(PATIENCE).post().wait(PATIENCE)
        channels = [channel for each in peer.metrics().values() for channel in each["channels"].values()]
        assert LARGE <= sum(each["bytes_sent"] + each["bytes_received"] for each in channels) < 2 * LARGE


def test_views_of_one_array_in_different_orders_are_not_tied(pair):
    square = np.arange(4).reshape(2, 2)
    sent = [square, square.T, square[::-1], square.T, square.ravel()]
    pair[0].send(sent)
    assert [np.asarray(each).tolist() for each in pair[1].receive().arrays] == [
        each.tolist() for each in sent
    ]


def test_a_failed_receive_of_tied_arrays_raises(pair):
    sender, receiver = pair
    with pytest.raises(tensorway.TimedOut):
        sender.send([bytes(8 * LARGE)] * 2, timeout=0.01).wait(PATIENCE)
    with pytest.raises(tensorway.TimedOut):
        receiver.receive()


def test_distinct_sources_are_refused_for_a_tied_target(move):
    target = torch.zeros(4)
    with pytest.raises(tensorway.InvalidArgument, match="array 'a' and array 'b' are tied"):
        move({"a": torch.ones(4), "b": torch.full((4,), 2.0)}, {"a": target, "b": target.numpy()})
    assert not target.any()


def test_overlapping_targets_are_refused(move):
    target, source = np.zeros(8), [np.ones(4), np.ones(0), np.ones(4)]
    with pytest.raises(tensorway.InvalidArgument, match="array 0 and array 2 overlap"):
        move(source, [target[3:7], target[1:1], target[:4]])
    assert not target.any()


def test_adjacent_targets_and_overlapping_sources_are_taken(move):
    source, target = np.arange(5.0), np.zeros(8)
    move([source[:4], source[:0], source[1:]], [target[4:], target[1:1], target[:4]])
    assert target.tolist() == [1, 2, 3, 4, 0, 1, 2, 3]


def test_pieces_may_overlap_only_where_they_are_read(context):
    exposed, local = bytearray(b"abcdefgh"), bytearray(b"12345678")
    exposure = context.expose(exposed, writable=True)
    there, here = [(0, 0, 0, 0, 4), (0, 3, 0, 4, 4)], [(0, 0, 0, 0, 4), (0, 4, 0, 3, 4)]
    for prepare, pieces in (context.prepare_get, here), (context.prepare_put, there):
        with pytest.raises(tensorway.InvalidArgument, match="piece 0 and piece 1 overlap"):
            prepare(exposure.handle, local, pieces).wait(PATIENCE)
    context.prepare_get(exposure.handle, local, there + there).wait(PATIENCE).post().wait(PATIENCE)
    context.prepare_put(exposure.handle, local, here).wait(PATIENCE).post().wait(PATIENCE)
    assert (local, exposed) == (b"abcddefg", b"abcdddef")


class Unversioned:
    """A producer from before DLPack 1, with no other protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class UnversionedWithInterface(Unversioned):
    @property
    def __array_interface__(self):
        return self.array.__array_interface__


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "make",
    [
        jnp.array,
        lambda array: jnp.array(array, jnp.bfloat16),
        lambda array: np.asarray(jnp.array(array)),
        lambda array: array[0],
        read_only,
        Unversioned,
        bytes,
    ],
)
def test_an_immutable_array_is_never_written(move, make):
    with pytest.raises(tensorway.InvalidArgument, match="read-only"):
        move(make(np.ones(3, np.float32)), make(np.zeros(3, np.float32)))


def test_an_unversioned_capsule_is_written_if_another_protocol_allows_it(move):
    target = np.zeros(3)
    move(Unversioned(np.ones(3)), UnversionedWithInterface(target))
    assert target.all()


class Scaled(torch.Tensor):
    pass


def scaled():
    tensor = torch.ones(2).as_subclass(Scaled)
    tensor.scale = 0.5
    return tensor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: np.ma.masked_array([1, 2], [True, False]), "MaskedArray"),
        (lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), "MaskedTensor"),
        (lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2)), "FakeTensor"),
        (scaled, r"Scaled.*\(scale\)"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.eye(2).to_sparse(), "sparse_coo"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), "nested"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), "resolve_conj"),
        (lambda: torch._neg_view(torch.ones(2)), "resolve_neg"),
    ],
)
def test_an_array_that_is_more_than_its_bytes_is_refused_by_name(move, make, text):
    for source, target in (make(), np.zeros(2)), (np.zeros(2), make()):
        with pytest.raises(tensorway.InvalidArgument, match=text):
            move(source, target)


def test_a_dtensor_is_refused_by_name():
    run = run_script(
        """
        import torch, tensorway
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh

        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        weight = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)])
        context = tensorway.Context()
        context.expose(weight.to_local())
        context.expose({"weight": weight})
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert "array 'weight': it is a DTensor" in run.stderr and "to_local()" in run.stderr


def test_subclasses_that_are_only_their_bytes_are_taken(move, tmp_path):
    target = np.memmap(tmp_path / "file", np.float32, "w+", shape=2)
    move(torch.ones(2).as_subclass(Scaled), target)
    parameter = copy.deepcopy(torch.nn.Parameter(torch.zeros(2)))
    parameter.group = "a label"
    move(target, parameter)
    assert parameter.tolist() == [1, 1]


def test_host_targets_have_the_same_rules():
    array = np.zeros(4)
    assert [view.layout for view in host_targets([array, array], sources=[0, 0])] == [("float64", (4,))] * 2
    for arrays, text in [
        ([array, array], "tied"),
        ([array, array[1:]], "overlap"),
        ([array[::2]], "not contiguous"),
        ([jnp.zeros(2)], "read-only"),
    ]:
        with pytest.raises(tensorway.InvalidArgument, match=text):
            host_targets(arrays)
