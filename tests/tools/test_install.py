"""pip builds and installs a copy of the checkout, and the library exports no more than its interface."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runs import built, environment

ROOT = Path(__file__).parents[2]
OFFLINE = ["--no-index", "--no-cache-dir", "--disable-pip-version-check"]
REBUILD = "bin/python -m pip install --force-reinstall --no-deps --no-cache-dir"

# Compiles the copy's sources, but under the relative names that ./run's build has given to ccache.
LAUNCHER = f"""#!/bin/bash
top=$(realpath ../..) venv="{ROOT}/.venv"
ln -sT "$venv" "$top/.venv" 2>/dev/null
CCACHE_BASEDIR=$top exec ccache "${{@//"$venv"/"$top/.venv"}}"
"""

JOB = """
import os, torch
from tensorway import rpc
rpc.init_rpc("worker" + os.environ["RANK"])
assert rpc.rpc_sync("worker1", torch.neg, (torch.ones(1 << 20),)).sum() == -(1 << 20)
rpc.shutdown()
"""

WITHOUT_LIBTORCH = """
import torch
from tensorway import weights
target = torch.zeros(3)
publisher = weights.Publisher({"w": torch.ones(3)})
assert publisher.publish() == weights.Subscriber(publisher.url, {"w": target}).update() and target.sum() == 3
"""

UNDER_ANOTHER_TORCH = """
import torch
torch.__version__ = "1.2.3"
try:
    import tensorway.mesh
except ImportError as error:
    print(error)
"""


def run(*command, cwd="/", **variables):
    """As from a shell that knows nothing of this checkout."""
    env = {name: value for name, value in environment().items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    if shutil.which("ccache") is None or not (ROOT / ".git").exists():
        pytest.skip("needs ccache and a git checkout")
    copy = tmp_path / "repository"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for step in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test -c commit.gpgsign=false commit -m test",
    ):
        run("git", *step.split(), cwd=copy)
    launcher = tmp_path / "launcher"
    launcher.write_text(LAUNCHER)
    launcher.chmod(0o755)
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", str(launcher))
    # ccache serves only the same compiler and flags, in a folder that is as deep as that of ./run's build.
    cache = Path(built("CMakeCache.txt")).read_text()
    same = re.findall(r"^(?:CMAKE_CXX_COMPILER|TENSORWAY_WERROR):.*", cache, re.MULTILINE)
    monkeypatch.setenv("CMAKE_ARGS", " ".join([os.environ.get("CMAKE_ARGS", ""), *(f"-D{s}" for s in same)]))
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build/wheel")
    return copy


@pytest.fixture
def venv(tmp_path):
    """A new environment, which is lent this one's torch and build tools so that nothing is downloaded."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, ROOT / "tools/scripts/share_torch.py", tmp_path / "venv")
    return tmp_path / "venv"


def pip(venv, *arguments, **variables):
    return run(venv / "bin/python", "-m", "pip", *arguments, *OFFLINE, **variables)


def check_installed(venv):
    """Gives the reason of each backend that is unusable."""
    (venv / "job.py").write_text(JOB)
    run(
        venv / "bin/torchrun", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", venv / "job.py"
    )
    source = (
        "import sys; sys.modules['torch'] = None; import tensorway as t; print(t.__version__, t.__file__)"
    )
    version, file = run(venv / "bin/python", "-c", source).split()
    assert Path(file).is_relative_to(venv) and version in run(venv / "bin/tensorway", "--version")
    report = json.loads(run(venv / "bin/tensorway", "doctor", "--json", UCX_LOG_LEVEL="error"))
    return {backend["name"]: backend["reason"] for backend in report["backends"] if not backend["usable"]}


