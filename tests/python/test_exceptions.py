"""What a caller catches when the other side fails."""

import dataclasses
import pickle
import subprocess
import sys
import threading
import traceback

import pytest
import torch
from harness import echo

import tensorway
from tensorway import rpc


class Formats(Exception):
    def __init__(self, code):
        super().__init__(f"failed with {code}")
        self.code = code


class NeedsTwo(Exception):
    def __init__(self, step, reason):
        super().__init__(f"step {step}: {reason}")
        self.step = step


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    limit: int


def throw(kind, *args):
    raise kind(*args)


CASES = {
    "builtin": (KeyError, "layer7"),
    "non-ASCII": (ValueError, "größe"),
    "backslash": (ValueError, r"data\xyz"),
    "errno": (FileNotFoundError, 2, "gone", "weights.pt"),
    "fields": (subprocess.CalledProcessError, 3, "train"),
    "formats its argument": (Formats, 3),
    "stop iteration": (StopIteration, 5),
    "ours": (tensorway.Overloaded, "busy"),
}


def check_exception(to, case):
    kind, *args = CASES[case]
    local = kind(*args)
    for call in rpc.rpc_sync, lambda *arguments: rpc.rpc_async(*arguments).wait():
        with pytest.raises(kind) as caught:
            call(to, throw, CASES[case])
        error = caught.value
        assert (type(error), error.args, str(error), vars(error)) == (
            kind,
            local.args,
            str(local),
            vars(local),
        )
        printed = "".join(traceback.format_exception(error))
        assert f'raised on worker "{to}"' in printed and "in throw" in printed


@pytest.mark.parametrize("case", CASES)
def test_exception_keeps_type_fields_and_traceback(ring, case):
    ring(check_exception, case)


def forward(*args):
    return rpc.rpc_sync("w2", throw, args)


@pytest.mark.parametrize("func", [throw, forward])
def test_exception_that_pickle_cannot_construct_is_still_caught_by_its_class(workers, func):
    with pytest.raises(NeedsTwo, match="step 3: diverged") as caught:
        rpc.rpc_sync("w1", func, (NeedsTwo, 3, "diverged"))
    assert caught.value.step == 3
    assert isinstance(caught.value, RuntimeError)


def test_frozen_exception_keeps_its_fields(workers):
    with pytest.raises(Frozen) as caught:
        rpc.rpc_sync("w1", throw, (Frozen, 4))
    assert caught.value.limit == 4


def test_nested_exception_shows_every_worker(workers):
    with pytest.raises(KeyError) as caught:
        rpc.rpc_sync("w1", forward, (KeyError, "k"))
    assert '"w1"' in str(caught.value.__cause__) and '"w2"' in str(caught.value.__cause__)


def throw_mixed():
    error = ValueError("bad batch")
    error.batch, error.lock = torch.arange(3), threading.Lock()
    raise error


def test_field_that_cannot_be_sent_is_left_out(workers):
    with pytest.raises(ValueError, match="bad batch") as caught:
        rpc.rpc_sync("w1", throw_mixed)
    assert type(caught.value) is ValueError
    assert caught.value.batch.tolist() == [0, 1, 2]
    assert caught.value.lock == "<lock that cannot be sent>"


def throw_class_of_the_callee():
    globals()["OnlyThere"] = type("OnlyThere", (Exception,), {"__module__": __name__})
    raise globals()["OnlyThere"]("details")


class FailsToLoad:
    def __reduce__(self):
        return throw, (ZeroDivisionError, "while loading")


@pytest.mark.parametrize(
    ("func", "args", "error", "text"),
    [
        (echo, (threading.Lock(),), TypeError, "cannot pickle"),
        (threading.Lock, (), TypeError, "cannot pickle"),
        (echo, (FailsToLoad(),), ZeroDivisionError, "while loading"),
        (FailsToLoad, (), ZeroDivisionError, "while loading"),
        (sys.exit, (3,), tensorway.RemoteError, "SystemExit: 3"),
        (throw, (KeyboardInterrupt,), tensorway.RemoteError, "KeyboardInterrupt"),
        (throw_class_of_the_callee, (), tensorway.RemoteError, "OnlyThere: details"),
        (rpc.shutdown, (), RuntimeError, "a called function or callback cannot"),
        (rpc.sync_rpc, (), RuntimeError, "a called function or callback cannot"),
    ],
)
def test_failure_ends_only_its_own_call(workers, func, args, error, text):
    neighbour = rpc.rpc_async("w1", echo, (1,))
    with pytest.raises(error, match=text):
        rpc.rpc_sync("w1", func, args)
    assert neighbour.wait() == rpc.rpc_sync("w1", echo, (1,)) == 1


@pytest.mark.parametrize(
    "name", [name for name in tensorway.__all__ if issubclass(getattr(tensorway, name), Exception)]
)
def test_our_errors_are_runtime_errors_that_pickle(name):
    kind = getattr(tensorway, name)
    copy = pickle.loads(pickle.dumps(kind("text")))
    assert isinstance(copy, RuntimeError) and type(copy) is kind and str(copy) == "text"
