"""The user's key, and what the store gives away to those who read or write it."""

import json
import os
import re
import socket
import zlib
from pathlib import Path

import backend
import pytest
import torch.distributed as dist
from harness import PATIENCE, echo, join, run_workers, started, until

import tensorway
from tensorway import rpc
from tensorway.rpc._secret import JobSecret, Key

LONG = "a secret that is long enough to sign"


def admits(listener, **settings):
    with tensorway.Context(**settings) as context:
        try:
            context.connect(listener.url).send(b"hello", timeout=PATIENCE).wait()
        except tensorway.InvalidArgument as error:
            assert "TENSORWAY_SECRET" in str(error)
            return False
        return True


def contents(store):
    values = {key: store.get(key) for key in store.list_keys() if key.startswith("tensorway/")}
    return b" ".join(zlib.decompress(data) if key.endswith("/all") else data for key, data in values.items())


@pytest.mark.parametrize("size", [1, None])
def test_nothing_in_the_store_serves_as_the_secret(tmp_path, size):
    store = dist.FileStore(str(tmp_path / "store"))
    join(0, size, tmp_path, log="off")
    try:
        listener = rpc.get_context().listen()
        words = set(re.findall(r"\w{16,}", contents(store).decode()))
        assert len(words) >= 2
        assert (Path.home() / ".tensorway_key").read_text().strip() not in words
        assert not any(admits(listener, secret=word) for word in words)
    finally:
        rpc.shutdown()


def test_each_job_has_its_own_secret_and_a_short_one_signs_nothing():
    key = Key("0" * 64, "file")
    assert len({key.text, JobSecret(key, b"one").text, JobSecret(key, b"two").text}) == 3
    assert JobSecret(Key("hunter2", ""), b"one").sign("url") == "url "


@pytest.mark.parametrize("secret", ["short", LONG])
def test_a_plain_context_reaches_a_worker_with_the_same_configured_secret(tmp_path, secret):
    join(0, 1, tmp_path, secret=secret)
    try:
        assert admits(rpc.get_context().listen(), secret=secret)
    finally:
        rpc.shutdown()


def test_contexts_meet_only_if_they_have_the_same_key(tmp_path, monkeypatch):
    with tensorway.Context(log="off") as context:
        listener = context.listen()
        key = (Path.home() / ".tensorway_key").read_text().strip()
        assert admits(listener)
        monkeypatch.setenv("HOME", str(tmp_path))
        assert not admits(listener)
        assert admits(listener, secret=key)


def on_its_own_host(rank, folder, join, secrets, odd_rank):
    os.environ["HOME"] = str(folder / f"home{rank == odd_rank}")
    os.makedirs(os.environ["HOME"], exist_ok=True)
    with pytest.raises(tensorway.Error, match="TENSORWAY_SECRET"):
        join(rank, 3, folder, secret=secrets[rank == odd_rank], log="off")


@pytest.mark.parametrize("odd_rank", [0, 2])
@pytest.mark.parametrize(
    ("join", "secrets"),
    [
        (join, ("", "")),
        (backend.join, ("", "")),
        (join, (LONG, LONG + "!")),
        (join, (LONG, "short")),
        (join, ("short", "other")),
    ],
)
def test_every_worker_of_a_fixed_group_hears_at_once_that_the_keys_differ(tmp_path, join, secrets, odd_rank):
    run_workers(on_its_own_host, 3, tmp_path, join, secrets, odd_rank)


def stranger_then_member(rank, folder, secret):
    home = os.environ["HOME"]
    os.environ["HOME"] = str(folder)
    with pytest.raises(tensorway.InvalidArgument, match=r"different secrets.*TENSORWAY_SECRET"):
        join(rank, None, folder, secret=secret and secret + "!")
    os.environ["HOME"] = home
    join(rank, None, folder, secret=secret)
    assert rpc.rpc_sync("w0", echo, (1,)) == 1
    rpc.shutdown()


@pytest.mark.parametrize("secret", ["", "short"])
def test_a_newcomer_to_an_open_group_hears_at_once_that_the_keys_differ(tmp_path, secret):
    join(0, None, tmp_path, secret=secret, log="off")
    try:
        with started(stranger_then_member, [1], tmp_path, secret):
            pass
    finally:
        rpc.shutdown()


def misled(rank, folder, size):
    with pytest.raises(tensorway.InvalidArgument, match="a stranger has changed the store"):
        join(rank, size, folder)


def test_an_open_group_sends_nothing_to_an_address_that_a_stranger_has_listed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as trap:
        entry = f"tcp://127.0.0.1:{trap.getsockname()[1]} {'0' * 64}"
        dist.FileStore(str(tmp_path / "store")).set("tensorway/member_urls", entry + "\n")
        misled(0, tmp_path, None)
        with trap.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_a_fixed_group_refuses_a_member_that_a_stranger_has_posted(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"))
    with started(misled, [1], tmp_path, 2):
        until(lambda: any(key.endswith("/devices") for key in store.list_keys()))
        prefix = f"tensorway/2/{store.get('tensorway/2/round').decode()}"
        devices = store.get(f"{prefix}/devices/0")
        forged = {"name": "w0", "rank": 0, "url": "tcp://127.0.0.1:9", "has_own_secret": False, "problem": ""}
        store.set(f"{prefix}/members/1", f"{json.dumps(forged)} {'0' * 64}")
        store.add(f"{prefix}/members", 1)
        store.set(f"{prefix}/devices/all", zlib.compress(devices + b"\n" + devices.replace(b"w1", b"w0")))
