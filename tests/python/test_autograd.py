"""Distributed autograd, against the same graphs run locally."""

import random
import weakref

import pytest
import torch
from harness import echo, until
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tensorway
from tensorway import autograd, rpc

pytestmark = pytest.mark.usefixtures("workers")

LEAVES = []


def leaf_values(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(3, 3, dtype=torch.float64, generator=generator) for _ in range(2)]


def reset_leaves(seed):
    LEAVES[:] = [value.requires_grad_() for value in leaf_values(seed)]


def leaf_gradients(context):
    gradients = autograd._gradients_here(context)
    return [gradients.get(leaf) for leaf in LEAVES]


def clipped(x):
    """Its hook is not linear, so it must see the whole gradient at once."""
    y = x * 1.5
    if y.requires_grad:
        y.register_hook(lambda gradient: None if gradient is None else gradient.clamp(-0.3, 0.3))
    return y


STEPS = {
    "add": lambda a, b, leaves: [a + b, a],
    "mix": lambda a, b, leaves: [torch.tanh(a @ leaves[0]), b * leaves[1]],
    "clip": lambda a, b, leaves: [clipped(a), leaves[1]],
    "views": lambda a, b, leaves: [a.t(), b[:1].expand(3, 3)],
    "cut": lambda a, b, leaves: [a.detach(), (b + 1).mul_(a)],
    "parts": lambda a, b, leaves: list(torch.cat([a, b]).sin().split(3)),
}


def run_step(path, name, a, b):
    """On the last worker of `path`, by nested calls."""
    a, b = (x.to_here()[0] if isinstance(x, rpc.RRef) else x for x in (a, b))
    return rpc.rpc_sync(path[0], run_step, (path[1:], name, a, b)) if path else STEPS[name](a, b, LEAVES)


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in (0, 50)])
def test_random_graphs_get_the_local_gradients(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        leaves = [[value.requires_grad_() for value in leaf_values(4 * seed + rank)] for rank in range(4)]
        for rank in range(4):
            rpc.rpc_sync(rank, reset_leaves, (4 * seed + rank,))
        with autograd.context() as context:
            pool = list(zip(leaves[0], LEAVES, strict=True))
            for _ in range(rng.randrange(1, 15)):
                (a, far_a), (b, far_b) = rng.choices(pool, k=2)
                name, path = rng.choice(list(STEPS)), rng.choices(range(4), k=rng.choice([1, 1, 2, 3]))
                results, args = STEPS[name](a, b, leaves[path[-1]]), (path[1:], name, far_a, far_b)
                how = rng.randrange(3)
                if how == 0:
                    pool.append((results[0], rpc.remote(path[0], run_step, args)))
                else:
                    future = rpc.rpc_async(path[0], run_step, args)
                    pool += zip(results, future.wait(), strict=True)
            chosen = [pair for pair in rng.choices(pool[-6:], k=2) if pair[0].requires_grad]
            if not chosen:
                continue
            torch.autograd.backward([local.sum() for local, _ in chosen])
            fetched = [far.to_here()[0] if isinstance(far, rpc.RRef) else far for _, far in chosen]
            autograd.backward(context, [far.sum() for far in fetched])
            for rank in range(4):
                gradients = rpc.rpc_sync(rank, leaf_gradients, (context,))
                torch.testing.assert_close(
                    gradients, [leaf.grad for leaf in leaves[rank]], msg=f"seed {seed}"
                )


def gradient_of(compute, x):
    with autograd.context() as context:
        autograd.backward(context, [compute(x).sum()])
        return autograd.get_gradients(context)[x]


def test_diamonds_do_not_multiply_the_work():
    def residual(x):
        for depth in range(60):
            x = x + rpc.rpc_sync(1 + depth % 3, torch.mul, (x, 0.0))
        return x

    assert gradient_of(residual, torch.ones(1, requires_grad=True)).item() == 1


def test_unused_results_are_passed_over_and_stay_usable():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    with autograd.context() as context:
        first, second = rpc.rpc_sync("w1", lambda a, b: (a.exp(), b.exp()), (a, b))
        autograd.backward(context, [(a * 2).sum()])
        autograd.backward(context, [first.sum()])
        assert set(autograd.get_gradients(context)) == {a}
        autograd.backward(context, [second.sum()])
        assert set(autograd.get_gradients(context)) == {a, b}
        with pytest.raises(tensorway.RemoteError, match="second time"):
            autograd.backward(context, [second.sum()])


def test_leaves_that_get_one_gradient_do_not_share_it():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    with autograd.context() as context:
        autograd.backward(context, [(rpc.rpc_sync("w1", torch.add, (a, b)) * torch.ones(2)).sum()])
        autograd.backward(context, [(a * 2).sum()])
        assert [autograd.get_gradients(context)[leaf].tolist() for leaf in (a, b)] == [[3, 3], [1, 1]]


class Tagged(torch.Tensor):
    pass


@rpc.functions.async_execution
def twice_later(x):
    first = rpc.rpc_async("w2", torch.mul, (x, 2))
    return first.then(lambda done: rpc.rpc_sync("w3", torch.mul, (done.wait(), 2)))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: rpc.rpc_sync("w1", twice_later, (x,)),
        lambda x: rpc.rpc_sync("w1", lambda x: x * 4, (x.as_subclass(Tagged),)),
        lambda x: rpc.rpc_sync("w1", torch.mul, (rpc.remote("w2", torch.mul, (rpc.RRef(x), 2)), 2)),
        lambda x: rpc.rpc_sync(
            "w1", lambda x: checkpoint(lambda y: (y * y).sqrt() * 4, x, use_reentrant=False), (x,)
        ),
        lambda x: rpc.remote("w1", echo, (x,)).rpc_sync().mul(4),
    ],
    ids=["callbacks", "subclass", "operators on references", "checkpoint", "proxy"],
)
def test_gradients_follow_every_way_that_a_tensor_goes(compute):
    assert gradient_of(compute, torch.ones(2, requires_grad=True)).tolist() == [4, 4]


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(2, 2)

    def forward(self, x):
        return self.lstm(x[None])[0]


