"""`tensorway.optim` against the same optimizers and clipping in one process."""

import copy
import io
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from devices import Gpus
from harness import PATIENCE, join, run_workers
from torch import nn
from torch.optim import SGD, Adam, Optimizer, lr_scheduler
from torch.testing import assert_close

import tensorway
from tensorway import autograd, rpc
from tensorway.optim import DistributedOptimizer, clip_grad_norm_

# Interleaved, and with the caller among them. Not w3 too: a process's first optimizer takes seconds to make.
OWNERS = ("w1", "w0", "w2", "w1")


def own(tensor):
    return rpc.RRef(nn.Parameter(tensor.detach().clone()))


def place(owner, tensor):
    return rpc.rpc_sync(owner, own, (tensor.detach(),))


def on_owner(reference, function, *args):
    return rpc.rpc_sync(reference.owner(), with_value, (reference, function, *args))


def with_value(reference, function, *args):
    return function(reference.local_value(), *args)


def dense_loss(parameter, seed):
    weights = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
    return (parameter * weights).sin().sum()


def sparse_loss(parameter, seed):
    return nn.functional.embedding(torch.tensor([seed % 3, 2, 2]), parameter, sparse=True).sin().sum()


class Twins:
    """The same parameters in this process and spread over workers."""

    def __init__(self, owners=OWNERS, values=None, loss=dense_loss):
        generator = torch.Generator().manual_seed(0)
        values = values or [torch.randn(4, 2 + index, generator=generator) for index in range(len(owners))]
        self.local = [nn.Parameter(value.detach().clone()) for value in values]
        self.remote = [place(owner, value) for owner, value in zip(owners, values, strict=True)]
        self.loss = loss
        self.seed = 0

    def optimizers(self, kind, arrange=list, **options):
        remote = DistributedOptimizer(kind, arrange(self.remote), **options)
        return kind(arrange(self.local), **copy.deepcopy(options)), remote

    def backward(self, context, used=None):
        used = range(len(self.local)) if used is None else used
        self.seed += 1
        for parameter in self.local:
            parameter.grad = None
        sum(self.loss(self.local[index], self.seed) for index in used).backward()
        autograd.backward(context, [sum(on_owner(self.remote[i], self.loss, self.seed) for i in used)])

    def step(self, optimizers, used=None, count=1):
        local, remote = optimizers
        for _ in range(count):
            with autograd.context() as context:
                self.backward(context, used)
                remote.step(context)
            local.step()
        assert_close([reference.to_here() for reference in self.remote], self.local)


@pytest.fixture
def twins(workers):
    return Twins()