@pytest.mark.timeout(1500)
def test_wheels_with_and_without_torch_need_no_sources_or_their_libraries(repository, venv, tmp_path):
    build = "wheel", "--no-build-isolation", "--no-deps", repository, "--wheel-dir"
    pip(venv, *build, tmp_path / "whole")
    pip(venv, *build, tmp_path / "torchless", TENSORWAY_BUILD_TORCH="OFF")
    shutil.rmtree(repository)

    pip(venv, "install", *tmp_path.glob("torchless/*.whl"))
    (package,) = venv.glob("lib/*/site-packages/tensorway")
    (metadata,) = package.parent.glob("tensorway-*.dist-info/METADATA")
    assert "Requires-Dist: torch" not in metadata.read_text() and not any(package.glob("rpc/*.so"))
    error = run(venv / "bin/python", "-c", WITHOUT_LIBTORCH + UNDER_ANOTHER_TORCH)
    assert "built without torch" in error and error.endswith(f"of tensorway:\n    {venv}/{REBUILD} .\n")

    pip(venv, "install", "--force-reinstall", "--no-deps", *tmp_path.glob("whole/*.whl"))
    assert not {"tcp", "shm", "basic"} & check_installed(venv).keys()
    assert all((package / name).exists() for name in ["py.typed", "_core.pyi", "rpc/_native.pyi"])
    assert (
        f"Requires-Dist: torch=={(package / 'rpc/torch_version.txt').read_text().split('+')[0]}"
        in metadata.read_text()
    )
    for program in package / "bin/tensorway", *package.glob("_core.*.so"):
        libraries = dict(re.findall(r"lib([\w+]+)\S* => (\S+)", run("ldd", program)))
        foreign = {name for name, path in libraries.items() if not path.startswith(str(package))}
        assert foreign <= {"c", "crypto", "dl", "gcc_s", "m", "pthread", "ssl", "stdc++", "z", "zstd"}


@pytest.mark.timeout(1500)
def test_a_git_url_installs_without_ucx_and_cuda(repository, venv):
    without = ["CMAKE_DISABLE_FIND_PACKAGE_ucx=ON", "TENSORWAY_CUDA_INCLUDE=OFF"]
    settings = [f"--config-settings=cmake.define.{setting}" for setting in without]
    log = pip(venv, "install", "--verbose", "--no-build-isolation", *settings, f"git+file://{repository}")
    assert "left out: ucx (no UCX" in log and "left out: cuda, cuda_ipc, nccl (no CUDA" in log
    unusable = check_installed(venv)
    assert unusable.keys() >= {"ucx", "cuda_ipc", "nccl"} and not {"tcp", "shm", "basic"} & unusable.keys()

    error = run(venv / "bin/python", "-c", UNDER_ANOTHER_TORCH)
    source = f"git+file://{repository}@{run('git', 'rev-parse', 'HEAD', cwd=repository)}"
    assert "but torch 1.2.3 is installed" in error and error.endswith(
        f"run this:\n    {venv}/{REBUILD} {source}"
    )


def test_the_library_exports_its_interface_and_nothing_else():
    library = Path(built("lib/libtensorway.so"))
    layers = [
        file
        for top in ("core", "rpc", "builtin")
        for file in library.parents[1].glob(f"{top}/CMakeFiles/**/*.o")
    ]
    defined = set(re.findall(r"^\w+ T (.*)", run("nm", "--demangle", *layers), re.MULTILINE))
    exported = set(re.findall(r"^\w+ \w (.*)", run("nm", "-DC", "--defined-only", library), re.MULTILINE))
    interface = r"tensorway::(?!(rpc::)?detail::|builtin::|config_keys::|channels::|transports::)"
    for_inline_code = (
        r"tensorway::detail::(FutureState::|allocate_block|free_block|load_user_key|hold_storage"
        r"|watch_storage|note_write|storage_has_moved)|\w+( name)? for tensorway::Error"
    )
    # The fuzzer waits for the engine's queues to drain.
    for_inline_code += (
        r"|tensorway::detail::EngineCore::(when_)?idle\(|typeinfo for tensorway::detail::EngineCore"
    )
    # The Python package serves actors, generators and coroutines through these.
    for_inline_code += (
        r"|tensorway::rpc::detail::(CallScope::|ItemStream::|ResumableCall::|Waiting::|details_of|\w+_actor)"
    )
    assert {name for name in defined if re.match(interface, name)} <= exported
    assert {name for name in exported if not re.match(f"{interface}|{for_inline_code}", name)} == set()


def test_the_extension_for_pipes_is_configured_without_torch(tmp_path):
    settings = [
        "TENSORWAY_BUILD_PYTHON=ON",
        "TENSORWAY_BUILD_TESTS=OFF",
        f"Python_EXECUTABLE={sys.executable}",
    ]
    run("cmake", "--preset", "notorch", "-B", tmp_path, *(f"-D{setting}" for setting in settings), cwd=ROOT)
    commands = run("ninja", "-C", tmp_path, "-t", "commands", "tensorway_extensions")
    assert "_core." in commands
    assert not re.search(r"/torch/(include|lib)", commands)
