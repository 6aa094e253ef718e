"""Results that land in the caller's tensors."""

import os

import pytest
import torch
from harness import echo, frozen
from torch import nn

import tensorway
from tensorway import autograd, rpc


def make_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(1024, 1024), nn.Linear(1024, 1024))
    model[3].weight = model[2].weight
    return model


def weights(seed):
    return dict(reversed(make_model(seed).state_dict().items()))


@rpc.functions.async_execution
def weights_later(seed):
    return rpc.rpc_async("w2", weights, (seed,))


WAYS = {
    "sync": lambda out: rpc.rpc_sync("w1", weights, (1,), out=out),
    "async": lambda out: rpc.rpc_async("w1", weights_later, (1,), out=out).wait(),
    "by name": lambda out: rpc.rpc_sync("w1", f"{__name__}.weights", (1,), out=out),
    "to_here": lambda out: rpc.remote("w1", weights, (1,)).to_here(out=out),
    "own": lambda out: rpc.RRef(weights(1)).to_here(out=out),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_state_dict_lands_by_name_whatever_its_layout(workers, way):
    model = make_model(0).to(memory_format=torch.channels_last)
    out = model.state_dict()
    result = WAYS[way](out)
    torch.testing.assert_close(model.state_dict(), make_model(1).state_dict())
    assert list(result) == list(weights(1)) and all(result[name].is_set_to(out[name]) for name in out)


def test_tied_weights_travel_once(workers):
    def received():
        return rpc.get_context().metrics()["w1"]["bytes_received"]

    rpc.rpc_sync("w1", int)
    before = received()
    rpc.rpc_sync("w1", weights, (1,), out=make_model(0).state_dict())
    assert 4 << 20 < received() - before < 5 << 20


def labelled():
    weight = nn.Parameter(torch.ones(1 << 20))
    weight.label = "first"
    return weight


def test_a_tensor_with_attributes_travels_once(workers):
    rpc.rpc_sync("w1", int)
    before, out = rpc.get_context().metrics()["w1"]["bytes_received"], torch.zeros(1 << 20)
    result = rpc.rpc_sync("w1", labelled, out=out)
    assert out.all() and result.label == "first" and result.data_ptr() == out.data_ptr()
    assert rpc.get_context().metrics()["w1"]["bytes_received"] - before < 5 << 20


def test_the_rest_of_a_result_comes_as_usual(workers):
    source = torch.arange(6.0).view(2, 3)
    first, second = nn.Parameter(torch.zeros(3, 2)), torch.zeros(3, 2)
    empty = torch.zeros(0, 3)
    sent = {"version": 7, "parts": [source, (turned := source.T), turned], 5: source[:0]}
    result = rpc.rpc_sync("w1", echo, (sent,), out={"parts": [None, first, second], 5: empty})
    torch.testing.assert_close(result, sent)
    assert first.tolist() == second.tolist() == turned.tolist()


def test_operators_land_too(workers):
    values, indices = torch.zeros(2), torch.zeros(2, dtype=torch.int64)
    rpc.rpc_sync("w1", torch.max, (torch.tensor([[1.0, 2], [4, 3]]), 1), out=(values, indices))
    assert (values.tolist(), indices.tolist()) == ([2, 4], [1, 0])
    assert rpc.remote("w1", torch.neg, (values,)).to_here(out=values).tolist() == values.tolist() == [-2, -4]


@pytest.mark.parametrize(
    ("second", "text"),
    [
        ({"b": torch.ones(3)}, r"out\['b'\]: it has sizes \[3\]"),
        ({"b": torch.ones(2, dtype=torch.int32)}, "type Int, and the target"),
        ({"b": "text"}, "no dense tensor"),
        ({"b": torch.ones(2).to_sparse()}, "no dense tensor"),
        ({}, "no dense tensor"),
    ],
)
def test_a_mismatch_writes_nothing(workers, second, text):
    out = {"a": torch.zeros(1 << 20), "b": torch.zeros(2)}
    with pytest.raises(tensorway.InvalidArgument, match=text):
        rpc.rpc_sync("w1", echo, ({"a": torch.ones(1 << 20)} | second,), out=out)
    assert not any(tensor.any() for tensor in out.values())


def fail_with(tensor):
    raise KeyError(tensor)


def test_an_exceptions_tensor_does_not_land(workers):
    out = torch.zeros(2)
    with pytest.raises(KeyError):
        rpc.rpc_sync("w1", fail_with, (torch.ones(2),), out=out)
    assert not out.any()


def test_bad_targets_are_refused(workers):
    base = torch.zeros(4)
    for out, error, text in [
        (base[::2], ValueError, "one stretch of memory"),
        ([base[:3], base[2:]], ValueError, r"out\[1\] overlaps out\[0\]"),
        ([base, base], ValueError, "the results do not"),
        ([], ValueError, "no tensor"),
        ({(1, 2): base}, ValueError, "strings or integers"),
        (nn.ReLU(), TypeError, "not ReLU"),
        ([base, nn.ParameterList([base])], TypeError, "not ParameterList"),
    ]:
        with pytest.raises(error, match=text):
            rpc.rpc_sync("w1", echo, ([base + 1, base + 2],), out=out)
    assert not base.any()


def test_autograd_notices_the_write_and_stops_at_it(workers):
    leaf, out = torch.ones(2, requires_grad=True), torch.ones(2)
    stale = (leaf * out).sum()
    with autograd.context():
        assert not rpc.rpc_sync("w1", torch.neg, (leaf,), out=out).requires_grad
    assert out.tolist() == [-1, -1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_a_subclass_that_is_more_than_its_bytes_is_refused_by_name(workers):
    out = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))
    with pytest.raises(tensorway.InvalidArgument, match="cannot take a Wrapper"):
        rpc.rpc_sync("w1", torch.ones, (2,), out={"weight": out})


def test_a_graph_from_during_the_call_notices_the_write_too(workers):
    leaf, out = torch.ones(2, requires_grad=True), torch.ones(2)
    with frozen(rpc.rpc_sync("w1", os.getpid)):
        call = rpc.rpc_async("w1", torch.zeros, (2,), out=out)
        stale = (leaf * out).sum()
    call.wait()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(0)])
def test_a_target_whose_storage_moves_fails_the_call_and_harms_nothing(workers, move):
    out = torch.zeros(1 << 24)
    with frozen(rpc.rpc_sync("w1", os.getpid)):
        call = rpc.rpc_async("w1", torch.ones, (1 << 24,), out=out)
        move(out)
        others = [torch.zeros(1 << 24) for _ in range(2)]
    with pytest.raises(tensorway.InvalidArgument, match="has moved"):
        call.wait()
    assert not any(other.any() for other in others)


def test_a_target_that_is_given_other_data_leaves_its_memory_behind(workers):
    out = nn.Parameter(torch.zeros(1 << 22))
    with frozen(rpc.rpc_sync("w1", os.getpid)):
        call = rpc.rpc_async("w1", torch.ones, (1 << 22,), out=out)
        out.data = torch.zeros(1 << 22)
    assert call.wait().all() and not out.any()