def assert_same(actual, expected):
    """`assert_close` for what also has strings in it."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert_close(actual, expected)
    else:
        assert actual == expected


def assert_same_state(optimizers):
    local, remote = optimizers
    assert_same(remote.state_dict(), local.state_dict())


def two_groups(parameters):
    return [{"params": parameters[:3]}, {"params": parameters[3], "lr": 0.003}]


def named(parameters):
    return [(f"p{index}", parameter) for index, parameter in enumerate(parameters)]


def named_groups(parameters):
    return [{"params": named(parameters)[:3]}, {"params": named(parameters)[3:]}]


CLASSES = {name: kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - {"Optimizer", "LBFGS"}))
def test_each_class_of_torch_trains_saves_and_resumes_as_locally(workers, name):
    loss = sparse_loss if name == "SparseAdam" else dense_loss
    twins = Twins(loss=loss)
    optimizers = twins.optimizers(CLASSES[name], two_groups, lr=0.01)
    twins.step(optimizers, count=2)
    twins.step(optimizers, used=[0, 1])
    assert_same_state(optimizers)

    moved = Twins(("w2", "w2", "w1", "w0"), twins.local, loss)
    local, remote = moved.optimizers(CLASSES[name], two_groups, lr=0.5)
    file = io.BytesIO()
    torch.save(optimizers[1].state_dict(), file)
    file.seek(0)
    local.load_state_dict(torch.load(file, weights_only=True))
    remote.load_state_dict(optimizers[0].state_dict())
    assert [group["lr"] for group in remote.param_groups] == [0.01, 0.003]
    moved.step((local, remote), count=2)
    assert_same_state((local, remote))


@pytest.mark.parametrize("how", ["foreach", "fused"])
@pytest.mark.parametrize("kind", [partial(SGD, momentum=0.9, nesterov=True), Adam, torch.optim.Adagrad])
def test_foreach_and_fused(twins, kind, how):
    twins.step(twins.optimizers(kind, two_groups, lr=0.1, **{how: True}), count=3)


def transposed_loss(parameter, seed):
    return dense_loss(parameter.t(), seed)


@pytest.mark.parametrize("loss", [transposed_loss, lambda parameter, _: parameter.sum()])
def test_fused_step_gets_gradients_laid_out_like_the_parameter(workers, loss):
    twins = Twins(loss=loss)
    twins.step(twins.optimizers(Adam, lr=0.1, fused=True), count=2)


def test_optimizer_that_needs_a_closure_is_refused(twins):
    with pytest.raises(tensorway.InvalidArgument, match=r"LBFGS cannot be distributed.*closure"):
        DistributedOptimizer(torch.optim.LBFGS, twins.remote)


class Counting(Optimizer):
    """Keeps counters in each place that optimizers do, and rebinds the parameters' memory."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "steps": 0})
        self.calls = 0

    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["steps"] += 1
            rate = group["lr"] / (group["steps"] + self.state["total"] + self.calls)
            for parameter in group["params"]:
                parameter.data = parameter.data - rate * parameter.grad

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.calls = state_dict["calls"]


def test_subclass_keeps_its_own_counters(twins):
    optimizers = twins.optimizers(Counting, two_groups, lr=0.1)
    twins.step(optimizers, count=3)
    assert [group["steps"] for group in optimizers[1].param_groups] == [3, 3]
    assert_same_state(optimizers)
    resumed = DistributedOptimizer(Counting, two_groups(twins.remote), 1.0)
    resumed.load_state_dict(optimizers[1].state_dict())
    twins.step((optimizers[0], resumed))


class Regrouping(torch.optim.AdamW):
    def __init__(self, params, keep_empty=True):
        narrow = {"params": [p for p in params if p.shape[1] < 4], "weight_decay": 0.5}
        wide = {"params": [p for p in params if p.shape[1] >= 4]}
        super().__init__([group for group in (wide, narrow) if keep_empty or group["params"]], lr=0.1)


def test_subclass_may_make_its_own_groups(twins):
    optimizers = twins.optimizers(Regrouping)
    for optimizer in optimizers:
        optimizer.param_groups[1]["lr"] = 0.3
    twins.step(optimizers, count=2)
    assert_same_state(optimizers)
    with pytest.raises(tensorway.InvalidArgument, match="different number of groups"):
        DistributedOptimizer(Regrouping, twins.remote, keep_empty=False)


@pytest.mark.parametrize("arrange", [named, named_groups])
def test_names_are_kept(twins, arrange):
    optimizers = twins.optimizers(Adam, arrange)
    twins.step(optimizers)
    optimizers[1].load_state_dict(optimizers[1].state_dict())
    assert_same_state(optimizers)


def test_group_is_added_on_old_and_new_owners_or_not_at_all(twins):
    local, remote = optimizers = twins.optimizers(Adam, lambda parameters: parameters[:2], lr=0.1)
    twins.step(optimizers)
    with pytest.raises(ValueError, match="more than one parameter group"):
        remote.add_param_group({"params": twins.remote[1:]})
    twins.step(optimizers)
    local.add_param_group({"params": twins.local[2:], "lr": 0.2})
    remote.add_param_group({"params": twins.remote[2:], "lr": 0.2})
    twins.step(optimizers, count=2)
    assert_same_state(optimizers)


def warm_up_then_decay(optimizer):
    stages = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, stages, [2])


