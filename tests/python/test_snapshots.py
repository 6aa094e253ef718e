"""An argument arrives as it was at the call, and a result as it was at the return."""

import os
import signal
import threading
from dataclasses import dataclass

import backend
import numpy as np
import pytest
import torch
from harness import PATIENCE, echo, extremes, frozen, group, join, peak_growth, run_workers, until
from torch import nn
from torch.distributed import rpc as torch_rpc

import tensorway
from tensorway import autograd, optim, rpc

MIB = 1 << 20
state = {}


@pytest.fixture(scope="module")
def callee(tmp_path_factory):
    """The process id of w1, to which every channel is open."""
    with group(2, tmp_path_factory.mktemp("group")):
        for size in MIB, 8 * MIB:
            rpc.rpc_sync("w1", echo, (torch.zeros(size, dtype=torch.uint8),))
        yield rpc.rpc_sync("w1", os.getpid)


@dataclass
class Box:
    content: object


def first_extremes(value):
    value = value.content if isinstance(value, Box) else value
    if isinstance(value, bytearray):
        value = np.frombuffer(value, np.uint8)
    return extremes(value.to_dense() if isinstance(value, torch.Tensor) else value)


def tensor(size):
    value = torch.ones(size)
    return value, value.zero_


def from_numpy(size):
    array = np.ones(size, np.float32)
    return torch.from_numpy(array), lambda: array.fill(0)


def view(size):
    base = torch.ones(size + 8)
    return base[8:], base.zero_


def sparse(size):
    value = torch.ones(size).to_sparse()
    return value, value.values().zero_


def array(size):
    value = np.ones(size)
    return Box(value), lambda: value.fill(0)


def read_only_array(size):
    value = np.ones(size)
    return np.broadcast_to(value, size), lambda: value.fill(0)


def byte_array(size):
    value = bytearray(b"\1" * size)
    return value, value.clear


def freed(size):
    value = torch.ones(size)
    return value, lambda: value.untyped_storage().resize_(0)


