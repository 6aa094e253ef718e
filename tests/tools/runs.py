"""Starts the `tensorway` command on PATH, as a shell without settings would."""

import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

Process = subprocess.Popen[str]
Outcome = subprocess.CompletedProcess[str]

PATIENCE_S = 90


def built(name: str) -> str:
    """The path of something beside the command in its build tree."""
    path = Path(shutil.which("tensorway") or "/").parent.parent / name
    if not path.exists():
        pytest.skip(f"{name} is not built; ./run test builds it")
    return str(path)


def environment(**settings: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TENSORWAY_")}
    return inherited | {f"TENSORWAY_{key.upper()}": value for key, value in settings.items()}


@contextmanager
def started(
    *arguments: str, launcher: Sequence[str] = (), stderr: int = subprocess.PIPE, **settings: str
) -> Iterator[Process]:
    with subprocess.Popen(
        [*launcher, "tensorway", *arguments],
        env=environment(**settings),
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        # A shell has its background jobs ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process: Process) -> Outcome:
    """Also waits for the command's children, which share its stderr."""
    out, err = process.communicate(timeout=PATIENCE_S)
    return Outcome(process.args, process.returncode, out, err)


def conformance(*arguments: str, **options: Any) -> Outcome:
    with started("conformance", *arguments, **options) as process:
        return finish(process)


def url_of(listener: Process) -> str:
    line = listener.stderr.readline()
    assert line.startswith("listening on "), line
    return line.split()[-1]


def results_of(outcome: Outcome, status: str) -> list[dict[str, Any]]:
    assert outcome.stdout, outcome.stderr
    return [result for result in json.loads(outcome.stdout)["results"] if result["status"] == status]


def reasons_of(outcome: Outcome, status: str) -> dict[tuple[str, str], str]:
    """By transport and channel."""
    return {(each["transport"], each["channel"]): each["reason"] for each in results_of(outcome, status)}
