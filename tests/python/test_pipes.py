"""Pipes from Python, for NumPy, torch and anything with the buffer protocol."""

import array
import asyncio
import gc
import json
import queue
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import PATIENCE, run_script, until

import tensorway

LARGE = 3 << 20


def test_two_processes_without_torch():
    run = run_script("""
        import os, sys
        sys.modules["torch"] = None
        import numpy as np, tensorway

        # Before any thread starts, since AddressSanitizer's locks do not survive a fork.
        readable, writable = os.pipe()
        if os.fork() == 0:
            os.close(writable)
            pipe = tensorway.Context().connect(os.read(readable, 4096).decode())
            pipe.send(np.from_dlpack(pipe.receive().arrays) * 2, b"doubled").wait()
            sys.exit()
        context = tensorway.Context()
        listener = context.listen()
        os.write(writable, listener.url.encode())
        pipe = listener.accept().wait()
        numbers = np.arange(1 << 20)
        pipe.send(numbers).wait()
        has_torch = "libtorch" in open("/proc/self/maps").read()
        print(pipe.receive(out=numbers).metadata, numbers[-1], os.wait()[1], has_torch)
    """)
    assert run.stdout == "b'doubled' 2097150 0 False\n", run.stderr


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64"])
def test_numpy_to_torch_and_back(pair, dtype):
    sender, receiver = pair
    base = (np.arange(24) % 3).astype(dtype).reshape(2, 3, 4)
    sent = [base, base.T, base[:, ::-2], base[:0], base[1, 1, 1, ...], np.broadcast_to(base[0, 0], (2, 4))]
    sender.send(sent)
    receiver.send([torch.from_dlpack(each) for each in receiver.receive().arrays])
    for back, original in zip(sender.receive().arrays, sent, strict=True):
        assert (back.dtype, back.shape, back.device) == (dtype, original.shape, "cpu")
        assert np.array_equal(np.from_dlpack(back), original) and np.from_dlpack(back).flags.writeable


def test_types_that_only_one_side_knows(pair):
    sender, receiver = pair
    records = np.array([(1, 2.5)], dtype=[("O", "i1"), ("b", ">f4")])
    halves = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    sender.send({"text": b"abc", "ints": array.array("i", [1, 2]), "records": records, "ü\n": halves})
    arrays = receiver.receive().arrays
    assert bytes(arrays["text"].data) == b"abc" and bytes(arrays["records"].data) == records.tobytes()
    assert np.from_dlpack(arrays["ints"]).tolist() == [1, 2]
    assert torch.equal(torch.from_dlpack(arrays["ü\n"]), halves)


@pytest.mark.parametrize(
    ("arrays", "error", "text"),
    [
        ([b"", "text"], TypeError, "array 1"),
        ({"a": np.array([None])}, ValueError, "array 'a'.*Python objects"),
        ({1: b""}, TypeError, "must be strings"),
        (torch.ones(2, dtype=torch.cfloat).conj(), ValueError, "conj"),
        (torch.ones(2, dtype=torch.cfloat).conj().imag, ValueError, "negated"),
        (torch.ones(2, device="meta"), ValueError, "array 0"),
        ({"a": [b"", {"b": None}]}, TypeError, r"array \('a', 1, 'b'\)"),
    ],
)
def test_what_cannot_be_sent_is_named(pair, arrays, error, text):
    with pytest.raises(error, match=text):
        pair[0].send(arrays)


def test_a_state_dict_lands_in_place_and_a_mismatch_loses_nothing(pair):
    sender, receiver = pair
    source, target = torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024)
    sent = sender.send(source.state_dict(), b"v1")
    weight, bias = target.weight.detach().zero_(), target.bias
    for out, text in [
        ({"weight": weight, "bias": bias.double()}, r"'bias' is float32\[1024\], but its target float64"),
        ({"weight": weight, "bias": bias[None]}, r"its target float32\[1, 1024\]"),
        ({"weight": weight}, "has 'bias'"),
        ([weight], "has 2 arrays"),
        ([weight.T, bias], "not contiguous"),
        ([weight, bytes(4096)], "read-only"),
    ]:
        with pytest.raises(tensorway.InvalidArgument, match=text):
            receiver.receive(out)
    assert not weight.any()
    out = {"bias": bias, "weight": target.weight}
    assert receiver.receive(out) == (out, b"v1")
    assert sent.wait(PATIENCE) is None
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_a_sent_array_is_kept_for_as_long_as_needed(pair):
    sender, receiver = pair
    source = np.ones(LARGE, np.uint8)
    alive = weakref.ref(source)
    sender.send(source)
    del source
    gc.collect()
    assert alive() is not None
    assert np.from_dlpack(receiver.receive().arrays).all()
    until(lambda: alive() is None)


