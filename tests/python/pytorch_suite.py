"""The CUDA RPC tests that ship inside PyTorch, on the tensorway backend. It runs only when named."""

import inspect
import os
import re

import pytest
import torch
from torch.distributed import rpc
from torch.testing._internal.distributed import rpc_utils
from torch.testing._internal.distributed.rpc import tensorpipe_rpc_agent_test_fixture as stock

import tensorway.torch_backend  # noqa: F401

os.environ.update(TENSORWAY_INTERFACE="lo", GLOO_SOCKET_IFNAME="lo")

# test_maps_on_devices.py has the same mistakes, with our own messages.
TENSORPIPES_WORDING = re.compile(
    r"test_device_maps_(invalid_|many_to_one|one_to_many|wrong_worker_name|missing_config(?!_not_timeout))"
    r"|test_devices_option_mismatch"
)


class OnTensorway(stock.TensorPipeRpcAgentTestFixture):
    @property
    def rpc_backend(self):
        return rpc.BackendType.TENSORWAY

    @pytest.fixture(autouse=True)
    def skip_tensorpipes_wording(self, request):
        if TENSORPIPES_WORDING.match(request.node.name):
            pytest.skip("it expects TensorPipe's wording of an error")


def gpus_needed(test):
    """Torch's decorator would start the workers first, and have them find out."""
    needed = 0
    while test is not None:
        if test.__code__.co_filename.endswith("common_distributed.py") and "x" in test.__code__.co_freevars:
            needed = max(needed, inspect.getclosurevars(test).nonlocals["x"])
        test = getattr(test, "__wrapped__", None)
    return needed


# The first needs no GPU, and so shows whether this harness works.
SUITES = rpc_utils.generate_tests(
    "Tensorway",
    OnTensorway,
    [rpc_utils.ParameterServerTest, *rpc_utils.GENERIC_CUDA_TESTS, *rpc_utils.TENSORPIPE_CUDA_TESTS],
    __name__,
)
for name, suite in SUITES.items():
    for test_name, test in inspect.getmembers(suite, inspect.isfunction):
        if test_name.startswith("test_") and (needed := gpus_needed(test)) > torch.cuda.device_count():
            pytest.mark.skip(f"it needs {needed} GPUs")(test)
    globals()[name] = suite
del suite
