"""Gets and puts between workers. `tensorway conformance` runs them over every channel."""

import ctypes
import dataclasses
import os
import pickle
import signal
from contextlib import contextmanager

import pytest
import torch
from harness import PATIENCE, freeze, join, run_workers, until

import tensorway
from tensorway import Piece, rpc

COUNT = 1 << 21
owned = {}


def make_arrays():
    return {"large": torch.arange(COUNT, dtype=torch.int32), "small": torch.arange(4, dtype=torch.uint8)}


def expose(writable):
    owned["arrays"] = make_arrays()
    owned["exposure"] = rpc.get_context().expose(owned["arrays"], writable)
    return owned["exposure"].handle


def on_owner(function):
    return rpc.rpc_sync("w1", lambda: function(owned_here()))


def owned_here():
    return owned


def blank():
    return {name: torch.zeros_like(tensor) for name, tensor in make_arrays().items()}


def test_a_prepared_get_sees_each_new_state(workers):
    handle, local = rpc.rpc_sync("w1", expose, (False,)), blank()
    assert len(pickle.dumps(handle)) < 256 and "#" not in repr(handle)
    get = rpc.get_context().prepare_get(handle, local).wait(PATIENCE)
    for step in range(3):
        get.post(b"step %d" % step).wait(PATIENCE)
        assert on_owner(lambda there: there["exposure"].next_notice().wait(PATIENCE)) == (
            "w0",
            b"step %d" % step,
        )
        assert torch.equal(local["large"], make_arrays()["large"] + step)
        on_owner(lambda there: there["arrays"]["large"].add_(1).numel())


def test_pieces_are_put_where_they_say(workers):
    handle = rpc.rpc_sync("w1", expose, (True,))
    pieces = [
        Piece(remote=1, remote_offset=3, local=0, local_offset=0, size=1),
        (1, 0, 0, 1, 2),
        (0, 4 * COUNT, 0, 3, 0),
    ]
    rpc.get_context().prepare_put(handle, b"abc", pieces).wait(PATIENCE).post().wait(PATIENCE)
    assert bytes(on_owner(lambda there: there["arrays"]["small"].tolist())) == b"bc\2a"


def test_bad_transfers_are_refused(workers):
    context, handle = rpc.get_context(), rpc.rpc_sync("w1", expose, (False,))
    target = bytearray(8)
    for pieces, text in [
        ([(1, 1, 0, 0, 4)], "on w1: piece 0 is out of bounds"),
        ([(0, 0, 0, 0, 1), (1, 2**63 - 1, 0, 0, 4)], "piece 1 is out of bounds"),
        ([(2, 0, 0, 0, 1)], "buffer 2, but 2 are exposed"),
        ([(0, 0, 0, 5, 4)], "bounds of the local arrays"),
        ([(0, -1, 0, 0, 4)], "five sizes"),
        (None, "differ from the exposed ones"),
    ]:
        with pytest.raises(tensorway.InvalidArgument, match=text):
            context.prepare_get(handle, target, pieces).wait(PATIENCE)
    with pytest.raises(tensorway.InvalidArgument, match="read-only"):
        context.prepare_put(handle, blank()).wait(PATIENCE)
    with pytest.raises(tensorway.InvalidArgument, match="read-only"):
        context.expose(b"constant", writable=True)
    guessed = dataclasses.replace(handle, _text=handle._text[:-32] + "0" * 32)
    with pytest.raises(tensorway.Closed, match="unknown"):
        context.prepare_get(guessed, blank()).wait(PATIENCE)
    with pytest.raises(tensorway.InvalidMessage, match="notice of 5000 bytes"):
        context.prepare_get(handle, blank()).wait(PATIENCE).post(bytes(5000))
    with (
        tensorway.Context(secret="another job's") as stranger,
        pytest.raises(tensorway.InvalidArgument, match="secret"),
    ):
        stranger.prepare_get(handle, blank()).wait(PATIENCE)
    assert target == bytes(8)


