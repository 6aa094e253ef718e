"""Traffic between hosts is encrypted by default. The hosts are network namespaces."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import run_script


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


def test_a_child_that_is_forked_during_handshakes_can_make_its_own():
    run = run_script("""
        import os, signal, threading, tensorway

        def shake_hands():
            with tensorway.Context(transports="tls") as here, tensorway.Context(transports="tls") as there:
                listener = here.listen()
                pipes = there.connect(listener.url), listener.accept().wait()

        def keep_shaking():
            while not done.is_set():
                shake_hands()

        done = threading.Event()
        shake_hands()
        for _ in range(2):
            threading.Thread(target=keep_shaking).start()
        try:
            for _ in range(200):
                if (child := os.fork()) == 0:
                    signal.alarm(30)
                    shake_hands()
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            done.set()
    """)
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
