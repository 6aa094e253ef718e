import os

import pytest
from harness import group

from tensorway import rpc

for variable in [name for name in os.environ if name.startswith("TENSORWAY_")]:
    del os.environ[variable]


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """This process is w0 of four."""
    with group(4, tmp_path_factory.mktemp("group")):
        yield


@pytest.fixture
def ring(workers):
    """Runs `check(name of the next worker, *args)` on all four workers at once."""

    def run(check, *args):
        for future in [rpc.rpc_async(rank, check, (f"w{(rank + 1) % 4}", *args)) for rank in range(4)]:
            future.wait()

    return run
