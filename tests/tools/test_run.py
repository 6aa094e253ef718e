"""./run, as a caller sees it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RUN = str(ROOT / "run")

needs_build = pytest.mark.skipif(
    shutil.which("tensorway") != str(ROOT / "build/release/bin/tensorway"),
    reason="outside ./run, this would start a whole build",
)


def run(*arguments, script=RUN, **options):
    return subprocess.run([script, *arguments], capture_output=True, text=True, check=False, **options)


@needs_build
def test_exec_passes_on_directory_arguments_input_and_status(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()
    link = folder / "link"
    link.symlink_to(RUN)
    command = ["sh", "-c", 'pwd -P; printf "[%s]" "$@"; cat; exit 7', "sh", "a  b", "", "*"]
    result = run("exec", *command, script=link, cwd=folder, input="typed")
    assert (result.returncode, result.stdout) == (7, f"{folder.resolve()}\n[a  b][][*]typed")


@needs_build
def test_exec_gives_the_package_and_the_command_to_several_callers_at_once(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.startswith(str(ROOT)))
    commands = [["tensorway", "doctor", "--json"], ["python", "-c", "import tensorway; print('imported')"]]
    callers = [
        subprocess.Popen([RUN, "exec", *command], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)
        for command in commands
    ]
    report, imported = (caller.communicate()[0] for caller in callers)
    assert set(json.loads(report)) == {"settings", "key_file", "encrypted", "backends"}
    assert imported == "imported\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["tset"], "unknown task 'tset'"),
        (["exec"], "needs a command"),
        (["test", "msan"], "unknown preset 'msan'"),
        (["lint", "no such file"], "no such file is not a file"),
    ],
)
def test_mistakes_are_named(arguments, message):
    result = run(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert result.stdout == ""


def test_without_apt_the_missing_packages_are_listed(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in ["bash", "dirname", "flock", "mkdir", "readlink"]:
        (programs / name).symlink_to(shutil.which(name))
    shutil.copy(RUN, tmp_path)
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    result = run("demo", script=tmp_path / "run", env={"PATH": str(programs)})
    assert result.returncode == 1
    assert "please install" in result.stderr
    assert {"g++", "cmake", "ninja-build", "libuv1-dev"} <= set(result.stderr.split())
