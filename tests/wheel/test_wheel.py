"""The manylinux wheel, in new environments outside the checkout. `./run test wheel` runs these."""

import functools
import json
import os
import re
import runpy
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WHEEL = Path(os.environ["WHEEL"])
# Oldest first.
PYTHONS = os.environ["WHEEL_PYTHONS"].split(":")

SUPPORTED_TORCH = runpy.run_path(str(ROOT / "tools/scripts/dependencies.py"))["SUPPORTED_TORCH"]
OLDEST, BEYOND = map(int, re.fullmatch(r"torch>=2\.(\d+),<2\.(\d+)", SUPPORTED_TORCH).groups())

# The first use of a torch downloads gigabytes.
pytestmark = pytest.mark.timeout(3600)


def variables():
    """As in a shell that knows nothing of this checkout."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TENSORWAY_")}
    inherited.pop("PYTHONPATH", None)
    return inherited | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


def run(*command, cwd="/", fails=False, **more):
    done = subprocess.run(command, cwd=cwd, env=variables() | more, capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def make_environment(folder, python, *packages):
    """Returns its interpreter."""
    run("uv", "venv", "--python", python, folder)
    run("uv", "pip", "install", "--python", folder, WHEEL, "numpy", *packages)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def with_packages(tmp_path_factory):
    """Gives an environment with the wheel, NumPy and these packages, which tests share and do not change."""
    return functools.cache(lambda *contents: make_environment(tmp_path_factory.mktemp("env"), *contents))


@pytest.fixture
def oldest_torch(with_packages):
    return with_packages(PYTHONS[0], f"torch==2.{OLDEST}.*")


@pytest.fixture
def newest_torch(with_packages):
    return with_packages(PYTHONS[-1], f"torch==2.{BEYOND - 1}.*")


@pytest.fixture
def jax(with_packages):
    return with_packages(PYTHONS[len(PYTHONS) // 2], "jax")


@pytest.fixture
def start(tmp_path):
    """Starts a program of wheel_peers.py. At the end of the test, each must exit cleanly."""
    peers = []
    with ExitStack() as stack:

        def start(python, *arguments):
            command = [python, "-I", "-u", Path(__file__).with_name("wheel_peers.py"), *map(str, arguments)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            peers.append(
                stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=variables(), **pipes))
            )
            stack.callback(peers[-1].kill)
            return peers[-1]

        yield start
        for peer in peers:
            peer.stdin.close()
        assert [peer.wait(120) for peer in peers] == [0] * len(peers)


def answer_of(peer):
    return peer.stdout.readline().strip()


def step(peers, version):
    for peer in peers:
        print(version, file=peer.stdin)
    assert [answer_of(peer) for peer in peers] == [str(version)] * len(peers)


def test_it_needs_no_torch_and_only_plugins_need_more_than_manylinux(tmp_path):
    hosts_own = {"libcuda.so.1", "libnccl.so.2", "libucp.so.0", "libucs.so.0", "libuct.so.0"}
    run("wheel", "unpack", "--dest", tmp_path, WHEEL)
    (files,) = tmp_path.iterdir()
    (metadata,) = files.glob("*.dist-info/METADATA")
    assert not re.search(r"^Requires-Dist: torch", metadata.read_text(), re.MULTILINE)
    for plugin in files.glob("tensorway/lib/tensorway/*.so"):
        for library in hosts_own.intersection(run("patchelf", "--print-needed", plugin).split()):
            run("patchelf", "--remove-needed", library, plugin)
    run("wheel", "pack", "--dest-dir", tmp_path, files)
    report = json.loads(run("auditwheel", "show", "--json", tmp_path / WHEEL.name))
    assert report["overall_tag"].startswith("manylinux_") and report["overall_tag"] in WHEEL.name


@pytest.mark.parametrize("python", PYTHONS, ids=lambda python: Path(python).name)
def test_each_python_moves_numpy_arrays_and_has_the_command(python, with_packages, start):
    python = with_packages(python)
    server = start(python, "serve", "numpy")
    url = answer_of(server)
    for transport in "shm", "tls":
        client = start(python, "visit", "numpy", url, transport)
        print(file=server.stdin)
        assert float(answer_of(server)) == 1 << 18 and client.wait() == 0

    report = json.loads(run(python.with_name("tensorway"), "doctor", "--json"))
    assert {"tcp", "tls", "shm", "basic"} <= {each["name"] for each in report["backends"] if each["usable"]}


def test_it_loads_only_its_own_libraries_and_the_runtimes(with_packages):
    python = with_packages(PYTHONS[0])
    (package,) = python.parents[1].glob("lib/*/site-packages/tensorway")
    for program in package / "bin/tensorway", *package.rglob("*.cpython-*.so"):
        libraries = dict(re.findall(r"lib([\w+]+)\S* => (\S+)", run("ldd", program)))
        foreign = {name for name, path in libraries.items() if not path.startswith(str(package))}
        assert foreign <= {"c", "dl", "gcc_s", "m", "pthread", "stdc++", "z"}


def test_the_extra_brings_ucx_and_the_library_path_comes_first(with_packages, tmp_path):
    python = with_packages(PYTHONS[0], f"{WHEEL}[ucx]")
    report = json.loads(run(python.with_name("tensorway"), "doctor", "--json", UCX_TLS="self,sm"))
    assert "ucx" in {each["name"] for each in report["backends"] if each["usable"]}

    (packages,) = python.parents[1].glob("lib/*/site-packages")
    (tmp_path / "libucp.so.0").symlink_to(packages / "libucx/lib/libucp.so.0")
    plugin = packages / "tensorway/lib/tensorway/ucx.so"
    assert str(tmp_path) in run("ldd", plugin, LD_LIBRARY_PATH=str(tmp_path))


def test_the_oldest_torch_publishes_to_the_newest_and_to_numpy_and_jax(
    oldest_torch, newest_torch, jax, with_packages, start, tmp_path
):
    trainers = [start(oldest_torch, "train", "torch", tmp_path / "trainers", rank) for rank in range(2)]
    url = answer_of(trainers[0])
    print(url, file=trainers[1].stdin)
    assert answer_of(trainers[1])
    subscribers = [
        start(newest_torch, "subscribe", "torch", url, "shm", tmp_path / "subscribers", 0),
        start(newest_torch, "subscribe", "torch", url, "tls", tmp_path / "subscribers", 1),
        start(jax, "subscribe", "jax", url, "shm"),
    ]
    for index, python in enumerate(PYTHONS):
        subscribers.append(start(with_packages(python), "subscribe", "numpy", url, ["tls", "shm"][index % 2]))
    for version in 1, 2, 3:
        step(trainers, version)
        step(subscribers, version)


def test_jax_publishes_to_torch(jax, newest_torch, start):
    publisher = start(jax, "publish", "jax")
    subscriber = start(newest_torch, "subscribe", "torch", answer_of(publisher), "shm")
    for version in 1, 2:
        step([publisher], version)
        step([subscriber], version)


def test_pipes_gets_and_puts_work_between_frameworks(oldest_torch, newest_torch, jax, with_packages, start):
    server = start(oldest_torch, "serve", "torch")
    url = answer_of(server)
    for python, framework in (newest_torch, "torch"), (jax, "jax"), (with_packages(PYTHONS[-1]), "numpy"):
        client = start(python, "visit", framework, url, "shm")
        print(file=server.stdin)
        assert float(answer_of(server)) == 1 << 18 and client.wait() == 0


@pytest.mark.parametrize("module", ["rpc", "autograd", "optim", "mesh", "torch_backend"])
def test_what_links_libtorch_says_how_to_get_it(module, with_packages):
    error = run(with_packages(PYTHONS[0]), "-c", f"import tensorway.{module}", fails=True)
    assert "ImportError: this tensorway was built without torch" in error and "-m pip install" in error


def test_the_command_in_that_error_builds_calls_for_the_newest_torch(tmp_path):
    """The slow one: it compiles everything, with pip's build isolation."""
    python = make_environment(tmp_path / "env", PYTHONS[-1], f"torch==2.{BEYOND - 1}.*")
    error = run(python, "-c", "import tensorway.rpc", fails=True)
    run("sh", "-c", error.splitlines()[-1], cwd=ROOT)
    assert "messages over shm" in run(python, "-I", ROOT / "examples/demo.py")
