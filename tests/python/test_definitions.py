"""The code that runs is the code that the user wrote, and it finds its thread as new."""

import textwrap
import threading

import pytest
import torch
from harness import PATIENCE, echo, join, run_script, run_workers
from torch import nn

from tensorway import rpc

NOTEBOOK = """
import functools, os, sys
import tensorway
from tensorway import rpc

calls = 0
def helper(x): return x + 1
def reward(x, scale=1): return scale * helper(x)
def count(rank=os.getpid()):
    global calls
    calls += 1
    return calls
def logged(function):
    @functools.wraps(function)
    def wrapper(*args): return function(*args)
    return wrapper
@logged
def wrapped(): return 1
@functools.cache
def cached(): return 1
class Policy:
    def act(self): return helper(0)
    @functools.cached_property
    def name(self): return 1
def plain(function): return lambda: function()
@plain
def hidden(): return 1
def uses_hidden(): return hidden()
def same(): return os.path.join("a", "b") if os.getpid() else dict(x=1)
class Greedy(Policy): pass
def act(policy): return policy.act()

rank = int(os.fork() == 0)
options = rpc.BackendOptions(init_method=f"file://{sys.argv[1]}/store", interface="lo")
rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)

def define(source): exec(source, globals())

def check(redefinition, call, before, after, name):
    assert eval(call) == before
    define(redefinition)
    try:
        raise AssertionError(f"{call} gave {eval(call)} after {redefinition}")
    except tensorway.InvalidArgument as error:
        assert name in str(error) and "defined differently" in str(error), error
    rpc.rpc_sync(1, define, (redefinition,))
    assert eval(call) == after

rpc.sync_rpc()
if rank == 0:
    assert [rpc.rpc_sync(1, count) for _ in range(2)] == [1, 2] and calls == 0
    define("\\n\\ndef helper(x): return x + 1  # the same code in another place")
    define('def same(): return os.path.join("a", "b") if os.getpid() else dict(x=1)')
    assert rpc.rpc_sync(1, same) == "a/b"
    call = "rpc.rpc_sync(1, uses_hidden)"
    check("@plain\\ndef hidden(): return 2", call, 1, 2, "'hidden'")
    call = "rpc.rpc_sync(1, getattr, (Policy(), 'name'))"
    check("Policy.name = property(lambda self: 2)", call, 1, 2, "'Policy'")
    call = "rpc.rpc_sync(1, reward, (1,))"
    check("def reward(x, scale=1): return scale * helper(x) + 100", call, 2, 102, "'reward'")
    check("def helper(x): return x + 2", call, 102, 103, "'helper', which 'reward' uses")
    check("def reward(x, scale=2): return scale * helper(x) + 100", call, 103, 106, "'reward'")
    check("reward.__code__ = (lambda x, scale: x).__code__", call, 106, 1, "'reward'")
    check("@logged\\ndef wrapped(): return 2", "rpc.rpc_sync(1, lambda: wrapped())", 1, 2, "'wrapped'")
    check("@functools.cache\\ndef cached(): return 2", "rpc.rpc_sync(1, cached)", 1, 2, "'cached'")
    check("Policy.act = lambda self: 5", "rpc.rpc_sync(1, act, (Greedy(),))", 2, 5, "'Policy'")
rpc.shutdown()
if rank == 0:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_definition_of_main_never_runs_as_it_was(tmp_path):
    result = run_script(NOTEBOOK, tmp_path)
    assert result.returncode == 0, result.stderr


def test_two_programs_may_each_have_their_own_function_of_a_name(tmp_path):
    program = """
        from tensorway import rpc
        def answer(): return {}
        options = rpc.BackendOptions(init_method="file://{}/store", interface="lo")
        rpc.init_rpc("w{rank}", rank={rank}, world_size=2, rpc_backend_options=options)
        assert rpc.rpc_sync("w1", answer) == 42
        rpc.shutdown()
    """
    for rank, (name, body) in enumerate([("client", "None"), ("server", "42")]):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(program).format(body, tmp_path, rank=rank))
    both = """
        import subprocess, sys
        programs = [subprocess.Popen([sys.executable, file]) for file in sys.argv[1:]]
        sys.exit(any([program.wait() for program in programs]))
    """
    result = run_script(both, tmp_path / "client.py", tmp_path / "server.py")
    assert result.returncode == 0, result.stderr


def test_receiving_an_object_leaves_its_class_alone(workers):
    history = []

    class Trainer:
        rate, steps = 0.1, 0

        def record(self):
            type(self).steps += 1
            history.append(self.steps)
            return self.steps

    kept = rpc.remote("w1", echo, (Trainer(),))
    Trainer.rate = 0.01
    assert type(kept.to_here()) is Trainer
    Trainer().record()
    assert (Trainer.rate, history) == (0.01, [1])
    # Nor is the callee's copy reset.
    assert [rpc.rpc_sync("w1", lambda trainer: trainer.record(), (Trainer(),)) for _ in range(2)] == [1, 2]


def scripted(traced):
    layer = nn.Sequential(nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512)).eval()
    nn.init.eye_(layer[0].weight)
    return torch.jit.trace(layer, torch.ones(1, 512)) if traced else torch.jit.script(layer)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("traced", [False, True])
def test_a_torchscript_module_can_be_sent(workers, traced):
    module, x = scripted(traced), torch.randn(2, 512)
    for got in (
        rpc.rpc_sync("w1", scripted, (traced,)),
        rpc.remote("w1", scripted, (traced,)).to_here(),
        rpc.rpc_sync("w1", echo, ({"model": module},))["model"],
    ):
        assert isinstance(got, torch.jit.ScriptModule)
        torch.testing.assert_close(got(x), module(x))


local = threading.local()
together = threading.Barrier(8)


def thread_state():
    together.wait(PATIENCE)
    found = torch.get_num_threads(), getattr(local, "user", None), bool(torch.tensor(1e-40) * 1 > 0)
    local.user = "an earlier call"
    torch.set_flush_denormal(True)
    return found


def check_thread_state(rank, folder):
    join(rank, 1, folder)
    # So that the first Python on the worker's threads is a callback of the other extension.
    listener, done = rpc.get_context().listen(), threading.Semaphore(0)
    for _ in range(8):
        listener.accept().add_done_callback(lambda _: (setattr(local, "user", "a callback"), done.release()))
        with rpc.get_context().connect(listener.url):
            assert done.acquire(timeout=PATIENCE)
    for threads in 2, 1, 3:
        torch.set_num_threads(threads)
        calls = [rpc.rpc_async("w0", thread_state) for _ in range(together.parties)]
        assert {call.wait() for call in calls} == {(threads, None, True)}
    rpc.shutdown()


def test_each_call_has_the_latest_thread_limit_and_no_earlier_state(tmp_path):
    run_workers(check_thread_state, 1, tmp_path)