@pytest.mark.filterwarnings("error:.*scheduler.step")
@pytest.mark.parametrize(
    ("schedule", "lr"),
    [
        (partial(lr_scheduler.StepLR, step_size=2), 0.1),
        (partial(lr_scheduler.StepLR, step_size=2), torch.tensor(0.1)),
        (partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.2], total_steps=8), 0.1),
        (partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=1), 0.1),
        (partial(lr_scheduler.ReduceLROnPlateau, patience=1), 0.1),
        (warm_up_then_decay, 0.1),
    ],
)
def test_schedulers(twins, schedule, lr):
    optimizers = twins.optimizers(Adam, two_groups, lr=lr)
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    for _ in range(4):
        twins.step(optimizers)
        for scheduler in schedulers:
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        assert_same_state(optimizers)


def test_parameter_without_a_gradient_is_skipped_and_grad_is_left_alone(twins):
    optimizers = twins.optimizers(torch.optim.AdamW, lr=0.1)
    for reference in twins.remote[:3]:
        on_owner(reference, lambda p: setattr(p, "grad", torch.ones_like(p)))
    twins.step(optimizers, used=[0])
    twins.step(optimizers, used=[3])
    optimizers[1].zero_grad()
    assert_same_state(optimizers)
    for reference in twins.remote[:3]:
        assert on_owner(reference, lambda p: p.grad.eq(1).all())
    assert on_owner(twins.remote[3], lambda p: p.grad) is None


def test_step_from_a_thread_outside_the_context(twins):
    local, remote = twins.optimizers(SGD, lr=0.1)
    with autograd.context() as context, ThreadPoolExecutor() as pool:
        twins.backward(context, used=[0])  # So w2 never hears of the context.
        pool.submit(remote.step, context).result()
    local.step()
    twins.step((local, remote))


def test_ended_context_is_an_error(twins):
    optimizer = DistributedOptimizer(SGD, twins.remote)
    with autograd.context() as context:
        twins.backward(context)
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        optimizer.step(context)
    with pytest.raises(RuntimeError, match="Could not find autograd context"):
        clip_grad_norm_(context, twins.remote, 1.0)


def test_bad_arguments(twins):
    first, second, *_ = twins.remote
    text = rpc.remote("w1", str)
    for parameters, error, words in [
        ([], ValueError, "empty"),
        ([{"params": []}], ValueError, "empty"),
        (first, TypeError, "in a list"),
        (twins.local, TypeError, "rpc.RRef"),
        ([text], TypeError, "not to a str"),
        ([{"params": first}, second], TypeError, "must be a dict"),
        ([("first", first), second], ValueError, "names"),
        ([{"params": first}, {"params": first}], ValueError, "more than one parameter group"),
    ]:
        with pytest.raises(error, match=words):
            DistributedOptimizer(SGD, parameters)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        DistributedOptimizer(SGD, [first], lr=-1)
    with autograd.context() as context:
        for parameters in twins.local, twins.local[0], text:
            with pytest.raises(TypeError, match="must be an RRef to a tensor"):
                clip_grad_norm_(context, parameters, 1.0)


class Refused(Exception):
    pass


reached, released = threading.Event(), threading.Event()


def release():
    released.set()


def wait_until_reached():
    assert reached.wait(PATIENCE)
    reached.clear()


class Held(SGD):
    """Each step waits for `release` on w2, and fails on w1 if the learning rate is 1."""

    def step(self):
        name = rpc.get_worker_info().name
        if name == "w1" and self.param_groups[0]["lr"] == 1:
            raise Refused
        if name == "w2":
            reached.set()
            assert released.wait(PATIENCE)
            released.clear()
        super().step()


