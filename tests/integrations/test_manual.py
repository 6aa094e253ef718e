import re
import subprocess
import sys

import pytest
from manual import program


@pytest.mark.parametrize("heading", ["Ray", "TorchRL", "PyTorch's transports"])
def test_the_program_runs_and_prints_what_it_promises(heading, tmp_path):
    source = program(heading)
    (tmp_path / "program.py").write_text(source)
    output = subprocess.check_output([sys.executable, tmp_path / "program.py"], text=True)
    assert set(re.findall(r"print\(.*\)  # (.*)", source)) <= set(output.splitlines())
