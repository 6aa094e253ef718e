import os
from contextlib import ExitStack

import pytest
import torch
from device_calls import pair_main
from devices import STANDIN
from harness import PATIENCE, group, run_workers

import tensorway
from tensorway import mesh, rpc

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


@pytest.fixture
def pair():
    """The two ends of a pipe."""
    with tensorway.Context() as here, tensorway.Context() as there, here.listen() as listener:
        yield there.connect(listener.url), listener.accept().wait(PATIENCE)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def context():
    with tensorway.Context() as context:
        yield context


@pytest.fixture(params=["standin", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    if request.param == "cuda" and torch.cuda.device_count() == 0:
        pytest.skip("torch sees no GPU")
    if request.param == "standin" and torch.cuda.device_count() > 0:
        pytest.skip("the stand-in cannot share a process with the real CUDA driver")
    if request.param == "standin" and not STANDIN.exists():
        pytest.skip("the stand-in was not built: it needs the CUDA toolkit's headers")
    return request.param


@pytest.fixture
def on_pair(kind, tmp_path):
    """Runs `check(gpus)` on w0, whose first device is mapped to the second of w1."""

    def run(check, prepare=None, may_fail=(), **settings):
        run_workers(pair_main, 2, kind, tmp_path, check, prepare, bool(may_fail), settings, may_fail=may_fail)

    return run


@pytest.fixture(scope="session")
def shared_world():
    context = mesh.Context()
    yield mesh.world_mesh(context, context.request_hosts(2), gpu_per_host=2)
    context.shutdown(timeout=0)


@pytest.fixture
def world(shared_world):
    """The active mesh, of two by two."""
    with mesh.active_mesh(shared_world):
        yield shared_world
