"""Operators, remote functions, autograd and fetches on a mesh."""

import copy
import gc
import queue
import re
import threading
import weakref

import pytest
import torch
from harness import PATIENCE
from meshes import fetch, fetch_all, is_real, numbers, remote, wait_for_file
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tensorway import mesh


def assert_close(fetched, expected):
    with mesh.active_mesh(None):
        torch.testing.assert_close(fetched, expected)


def writes_through_views(x):
    x[1:, ::2] = 7
    x.t()[0].mul_(2)
    x[x > 9] = -1
    return x


def changes_shapes(x):
    kept = x.detach()
    return x.t_().unsqueeze_(0), kept, torch.add(kept, 1, out=torch.empty(0)), kept.clone().resize_(2, 3)


def normalises(x):
    layer = nn.BatchNorm1d(4)
    return layer(x).detach(), layer.running_var, layer.num_batches_tracked


OPERATIONS = {
    "factories": lambda x: (torch.eye(3), torch.full((2,), 3j), torch.linspace(0, 1, 5), torch.empty(0, 2)),
    "constants": lambda x: (torch.tensor([[1, 2]]), torch.as_tensor(2.5), x.new_tensor([True]), x[[0, 2]]),
    "numbers": lambda x: (
        x.long() + 1,
        x.long() + 1.5,
        2 - x,
        2**x,
        x // 2,
        x.half() * 3,
        x > 2,
        x.bool() + True,
    ),
    "products": lambda x: (x @ x.T, torch.einsum("ij,kj->ik", x, x), x.sum(0), x.var(), x.norm(dim=1)),
    "tuples": lambda x: (x.max(1).indices, *x.sort(descending=True), *x.split(3, 1), *x.unbind()),
    "lists": lambda x: (torch.cat([x, x]), torch.stack([x, x], 2), *torch._foreach_mul([x, x[0]], [2, 3.5])),
    "layouts": lambda x: (x.T.contiguous().view(-1), x.expand(2, 3, 4), x.view(torch.int32), x[1:].clone()),
    "complex": lambda x: (
        torch.complex(x, x).conj() * 2,
        torch.complex(x, x).conj().imag + 1,
        torch.fft.rfft(x),
    ),
    "values": lambda x: (
        x[1, 1].item(),
        bool(x.any()),
        x.tolist(),
        x.equal(x),
        x.allclose(x + 1),
        int(x.max()),
    ),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "convolution": lambda x: functional.max_pool2d(
        functional.conv2d(x[None, None], x[None, None, :2, :2]), 2
    ),
    "deepcopy": lambda x: (copy.deepcopy(x).add_(1), x),
    "views": writes_through_views,
    "shapes": changes_shapes,
    "statistics": normalises,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_it_gives_locally(world, name):
    def run():
        return OPERATIONS[name](torch.arange(12.0).view(3, 4))

    with mesh.active_mesh(None):
        expected = run()
    # The second time, the shapes come from the cache.
    for _ in range(2):
        assert_close(fetch(run(), host=1, gpu=0), expected)


def test_formatting_a_number_waits_for_it(world):
    assert f"{torch.tensor(1.25):.1f}" == "1.2"


def test_a_tensor_knows_where_it_is(world):
    tensor = torch.ones(2, 3)
    assert isinstance(tensor, mesh.Tensor)
    assert (tensor.mesh, tensor.stream, tensor.dropped) == (world, mesh.get_active_stream(), False)
    assert "size=(2, 3)" in repr(tensor)
    with mesh.active_mesh(world(host=0)):
        assert torch.ones(1).mesh is world(host=0)
        with mesh.active_mesh(None):
            assert type(torch.ones(1)) is torch.Tensor
    assert torch.ones(1).mesh is world


def test_ranks_draw_different_random_numbers(world):
    assert len(set(fetch_all(torch.rand((), dtype=torch.float64)))) == 4


def test_a_local_tensor_is_copied_in_as_it_was(world):
    with mesh.active_mesh(None):
        local = torch.arange(6).view(2, 3).T
    copied = torch.empty(3, 2).copy_(local)
    with mesh.active_mesh(None):
        local.zero_()
    assert fetch_all(copied) == [[[0, 3], [1, 4], [2, 5]]] * 4


def test_wrong_tensors_are_refused_by_name(world):
    good, dropped = torch.ones(2), torch.ones(2)
    view = dropped[0]
    dropped.drop()
    assert dropped.dropped and view.dropped
    with mesh.active_mesh(None):
        local = torch.ones(2)
    with mesh.active_mesh(world(host=0)):
        foreign = torch.ones(2)
    with mesh.active_stream(mesh.Stream("other")):
        aside = torch.ones(2)
    for bad, why in (local, "local"), (foreign, "another mesh"), (aside, "another stream"), (view, "dropped"):
        with pytest.raises(TypeError, match=f"argument other: .*{why}"):
            good + bad
        with pytest.raises(TypeError, match=why):
            assert bad == good
        with pytest.raises(TypeError, match=re.escape("argument parts['b'][1]") + f": .*{why}"):
            total({"a": good, "b": [good, bad]})
        with pytest.raises(TypeError, match=f"argument obj: .*{why}"):
            mesh.fetch_shard(bad)
    with mesh.active_mesh(None):
        for needs_a_mesh in good.neg, lambda: total({"a": good, "b": []}):
            with pytest.raises(ValueError, match="active mesh"):
                needs_a_mesh()
    assert (local == 1).tolist() == [True, True]
    assert fetch_all(good) == [[1, 1]] * 4


def test_a_repeated_call_is_checked_like_the_first(world):
    ones, dropped = torch.ones(2), torch.ones(2)
    for tensor in ones, dropped:
        tensor.mul_(1).neg()
    dropped.drop()
    with pytest.raises(TypeError, match="dropped"):
        dropped.neg()
    with mesh.active_mesh(world(host=0)), pytest.raises(TypeError, match="another mesh"):
        ones.neg()
    with pytest.raises(RuntimeError, match=r"torch\.compile"):
        torch.compile(lambda x: x.neg(), backend="eager")(ones)
    with FlopCounterMode(display=False) as counter:
        for _ in range(3):
            ones[None] @ ones[:, None]
    assert counter.get_total_flops() == 3 * 4
    borrowed = mesh.Stream("side").borrow(ones)
    with pytest.raises(ValueError, match="is borrowed"):
        ones.mul_(1)
    borrowed.drop()


def test_wrong_shapes_are_refused_at_once(world):
    with pytest.raises(RuntimeError, match="reduction dim"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    with pytest.raises(TypeError, match="depends on the data"):
        torch.ones(2).nonzero()


@remote
def total(parts):
    return {"sum": parts["a"] + sum(parts["b"]), "view": parts["a"][1:], "same": parts["a"], "note": "text"}


@mesh.remote_function("test_mesh_tensors.really_place")
def place(ranks, target):
    target.zero_()


def really_place(ranks, target):
    target.fill_(10 * ranks.rank("host") + ranks.size("gpu"))


def test_a_remote_function_has_structure_views_and_writes(world):
    first = torch.ones(2)
    made = total({"a": first, "b": [first, first * 2]})
    assert made["note"] == "text"
    assert place(world, made["view"]) is None
    assert fetch_all(made["sum"]) == [[4, 4]] * 4
    assert fetch_all(first) == fetch_all(made["same"]) == [[1, 2], [1, 2], [1, 12], [1, 12]]


@pytest.mark.parametrize(
    ("path", "stand_in", "text"),
    [
        ("torch.neg", lambda x: x.new_empty(3), r"sizes \[2\].*expects.*sizes \[3\]"),
        ("torch.neg", lambda x: x.double(), "Float.*expects.*Double"),
        ("torch.neg", lambda x: (x + 1, x + 1), "1 results, but 2"),
        ("torch.neg", lambda x: x[:], "promised as a view"),
        ("torch.neg", lambda x: x, "promised as a view"),
        ("torch.neg", torch.neg_, "promised to be an argument itself"),
        ("test_mesh_tensors.bounds", lambda x: {"low": x + 1, "top": x + 1}, "has the keys"),
        ("torch.numel", torch.neg, "no tensor"),
        ("torch.no_such_function", torch.neg, "no_such_function"),
    ],
)
def test_workers_check_what_a_stand_in_promised(world, path, stand_in, text):
    result = mesh.remote_function(path)(stand_in)(torch.ones(2))
    with pytest.raises(mesh.RemoteException, match=text):
        fetch(result)


def bounds(x):
    return {"high": x + 1, "low": x - 1}


def test_a_dicts_results_go_by_their_keys(world):
    made = mesh.remote_function("test_mesh_tensors.bounds")(lambda x: {"low": x + 0, "high": x + 0})(
        torch.ones(())
    )
    assert (made["low"].item(), made["high"].item()) == (0, 2)


@pytest.mark.parametrize("how", ["function", "reduction", "borrow"])
def test_autograd_notices_every_write(world, how):
    factor, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
    stale = (leaf * factor).sum()
    if how == "borrow":
        mesh.Stream("side").borrow(factor, mutable=True).drop()
    else:
        place(world, factor) if how == "function" else factor.reduce_("gpu")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    with pytest.raises(ValueError, match="argument target: autograd cannot follow"):
        place(world, leaf * 2)


def test_backward_ignores_what_other_threads_make_active(world):
    class Ones(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: torch.ones(()))

    def switch():
        with mesh.active_mesh(world(host=0)):
            pass

    leaf = torch.zeros((), requires_grad=True)
    result = Ones.apply(leaf)
    (thread := threading.Thread(target=switch)).start()
    thread.join()
    result.backward()
    assert fetch_all(leaf.grad) == [1] * 4


def test_numbers_that_are_shapes_are_not_confused(world):
    assert [torch.arange(end, out=torch.empty(0)).shape for end in (3, 5)] == [(3,), (5,)]


def test_a_result_that_was_promised_as_new_is_new(world):
    source = torch.ones(2)
    mesh.remote_function("torch.detach")(torch.clone)(source).zero_()
    assert fetch_all(source) == [[1, 1]] * 4


@pytest.mark.parametrize("path", ["", "neg", "__main__.function", print])
def test_a_path_that_workers_cannot_import_is_refused(path):
    with pytest.raises(ValueError):
        mesh.remote_function(path)


_watched = []


@remote
def watch(tensor):
    if is_real(tensor):
        _watched[:] = [weakref.ref(tensor.untyped_storage())]


@remote
def is_freed(_):
    return _watched[0]() is None


@pytest.mark.parametrize("how", ["drop", "collection"])
def test_workers_free_what_the_controller_lets_go(world, how):
    tensor = torch.ones(4)
    view = tensor[1:]
    watch(tensor)
    del tensor
    gc.collect()
    assert not mesh.fetch_shard(None, preprocess=is_freed).result(PATIENCE)
    if how == "drop":
        view.drop()
    else:
        del view
    assert mesh.fetch_shard(None, preprocess=is_freed).result(PATIENCE)


def test_a_fetch_takes_any_structure_as_it_was(world):
    tensor = numbers(world)
    future = mesh.fetch_shard({"a": [tensor, 5], "b": None}, {"gpu": 1, "host": 1})
    tensor.zero_()
    assert tree_map_only(torch.Tensor, type, future.result(PATIENCE)) == {"a": [torch.Tensor, 5], "b": None}
    assert future.result()["a"][0].item() == 3
    assert fetch(None) is None


def test_a_fetch_checks_its_arguments(world):
    for coordinates in {"host": 0}, {"host": 0, "gpu": 0, "rack": 0}:
        with pytest.raises(KeyError, match="exactly"):
            mesh.fetch_shard(1, coordinates)
    with pytest.raises(IndexError):
        mesh.fetch_shard(1, {"host": 2, "gpu": 0})
    with pytest.raises(TypeError, match="RemoteFunction"):
        mesh.fetch_shard(1, preprocess=abs)
    with mesh.active_mesh(None), pytest.raises(RuntimeError, match="active mesh"):
        mesh.fetch_shard(1)


def test_a_future_can_time_out_and_call_back(world, tmp_path):
    future = mesh.fetch_shard(wait_for_file(torch.tensor(True), tmp_path / "go"))
    calls = queue.SimpleQueue()
    future.add_callback(calls.put)
    for wait in future.result, future.exception, future.wait:
        with pytest.raises(TimeoutError):
            wait(0.01)
    with pytest.raises(TimeoutError):
        future.result(0)
    assert not future.done() and calls.empty()
    (tmp_path / "go").touch()
    assert calls.get(timeout=PATIENCE) is future
    assert future.done() and future.exception(float("inf")) is None and future.result().item()
    future.add_done_callback(calls.put)
    assert calls.get_nowait() is future and future.wait().item()


def test_threads_have_their_own_active_mesh(world):
    results = {}

    def count(host):
        assert type(torch.ones(1)) is torch.Tensor
        with mesh.active_mesh(world(host=host)):
            tensor = torch.tensor(host)
            for _ in range(2000):
                tensor = tensor + 1
            results[host] = fetch_all(tensor.reduce("gpu"))

    threads = [threading.Thread(target=count, args=(host,)) for host in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {0: [4000, 4000], 1: [4002, 4002]}


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.1),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=0.1, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_module_trains_as_it_does_locally(world, name):
    def make():
        return nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 5)).double()

    def train(model):
        optimizer, tokens = OPTIMIZERS[name](model.parameters()), torch.arange(5)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(
                checkpoint(model, tokens, use_reentrant=False), tokens.flip(0)
            ).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        return model.state_dict()

    with mesh.active_mesh(None):
        local = make()
    model = make()
    model.load_state_dict(local.state_dict())
    with mesh.active_mesh(None):
        expected = train(local)
    assert_close(fetch(train(model)), expected)


def test_backward_runs_on_the_meshes_of_its_forward(world):
    first, second = world(host=0), world(host=1)
    with mesh.active_mesh(first):
        weight = torch.tensor([1.0, 2.0], requires_grad=True)
        hidden = (weight * (first.rank("gpu") + 1))[1:].to_mesh(second)
    with mesh.active_mesh(second):
        loss = hidden.square().sum()
    with mesh.active_mesh(None):
        loss.backward()
    assert weight.grad.mesh is first
    assert fetch_all(weight.grad) == [[0, 4], [0, 16]]
