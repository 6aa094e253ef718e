"""What programs do with torch.distributed.rpc, in one group on the tensorway backend."""

import contextvars
import gc
import resource
import sys
import threading
import time
import weakref
from contextlib import nullcontext

import pytest
import torch
from backend import group
from harness import PATIENCE, echo, until
from torch import nn
from torch.distributed import autograd, rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

import tensorway

MIB = 1 << 20
gate = threading.Event()
alive = weakref.WeakSet()


@pytest.fixture(scope="module", autouse=True)
def three_workers(tmp_path_factory):
    with group(3, tmp_path_factory.mktemp("group"), receive_window="16MiB"):
        # So that each imports this module, and compiles its script.
        for rank in range(3):
            rpc.rpc_sync(rank, count_alive)
        yield


def wait_at_gate(*_):
    assert gate.wait(PATIENCE)


def set_gate(is_open):
    gate.set() if is_open else gate.clear()


def metric(name):
    return int(rpc.api._get_current_rpc_agent().get_debug_info()[f"agent.{name}"])


@torch.jit.script
def scripted_sum(a: torch.Tensor, b: int) -> torch.Tensor:
    return a + b


@pytest.mark.parametrize("to", ["w1", 2, "w0"])
@pytest.mark.parametrize("func", [torch.add, scripted_sum, torch.Tensor.__add__])
def test_operators_scripts_and_functions_run_in_each_way(to, func):
    args = torch.ones(3), 2
    results = (
        rpc.rpc_sync(to, func, args),
        rpc.rpc_async(to, func, args).wait(),
        rpc.remote(to, func, args).to_here(),
    )
    assert [result.tolist() for result in results] == [[3, 3, 3]] * 3


def test_workers_are_found_by_name_and_rank():
    assert rpc.get_worker_info().name == "w0"
    assert rpc.get_worker_info("w2").id == 2
    assert rpc.get_worker_info(1) == rpc.WorkerInfo("w1", 1)
    for unknown in "nobody", 3, -2:
        with pytest.raises(RuntimeError, match="could not find destination"):
            rpc.rpc_sync(unknown, echo, (1,))
    with pytest.raises(tensorway.PeerLost, match='"w7" is not in the group'):
        rpc.rpc_sync(rpc.WorkerInfo("w7", 1), echo, (1,))


def storage_bytes(view):
    return view.untyped_storage().nbytes()


def test_tensors_arrive_equal_with_their_aliases_and_without_their_base():
    base = torch.randn(600, 600)
    sent = [
        base.t(),
        base[::2, 1],
        base.to_sparse(),
        base.bfloat16(),
        base[:0],
        torch.randn(3, dtype=torch.cfloat).conj(),
    ]
    torch.testing.assert_close(rpc.rpc_sync("w1", echo, (sent,)), sent, rtol=0, atol=0)
    whole, row = rpc.rpc_sync("w1", echo, ((base, base[1]),))
    whole.zero_()
    assert not row.any()
    assert rpc.rpc_sync("w1", storage_bytes, (base[7],)) == base[7].nbytes


@pytest.mark.parametrize("call", [rpc.rpc_sync, lambda *args, **more: rpc.rpc_async(*args, **more).wait()])
def test_a_time_out_is_typed_and_worded_as_torch_expects(call):
    rpc.rpc_sync("w1", set_gate, (False,))
    with pytest.raises(tensorway.TimedOut, match=r"(?s)RPCErr:1:.*RPC ran for more than"):
        call("w1", wait_at_gate, timeout=0.01)
    rpc.rpc_sync("w1", set_gate, (True,))
    assert call("w1", echo, (1,), timeout=float("inf")) == 1
    with pytest.raises(ValueError, match="a timeout is a number of seconds"):
        call("w1", echo, (1,), timeout=-2)


@pytest.mark.parametrize("func", [threading.Lock, sys.exit])
def test_a_bad_result_fails_only_its_call(func):
    with pytest.raises(RuntimeError, match=r"pickle|SystemExit"):
        rpc.rpc_sync("w1", func)
    with pytest.raises(RuntimeError, match=r"pickle|SystemExit"):
        rpc.remote("w1", func).to_here()
    assert rpc.rpc_sync("w1", echo, (1,)) == 1


