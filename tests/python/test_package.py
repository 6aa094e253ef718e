"""Importing the package, and the programs that ship with it."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from harness import run_script

ROOT = Path(__file__).parents[2]


def test_package_imports_without_torch():
    run = run_script("""
        import os, sys
        sys.modules["torch"] = None
        import tensorway
        assert len(os.listdir("/proc/self/task")) == 1
        import tensorway.rpc
    """)
    advice = f"pip install torch=={version('torch').partition('+')[0]}"
    assert run.stderr.splitlines()[-1] == f"ModuleNotFoundError: tensorway.rpc needs PyTorch: {advice}"


@pytest.mark.parametrize("first", ["torch", "tensorway.rpc"])
def test_import_starts_no_thread_and_binds_one_libuv(first):
    """libtorch exports a libuv too. Each slot through which libtensorway calls libuv is read and traced."""
    run = run_script(
        """
        import ctypes, importlib, os, re, subprocess, sys
        importlib.import_module(sys.argv[1])
        import tensorway.rpc
        assert len(os.listdir("/proc/self/task")) == 1

        class Origin(ctypes.Structure):
            _fields_ = [("file", ctypes.c_char_p), ("base", ctypes.c_size_t), ("symbol", ctypes.c_void_p * 2)]

        def origin(address):
            found = Origin()
            assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(found))
            return found

        mapping = next(line for line in open("/proc/self/maps") if "libtensorway.so" in line)
        library = origin(int(mapping.split("-")[0], 16))
        relocations = subprocess.check_output(["readelf", "--relocs", "--wide", library.file], text=True)
        for offset in re.findall(r"^(\\w+) .* uv_\\w+", relocations, re.MULTILINE):
            target = ctypes.c_size_t.from_address(library.base + int(offset, 16)).value
            print(os.path.basename(origin(target).file.decode()))
        """,
        first,
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.split()) == {"libuv.so.1"}


def output_of(program, *args):
    return subprocess.check_output([sys.executable, ROOT / program, *args], text=True)


def test_demo_takes_the_route_from_its_file(tmp_path):
    config = tmp_path / "tcp.toml"
    config.write_text('transports = ["tcp"]\nchannels = ["basic"]\ninterface = "lo"\n')
    output = output_of("examples/demo.py", "--config", config)
    assert "matches" in output and "messages over tcp, large tensors over basic" in output
    assert "run the model" in output and "version 3, 2% changed" in output


def test_benchmark_measures_each_library(tmp_path):
    arguments = "--link=host --only=calls --rounds=1 --seconds=0.01 --json --chart"
    report = json.loads(output_of("benchmarks/bench.py", *arguments.split(), tmp_path / "chart.svg"))
    assert "echo 1 MiB" in (tmp_path / "chart.svg").read_text()
    native, backend, stock = report["host"]["calls"].values()
    assert native.keys() == backend.keys() == stock.keys()
    assert min(*native.values(), *backend.values()) > 0
