"""`rpc.status()`, `tensorway status`, and what the message of a time-out says."""

import ctypes
import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import PATIENCE, echo, frozen, group, join, started, until

import tensorway
from tensorway import rpc


def block(gate, *ignored):
    Path(f"{gate}.entered").touch()
    until(Path(gate).exists)


def forward(gate):
    return rpc.rpc_sync("w2", block, (gate,))


def hold_the_gil(fifo):
    """Reads one byte through a C function that keeps the GIL."""
    with open(fifo, "rb") as file:
        ctypes.PyDLL(None).read(file.fileno(), ctypes.create_string_buffer(1), 1)


class Server:
    def work(self, gate, *ignored):
        block(gate)


def command(*args, **variables):
    return subprocess.run(
        ["tensorway", "status", *args],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


def calls_of(status, rank):
    return [
        (c["function"], c["caller"], c["state"], c["waits_for"]) for c in status["workers"][rank]["calls"]
    ]


@contextmanager
def gate_for(tmp_path):
    try:
        yield tmp_path / "gate"
    finally:
        (tmp_path / "gate").touch()


class TestOneGroup:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def trio(cls, tmp_path_factory):
        with group(3, tmp_path_factory.mktemp("group"), num_worker_threads=1):
            yield

    def test_it_shows_who_runs_and_waits_for_what_but_no_arguments(self, tmp_path):
        with gate_for(tmp_path) as gate:
            server = rpc.actor("w0", Server, name="server")
            futures = [server.rpc_async().work(gate, "a password") for _ in range(2)]
            futures.append(rpc.rpc_async("w1", forward, (gate,)))
            until(lambda: [len(calls_of(rpc.status(), rank)) for rank in range(3)] == [2, 1, 1])
            futures.append(rpc.rpc_async("w2", torch.add, (torch.ones(1), 1)))
            expected = [
                [
                    ("Server.work", "w0", "running", []),
                    ("Server.work", "w0", "waiting", ['its actor, busy with Server.work from "w0"']),
                ],
                [("forward", "w0", "running", ['block on "w2"'])],
                [("block", "w1", "running", []), ("aten::add", "w0", "waiting", ["a free handler thread"])],
            ]
            until(lambda: [calls_of(rpc.status(), rank) for rank in range(3)] == expected)
            until(lambda: str(rpc.status()).count("has reached shutdown") == 2)

            status = rpc.status()
            own = status["workers"][0]
            assert (own["name"], own["state"], own["pid"], own["actors"]) == (
                "w0",
                "alive",
                os.getpid(),
                ["server"],
            )
            assert (own["running"], own["waiting"], len(own["outgoing"])) == (1, 1, 4)
            assert [worker["barrier"] for worker in status["workers"]] == [None, "shutdown", "shutdown"]
            assert 0 <= own["calls"][1]["age_s"] <= own["calls"][0]["age_s"] < PATIENCE
            assert all(peer["transport"] == "shm" and peer["bytes_sent"] > 0 for peer in own["peers"])
            as_json, as_text = command(own["url"], "--json"), command(status["workers"][2]["url"])
            assert [calls_of(json.loads(as_json.stdout), rank) for rank in range(3)] == expected
            for text in str(status), as_text.stdout:
                assert re.search(r'running +[\d.]+ s  forward from "w0", waits for block on "w2"\n', text)
                assert 'actor "server"' in text and 'peer "w1" over shm' in text
            assert "password" not in as_json.stdout + as_text.stdout and str(tmp_path) not in as_json.stdout
        torch.futures.wait_all(futures)
        rpc.release_actor("w0", "server")

    def test_it_works_while_a_handler_holds_the_gil(self, tmp_path):
        os.mkfifo(tmp_path / "fifo")
        holding = rpc.rpc_async("w1", hold_the_gil, (tmp_path / "fifo",))
        with open(tmp_path / "fifo", "wb"):
            # This call cannot start, and its time-out shows that the GIL is taken.
            with pytest.raises(tensorway.TimedOut):
                rpc.rpc_sync("w1", echo, (1,), timeout=0.2)
            worker = rpc.status(PATIENCE)["workers"][1]
            assert [call["function"] for call in worker["calls"]] == ["hold_the_gil"]
            assert 'hold_the_gil from "w0"' in command(worker["url"]).stdout
        holding.wait()

    def test_it_names_a_worker_that_does_not_answer(self):
        workers = rpc.status()["workers"]
        with frozen(workers[2]["pid"]):
            assert [worker["state"] for worker in rpc.status(1)["workers"]] == ["alive", "alive", "silent"]
            assert (
                f"w2 (rank 2) at {workers[2]['url']} is silent"
                in command(workers[1]["url"], "--timeout", "1").stdout
            )
            with pytest.raises(tensorway.TimedOut, match="has not answered, and may have started the call"):
                rpc.rpc_sync("w2", echo, (1,), timeout=0.1)
            through_it = command(workers[2]["url"], "--timeout", "0.01")
            assert through_it.returncode == 1 and "may be frozen" in through_it.stderr

    def test_names_are_printed_as_text(self, tmp_path):
        def hostile(gate):
            block(gate)

        hostile.__qualname__ = "red\x1b[31m\n\x9b{}"
        with gate_for(tmp_path) as gate:
            rpc.actor("w1", Server, name="bell\a\udc80")
            future = rpc.rpc_async("w1", hostile, (gate,))
            until(Path(f"{gate}.entered").exists)
            status = rpc.status()
            assert calls_of(status, 1)[0][0] == hostile.__qualname__
            text = command(status["workers"][0]["url"]).stdout
            assert r"red\x1b[31m\n" in text and r"bell\x07" in text
            for printed in text, str(status), command(status["workers"][0]["url"], "--json").stdout:
                assert printed.replace("\n", "").isprintable()
        future.wait()
        rpc.release_actor("w1", "bell\a\udc80")

    def test_a_time_out_gives_the_url_and_says_whether_the_call_had_started(self, tmp_path):
        hint = f"tensorway status {re.escape(rpc.status()['workers'][1]['url'])}$"
        with gate_for(tmp_path) as gate:
            with pytest.raises(
                tensorway.TimedOut, match=f'"w1" at .* had started block, and lets it run on.*{hint}'
            ):
                rpc.rpc_sync("w1", block, (gate,), timeout=1)
            with pytest.raises(
                tensorway.TimedOut, match=f"had not started echo.*free handler thread.*{hint}"
            ):
                rpc.rpc_sync("w1", echo, (torch.ones(1 << 22),), timeout=0.5)
            assert calls_of(rpc.status(), 1) == [("block", "w0", "running", [])]

    @pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf")])
    def test_a_bad_time_out_is_refused(self, timeout):
        with pytest.raises(tensorway.InvalidArgument, match="timeout must be"):
            rpc.status(timeout)


@pytest.mark.parametrize("secret", ["", "the job's secret"])
def test_the_command_needs_the_jobs_secret(tmp_path, secret):
    with group(1, tmp_path, **({"secret": secret} if secret else {})):
        url = rpc.status()["workers"][0]["url"]
        assert " is alive" in command(url, TENSORWAY_SECRET=secret).stdout
        for wrong in {"", "another secret"} - {secret}:
            refused = command(url, TENSORWAY_SECRET=wrong)
            assert (refused.returncode, refused.stdout) == (1, "") and "different secrets" in refused.stderr


def test_the_command_explains_a_url_that_is_no_workers(context):
    with context.listen() as listener:
        assert "different secrets" in command(listener.url).stderr
    assert "refused" in command(listener.url).stderr
    assert command("nonsense").returncode == 1 and command().returncode == 2


def serve_until_killed(rank, size, folder):
    join(rank, size, folder)
    (folder / "joined").touch()
    signal.pause()


@pytest.mark.parametrize("size", [2, None])
def test_a_dead_worker_is_listed_as_lost(tmp_path, size):
    with started(serve_until_killed, [1], size, tmp_path, may_fail=[1]):
        join(0, size, tmp_path)
        try:
            until((tmp_path / "joined").exists)
            os.kill(rpc.status(PATIENCE)["workers"][1]["pid"], signal.SIGKILL)
            until(lambda: rpc.status()["workers"][1]["state"] == "lost")
            assert re.search(r'w1 \(rank 1\) at \S+ is lost: .*"w1"', str(rpc.status()))
        finally:
            rpc.shutdown(graceful=False)