def bounce(hops, through_future):
    if hops == 0:
        return 0
    call = f"w{1 - rpc.get_worker_info().id}", bounce, (hops - 1, through_future)
    return 1 + (rpc.rpc_async(*call).wait() if through_future else rpc.rpc_sync(*call))


@pytest.mark.parametrize("through_future", [False, True])
def test_nested_calls_outnumber_the_threads(through_future):
    futures = [rpc.rpc_async("w1", bounce, (4, through_future)) for _ in range(48)]
    assert torch.futures.wait_all(futures) == [4] * 48


def test_callbacks_that_hold_every_thread_do_not_hold_up_what_they_wait_for():
    callees = "w1", "w2"
    for to in callees:
        rpc.rpc_sync(to, set_gate, (False,))
    last = torch.futures.Future()
    waiting = threading.Semaphore(0)

    def wait_for_last(done):
        waiting.release()
        done.wait()
        return last.wait()

    # Nine each, so that a handler is left to open the gate.
    futures = [rpc.rpc_async(to, wait_at_gate).then(wait_for_last) for to in callees for _ in range(9)]
    for to in callees:
        rpc.rpc_sync(to, set_gate, (True,))
    for _ in futures:
        assert waiting.acquire(timeout=PATIENCE)
    last.set_result(rpc.rpc_async("w2", echo, (7,)).wait())
    assert torch.futures.wait_all(futures) == [7] * 18


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def report_peak_then_open_gate():
    """Runs beside the handlers, which the calls will all hold."""

    def run():
        until(lambda: metric("num_idle_threads") == 0 and rpc.rpc_sync("w0", gate_is_open))
        gate.set()

    gate.clear()
    threading.Thread(target=run).start()
    return peak_mib()


def gate_is_open():
    return gate.is_set()


def test_a_stalled_callee_fetches_only_its_window():
    gate.clear()
    before = rpc.rpc_sync("w2", report_peak_then_open_gate)
    # Copies would hold back the caller instead.
    batch = tensorway.torch_backend.borrowed(torch.ones(MIB))
    futures = [rpc.rpc_async("w2", wait_at_gate, (batch,)) for _ in range(128)]
    gate.set()
    torch.futures.wait_all(futures)
    assert rpc.rpc_sync("w2", peak_mib) - before < 256


class Value:
    def __init__(self):
        alive.add(self)

    def double(self, x):
        return 2 * x


def use(rref):
    return rref.rpc_sync().double(4)


def count_alive():
    return len(alive)


def test_an_owner_frees_values_whose_references_were_passed_on_and_dropped():
    kept = rpc.remote("w1", Value)
    assert [rpc.rpc_sync("w2", use, (rpc.remote("w1", Value),)) for _ in range(50)] == [8] * 50
    until(lambda: rpc.rpc_sync("w1", count_alive) == 1)
    assert use(kept) == 8


def slow_value():
    wait_at_gate()
    return Value()


def test_an_owner_frees_a_value_whose_reference_was_dropped_before_it_was_made():
    rpc.rpc_sync("w2", set_gate, (False,))
    with pytest.raises(tensorway.TimedOut):
        rpc.remote("w2", slow_value, timeout=0.2)._get_future().wait()
    until(lambda: metric("client_active_calls") == 0)
    rpc.rpc_sync("w2", set_gate, (True,))
    # Once only this query is left, the call has ended, or had not started at its time-out and never will.
    until(lambda: rpc.rpc_sync("w2", metric, ("server_active_calls",)) == 1)
    until(lambda: rpc.rpc_sync("w2", count_alive) == 0)


def late_reference(owner):
    reference = rpc.remote(owner, Value) if owner else rpc.RRef(Value())
    wait_at_gate()
    return reference


@pytest.mark.parametrize("owner", [None, "w1"], ids=["callee", "third"])
@pytest.mark.parametrize("scope", [nullcontext, autograd.context, torch.autograd.profiler_legacy.profile])
def test_an_owner_frees_a_value_whose_reference_was_in_a_late_result(owner, scope):
    def count():
        return rpc.rpc_sync(owner or "w2", count_alive)

    until(lambda: count() == 0)
    rpc.rpc_sync("w2", set_gate, (False,))
    with scope():
        call = rpc.rpc_async("w2", late_reference, (owner,), timeout=0.3)
        with pytest.raises(tensorway.TimedOut):
            call.wait()
        rpc.rpc_sync("w2", set_gate, (True,))
        until(lambda: count() == 0)