def test_error_keeps_its_type_and_waits_for_the_other_workers(workers):
    twins = Twins(("w1", "w2"))
    optimizer = DistributedOptimizer(Held, twins.remote, lr=0)
    optimizer.param_groups[0]["lr"] = 1
    with autograd.context() as context, ThreadPoolExecutor() as pool:
        twins.backward(context)
        step = pool.submit(optimizer.step, context)
        rpc.rpc_sync("w2", wait_until_reached)
        rpc.rpc_sync("w1", int)
        ended_early = step.done()
        rpc.rpc_sync("w2", release)
        assert isinstance(step.exception(), Refused) and not ended_early
        assert on_owner(twins.remote[0], lambda p: p.grad) is None

        # The owners took the rate of the failed step, so the old one has to travel again.
        optimizer.param_groups[0]["lr"] = 0
        rpc.rpc_sync("w2", release)
        optimizer.step(context)
        rpc.rpc_sync("w2", wait_until_reached)


class Yielding(SGD):
    """Lets other threads run while the parameters have this step's gradients."""

    def step(self):
        rpc.rpc_sync("w3", int)
        super().step()


def descend(optimizer, parameters, slope, count):
    """`optimizer` is one to share, a reference to one, or None."""
    optimizer = optimizer or DistributedOptimizer(Yielding, parameters, lr=1)
    for _ in range(count):
        with autograd.context() as context:
            autograd.backward(context, [sum(on_owner(p, torch.sum) for p in parameters) * slope])
            (optimizer.rpc_sync() if isinstance(optimizer, rpc.RRef) else optimizer).step(context)


@pytest.mark.parametrize("sharing", [lambda _: None, lambda optimizer: optimizer, rpc.RRef])
def test_concurrent_trainers_lose_no_step(workers, sharing):
    parameters = [place(owner, torch.zeros(4)) for owner in OWNERS]
    optimizer = sharing(DistributedOptimizer(Yielding, parameters, lr=1))
    slopes = range(1, 9)
    for trainer in [rpc.rpc_async(slope % 4, descend, (optimizer, parameters, slope, 5)) for slope in slopes]:
        trainer.wait()
    for parameter in parameters:
        assert parameter.to_here().unique().tolist() == [-5 * sum(slopes)]


@pytest.mark.parametrize("sent", [False, True])
def test_state_dict_is_a_copy_from_between_two_steps(twins, sent):
    optimizer = DistributedOptimizer(Adam, twins.remote)
    descend(optimizer, twins.remote, 1, 1)
    snapshots = [optimizer.state_dict()]
    with ThreadPoolExecutor() as pool:
        arguments = optimizer, twins.remote, 1, 10
        trainers = [
            pool.submit(rpc.rpc_sync, name, descend, arguments) if sent else pool.submit(descend, *arguments)
            for name in ("w1", "w2")
        ]
        while not all(trainer.done() for trainer in trainers):
            snapshots.append(optimizer.state_dict())
        for trainer in trainers:
            trainer.result()
    assert snapshots[0]["state"][1]["step"] == 1
    for snapshot in snapshots:
        (step,) = {state["step"].item() for state in snapshot["state"].values()}
        for state in snapshot["state"].values():
            assert_close(state["exp_avg"], torch.full_like(state["exp_avg"], 1 - 0.9**step))


def test_loading_copies_and_checks_the_state_dict(twins):
    local, remote = optimizers = twins.optimizers(Adam)
    twins.step(optimizers)
    with pytest.raises(ValueError, match=r"groups of \[3, 1\] parameters.*\[4\]"):
        remote.load_state_dict(Adam(two_groups(twins.local)).state_dict())
    remote.load_state_dict(local.state_dict())
    twins.step(optimizers, count=2)


def test_hooks_run_at_the_caller(twins):
    optimizers = twins.optimizers(SGD)
    optimizer, seen = optimizers[1], []
    optimizer.register_step_post_hook(lambda *_: seen.append("step"))
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("load"))
    twins.step(optimizers)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == ["step", "save", "load"]


def gradient_in(parameter, context):
    return autograd.get_gradients(context)[parameter].to_dense().clone()


