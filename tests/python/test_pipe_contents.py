"""What a pipe's message may hold: nested containers, very many arrays, and the types of NumPy and JAX."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from harness import PATIENCE

import tensorway


def test_nested_containers_arrive_as_they_were_sent(pair):
    sender, receiver = pair
    sent = {"step": np.array(3), "layers": [{"w": np.ones(2), "b": np.ones(1)}, {}], "a.b": {"c": []}}
    sender.send(sent)
    incoming = receiver.next().wait(PATIENCE)
    assert incoming.names == ["step", ("layers", 0, "w"), ("layers", 0, "b")]
    np.testing.assert_equal(jax.tree.map(np.asarray, incoming.receive().wait(PATIENCE).arrays), sent)

    sender.send(sent)
    out = {"layers": [{"b": np.zeros(1), "w": np.zeros(2)}, {}], "step": np.array(0), "a.b": {"c": []}}
    with pytest.raises(tensorway.InvalidArgument, match=r"has \('layers', 0, 'b'\)"):
        receiver.receive({"step": out["step"], "layers": [{"w": np.zeros(2)}]})
    assert receiver.receive(out).arrays is out
    np.testing.assert_equal(out, sent)


def test_nested_containers_are_got(context):
    exposed, local = ({"a": [make(2), {"b": make(3)}]} for make in (np.ones, np.zeros))
    with context.expose(exposed) as exposure:
        context.prepare_get(exposure.handle, local).wait(PATIENCE).post().wait(PATIENCE)
    np.testing.assert_equal(local, exposed)


def named_rows(table, prefix="model"):
    return {f"{prefix}.layers.{n // 100}.experts.{n % 100}.weight": row for n, row in enumerate(table)}


def test_a_hundred_thousand_named_arrays(pair):
    sender, receiver = pair
    source, target = np.arange(400_000).reshape(-1, 4), np.zeros((100_000, 4), int)
    sent = sender.send(named_rows(source), b"v1")
    sender.send(metadata=b"after")
    assert receiver.receive(dict(reversed(named_rows(target).items())), PATIENCE).metadata == b"v1"
    assert np.array_equal(source, target) and sent.wait(PATIENCE) is None
    assert receiver.receive().metadata == b"after"


def test_long_descriptions_of_several_threads_stay_apart():
    with (
        tensorway.Context(max_queued_messages=1) as context,
        context.listen() as listener,
        ThreadPoolExecutor() as pool,
    ):
        sender, receiver = context.connect(listener.url), listener.accept().wait(PATIENCE)
        messages = [named_rows(np.full((300, 1), n), str(n) * 1000) for n in range(6)]
        sends = [pool.submit(sender.send, each, bytes([n])) for n, each in enumerate(messages)]
        for _ in messages:
            arrays, (n,) = receiver.receive(timeout=PATIENCE)
            assert list(arrays) == list(messages[n])
            assert {np.asarray(each).item() for each in arrays.values()} == {n}
        assert [each.result().wait(PATIENCE) for each in sends] == [None] * 6


def test_a_long_description_that_times_out_leaves_nothing_behind():
    with (
        tensorway.Context(max_queued_messages=2) as context,
        context.listen() as listener,
        ThreadPoolExecutor() as pool,
    ):
        sender, receiver = context.connect(listener.url), listener.accept().wait(PATIENCE)
        with pytest.raises(tensorway.TimedOut):
            sender.send({"x" * 300_000: b"lost"}, timeout=0.05).wait(PATIENCE)
        pool.submit(sender.send, {"y" * 100_000: b"kept"})
        assert list(receiver.receive(timeout=PATIENCE).arrays) == ["y" * 100_000]


def test_only_the_users_metadata_is_limited(pair):
    sender, receiver = pair
    with pytest.raises(tensorway.InvalidMessage, match="send it as an array"):
        sender.send(metadata=bytes(64 << 10))
    sender.send({"x" * 1000: b"1"}, bytes(65_500))
    arrays, metadata = receiver.receive(timeout=PATIENCE)
    assert list(arrays) == ["x" * 1000] and metadata == bytes(65_500)


def test_the_first_releases_messages_are_read_and_written(pair):
    sender, receiver = pair
    sample = b'v1[false,["a"],[["int16",[2]]]]\x1d\0\0\0\0arrays1'
    sender._native.send(sample, [tensorway._core.read_view(memoryview(b"\1\0\2\0"))], None)
    message = receiver.receive({"a": np.zeros(2, np.int16)})
    assert message.arrays["a"].tolist() == [1, 2]
    receiver.send(*message)
    (signal := sender._native.next()).wait(PATIENCE)
    assert signal.take().metadata() == sample


@pytest.mark.parametrize(
    ("description", "slot"),
    [
        ([[None, None], [["uint8", [4]]] * 2, []], 0),
        ([[None, None], [["uint8", [4]]] * 2, [[0, 1]]], 0),
        ([[None, None], [["uint8", [4]]] * 2, [[1, -1]]], 0),
        ([[None, None], [["uint8", [4]], ["uint8", [5]]], [[1, 0]]], 0),
        ([None, [["uint8", [4]]], []], 7),
    ],
)
def test_a_malformed_description_fails_only_its_message(pair, description, slot):
    sender, receiver = pair
    text = json.dumps(description).encode()
    metadata = text + struct.pack("<IH", len(text), slot) + b"\0arrays2"
    sender._native.send(metadata, [tensorway._core.read_view(memoryview(b"abcd"))], None)
    sender.send(metadata=b"next")
    with pytest.raises(tensorway.InvalidMessage):
        receiver.receive(timeout=PATIENCE)
    assert receiver.receive(timeout=PATIENCE).metadata == b"next"


@pytest.mark.parametrize(
    "dtype",
    [
        "datetime64[ms]",
        "timedelta64[5s]",
        ">M8[D]",
        ">f4",
        "U3",
        "S3",
        "V4",
        np.longdouble,
        [("at", "M8[s]"), ("value", "f4")],
        [("a", "i1"), ("b", ">f4", (2,))],
        np.dtype([("a", "f8"), ("b", "i1")], align=True),
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        ml_dtypes.int4,
    ],
    ids=str,
)
def test_numpys_types_come_back_as_they_were(pair, dtype):
    sender, receiver = pair
    base = np.arange(6, dtype=np.int32).astype(dtype).reshape(2, 3)
    sent = [base, base.T, base[:0], base[1, 1, ...]]
    sender.send(sent)
    arrived = receiver.receive().arrays
    receiver.send(arrived)
    landed = sender.receive([np.zeros(each.shape, dtype) for each in sent]).arrays
    for original, new, filled in zip(sent, map(np.asarray, arrived), landed, strict=True):
        assert new.dtype == original.dtype and new.flags.writeable
        assert np.array_equal(new, original) and np.array_equal(filled, original)


def test_a_date_keeps_its_unit(pair):
    sender, receiver = pair
    sender.send(np.datetime64("2020-02-29"))
    with pytest.raises(
        tensorway.InvalidArgument, match=r"datetime64\[D\]\[\], but its target datetime64\[s\]"
    ):
        receiver.receive(np.zeros((), "M8[s]"))
    assert str(np.asarray(receiver.receive().arrays)) == "2020-02-29"


@pytest.mark.parametrize(
    "dtype", ["opaque8:O", "opaque8:numpy:'O'", "opaque8:numpy:'i2'", "opaque8:nonsense!"]
)
def test_a_peer_cannot_name_a_type_that_misreads_its_bytes(pair, dtype):
    sender, receiver = pair
    text = json.dumps([True, None, [[dtype, [1]]]]).encode()
    eight = [tensorway._core.read_view(memoryview(b"12345678"))]
    sender._native.send(text + struct.pack("<I", len(text)) + b"\0arrays1", eight, None)
    with pytest.raises(TypeError, match="NumPy has no type"):
        np.asarray(receiver.receive(timeout=PATIENCE).arrays)


def test_bfloat16_is_the_same_in_numpy_torch_and_jax(pair):
    sender, receiver = pair
    values = [0.5, -3.0, 256.0]
    sender.send([np.array(values, ml_dtypes.bfloat16), torch.tensor(values).bfloat16(), jnp.bfloat16(values)])
    out = [torch.zeros(3).bfloat16(), np.zeros(3, ml_dtypes.bfloat16), np.zeros(3, ml_dtypes.bfloat16)]
    assert [each.tolist() for each in receiver.receive(out).arrays] == [values] * 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int8", "complex64", "float8_e4m3fn"])
def test_jax_sends_and_takes_arrays(pair, dtype):
    sender, receiver = pair
    # Still being computed when it is sent.
    rows = jnp.ones((700, 700)) @ jnp.eye(700) + jnp.arange(700) % 2
    sent = {"dense": {"kernel": rows.astype(dtype), "scale": jnp.ones((), dtype)}}
    sender.send(sent)
    arrived = receiver.receive().arrays
    for take in jnp.asarray, jnp.array, jnp.from_dlpack, np.asarray:
        for new, original in zip(
            jax.tree.leaves(jax.tree.map(take, arrived)), jax.tree.leaves(sent), strict=True
        ):
            assert new.dtype == original.dtype and np.array_equal(new, original)


def test_asarray_shares_the_memory_unless_it_is_asked_for_a_copy(pair):
    pair[0].send(np.arange(3.0))
    array = pair[1].receive().arrays
    assert np.shares_memory(np.asarray(array), np.from_dlpack(array))
    assert not np.shares_memory(np.array(array), np.from_dlpack(array))
    assert np.asarray(array, np.int8).tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(array, np.int8, copy=False)