def test_an_owner_frees_a_value_whose_reference_was_in_a_late_fetch():
    rpc.rpc_sync("w2", set_gate, (False,))
    outer = rpc.remote("w2", late_reference, (None,))
    until(lambda: rpc.rpc_sync("w2", count_alive) == 1)
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        outer.to_here(timeout=0.1)
    rpc.rpc_sync("w2", set_gate, (True,))
    assert use(outer.to_here()) == 8
    del outer
    until(lambda: rpc.rpc_sync("w2", count_alive) == 0)


def test_remote_modules_train_like_local_ones():
    stages = [RemoteModule(f"w{rank}/cpu", nn.Linear, (4, 4)) for rank in (1, 2)]
    parameters = [rref for stage in stages for rref in stage.remote_parameters()]
    local = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for own, rref in zip(local.parameters(), parameters, strict=True):
        own.data = rref.to_here().detach()
    remote_sgd = DistributedOptimizer(torch.optim.SGD, parameters, lr=0.01)
    local_sgd = torch.optim.SGD(local.parameters(), lr=0.01)
    for batch in torch.randn(3, 8, 4):
        with autograd.context() as context:
            autograd.backward(context, [stages[1].forward(stages[0].forward(batch)).square().sum()])
            remote_sgd.step(context)
        local_sgd.zero_grad()
        local(batch).square().sum().backward()
        local_sgd.step()
    torch.testing.assert_close([rref.to_here() for rref in parameters], list(local.parameters()))


def test_the_profiler_sees_remote_operators():
    with torch.autograd.profiler_legacy.profile() as profile:
        rpc.rpc_sync("w1", torch.mul, (torch.ones(2), 2))
    assert "rpc_sync#aten::mul(w0 -> w1)#remote_op: aten::mul" in [
        event.name for event in profile.function_events
    ]


local, variable = threading.local(), contextvars.ContextVar("variable", default=None)


def swap_thread_state(_=None):
    found = getattr(local, "value", None), variable.get(), torch.is_grad_enabled(), sys.getprofile()
    local.value = 1
    variable.set(1)
    torch.set_grad_enabled(False)
    sys.setprofile(lambda *_: None)
    return found


def test_no_thread_state_reaches_the_next_function():
    assert {rpc.rpc_sync("w1", swap_thread_state) for _ in range(50)} == {(None, None, True, None)}


@rpc.functions.async_execution
def answer_later():
    return rpc.rpc_async("w2", wait_at_gate).then(lambda _: "late")


def test_metrics_count_calls():
    # The references in earlier tests' garbage are deleted by calls.
    gc.collect()
    until(lambda: metric("client_active_calls") == 0)
    assert metric("thread_pool_size") == 16
    rpc.rpc_sync("w2", set_gate, (False,))
    future = rpc.rpc_async("w1", answer_later)
    until(lambda: rpc.rpc_sync("w1", metric, ("server_active_async_calls",)) == 1)
    assert rpc.rpc_sync("w1", metric, ("server_active_calls",)) == 2
    until(lambda: metric("client_active_calls") == 1)
    rpc.rpc_sync("w2", set_gate, (True,))
    assert future.wait() == "late"
    assert metric("client_active_calls") == 0


def test_a_called_function_cannot_wait_for_its_own_end():
    with pytest.raises(RuntimeError, match="a called function or callback cannot"):
        rpc.rpc_sync("w1", wait_for_all)


def wait_for_all():
    rpc.api._wait_all_workers()


def count_sleeps():
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def test_an_idle_worker_sleeps():
    """Polling would show as processor time, and ticking as a wake-up each millisecond."""
    used, sleeps = rpc.rpc_sync("w1", time.process_time), rpc.rpc_sync("w1", count_sleeps)
    rpc.rpc_sync("w1", time.sleep, (0.5,))
    assert rpc.rpc_sync("w1", time.process_time) - used < 0.1
    assert rpc.rpc_sync("w1", count_sleeps) - sleeps < 200
