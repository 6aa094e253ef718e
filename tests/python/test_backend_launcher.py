"""`python -m tensorway.torch_backend`, and importing the backend."""

import os
import subprocess
import sys

import pytest
from harness import PATIENCE, run_script

LAUNCH = ["-m", "tensorway.torch_backend"]

# It knows nothing of tensorway.
SCRIPT = """
import os, sys
import torch
import torch.distributed.rpc as rpc

def work(rank, store):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}")
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    total = rpc.rpc_sync(1 - rank, torch.add, (torch.ones(1), 2)).item()
    os.write(1, f"{type(rpc.api._get_current_rpc_agent()).__module__} {total}\\n".encode())
    rpc.shutdown()

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), sys.argv[1])
    else:
        other = torch.multiprocessing.get_context("spawn").Process(target=work, args=(1, sys.argv[1]))
        other.start()
        work(0, sys.argv[1])
        other.join()
"""


def python(*args, **variables):
    environment = os.environ | {"TENSORWAY_INTERFACE": "lo"} | variables
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone"]


@pytest.mark.parametrize("launcher", [LAUNCH, TORCHRUN + LAUNCH], ids=["spawn", "torchrun"])
def test_an_unchanged_script_runs_on_the_backend(tmp_path, launcher):
    script = tmp_path / "my script.py"
    script.write_text(SCRIPT)
    run = python(*launcher, script, tmp_path / "store")
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == ["tensorway.torch_backend._agent 3.0"] * 2


def test_the_program_gets_its_flags_arguments_site_and_exit_status(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'mine'")
    (tmp_path / "program.py").write_text(
        "import sitecustomize, sys\n"
        "print(__name__, sys.argv[1:], sys.flags.bytes_warning, sitecustomize.mark, 'torch' in sys.modules)\n"
        "sys.exit(5)"
    )
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    run = python("-bm", LAUNCH[1], "-m", "program", "a b", "--help", PYTHONPATH=path)
    assert (run.returncode, run.stdout) == (5, "__main__ ['a b', '--help'] 1 mine False\n"), run.stderr


def test_without_a_program_it_prints_its_usage():
    run = python(*LAUNCH)
    assert run.returncode == 2 and run.stderr.startswith("usage: python -m tensorway.torch_backend SCRIPT")


def test_importing_under_another_torch_says_so_and_under_the_right_one_starts_no_thread():
    run = run_script(
        """
        import os, torch
        real, torch.__version__ = torch.__version__, "1.2.3"
        try:
            import tensorway.torch_backend
        except ImportError as error:
            print(error)
        torch.__version__ = real.partition("+")[0] + "+other"
        import tensorway.torch_backend
        assert len(os.listdir("/proc/self/task")) == 1
        """,
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
    )
    assert run.returncode == 0, run.stderr
    assert "was built for torch 2." in run.stdout and "but torch 1.2.3 is installed" in run.stdout
