"""Traffic between hosts is encrypted by default. The hosts are network namespaces."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("check", ["pipes", "rpc", "mesh", "tampering", "downgrade", "ucx"])
def test_between_two_hosts(check):
    program = Path(__file__).parents[1] / "failure/encryption.py"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(
        [sys.executable, program, check], env=environment, stdout=subprocess.PIPE, text=True, timeout=300
    )
    output = run.stdout
    assert run.returncode == 0
    if output.startswith("skipped"):
        pytest.skip(output)
    assert output == "passed\n"