@pytest.mark.parametrize("size", [8, MIB // 2, 4 * MIB])
@pytest.mark.parametrize(
    "make", [tensor, from_numpy, view, sparse, array, read_only_array, byte_array, freed]
)
@pytest.mark.parametrize("call", [rpc.rpc_async, rpc.remote])
def test_an_argument_may_change_right_after_the_call(callee, call, make, size):
    value, change = make(min(size, MIB // 2) if make is sparse else size)
    with frozen(callee):
        pending = call("w1", first_extremes, (value,))
        change()
    assert (pending.wait() if call is rpc.rpc_async else pending.to_here()) == (1, 1)


def test_so_may_an_operators(callee):
    value = torch.ones(4 * MIB)
    with frozen(callee):
        total = rpc.rpc_async("w1", torch.sum, (value,))
        value.zero_()
    assert total.wait() == 4 * MIB


def check_the_backend(rank, folder):
    backend.join(rank, 2, folder)
    if rank == 0:
        pid = torch_rpc.rpc_sync("w1", os.getpid)
        torch_rpc.rpc_sync("w1", echo, (torch.zeros(4 * MIB),))
        copied, lent = torch.ones(4 * MIB), torch.ones(4 * MIB)
        with frozen(pid):
            calls = [torch_rpc.rpc_async("w1", extremes, (each,)) for each in (copied, rpc.borrowed(lent))]
            made = torch_rpc.remote("w1", torch.sum, (copied,))
            copied.zero_(), lent.zero_()
        assert [call.wait() for call in calls] == [(1, 1), (0, 0)]
        assert made.to_here() == 4 * MIB
        del made
    torch_rpc.shutdown()


def test_so_may_one_on_the_backend_unless_it_is_borrowed(tmp_path):
    run_workers(check_the_backend, 2, tmp_path)


def keep_ones(kind):
    state["kept"] = torch.ones(4 * MIB)
    state["array"] = np.ones(4 * MIB)
    state["parameter"] = nn.Parameter(torch.ones(4 * MIB))
    return rpc.RRef(KINDS[kind]())


KINDS = {
    "tensor": lambda: state["kept"],
    "view": lambda: state["kept"].view(2, -1),
    "detached": lambda: state["parameter"].detach(),
    "parameter": lambda: state["parameter"],
    "array": lambda: state["array"],
    "view of an array": lambda: state["array"].reshape(2, -1),
    "tensor over an array": lambda: torch.from_numpy(state["array"]),
    "array over a tensor": lambda: state["kept"].numpy(),
}


def answer_a_frozen_caller(pid, kind):
    """The change comes once the answer has been sent, and before any of its tensors can have been read."""
    stack = frozen(pid)
    stack.__enter__()
    sent = rpc.get_context().metrics()["w0"]["bytes_sent"]

    def change():
        until(lambda: rpc.get_context().metrics()["w0"]["bytes_sent"] > sent + MIB)
        state["kept"].zero_(), state["array"].fill(0), state["parameter"].data.zero_()
        stack.__exit__(None, None, None)

    threading.Thread(target=change).start()
    return rpc.borrowed([state["kept"]]) if kind == "borrowed" else [KINDS[kind]()]


def check_results(rank, folder):
    join(rank, 2, folder)
    if rank == 0:
        rpc.rpc_sync("w1", torch.zeros, (4 * MIB,))
        for kind, wanted in [*((kind, 1) for kind in KINDS), ("borrowed", 0)]:
            rpc.rpc_sync("w1", keep_ones, ("tensor",))
            (result,) = rpc.rpc_sync("w1", answer_a_frozen_caller, (os.getpid(), kind))
            assert extremes(result.detach() if kind == "parameter" else result) == (wanted, wanted), kind
        out = [torch.zeros(4 * MIB)]
        rpc.rpc_sync("w1", keep_ones, ("tensor",))
        rpc.rpc_sync("w1", answer_a_frozen_caller, (os.getpid(), "tensor"), out=out)
        assert extremes(out[0]) == (1, 1)
    rpc.shutdown()


def test_a_result_may_change_right_after_the_return(tmp_path):
    run_workers(check_results, 2, tmp_path)


def watch_peak():
    state["growth"] = peak_growth()


def growth():
    return state["growth"]()


def fresh(kind, size):
    return {
        "tensor": lambda: torch.ones(size, dtype=torch.uint8),
        "view": lambda: torch.ones(size, dtype=torch.uint8).view(2, -1).T.T,
        "array": lambda: np.ones(size, np.uint8).reshape(2, -1),
        "bytes": lambda: b"1" * size,
    }[kind]()


def check_no_copy(rank, folder):
    # Without a cache every copy shows in the peak.
    join(rank, 2, folder, buffer_cache=0)
    size = 64 * MIB
    for kind in ("tensor", "view", "array", "bytes") if rank == 0 else ():
        rpc.rpc_sync("w1", fresh, (kind, 8 * MIB))
        rpc.rpc_sync("w1", watch_peak)
        value = rpc.rpc_sync("w1", fresh, (kind, size))
        assert rpc.rpc_sync("w1", growth) < 96, f"a fresh {kind}"
        if kind != "bytes":
            rpc.rpc_sync("w1", watch_peak), watch_peak()
            rpc.rpc_sync("w1", echo, (value,))
            assert rpc.rpc_sync("w1", growth) < 96, f"a returned {kind}"
            assert growth() < 96, f"a {kind} whose caller blocks"
        watch_peak()
        rpc.rpc_async("w1", type, ([rpc.borrowed(Box(value))],)).wait()
        assert growth() < 32, f"a borrowed {kind}"
    rpc.shutdown()


def test_nothing_is_copied_that_nobody_else_can_write(tmp_path):
    run_workers(check_no_copy, 2, tmp_path)


def test_the_receiver_of_a_borrowed_value_gets_the_plain_one(callee):
    x = torch.arange(4.0)
    got = rpc.rpc_sync("w1", echo, (rpc.borrowed({"a": [x, Box(x)], "b": rpc.borrowed(3)}),))
    assert got["a"][0].equal(x) and got["a"][1].content is got["a"][0] and got["b"] == 3
    assert rpc.rpc_async("w1", torch.cat, (rpc.borrowed([x, x]),)).wait().equal(torch.cat([x, x]))
    assert rpc.rpc_sync("w1", "aten::neg", (rpc.borrowed(x),)).equal(-x)
    assert rpc.rpc_sync("w1", lambda value: value + 1, (rpc.borrowed(x),)).equal(x + 1)
    assert rpc.remote("w1", lambda: Box(rpc.borrowed(torch.ones(1)))).to_here().content.tolist() == [1]
    made = rpc.remote("w1", lambda: (1, rpc.borrowed(torch.ones(1))))
    assert rpc.rpc_sync("w1", lambda ref: type(ref.local_value()[1]), (made,)) is torch.Tensor


def test_gradients_flow_through_borrowed_values(callee):
    weight = nn.Parameter(torch.ones(3))
    with autograd.context() as context:
        doubled = rpc.rpc_async("w1", lambda x: rpc.borrowed(2 * x), (rpc.borrowed(weight),)).wait()
        autograd.backward(context, [rpc.rpc_async("w1", torch.sum, (rpc.borrowed(doubled),)).wait()])
        assert autograd.get_gradients(context)[weight].tolist() == [2, 2, 2]


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(0)])
def test_borrowed_memory_outlasts_a_move_of_its_storage(callee, move):
    value = torch.ones(16 * MIB)
    with frozen(callee):
        pending = rpc.rpc_async("w1", extremes, (rpc.borrowed(value),))
        move(value)
        others = [torch.zeros(16 * MIB) for _ in range(2)]
    assert pending.wait() == (1, 1) and not any(other.any() for other in others)


def test_copies_that_have_not_left_hold_back_only_large_calls(callee):
    large = torch.ones(10 * MIB)
    with frozen(callee):
        calls = [rpc.rpc_async("w1", extremes, (large,)) for _ in range(2)]
        with pytest.raises(tensorway.TimedOut, match="max_queued_bytes"):
            rpc.rpc_async("w1", extremes, (large,), timeout=0.05).wait()
        calls += [rpc.rpc_async("w1", extremes, (each,)) for each in (large[: MIB // 8], rpc.borrowed(large))]
    assert [call.wait() for call in calls] == [(1, 1)] * 4
    assert rpc.rpc_async("w1", extremes, (large,)).wait() == (1, 1)


def remember(value):
    state.setdefault("seen", []).append(extremes(value))


def test_after_ctrl_c_the_callee_never_gets_later_contents(callee):
    value, out = torch.ones(4 * MIB), torch.ones(4 * MIB)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)

    def interrupt():
        until(lambda: rpc.get_context().metrics()["w1"]["calls_in_flight"] == 1)
        os.kill(os.getpid(), signal.SIGUSR1)

    with frozen(callee):
        for function, args, target in (remember, (value,), None), (torch.zeros, (4 * MIB,), out):
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                rpc.rpc_sync("w1", function, args, out=target)
            value.zero_()
    signal.signal(signal.SIGUSR1, before)
    assert rpc.rpc_sync("w1", torch.zeros, (4 * MIB,)).shape == out.shape
    assert rpc.rpc_sync("w1", seen) == [] and extremes(out) == (1, 1)


def seen():
    return state.get("seen", [])


@pytest.mark.parametrize("wrap", [echo, rpc.borrowed])
@pytest.mark.parametrize("size", [4, 4 * MIB])
def test_a_call_to_itself_swaps_its_targets(callee, size, wrap):
    a, b = state["pair"] = torch.full((size,), 1.0), torch.full((size,), 2.0)
    rpc.rpc_sync("w0", swapped, (wrap,), out=(a, b))
    assert (extremes(a), extremes(b)) == ((2, 2), (1, 1))


def swapped(wrap):
    return wrap(state["pair"][::-1])


class HalfAtATime(torch.optim.SGD):
    def step(self):
        (parameter,) = self.param_groups[0]["params"]
        parameter.data[:4] += 1
        state["halfway"].set()
        assert state["go"].wait(PATIENCE)
        parameter.data[4:] += 1


def make_parameter():
    state.update(halfway=threading.Event(), go=threading.Event(), parameter=nn.Parameter(torch.zeros(8)))
    return state["parameter"]


def pull():
    return state["parameter"]


def wait_until_halfway():
    assert state["halfway"].wait(PATIENCE)


def go_on():
    state["go"].set()


@pytest.mark.parametrize("how", ["to_here", "result"])
def test_a_parameter_is_sent_between_steps(callee, how):
    parameter, other = rpc.remote("w1", make_parameter), rpc.remote("w1", torch.ones, (2,))
    optimizer = optim.DistributedOptimizer(HalfAtATime, [parameter], lr=1)

    def step():
        with autograd.context() as context:
            optimizer.step(context)

    stepping = threading.Thread(target=step)
    stepping.start()
    rpc.rpc_sync("w1", wait_until_halfway)
    fetch = (
        rpc.rpc_async("w0", rpc.RRef.to_here, (parameter,)) if how == "to_here" else rpc.rpc_async("w1", pull)
    )
    with pytest.raises(tensorway.NotReady):
        fetch.wait(0.1)
    assert other.to_here().tolist() == [1, 1]
    rpc.rpc_sync("w1", go_on)
    assert fetch.wait().tolist() == [1] * 8
    stepping.join()


def test_the_copies_of_a_large_message_keep_every_byte(callee):
    generator = torch.Generator().manual_seed(0)
    sizes = [MIB + extra for extra in range(24)] + [1, 15, 65535, 65537]
    sent = [torch.randint(256, (size + 3,), dtype=torch.uint8, generator=generator)[3:] for size in sizes]
    expected = [part.clone() for part in sent]
    future = rpc.rpc_async("w1", echo, (sent,))
    for part in sent:
        part.zero_()
    assert all(got.equal(part) for got, part in zip(future.wait(), expected, strict=True))