def tied_layers():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    second.weight = first.weight
    second.bias.requires_grad_(False)
    return torch.nn.Sequential(first, second)


@pytest.mark.parametrize("make", [tied_layers, Recurrent])
def test_a_script_module_gets_its_gradients(make):
    torch.manual_seed(0)
    module, x = torch.jit.script(make()), torch.randn(3, 2)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(module(x).sum(), trained)
    with autograd.context() as context:
        returned = rpc.rpc_sync("w2", echo, (module,))
        autograd.backward(context, [rpc.rpc_sync("w1", lambda module, x: module(x), (returned, x)).sum()])
        gradients = autograd.get_gradients(context)
    assert len(gradients) == len(trained)
    torch.testing.assert_close([gradients[parameter] for parameter in trained], list(expected))
    with torch.inference_mode():
        copy = rpc.rpc_sync("w1", echo, (module,))
    assert all(parameter.is_leaf for parameter in copy.parameters())
    assert all(parameter.is_leaf for parameter in rpc.rpc_sync("w1", echo, (module,)).parameters())


class KeepsItsGraph(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch.Tensor.as_subclass, (self.as_subclass(torch.Tensor), KeepsItsGraph)


def test_a_subclass_whose_reducer_keeps_the_graph_gets_its_gradient():
    def compute(x):
        return rpc.rpc_sync("w1", lambda x: x.as_subclass(torch.Tensor) * 4, (x.as_subclass(KeepsItsGraph),))

    assert gradient_of(compute, torch.ones(2, requires_grad=True)).tolist() == [4, 4]


class Reduced(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


@pytest.mark.parametrize("make", [lambda x: TwoTensor(x, -x), lambda x: x.as_subclass(Reduced)])
def test_a_gradient_that_cannot_return_to_a_subclass_is_refused(make):
    subclass, plain = make(torch.ones(2)).requires_grad_(), torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        returned, doubled = rpc.rpc_sync("w1", lambda a, b: (a, b * 2), (subclass, plain))
        autograd.backward(context, [doubled.sum()])
        assert list(autograd.get_gradients(context)) == [plain]
        with pytest.raises(tensorway.RemoteError, match=f"gradient of a {type(subclass).__name__} cannot"):
            autograd.backward(context, [returned.sum()])
    copy = rpc.rpc_sync("w1", echo, (subclass,))
    assert torch.autograd.grad(copy.sum(), copy)[0].shape == (2,)


def bad_hook(x):
    y = x * 2
    y.register_hook(lambda gradient: 1 / 0)
    return y


def test_mistakes_are_named():
    x = torch.ones(2, requires_grad=True)
    for to in "w0", "w1":
        with pytest.raises(tensorway.RemoteError, match=rf'(?s)worker "{to}".*ZeroDivisionError'):
            gradient_of(lambda x, to=to: bad_hook(x) if to == "w0" else rpc.rpc_sync(to, bad_hook, (x,)), x)
    with autograd.context():
        stale = rpc.rpc_sync("w1", torch.neg, (x,))
        with torch.no_grad():
            assert rpc.rpc_sync("w1", echo, (x,)).grad_fn is None
    with pytest.raises(RuntimeError, match=r"use tensorway\.autograd\.backward"):
        stale.sum().backward()
    with pytest.raises(tensorway.InvalidArgument, match="another autograd context"):
        gradient_of(lambda x: x + stale, x)


def knows(context):
    try:
        return autograd.get_gradients(context) is not None
    except tensorway.InvalidArgument:
        return False


def round_trip(path, x):
    if not path:
        raise KeyError
    return rpc.rpc_sync(path[0], round_trip, (path[1:], x * 2))


def test_contexts_end_everywhere_even_after_errors_and_circles():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(KeyError), autograd.context() as context:
        try:
            round_trip([1, 2, 3, 1, 0, 2], x)
        finally:
            assert all(rpc.rpc_sync(rank, knows, (context,)) for rank in range(4))
    assert not knows(context)
    until(lambda: not any(rpc.rpc_sync(rank, knows, (context,)) for rank in range(4)))


def test_a_context_lets_go_of_its_graph():
    with autograd.context():
        x = torch.ones(2, requires_grad=True)
        result, leaf = rpc.rpc_sync("w1", torch.exp, (x,)), weakref.ref(x)
        del x
        assert leaf() is not None
    assert leaf() is None and result.grad_fn is not None


def test_a_leaf_takes_a_gradient_that_was_passed_through_without_a_copy(workers):
    addresses = []

    class PassThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, gradient):
            addresses.append(gradient.data_ptr())
            return gradient

    leaf = torch.ones(4, requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [PassThrough.apply(leaf)[1]])
        assert [autograd.get_gradients(context)[leaf].data_ptr()] == addresses