def test_a_message_can_be_looked_at_and_discarded(pair):
    sender, receiver = pair
    sent = sender.send({"big": np.ones((LARGE, 1), np.int8)}, b"first")
    sender.send(metadata=b"second")
    incoming = receiver.next().wait(PATIENCE)
    assert (incoming.metadata, incoming.names, incoming.layouts) == (
        b"first",
        ["big"],
        [("int8", (LARGE, 1))],
    )
    assert not sent.done()
    del incoming
    sent.wait(PATIENCE)
    assert receiver.receive() == ([], b"second")


def test_giving_up_loses_no_message(pair):
    sender, receiver = pair
    with pytest.raises(TimeoutError):
        receiver.receive(timeout=0.01)
    first, second = receiver.next(), receiver.next()
    assert second.cancel() and first.cancel()
    with pytest.raises(tensorway.Cancelled):
        first.wait()
    receiver.next()
    for number in range(3):
        sender.send(metadata=bytes([number]))
    assert [receiver.receive(timeout=PATIENCE).metadata[0] for _ in range(3)] == [0, 1, 2]


def test_futures_behind_a_cancelled_one_move_up(pair):
    sender, receiver = pair
    first, second, third, called = receiver.next(), receiver.next(), receiver.next(), queue.SimpleQueue()
    first.add_done_callback(called.put)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(future.wait, PATIENCE) for future in (first, third)]
        assert first.cancel() and called.get(timeout=PATIENCE) is first
        assert isinstance(waits[0].exception(), tensorway.Cancelled)
        sender.send(metadata=b"0")
        until(second.done)
        del second
        assert waits[1].result().metadata == b"0"
    receiver.next().add_done_callback(called.put)
    gc.collect()
    sender.send(metadata=b"1")
    assert called.get(timeout=PATIENCE).wait().metadata == b"1"


def test_a_refused_message_outlasts_a_dropped_future(pair):
    sender, receiver = pair
    sender.send(np.ones(2, ">f4"))
    for out in np.ones(2, ">i4"), np.ones((1, 2), ">f4"), bytearray(8):
        with pytest.raises(tensorway.InvalidArgument, match=r"is opaque4:>f\[2\]"):
            receiver.receive(out, timeout=PATIENCE)
        receiver.next()
    assert np.from_dlpack(receiver.receive(timeout=PATIENCE).arrays).tolist() == [[63, 128, 0, 0]] * 2


def test_a_receive_keeps_its_pipe():
    with tensorway.Context() as context, context.listen() as listener:
        sent = context.connect(listener.url).send(bytes(8 * LARGE))
        receiving = listener.accept().wait(PATIENCE).next().wait(PATIENCE).receive()
        assert receiving.wait(PATIENCE).arrays.shape == (8 * LARGE,) and sent.wait(PATIENCE) is None


def test_exit_while_a_callback_runs():
    run = run_script("""
        import threading, tensorway

        context, running = tensorway.Context(), threading.Event()
        listener = context.listen()

        def forever(_):
            while True:
                running.set()

        listener.accept().add_done_callback(forever)
        pipe = context.connect(listener.url)
        running.wait()
    """)
    assert run.returncode == 0, run.stderr


def test_asyncio(pair):
    sender, receiver = pair

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receiver.next(), 0.01)

        async def receive():
            return await (await receiver.next()).receive(bytearray(LARGE))

        return await asyncio.gather(receive(), sender.send(b"x" * LARGE))

    assert asyncio.run(main())[0].arrays == b"x" * LARGE


def test_failures(pair):
    sender, receiver = pair
    with pytest.raises(tensorway.TimedOut):
        sender.send(bytes(LARGE), timeout=0.01).wait(PATIENCE)
    with pytest.raises(tensorway.TimedOut):
        receiver.receive()
    sender.close()
    with pytest.raises(tensorway.Closed):
        receiver.receive(timeout=PATIENCE)
    with pytest.raises(tensorway.InvalidArgument, match="no_such_key"):
        tensorway.Context(no_such_key=1)


def test_messages_of_cpp_and_malformed_ones(pair):
    sender, receiver = pair
    four = [tensorway._core.read_view(memoryview(b"abcd"))]
    for description in [True, None, [["float64", [1]]]], [True, None, []], "nonsense":
        text = json.dumps(description).encode()
        sender._native.send(text + struct.pack("<I", len(text)) + b"\0arrays1", four, None)
        with pytest.raises(tensorway.InvalidMessage):
            receiver.receive(timeout=PATIENCE)
    sender._native.send(b"plain", four, None)
    assert receiver.receive([bytearray(4)]) == ([b"abcd"], b"plain")