@pytest.mark.parametrize("how", ["revoke", "drop"])
def test_a_revoked_exposure_refuses_prepared_transfers(workers, how):
    context, handle = rpc.get_context(), rpc.rpc_sync("w1", expose, (True,))
    transfers = [
        prepare(handle, blank()).wait(PATIENCE) for prepare in (context.prepare_get, context.prepare_put)
    ]
    on_owner(
        lambda there: (
            there["exposure"].revoke().wait(PATIENCE) if how == "revoke" else there.pop("exposure") and None
        )
    )
    for transfer in transfers:
        with pytest.raises(tensorway.Closed, match="revoked"):
            transfer.post().wait(PATIENCE)
    assert on_owner(lambda there: there["arrays"]["small"].tolist()) == [0, 1, 2, 3]


def test_unread_notices_are_bounded():
    with tensorway.Context(max_queued_messages=2) as context:
        exposure = context.expose(b"x")
        get = context.prepare_get(exposure.handle, bytearray(1)).wait(PATIENCE)
        for _ in range(2):
            get.post(b"unread").wait(PATIENCE)
        with pytest.raises(tensorway.Overloaded, match="unread notices"):
            get.post(b"one more").wait(PATIENCE)
        exposure.revoke().wait(PATIENCE)
        assert [exposure.next_notice().wait(PATIENCE).text for _ in range(2)] == [b"unread"] * 2
        with pytest.raises(tensorway.Closed):
            exposure.next_notice().wait(PATIENCE)


def test_the_owners_limit_on_pieces_holds():
    with (
        tensorway.Context(max_buffers=2) as owner,
        tensorway.Context() as peer,
        owner.expose(b"x") as exposure,
    ):
        with pytest.raises(tensorway.InvalidMessage, match="may have 2 pieces"):
            peer.prepare_get(exposure.handle, bytearray(1), [(0, 0, 0, 0, 1)] * 3).wait(PATIENCE)
        peer.prepare_get(exposure.handle, bytearray(1)).wait(PATIENCE).post().wait(PATIENCE)


def hold_the_gil(fifo):
    """From the moment that the other end of the FIFO opens until that closes."""
    libc = ctypes.PyDLL(None)
    libc.fgetc.argtypes, libc.fopen.restype = [ctypes.c_void_p], ctypes.c_void_p
    libc.fgetc(libc.fopen(os.fsencode(fifo), b"r"))


@contextmanager
def gil_held(worker, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    holding = rpc.rpc_async(worker, hold_the_gil, (tmp_path / "fifo",))
    with open(tmp_path / "fifo", "w"):
        yield
    holding.wait()


def test_the_owner_needs_no_gil(workers, tmp_path):
    context, handle = rpc.get_context(), rpc.rpc_sync("w1", expose, (True,))
    ones, back = {name: tensor + 1 for name, tensor in blank().items()}, blank()
    with gil_held("w1", tmp_path):
        context.prepare_put(handle, ones).wait(PATIENCE).post(b"note").wait(PATIENCE)
        context.prepare_get(handle, back).wait(PATIENCE).post().wait(PATIENCE)
    torch.testing.assert_close(back, ones)


def lose_the_owner(rank, folder):
    join(rank, 2, folder)
    if rank == 0:
        pid, local = rpc.rpc_sync("w1", os.getpid), blank()
        get = rpc.get_context().prepare_get(rpc.rpc_sync("w1", expose, (False,)), local).wait(PATIENCE)
        freeze(pid)
        with pytest.raises(tensorway.TimedOut):
            get.post(b"never landed", timeout=0.05).wait(PATIENCE)
        os.kill(pid, signal.SIGCONT)
        # Its answer comes after the late one, which must not land.
        other = blank()
        rpc.get_context().prepare_get(on_owner(lambda there: there["exposure"].handle), other).wait().post(
            b"landed"
        ).wait()
        assert on_owner(lambda there: there["exposure"].next_notice().wait(PATIENCE).text) == b"landed"
        assert other["large"].any() and not local["large"].any() and not local["small"].any()
        os.kill(pid, signal.SIGKILL)
        until(lambda: rpc.get_context().metrics()["w1"]["transport"] == "")
        with pytest.raises(tensorway.PeerLost):
            get.post().wait(PATIENCE)
    rpc.shutdown(graceful=rank == 1)


def test_a_frozen_or_dead_owner(tmp_path):
    run_workers(lose_the_owner, 2, tmp_path, may_fail=[1])
