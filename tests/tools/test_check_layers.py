"""The check of the C++ layers that `./run lint` runs."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools/scripts/check_layers.py"
CLEAN = {
    "core/include/tensorway/pipe.h": "Engine::Lock lock;",
    "rpc/include/tensorway/rpc/agent.h": '#include "tensorway/pipe.h"',
    "rpc/src/link.h": '#include "tensorway/rpc/agent.h"',
    "rpc/src/references/ledger.h": '#include "link.h"\nEngine::Lock lock;',
    "rpc/torch/src/calls.cc": "#include <tensorway/pipe.h>\n#include <vector>",
    "tests/rpc/link_test.cc": '#include "../../rpc/src/link.h"\nEngine::Lock lock;',
}


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({}, ""),
        ({"rpc/src/link.h": '#include "references/ledger.h"'}, "include cycle: rpc/src/"),
        ({"core/src/pipe.cc": '#include "tensorway/rpc/agent.h"'}, "core/src/pipe.cc: includes rpc/"),
        (
            {"channels/src/basic.cc": '#include "../../rpc/src/link.h"'},
            "channels/src/basic.cc: includes rpc/",
        ),
        ({"rpc/torch/src/calls.cc": "const Engine::Lock lock(engine);"}, "rpc/torch/src/calls.cc: names the"),
    ],
)
def test_each_broken_rule_is_named(tmp_path, change, finding):
    files = CLEAN | change
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    run = subprocess.run([sys.executable, SCRIPT, *files], cwd=tmp_path, capture_output=True, text=True)
    assert run.stderr.startswith(finding)
    assert run.returncode == len(run.stderr.splitlines()) == bool(finding)
