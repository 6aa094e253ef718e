"""The backend of `torch.distributed._transport`, through that interface alone."""

import asyncio
import multiprocessing
import os
import signal
import threading
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _transport as api

import tensorway
from tensorway.integrations.pytorch import RemoteBuffer

LARGE = 2 << 20
PATIENCE = 60


@pytest.fixture(params=["one host", "two hosts"])
def pair(request):
    config = {"host_id": "other"} if request.param == "two hosts" else {}
    with api.new_transport("tensorway") as near, api.new_transport("tensorway", "cpu", **config) as far:
        assert near.connect(far.bind()) == 0
        yield near, far


def describe(memory):
    return RemoteBuffer.deserialize(memory.to_remote_buffer().serialize())


def test_writes_and_reads_move_the_given_ranges(pair):
    near, far = pair
    ours, theirs = torch.arange(LARGE, dtype=torch.int32), torch.zeros(LARGE, dtype=torch.int32)
    local, remote = near.register_memory(ours), describe(far.register_memory(theirs))
    assert isinstance(local, api.Memory) and isinstance(remote, api.RemoteBuffer)
    assert isinstance(local.to_mutable_view()[4:], api.MutableMemoryView)

    for _ in range(2):
        ours += 1
        assert near.write(local.to_view(), remote) == 0
        assert torch.equal(theirs, ours)
    near.read(local.to_mutable_view(4)[4:12], remote[8:][-8:], async_op=True).get_future().wait()
    assert ours[:5].tolist() == [2, 3, LARGE, LARGE + 1, 6]
    near.write(local.to_view(0, 0), remote[:0])
    first = near.write(local.to_view(), remote, async_op=True).get_future()
    assert first.then(lambda _: near.write(local.to_view(0, 4), remote)).wait() == 0

    async def scatter():
        await asyncio.gather(*(near.write_async(local.to_view(0, 4), remote[4 * i :]) for i in range(50)))
        await near.read_async(local.to_mutable_view(), remote)
        await near.close_async()

    asyncio.run(scatter())
    assert ours[:51].tolist() == [2] * 50 + [52]


def test_notifications_follow_their_transfers_and_each_reaches_one_caller(pair):
    near, far = pair
    theirs = torch.zeros(LARGE)
    local, remote = near.register_memory(torch.ones(LARGE)), describe(far.register_memory(theirs))
    assert far.wait_notifications(timeout=0) == far.wait_notifications(timeout=0.01) == []
    near.write(local.to_view(), remote, async_op=True, notification=b"written")
    assert far.wait_notifications() == [(near.peer_id, b"written")]
    assert theirs.sum() == LARGE

    payloads = [bytes([number]) * near.max_notification_size() for number in range(100)]
    for work in [near.send_notification(remote.peer_id, payload) for payload in payloads]:
        work.wait()
    assert sorted(each.payload for each in asyncio.run(far.wait_notifications_async())) == payloads
    assert far.wait_notifications(timeout=0) == []

    threading.Timer(0, far.close).start()
    with pytest.raises(RuntimeError, match=r"closed|revoked"):
        far.wait_notifications()


def test_misuse_is_refused(pair):
    near, far = pair
    local, theirs = near.register_memory(torch.zeros(4)), far.register_memory(torch.zeros(2))
    remote = describe(theirs)
    for kind, message, call in [
        (ValueError, "has 16 bytes", lambda: near.write(local.to_view(), remote)),
        (ValueError, "not connected", lambda: far.write(theirs.to_view(), describe(local))),
        (ValueError, "not connected", lambda: near.send_notification("nobody", b"x")),
        (ValueError, "payload must be", lambda: near.write(local.to_view(0, 8), remote, notification=b"")),
        (ValueError, "exceeds", lambda: local.to_view(8, 9)),
        (ValueError, "malformed", lambda: near.connect(b"tcp://")),
        (ValueError, "not contiguous", lambda: near.register_memory(torch.zeros(2, 2).t())),
        (ValueError, "expected a tensor on cpu", lambda: far.register_memory(torch.zeros(1, device="meta"))),
        (TypeError, "MutableMemoryView", lambda: near.read(local.to_view(0, 8), remote)),
        (TypeError, "not registered", lambda: near.write(theirs.to_view(), remote)),
        (NotImplementedError, "write_stream", lambda: near.write_stream(local.to_view(0, 8), remote)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    with api.new_transport("tensorway", secret="another") as stranger, pytest.raises(tensorway.Error):
        stranger.connect(far.bind())


def test_unregistering_ends_access_and_frees_the_memory(pair):
    near, far = pair
    array = torch.zeros(4).numpy().copy()
    tensor, alive = torch.from_numpy(array), weakref.ref(array)
    theirs, alias = far.register_memory(tensor), far.register_memory(tensor[:])
    local, remote, view = near.register_memory(torch.ones(4)), describe(theirs), theirs.to_view()
    near.read(local.to_mutable_view(0, 4), remote)
    far.connect(near.bind())
    far.write(view[:4], describe(local))
    for _ in range(2):
        far.unregister_memory(alias)
    for call in (
        lambda: near.write(local.to_view(), remote),
        lambda: near.read(local.to_mutable_view(0, 4), remote),
        lambda: far.write(view[:4], describe(local)),
        theirs.to_view,
    ):
        with pytest.raises(tensorway.Closed):
            call()
    assert tensor.sum() == 0
    del array, tensor
    far.close()
    assert alive() is None


def serve_ones(path):
    store = dist.FileStore(path, 2)
    with api.new_transport("tensorway") as transport:
        transport.connect_rank(0, store=store, rank=1, tag="test")
        store.set("buffer", transport.register_memory(torch.ones(LARGE)).to_remote_buffer().serialize())
        transport.wait_notifications(timeout=PATIENCE)


@contextmanager
def peer_process(path, **config):
    process = multiprocessing.get_context("spawn").Process(target=serve_ones, args=(path,))
    process.start()
    try:
        store = dist.FileStore(path, 2)
        with api.new_transport("tensorway", timeout=PATIENCE, **config) as transport:
            transport.connect_rank(1, store=store, rank=0, tag="test")
            yield transport, RemoteBuffer.deserialize(store.get("buffer")), process.pid
    finally:
        process.kill()
        process.join()


def test_a_time_out_leaves_the_transfer_pending_and_a_dead_peer_fails_it(tmp_path):
    with peer_process(str(tmp_path / "store"), peer_timeout_s=PATIENCE) as (transport, remote, process):
        tensor = torch.zeros(LARGE)
        local = transport.register_memory(tensor)
        transport.read(local.to_mutable_view(), remote)
        assert tensor.sum() == LARGE

        os.kill(process, signal.SIGSTOP)
        os.waitid(os.P_PID, process, os.WSTOPPED)
        with pytest.raises(TimeoutError):
            transport.read(local.to_mutable_view(), remote, timeout=0.05)
        work = transport.write(local.to_view(), remote, async_op=True)
        with pytest.raises(ValueError, match="under way"):
            transport.unregister_memory(local)
        with pytest.raises(TimeoutError):
            transport.close(timeout=0)
        os.kill(process, signal.SIGKILL)
        with pytest.raises(tensorway.PeerLost):
            work.wait()
