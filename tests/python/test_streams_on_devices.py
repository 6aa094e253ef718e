"""Calls with tensors on a device: each use follows the stream that wrote it, and no host thread waits."""

import asyncio

import pytest
import torch
from device_calls import COUNT, describe, full, slowly_filled, values
from devices import stalled
from harness import echo

import tensorway
from tensorway import autograd, rpc


def test_a_call_follows_a_slow_kernel_on_any_stream(on_pair):
    on_pair(check_slow_caller)


def check_slow_caller(gpus):
    rpc.rpc_sync("w1", describe, (full(0, gpus[0]),))
    assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 1),))[1] == [1]
    with torch.Stream(gpus[0]):
        assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 2),))[1] == [2]
        # A view with gaps is packed first.
        assert rpc.rpc_sync("w1", describe, (slowly_filled(gpus, gpus[0], 3)[::64],))[1] == [3]


def test_a_result_follows_the_functions_slow_kernel(on_pair):
    on_pair(check_slow_callee)


def check_slow_callee(gpus):
    for value in range(2):
        assert values(rpc.rpc_sync("w1", slowly_filled, (gpus, gpus[1], value))) == [value]


def test_neither_the_caller_nor_other_calls_wait_for_the_stream(on_pair):
    on_pair(check_no_waiting)


def check_no_waiting(gpus):
    with torch.Stream(gpus[0]):
        tensor = full(1, gpus[0])
        rpc.rpc_sync("w1", describe, (tensor,))
        with stalled(gpus[0]):
            future = rpc.rpc_async("w1", describe, (tensor.fill_(2),))
            assert rpc.rpc_sync("w1", echo, ("overtakes",)) == "overtakes"
            with pytest.raises(tensorway.TimedOut):
                rpc.rpc_sync("w1", describe, (tensor,), timeout=0.1)
            assert not future.done()
    assert future.wait()[1] == [2]


class Accumulator:
    def __init__(self, gpus):
        self.gpus, self.total = gpus, slowly_filled(gpus, gpus[1], 0)

    def add(self):
        self.gpus.slow_kernel(self.gpus[1])
        self.total.copy_(self.total + 1)

    async def add_on_a_stream_of_its_own(self):
        own, usual = torch.Stream(self.gpus[1]), torch.accelerator.current_stream(self.gpus[1])
        own.wait_stream(usual)
        with own:
            self.add()
            await asyncio.sleep(0)
            assert torch.accelerator.current_stream(self.gpus[1]) == own
        usual.wait_stream(own)

    def totals(self):
        for _ in range(3):
            yield self.total
            self.add()


def test_an_actors_device_work_keeps_its_order_whoever_calls(on_pair):
    on_pair(check_actor)


def add_through(actor):
    actor.rpc_sync().add()


def check_actor(gpus):
    actor = rpc.actor("w1", Accumulator, (gpus,))
    actor.rpc_async().add()
    rpc.rpc_sync("w1", add_through, (actor,))
    actor.rpc_sync().add_on_a_stream_of_its_own()
    assert list(map(values, actor.rpc_stream().totals())) == [[3], [4], [5]]


def test_callbacks_have_streams_that_their_waiters_follow(on_pair):
    on_pair(check_callbacks)


def check_callbacks(gpus):
    default = torch.accelerator.current_stream(gpus[0])

    def add_slowly(future):
        assert torch.accelerator.current_stream(gpus[0]) != default
        gpus.slow_kernel(gpus[0])
        return {"sum": future.value()["sum"] + 1}

    first = rpc.rpc_async("w1", echo, ({"sum": full(1, gpus[0])},))
    with torch.Stream(gpus[0]):
        assert values(first.then(add_slowly).then(add_slowly).wait()["sum"]) == [3]
    assert values(torch.futures.wait_all([first.then(add_slowly)])[0]["sum"]) == [2]

    shared = full(0, gpus[0])
    values(shared)

    def write_slowly(_):
        gpus.slow_kernel(gpus[0])
        shared.fill_(5)

    assert first.then(write_slowly).then(lambda _: values(shared)).wait() == [5]

    def write_and_fail(_):
        gpus.slow_kernel(gpus[0])
        shared.fill_(6)
        raise KeyError

    with pytest.raises(KeyError):
        first.then(write_and_fail).wait()
    assert values(shared) == [6]


def test_a_references_value_is_used_after_the_work_that_makes_it(on_pair):
    on_pair(check_references)


def check_references(gpus):
    for owner, device in ("w1", gpus[1]), ("w0", gpus[0]):
        made = rpc.remote(owner, slowly_filled, (gpus, device, 3))
        assert describe(made.to_here()) == (gpus[0], [3])
    made = rpc.remote("w1", slowly_filled, (gpus, gpus[1], 4))
    assert describe(rpc.rpc_sync("w1", torch.clone, (made,))) == (gpus[0], [4])
    mine = rpc.RRef(slowly_filled(gpus, gpus[0], 5))
    assert rpc.rpc_sync("w0", lambda rref: values(rref.local_value()), (mine,)) == [5]


def test_gradients_return_to_their_devices_after_the_work_that_makes_them(on_pair):
    on_pair(check_gradients)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, gpus, tensor, gradient):
        context.made_from = gpus, tensor.device, gradient
        return tensor.clone()

    @staticmethod
    def backward(context, incoming):
        gpus, device, gradient = context.made_from
        assert describe(incoming) == (device, [gradient - 1])
        return None, slowly_filled(gpus, device, gradient), None


def check_gradients(gpus):
    leaf = full(0, gpus[0]).requires_grad_()
    with autograd.context() as context:
        near = SlowBackward.apply(gpus, leaf, 3)
        far = rpc.rpc_sync("w1", SlowBackward.apply, (gpus, near, 2))
        autograd.backward(context, [far.cpu().mul(torch.ones(COUNT)).sum()])
        assert describe(autograd.get_gradients(context)[leaf]) == (gpus[0], [3])


def test_a_result_lands_in_place_after_the_targets_stream(on_pair):
    on_pair(check_in_place)


def check_in_place(gpus):
    out = {"device": slowly_filled(gpus, gpus[0], 1), "host": torch.zeros(2)}
    rpc.rpc_sync("w1", lambda device: {"device": full(2, device), "host": torch.ones(2)}, (gpus[1],), out=out)
    assert (values(out["device"]), values(out["host"])) == ([2], [1])
    with pytest.raises(tensorway.InvalidArgument, match="does not fit its targets"):
        rpc.rpc_sync("w1", torch.zeros, ([COUNT],), out=out["device"])
    assert values(out["device"]) == [2]
