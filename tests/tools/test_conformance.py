"""`tensorway conformance` on backends that work: what it runs, what it reports, and how it ends."""

import json
import os
import pty
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest
from runs import Process, built, conformance, finish, reasons_of, results_of, started, url_of

ONE_PATH = ("--transport", "tcp", "--channel", "basic")
ANY_PORT = "tcp://127.0.0.1:0"


def test_every_pairing_runs_or_is_skipped_with_a_reason(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    outcome = conformance("--case", "route", "--json", "--junit", str(tmp_path / "junit.xml"))
    assert outcome.returncode == 0, outcome.stdout

    with started("doctor", "--json") as doctor:
        backends = json.loads(finish(doctor).stdout)["backends"]
    transports, channels = (
        [each["name"] for each in backends if each["kind"] == kind] for kind in ["transport", "channel"]
    )
    passed, skipped = reasons_of(outcome, "passed"), reasons_of(outcome, "skipped")
    assert sorted([*passed, *skipped]) == sorted((one, other) for one in transports for other in channels)
    assert {(one, other) for one in ["shm", "tcp"] for other in ["local", "shm", "basic"]} <= set(passed)
    assert all(skipped.values())
    assert "no GPU" in skipped["tcp", "cuda_ipc"]

    report = json.loads(outcome.stdout)
    junit = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert int(junit.get("tests")) == len(junit.findall("*/testcase")) == len(report["results"])
    assert int(junit.get("skipped")) == len(junit.findall("*/*/skipped")) == report["skipped"]


def test_largest_buffer_passes_and_the_matrix_shows_what_is_configured(tmp_path: Path) -> None:
    config = tmp_path / "job.toml"
    config.write_text("transports = ['tcp']\nchannels = ['basic']")
    outcome = conformance("--config", str(config), "--case", "large_sizes", "--seed", "7")
    assert (outcome.returncode, outcome.stderr) == (0, "")
    assert re.search(r"^channel +devices +shm +tcp", outcome.stdout)
    assert re.search(r"^basic +cpu,cpu +skipped \[1\] +3 passed", outcome.stdout, re.MULTILINE)
    assert "[1] transport shm is not configured" in outcome.stdout
    assert re.search(r"3 passed, 0 failed, \d+ skipped in .* with seed 7\n$", outcome.stdout)


def test_every_pair_of_devices_is_tried(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(built("standin/libcuda.so.1")).parent), prepend=":")
    monkeypatch.setenv("STANDIN_DEVICES", "2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cases = "route,slow_sending_stream"
    outcome = conformance("--transport", "shm", "--channel", "cuda_ipc", "--case", cases, "--json")
    assert outcome.returncode == 0, outcome.stdout
    ran = {(each["device"], each["peer_device"], each["case"]) for each in results_of(outcome, "passed")}
    assert {(gpu, gpu, case) for gpu in ["cuda:0", "cuda:1"] for case in cases.split(",")} <= ran
    # The last of the stand-in's devices has no peer access.
    skipped = results_of(outcome, "skipped")
    assert [(each["device"], each["peer_device"]) for each in skipped] == [
        ("cuda:0", "cuda:1"),
        ("cuda:1", "cuda:0"),
    ]
    assert all("access" in each["reason"] for each in skipped)


def test_run_that_skips_everything_fails() -> None:
    outcome = conformance(*ONE_PATH, "--json", channels="shm")
    assert outcome.returncode == 1
    assert "nothing ran" in outcome.stderr
    assert reasons_of(outcome, "skipped") == {("tcp", "basic"): "channel basic is not configured"}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--channel", "bsaic"], 1, '"bsaic"'),
        (["--case", "rout"], 1, 'unknown case "rout"'),
        (["--device", "tpu"], 1, '"tpu"'),
        (["--max-size", "1000TiB"], 1, "memory"),
        (["--config", "/no/such.toml"], 1, "/no/such.toml"),
        (["--junit", "/no/such/junit.xml"], 1, "cannot write /no/such/junit.xml"),
        (["--connect", "nonsense"], 1, "not a URL"),
        (["--timeout", "nan"], 2, "--timeout"),
        (["--seed", "-1"], 2, "--seed"),
        (["--listen", ANY_PORT, "--connect", ANY_PORT], 2, "excludes"),
        (["--listen", ANY_PORT, "--case", "route"], 2, "excludes"),
    ],
)
def test_mistakes_are_named(arguments: list[str], status: int, message: str) -> None:
    outcome = conformance(*arguments)
    assert (outcome.returncode, outcome.stdout) == (status, "")
    assert message in outcome.stderr