@pytest.mark.parametrize("loss", [dense_loss, sparse_loss])
@pytest.mark.parametrize("norm_type", [0, 1, 2, 3.5, math.inf, -math.inf])
def test_clipping_agrees_with_torch(workers, loss, norm_type):
    twins = Twins(loss=loss)
    local, remote = twins.optimizers(SGD, lr=1)
    used = [0, 1, 3]
    for max_norm in 0.01, 1000:
        with autograd.context() as context:
            twins.backward(context, used)
            for index in used:
                twins.local[index].grad = twins.local[index].grad.to_dense()
            total = clip_grad_norm_(context, iter(twins.remote), max_norm, norm_type)
            assert_close(total, nn.utils.clip_grad_norm_(twins.local, max_norm, norm_type))
            for index in used:
                assert_close(on_owner(twins.remote[index], gradient_in, context), twins.local[index].grad)
            remote.step(context)
        local.step()
    assert_close([reference.to_here() for reference in twins.remote], twins.local)


def test_clipping_scales_once_what_two_parameters_got_from_one_sum(workers):
    first, second = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    with autograd.context() as context:
        autograd.backward(context, [((first + second) * torch.ones(2)).sum()])
        assert_close(clip_grad_norm_(context, [rpc.RRef(first), rpc.RRef(second)], 1.0), torch.tensor(2.0))
        assert_close(list(autograd.get_gradients(context).values()), [torch.full((2,), 0.5)] * 2)


def test_clipping_nothing(twins):
    with autograd.context() as context:
        assert clip_grad_norm_(context, twins.remote, 1.0) == clip_grad_norm_(context, [], 1.0) == 0


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_clipping_a_norm_that_is_not_finite(twins, bad):
    good, _, spoiled, _ = twins.remote
    with autograd.context() as context:
        autograd.backward(context, [on_owner(good, torch.sum) + on_owner(spoiled, torch.sum) * bad])
        with pytest.raises(RuntimeError, match=r"non-finite .* on w2$"):
            clip_grad_norm_(context, twins.remote, 1.0, error_if_nonfinite=True)
        assert on_owner(good, gradient_in, context).eq(1).all()
        assert_close(clip_grad_norm_(context, twins.remote, 1.0), torch.tensor(bad), equal_nan=True)
        assert_close(on_owner(good, gradient_in, context), torch.full((4, 2), 1 / bad), equal_nan=True)


class SlowIncrement(Optimizer):
    """Reads a parameter long before it writes it. The stand-in has too few operators for a real optimizer."""

    def __init__(self, params, gpus):
        super().__init__(params, {})
        self.gpus = gpus

    @torch.no_grad()
    def step(self):
        (parameter,) = self.param_groups[0]["params"]
        state = self.state[parameter]
        state["next"] = parameter + torch.empty_like(parameter).fill_(1)
        self.gpus.slow_kernel(parameter.device)
        parameter.copy_(state["next"])


def test_steps_on_a_device_take_turns_and_state_needs_no_device_map(kind, tmp_path):
    run_workers(device_main, 2, kind, tmp_path)


def device_main(rank, kind, folder):
    gpus = Gpus(kind)
    join(rank, 2, folder, devices=[gpus[0]] if rank == 1 else [])
    if rank == 0:
        parameter = rpc.remote("w1", lambda: torch.empty(4, device=gpus[0]).fill_(0).requires_grad_())
        optimizers = [DistributedOptimizer(SlowIncrement, [parameter], gpus) for _ in range(3)]
        with autograd.context() as context, ThreadPoolExecutor() as pool:
            list(pool.map(lambda optimizer: optimizer.step(context), optimizers[:2]))
        assert on_owner(parameter, lambda p: p.detach().cpu().tolist()) == [2] * 4
        saved = [optimizer.state_dict() for optimizer in optimizers[:2]]
        assert sorted(each["state"][0]["next"].tolist() for each in saved) == [[1] * 4, [2] * 4]
        optimizers[2].load_state_dict(saved[0])
        assert_same(optimizers[2].state_dict(), saved[0])
    rpc.shutdown()
