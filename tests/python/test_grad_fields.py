"""What reads or writes `.grad` during a distributed backward pass: DDP, hooks and reentrant checkpoints."""

import copy
import os
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
from harness import PATIENCE, echo, join, run_workers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tensorway
from tensorway import autograd, optim, rpc


class Model(nn.Module):
    def __init__(self, through, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.extra = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.through, self.reentrant = through, reentrant

    def forward(self, x, extra=True):
        # The backward pass leaves this worker between the layers, and comes back.
        x = self.through(self.first(x))
        x = checkpoint(self.second, x, use_reentrant=True) if self.reentrant else self.second(x)
        return (self.extra(x) if extra else x).square().sum()


def via_peer(x):
    return rpc.rpc_sync((rpc.get_worker_info().id + 1) % 2, torch.tanh, (x,))


def check_ddp(rank, folder):
    join(rank, 2, folder)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2)
    x = torch.arange(4.0) + rank
    for options, reentrant in [
        ({}, False),
        ({"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-5}, False),
        ({}, True),
        ({"find_unused_parameters": True}, False),
    ]:
        unused = "find_unused_parameters" in options
        local = DistributedDataParallel(Model(torch.tanh, reentrant), **options)
        # DDP looks for used parameters only in this worker's part of the graph.
        model = DistributedDataParallel(Model(torch.tanh if unused else via_peer, reentrant), **options)
        parameters = list(model.parameters())
        optimizer = optim.DistributedOptimizer(torch.optim.SGD, map(rpc.RRef, parameters), lr=0.01)
        extra = not unused or rank == 0
        for _ in range(3):
            local.zero_grad()
            local(x.tanh(), extra).backward()
            with autograd.context() as context:
                autograd.backward(context, [model(via_peer(x.clone().requires_grad_()), extra)])
                gradients = autograd.get_gradients(context)
                wanted = [each.grad for each in local.parameters()]
                torch.testing.assert_close([gradients[each] for each in parameters], wanted)
                optimizer.step(context)
            assert all(each.grad is None for each in parameters)
            torch.optim.SGD(local.parameters(), lr=0.01).step()
        torch.testing.assert_close(parameters, list(local.parameters()))
    model = DistributedDataParallel(Model(torch.tanh), static_graph=True)
    with autograd.context() as context, pytest.raises(tensorway.InvalidArgument, match="static_graph"):
        autograd.backward(context, [model(x)])
    rpc.shutdown()
    del model, local
    dist.destroy_process_group()


def test_ddp_averages_as_it_does_locally(tmp_path):
    run_workers(check_ddp, 2, tmp_path)


def test_a_post_accumulate_hook_sees_the_contexts_sum(workers):
    weight, seen = nn.Parameter(torch.ones(1)), []
    weight.grad = own = torch.full((1,), 100.0)
    weight.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.item()))
    with autograd.context() as context:
        for factor in 3, 4:
            autograd.backward(context, [rpc.rpc_sync("w1", torch.mul, (weight, factor)).sum()])
        assert seen == [3, 7] and autograd.get_gradients(context)[weight] == 7
    assert weight.grad is own and own == 100


def test_a_hook_may_step_and_drop_the_gradient(workers):
    weight = nn.Parameter(torch.ones(1))
    sgd = torch.optim.SGD([weight], lr=1)
    weight.register_post_accumulate_grad_hook(lambda _: sgd.step() or sgd.zero_grad())
    with autograd.context() as context:
        autograd.backward(context, [rpc.rpc_sync("w1", torch.mul, (weight, 3)).sum()])
        assert weight == -2 and not autograd.get_gradients(context)


def test_a_hook_that_raises_leaves_the_leaf_as_it_was(workers):
    weight = nn.Parameter(torch.ones(1))
    hook = weight.register_post_accumulate_grad_hook(lambda _: 1 / 0)
    with autograd.context() as context, pytest.raises(tensorway.RemoteError, match="ZeroDivisionError"):
        autograd.backward(context, [rpc.rpc_sync("w1", torch.neg, (weight,)).sum()])
    assert weight.grad is None
    hook.remove()


def nested(layers, x, run):
    def block(y):
        return run(layers[1], layers[0](y).tanh())

    # The first layer is used outside the checkpoint too.
    return run(block, layers[0](x)).square().sum()


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoints_give_the_local_gradients_and_nothing_else(workers):
    layers, x = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), torch.randn(3, requires_grad=True)
    local = copy.deepcopy(layers)
    wanted = torch.autograd.grad(nested(local, x, lambda f, y: f(y)), [x, *local.parameters()])
    with autograd.context() as context:
        autograd.backward(context, [nested(layers, rpc.rpc_sync("w1", echo, (x,)), reentrant)])
        gradients = autograd.get_gradients(context)
    torch.testing.assert_close([gradients[leaf] for leaf in (x, *layers.parameters())], list(wanted))
    assert len(gradients) == 5 and all(leaf.grad is None for leaf in gradients)


def test_a_reentrant_checkpoint_frees_its_input_before_the_next_runs(workers):
    inputs, alive = [], []

    def layer(x):
        if torch.is_grad_enabled():
            alive.append(sum(each() is not None for each in inputs))
            inputs.append(weakref.ref(x))
        return 2 * x

    with autograd.context() as context:
        x = rpc.rpc_sync("w1", echo, (torch.ones(1, requires_grad=True),))
        for _ in range(3):
            x = reentrant(layer, x)
        autograd.backward(context, [x.sum()])
    assert alive == [0, 0, 0]


def test_contexts_that_share_parameters_keep_their_own_gradients(workers):
    weights = [nn.Parameter(torch.ones(64)) for _ in range(4)]
    weights[0].register_post_accumulate_grad_hook(lambda _: None)
    start, wrong = threading.Barrier(4), []

    def train(scale):
        # Each takes the parameters in an order of its own.
        order = weights[scale - 1 :] + weights[: scale - 1]
        start.wait(PATIENCE)
        for _ in range(30):
            with autograd.context() as context:
                x = rpc.rpc_sync("w1", echo, (torch.full((64,), float(scale), requires_grad=True),))
                autograd.backward(context, [reentrant(lambda y: sum(y * w for w in order), x).sum()])
                gradients = autograd.get_gradients(context)
            wrong.append(any(not gradients[weight].eq(scale).all() for weight in weights))

    threads = [threading.Thread(target=train, args=(scale,)) for scale in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 120
