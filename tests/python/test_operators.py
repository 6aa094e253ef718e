"""Torch operators, which run on the callee without Python."""

import ctypes
import os
import sys

import pytest
import torch
from harness import PATIENCE

import tensorway
from tensorway import rpc

aten = torch.ops.aten
A = torch.arange(-2.0, 4.0).reshape(2, 3)
B = A.flip(0) / 3


class Tagged(torch.Tensor):
    pass


IN_CPP = {
    "tensors": (torch.add, (A, B), {}),
    "scalar": (torch.add, (A, 1), {}),
    "promotion": (torch.add, (A.int(), 0.5), {}),
    "complex": (torch.mul, (A, 2j), {}),
    "keywords": (torch.add, (), {"input": A, "other": B, "alpha": 2}),
    "parameter": (torch.neg, (torch.nn.Parameter(A),), {}),
    "sparse": (torch.add, (A.to_sparse(), B.to_sparse()), {}),
    "nonzero": (torch.nonzero, (A,), {}),
    "dtype": (torch.sum, (A,), {"dtype": torch.float64}),
    "integer for a list": (torch.sum, (A, 1), {"keepdim": True}),
    "string": (torch.div, (A, 2), {"rounding_mode": "floor"}),
    "none": (torch.clamp, (A, None, 1), {}),
    "list of tensors": (torch.cat, ([A, B], 1), {}),
    "size": (torch.ones, (A.shape,), {"dtype": torch.int8}),
    "named results": (torch.max, (A, 1), {}),
    "unnamed results": (torch.var_mean, (A, 1), {"correction": 0}),
    "list of results": (torch.unbind, (A,), {}),
    "bool result": (torch.equal, (A, B), {}),
    "memory format": (torch.clone, (A.t(),), {"memory_format": torch.contiguous_format}),
    "linalg": (torch.linalg.det, (A[:, :2],), {}),
    "functional": (torch.nn.functional.linear, (A, B), {}),
    "packet": (aten.add, (A, B), {}),
    "packet with a list of results": (aten.unbind, (A,), {}),
    "overload": (aten.add.Tensor, (A, B), {"alpha": 3}),
    "default overload": (aten.relu.default, (A,), {}),
    "name": ("aten::add", (A, B), {}),
    "name with a scalar": ("aten::add", (A, 2), {}),
    "name of an overload": ("aten::add.Scalar", (A, 2), {}),
}

IN_PYTHON = {
    "as_tuple": (torch.nonzero, (A,), {"as_tuple": True}),
    "sizes one by one": (torch.ones, (2, 3), {}),
    "numpy's keyword": (torch.sum, (A,), {"axis": 0}),
    "several overloads fit": (torch.std, (A,), {}),
    "dtype as the result": (torch.result_type, (A, 1), {}),
    "inferred dtype": (torch.sparse_coo_tensor, (torch.tensor([[0]]), torch.tensor([7]), (2,)), {}),
    "subclass": (torch.add, (A.as_subclass(Tagged), 1), {}),
    "subclass by name": ("aten::add", (A.as_subclass(Tagged), 1), {}),
    "number for a tensor": (aten.add.Tensor, (A, 1), {}),
    "only in TorchScript": (aten.add.int, (1, 2), {}),
    "none for another default": (torch.randint, (1, (3,)), {"dtype": None}),
    "operator without a result": (torch._foreach_zero_, ([A.clone()],), {}),
    "out of a wider dtype": (torch.add, (A, 2), {"out": A.double()}),
    "method": (torch.Tensor.add, (A, 1), {}),
}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert got.requires_grad == expected.requires_grad
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    else:
        assert got == expected


def run_locally(func, args, kwargs):
    if isinstance(func, str):
        name, _, overload = func.removeprefix("aten::").partition(".")
        func = getattr(getattr(aten, name), overload) if overload else getattr(aten, name)
    return func(*args, **kwargs)


def check_operator(to, case):
    call = (IN_CPP | IN_PYTHON)[case]
    assert_same(rpc.rpc_sync(to, *call), run_locally(*call))


@pytest.mark.parametrize("case", IN_CPP | IN_PYTHON)
def test_result_equals_the_local_one(ring, case):
    ring(check_operator, case)


def hold_the_gil(fifo):
    """Calls through PyDLL keep the GIL, and these return only once the other end has opened, then closed."""
    libc = ctypes.PyDLL(None)
    end = libc.open(os.fsencode(fifo), os.O_RDONLY)
    libc.read(end, ctypes.create_string_buffer(1), 1)
    libc.close(end)


def hold_without_switching(fifo):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)
    try:
        hold_the_gil(fifo)
    finally:
        sys.setswitchinterval(interval)


def test_operators_run_while_the_callee_holds_its_gil(workers, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    holder = rpc.rpc_async("w1", hold_without_switching, (tmp_path / "fifo",))
    with open(tmp_path / "fifo", "wb"):
        for call in IN_CPP.values():
            assert_same(rpc.rpc_sync("w1", *call, timeout=20), run_locally(*call))
        assert not holder.done()
    holder.wait()


@pytest.mark.parametrize(
    ("func", "args"),
    [
        (torch.add, (A, torch.ones(5))),
        (torch.select, (A, 0, 9)),
        (torch.linalg.inv, (torch.zeros(2, 2),)),
        (torch.linalg.cholesky, (A[:, :2].to_sparse(),)),
        (torch.add, (A, "one")),
        (torch.add, (A, 2**70)),
    ],
)
def test_error_equals_the_local_one(workers, func, args):
    with pytest.raises(Exception) as local:
        func(*args)
    with pytest.raises(local.type) as remote:
        rpc.rpc_sync("w1", func, args)
    assert str(local.value)[:40] in str(remote.value)


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [
        ("add", tensorway.RemoteError, 'no function "add". Name it like'),
        ("aten::no_such", tensorway.RemoteError, 'or operator "aten::no_such"'),
        ("aten::add.NoSuch", tensorway.RemoteError, 'or operator "aten::add.NoSuch"'),
        ("aten::add", RuntimeError, "schema"),
    ],
)
def test_bad_name_is_explained(workers, name, error, text):
    with pytest.raises(error, match=text):
        rpc.rpc_sync("w1", name, (A,))


libraries = []


def define_operator(factor):
    for library in libraries:
        library._destroy()
    libraries[:] = [torch.library.Library("elsewhere", "DEF")]
    libraries[0].define("scale(Tensor x, int extra=0) -> Tensor")
    libraries[0].impl("scale", lambda x, extra=0: x * factor + extra, "CPU")


def test_operator_that_only_the_callee_has_and_redefines(workers):
    for factor in 2, 3:
        rpc.rpc_sync("w2", define_operator, (factor,))
        assert_same(rpc.rpc_sync("w2", "elsewhere::scale", (A,), {"extra": 1}), A * factor + 1)
