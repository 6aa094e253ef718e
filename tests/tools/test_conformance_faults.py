"""`tensorway conformance` catches and names each fault of the backends in tests/plugins/faulty.cc."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from runs import PATIENCE_S, Outcome, built, conformance, environment, reasons_of, results_of


def check(channel: str, *arguments: str) -> Outcome:
    plugins = built("test_plugins/faulty.so")
    return conformance("--transport", "tcp", "--channel", channel, *arguments, plugins=plugins)


@pytest.mark.parametrize(
    ("channel", "arguments", "case", "finding"),
    [
        ("flips", ["--case", "route"], "route", r"byte 1572864 of 3145729 .*\(a flipped byte\)"),
        ("reorders", ["--case", "route"], "route", r"byte 6553\d of 3145729 .*\(reordered"),
        ("completes_twice", ["--case", "route"], "open", "completes_twice completed a transfer twice"),
        (
            "never_completes",
            ["--timeout", "2"],
            "open",
            "as receiver, receiving message 0 .* never completed",
        ),
        ("releases_early", ["--case", "open"], "open", "released early|after its release"),
        ("crashes", ["--case", "discard"], "discard", "serving end: the process crashed with signal 6"),
        ("blocks", ["--case", "discard", "--timeout", "1"], "discard", "serving end: the process hung"),
        ("cannot_connect", [], "open", "does not open: the switch does not answer"),
        ("crashes_when_asked", [], "open", "is usable: the process crashed"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_fault_is_caught_and_named(channel: str, arguments: list[str], case: str, finding: str) -> None:
    outcome = check(channel, *arguments, "--seed", "1", "--json")
    assert outcome.returncode == 1
    first = results_of(outcome, "failed")[0]
    assert (first["channel"], first["case"]) == (channel, case)
    assert re.search(finding, first["reason"]), first["reason"]
    assert all(reasons_of(outcome, "skipped").values())


def test_crash_costs_only_its_case() -> None:
    outcome = check("crashes,basic", "--case", "discard,revoked_by_close", "--json")
    assert [each["case"] for each in results_of(outcome, "failed")] == ["discard"]
    passed = {(each["channel"], each["case"]) for each in results_of(outcome, "passed")}
    assert {("crashes", "revoked_by_close"), ("basic", "discard")} <= passed


def test_printed_command_repeats_the_failure(tmp_path: Path) -> None:
    plugin = shutil.copy(built("test_plugins/faulty.so"), tmp_path / "it's a $plugin.so")
    choice = ("--transport", "tcp", "--channel", "flips", "--case", "small_sizes,large_sizes")
    outcome = conformance(*choice, "--max-size", "2MiB", plugins=str(plugin), secret="hunter2")
    assert outcome.returncode == 1
    assert re.search(r"^flips +cpu,cpu +1 of \d FAILED", outcome.stdout, re.MULTILINE)
    assert "hunter2" not in outcome.stdout

    [command] = re.findall(r"repeat: (.*)", outcome.stdout)
    again = subprocess.run(
        command, shell=True, env=environment(), capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert again.returncode == 1
    for evidence in [r"large_sizes failed with seed \d+", r"byte \d+ of \d+ is \d+, not \d+"]:
        assert re.search(evidence, outcome.stdout)[0] in again.stdout


def test_transport_of_a_plugin_is_covered_and_a_channel_may_decline() -> None:
    choice = ("--transport", "renamed", "--channel", "basic,declines", "--case", "route", "--json")
    outcome = conformance(*choice, plugins=built("test_plugins/faulty.so"))
    assert outcome.returncode == 0, outcome.stdout
    assert set(reasons_of(outcome, "passed")) == {("renamed", "basic")}
    assert "the cable is missing" in reasons_of(outcome, "skipped")["renamed", "declines"]


def test_words_of_a_plugin_stay_text(tmp_path: Path) -> None:
    junit = tmp_path / "junit.xml"
    outcome = check("rude,flips", "--case", "route", "--json", "--junit", str(junit))
    shown = 'channel rude is unusable: <b>&amp;"]]>\ufffd[2J\ufffd\ufffd{}'
    assert reasons_of(outcome, "skipped") == {("tcp", "rude"): shown}
    assert "a library's banner" in outcome.stderr

    document = ElementTree.parse(junit)
    assert document.find("*/testcase/skipped").get("message") == shown
    [failed] = results_of(outcome, "failed")
    assert document.find("*/testcase/failure").text == f"{failed['reason']}\nrepeat: {failed['repeat']}"
    assert document.find("*/properties/property").get("value") == str(json.loads(outcome.stdout)["seed"])