def test_nobody_listening_is_an_error_in_junit_too(tmp_path: Path) -> None:
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        outcome = conformance("--connect", url, "--junit", str(tmp_path / "junit.xml"))
    assert outcome.returncode == 1
    assert url in outcome.stderr
    assert url in ElementTree.parse(tmp_path / "junit.xml").find("*/testcase/error").get("message")


def test_two_ends_run_what_both_have_and_report_alike() -> None:
    with started("conformance", "--listen", ANY_PORT, "--json", secret="right") as listener:
        url = url_of(listener)
        stray = conformance("--connect", url, secret="wrong")
        choice = ("--transport", "tcp", "--channel", "basic,chunked", "--case", "route", "--json")
        outcome = conformance(
            "--connect", url, *choice, secret="right", plugins=built("test_plugins/chunked.so")
        )
        served = finish(listener)
    assert stray.returncode == 1
    assert "secret" in stray.stderr
    assert (outcome.returncode, served.returncode) == (0, 0)
    assert set(reasons_of(outcome, "passed")) == {("tcp", "basic")}
    assert (
        "at the listening end: channel chunked is unknown" in reasons_of(outcome, "skipped")["tcp", "chunked"]
    )
    assert json.loads(served.stdout)["results"] == json.loads(outcome.stdout)["results"]


class Terminal:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.text = ""

    def read_until(self, text: str) -> None:
        while text not in self.text:
            self.text += os.read(self.descriptor, 4096).decode()

    def read_until_all_have_exited(self) -> None:
        with suppress(OSError):
            self.read_until("\0")


@contextmanager
def run_into_a_block(*arguments: str) -> Iterator[tuple[Process, Terminal]]:
    """A run on a terminal, once its progress shows a case that would outlast the test."""
    choice = ("--transport", "tcp", "--channel", "blocks", "--case", "discard", "--timeout", "3600")
    plugins = built("test_plugins/faulty.so")
    master, slave = pty.openpty()
    with open(master), started("conformance", *arguments, *choice, stderr=slave, plugins=plugins) as process:
        os.close(slave)
        terminal = Terminal(master)
        terminal.read_until("1 passed, 0 failed: tcp/blocks/cpu,cpu discard")
        yield process, terminal


def test_ctrl_c_leaves_no_process() -> None:
    with run_into_a_block() as (process, terminal):
        process.send_signal(signal.SIGINT)
        terminal.read_until_all_have_exited()
        assert process.wait() == -signal.SIGINT


@contextmanager
def listening() -> Iterator[tuple[Process, str]]:
    plugins = built("test_plugins/faulty.so")
    with started("conformance", "--listen", ANY_PORT, plugins=plugins) as listener:
        yield listener, url_of(listener)


def test_connecting_end_fails_when_the_other_dies() -> None:
    with listening() as (listener, url), run_into_a_block("--connect", url) as (process, terminal):
        listener.kill()
        terminal.read_until_all_have_exited()
        assert process.wait() == 1
        assert "the run was cut short" in terminal.text
        assert url in terminal.text


def test_listening_end_fails_when_the_other_dies() -> None:
    with listening() as (listener, url), run_into_a_block("--connect", url) as (process, _):
        process.kill()
        outcome = finish(listener)
    assert outcome.returncode == 1
    assert "the run was cut short" in outcome.stderr
