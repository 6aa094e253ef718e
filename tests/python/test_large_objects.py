"""NumPy arrays, `bytes` and text in calls: beside the pickle if they are large, and into `out=`."""

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import echo

import tensorway
from tensorway import rpc

LARGE = 1 << 18


def arrays(size):
    plain = np.arange(size, dtype=np.float32)
    return {
        "plain": plain,
        "columns": np.asfortranarray(plain.reshape(4, -1)),
        "strided": plain[::-2],
        "read-only": np.frombuffer(plain.tobytes(), np.float32),
        "dates": np.arange(size).astype("datetime64[ms]"),
        "records": np.ones(size, [("a", ">i2"), ("b", "f8")]),
        "bfloat16": plain.astype(ml_dtypes.bfloat16),
        "masked": np.ma.masked_less(plain, 5),
    }


@pytest.mark.parametrize("size", [LARGE // 4 - 4, LARGE // 4, 4 * LARGE])
@pytest.mark.parametrize("function", [echo, lambda value: value])
def test_arrays_arrive_as_pickle_would_bring_them(workers, function, size):
    sent = arrays(size)
    got = rpc.rpc_async("w1", function, (sent | {"again": sent["plain"]},)).wait()
    assert got["again"] is got["plain"] and got["columns"].flags.f_contiguous
    for name, array in sent.items():
        assert (type(got[name]), got[name].dtype) == (type(array), array.dtype)
        assert got[name].tobytes() == array.tobytes() and got[name].flags.writeable == array.flags.writeable


@pytest.mark.parametrize("size", [LARGE - 1, LARGE, 20 * LARGE + 1])
def test_bytes_and_text_keep_their_types(workers, size):
    sent = [b"x" * size, bytearray(b"y" * size), "\ud800é" * size, 7 << (8 * size), torch.ones(1)]
    got = rpc.rpc_sync("w1", echo, ([*sent, sent[0]],))
    assert got[:5] == sent and list(map(type, got[:5])) == list(map(type, sent)) and got[5] is got[0]


def test_a_large_array_may_be_a_field_of_an_exception(workers):
    def fail():
        raise KeyError(np.arange(LARGE))

    for get in lambda: rpc.rpc_sync("w1", fail), rpc.remote("w1", fail).to_here:
        with pytest.raises(KeyError) as raised:
            get()
        assert raised.value.args[0].tolist() == list(range(LARGE))


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.uint16, np.complex128, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2), (LARGE, 2)])
def test_an_array_lands_in_an_array(workers, dtype, shape):
    sent = (np.arange(np.prod(shape)) % 7 + 1).astype(dtype).reshape(shape)
    outs = [np.zeros(shape, dtype), np.zeros(shape, dtype, order="F")]
    result = rpc.rpc_sync("w1", echo, ([sent, sent.T.copy().T, np.arange(2)],), out=outs)
    for out, landed in zip(outs, result, strict=False):
        assert out.tobytes() == landed.tobytes() == sent.tobytes() and landed.dtype == dtype
        assert np.shares_memory(out, landed) or not out.size
    assert result[2].tolist() == [0, 1]


def test_arrays_and_tensors_land_in_each_other(workers):
    array, tensor = np.zeros(3), torch.zeros(3, dtype=torch.float64)
    value = rpc.remote("w1", lambda: (torch.ones(3, dtype=torch.float64), np.arange(3.0)[::-1]))
    value.to_here(out=(array, tensor))
    assert (array.tolist(), tensor.tolist()) == ([1, 1, 1], [2, 1, 0])
    tensor.untyped_storage().resize_(0)


def test_autograd_notices_a_write_through_an_array(workers):
    leaf, weight = torch.ones(2, requires_grad=True), torch.ones(2)
    stale = (leaf * weight).sum()
    rpc.rpc_sync("w1", torch.zeros, (2,), out=weight.numpy())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_arrays_that_cannot_be_targets_are_refused(workers):
    base = np.zeros(4)
    for out, text in [
        (np.broadcast_to(base, 4), "read-only"),
        (np.zeros(8)[::2], "not contiguous"),
        (np.ma.masked_array(base), "MaskedArray"),
        (np.zeros(4, "datetime64[s]"), "torch lacks"),
        (np.zeros(4, np.float32), "type Double"),
        ([base[:3], base[2:]], "overlaps"),
    ]:
        with pytest.raises(tensorway.InvalidArgument, match=text):
            rpc.rpc_sync("w1", np.ones, (4,), out=out)
    assert not base.any()
