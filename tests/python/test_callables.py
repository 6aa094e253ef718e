"""Every kind of Python callable, each worker of a ring calling the next."""

import contextvars
import functools
import operator
import os
import pickle
import sys
import threading

import pytest
import torch
from harness import echo

import tensorway
from tensorway import rpc


def weighted(a, b, *, weight=1):
    return (a + b) * weight


def no_result():
    pass


def own_name():
    return rpc.get_worker_info().name


class Counter:
    step = 10

    def __init__(self, start):
        self.start = start

    def __eq__(self, other):
        return type(other) is Counter and other.start == self.start

    def __call__(self, by):
        return self.start - by

    def plus(self, by):
        return self.start + by

    @classmethod
    def stepped(cls, value):
        return value + cls.step

    @staticmethod
    def doubled(value):
        return 2 * value


def closure(offset):
    return lambda value: value + offset


CALLS = {
    "builtin": (min, (3, 1, 2), {}),
    "builtin of a module": (operator.mul, (3, 4), {}),
    "builtin type": (dict, (), {"a": 1}),
    "method of a builtin": ("-".join, (["a", "b"],), {}),
    "keywords": (weighted, (1,), {"b": 2, "weight": 3}),
    "no result": (no_result, (), {}),
    "constructor": (Counter, (5,), {}),
    "instance method": (Counter(5).plus, (2,), {}),
    "unbound method": (Counter.plus, (Counter(5), 2), {}),
    "class method": (Counter.stepped, (1,), {}),
    "static method": (Counter.doubled, (4,), {}),
    "callable object": (Counter(5), (2,), {}),
    "partial": (functools.partial(weighted, 1, weight=2), (2,), {}),
    "lambda": (lambda x: x + 1, (1,), {}),
    "closure": (closure(7), (1,), {}),
    "lambda as an argument": (sorted, ([1, 2, 3],), {"key": lambda x: -x}),
    "class beside a lambda": (lambda value: type(value) is Counter, (Counter(1),), {}),
    "large pickle": (echo, (list(range(300_000)),), {}),
}


def check_call(to, case):
    func, args, kwargs = CALLS[case]
    expected = func(*args, **kwargs)
    assert rpc.rpc_sync(to, func, args, kwargs) == expected
    assert rpc.rpc_async(to, func, args=list(args), kwargs=kwargs).wait() == expected


@pytest.mark.parametrize("case", CALLS)
def test_call_gives_what_the_local_one_does(ring, case):
    ring(check_call, case)


def check_addressing(to):
    info = rpc.get_worker_info(to)
    assert info == rpc.WorkerInfo(to, int(to[1:])) == pickle.loads(pickle.dumps(info))
    for address in to, info, info.id:
        assert rpc.rpc_sync(address, own_name) == to
    assert rpc.rpc_sync(own_name(), os.getpid) == os.getpid()


def test_workers_are_addressed_by_name_rank_or_info(ring):
    ring(check_addressing)


@pytest.mark.parametrize("to", ["w4", 4, -1, rpc.WorkerInfo("w1", 2)])
def test_unknown_worker_is_an_error_that_lists_the_known(workers, to):
    with pytest.raises(tensorway.InvalidArgument, match=r"could not find destination .* w0, w1, w2, w3"):
        rpc.rpc_sync(to, no_result)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((0.5, no_result), ValueError, "name, rank or WorkerInfo"),
        (("w1", 3), TypeError, "func must be callable"),
        (("w1", echo, torch.ones(1)), TypeError, r"args must be a tuple, such as \(x,\)"),
        (("w1", echo, "a"), TypeError, "args must be a tuple"),
        (("w1", echo, (), [1]), TypeError, "kwargs must be a dict"),
        (("w1", no_result, (), {}, -2), ValueError, "timeout"),
        (("w1", no_result, (), {}, float("nan")), ValueError, "timeout"),
    ],
)
def test_wrong_arguments_raise_at_once(workers, arguments, error, text):
    with pytest.raises(error, match=text):
        rpc.rpc_async(*arguments)


def relay(hops):
    following = (rpc.get_worker_info().id + 1) % 4
    return [own_name(), *rpc.rpc_sync(following, relay, (hops - 1,))] if hops else []


def test_calls_nest_deeper_than_there_are_threads(workers):
    assert rpc.rpc_sync("w1", relay, (100,)) == [f"w{(1 + hop) % 4}" for hop in range(100)]


def test_many_threads_call_at_once(workers):
    answers = {}

    def ask(number):
        answers[number] = [rpc.rpc_sync(turn % 4, echo, ((number, turn),)) for turn in range(100)]

    threads = [threading.Thread(target=ask, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert answers == {number: [(number, turn) for turn in range(100)] for number in range(8)}


marker = "unset"


def read_marker():
    return marker


def test_named_function_uses_the_callees_globals(workers, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "marker", "the caller's")
    assert rpc.rpc_sync("w1", read_marker) == "unset"
    assert rpc.rpc_sync("w1", lambda: read_marker()) == "unset"


def test_function_that_the_callee_lacks_is_explained(workers, monkeypatch):
    def added_later():
        pass

    added_later.__qualname__ = "added_later"
    monkeypatch.setattr(sys.modules[__name__], "added_later", added_later, raising=False)
    with pytest.raises(tensorway.RemoteError, match=r"added_later.*must be able to import it"):
        rpc.rpc_sync("w1", added_later)


class CallsWhilePickled:
    def __reduce__(self):
        return echo, (
            rpc.rpc_sync("w2", torch.add, (torch.ones(1), rpc.rpc_sync("w2", echo, (torch.ones(1),)))),
        )


def test_pickling_may_itself_make_calls(workers):
    sent = [torch.tensor([1.0]), CallsWhilePickled(), torch.tensor([3.0])]
    assert torch.cat(rpc.rpc_sync("w1", echo, (sent,))).tolist() == [1, 2, 3]


variable = contextvars.ContextVar("variable", default=None)
per_thread = threading.local()


def observe_then_disturb():
    seen = (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.empty(0).device.type,
        variable.get(),
        vars(per_thread).copy(),
        sys.gettrace() or sys.getprofile(),
    )
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    torch.set_default_device("meta")
    variable.set(1)
    per_thread.mark = 1
    sys.settrace(lambda *_: None)
    sys.setprofile(lambda *_: None)
    return seen


libraries = []


def define_disturbing_operator():
    libraries.append(torch.library.Library("disturbing", "DEF"))
    libraries[0].define("grad_off(Tensor x) -> ()")
    libraries[0].impl("grad_off", lambda _: torch._C._set_grad_enabled(False), "CPU")


def test_thread_state_does_not_reach_the_next_call(workers):
    rpc.rpc_sync("w3", define_disturbing_operator)
    # More calls than threads, so that some thread runs two.
    for _ in range(200):
        assert rpc.rpc_sync("w3", observe_then_disturb) == (True, False, "cpu", None, {}, None)
        rpc.rpc_sync("w3", "disturbing::grad_off", (torch.ones(1),))


@pytest.mark.parametrize("name", ["sys.builtin_module_names", "math.pi"])
def test_a_name_of_something_that_is_not_callable_raises(workers, name):
    with pytest.raises(tensorway.RemoteError, match="not callable"):
        rpc.rpc_sync("w1", name)
