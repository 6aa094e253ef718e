"""Two network namespaces share a kernel, and must still behave as two hosts."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

import pytest
from runs import Outcome, finish, reasons_of, results_of, started, url_of

#: For each namespace, what to put ahead of a command to run it there.
Hosts = list[list[str]]

ADDRESSES = ["10.0.0.1", "10.0.0.2"]


def set_up(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        pytest.skip(f"cannot link two network namespaces: {' '.join(command)}: {done.stderr.strip()}")


@pytest.fixture(scope="module")
def hosts() -> Iterator[Hosts]:
    """The namespaces have no names, so they and their cable go with their holders, which end with us."""
    for program in ["ip", "nsenter", "unshare"]:
        if shutil.which(program) is None:
            pytest.skip(f"cannot make network namespaces without {program}")
    with ExitStack() as stack:
        pids = []
        for _ in ADDRESSES:
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            command = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
            holder = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            if not holder.stdout.readline():
                pytest.skip(f"cannot make a network namespace: {holder.stderr.read().strip()}")
            pids.append(str(holder.pid))
        launchers = [["nsenter", "--target", pid, "--net"] for pid in pids]
        set_up(*launchers[0], *f"ip link add eth0 type veth peer name eth0 netns {pids[1]}".split())
        for launcher, address in zip(launchers, ADDRESSES, strict=True):
            for step in [f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                set_up(*launcher, "ip", *step.split())
        # The kernel reports a carrier up to a second later, and until then UCX passes the interface over.
        for launcher in launchers:
            set_up(*launcher, "sh", "-c", "until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done")
        yield launchers


def between(hosts: Hosts, command: str, *arguments: str, host_ids: tuple[str, str] = ("", "")) -> Outcome:
    here, there = (
        {"launcher": launcher, "secret": "shared", "host_id": host_id}
        for launcher, host_id in zip(hosts, host_ids, strict=True)
    )
    with started(command, "--listen", "tcp://0.0.0.0:0", **here) as listener:
        url = f"tcp://{ADDRESSES[0]}:{url_of(listener).rpartition(':')[2]}"
        with started(command, "--connect", url, *arguments, **there) as connector:
            outcome = finish(connector)
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        assert finish(listener).returncode == 0
    return outcome


def test_whole_suite_passes_and_unreachable_backends_are_passed_over(hosts: Hosts) -> None:
    outcome = between(
        hosts, "conformance", "--channel", "local,cma,shm,basic", "--max-size", "8MiB", "--json"
    )
    assert set(reasons_of(outcome, "passed")) == {("tcp", "basic"), ("tls", "basic")}
    assert {"large_sizes", "both_directions", "discard", "backlog_beyond_credit"} <= {
        each["case"] for each in results_of(outcome, "passed")
    }
    skipped = reasons_of(outcome, "skipped")
    assert "another process" in skipped["tcp", "local"]
    # With one boot id the ends do try shared memory, whose sockets the other namespace cannot see.
    for pairing in [("shm", "basic"), ("tcp", "shm")]:
        assert "refused" in skipped[pairing]
        assert "another host" not in skipped[pairing]


def test_ucx_passes_although_the_other_namespaces_are_shared(hosts: Hosts) -> None:
    """UCX takes its shared memory to reach any peer in the same IPC namespace."""
    outcome = between(
        hosts, "conformance", "--transport", "tcp", "--channel", "ucx", "--max-size", "8MiB", "--json"
    )
    if "this tensorway lacks" in (reason := reasons_of(outcome, "skipped").get(("tcp", "ucx"), "")):
        pytest.skip(reason)
    assert set(reasons_of(outcome, "passed")) == {("tcp", "ucx")}, reason


def test_host_id_overrides_the_identity_of_the_host(hosts: Hosts) -> None:
    choice = ("--channel", "shm,basic", "--case", "route", "--json")
    outcome = between(hosts, "conformance", *choice, host_ids=("node3", "node4"))
    assert set(reasons_of(outcome, "passed")) == {("tcp", "basic"), ("tls", "basic")}
    skipped = reasons_of(outcome, "skipped")
    assert "another host" in skipped["shm", "basic"]
    assert "another host" in skipped["tcp", "shm"]


def test_job_with_the_default_settings_falls_back_to_the_network(hosts: Hosts) -> None:
    outcome = between(hosts, "bench", "--sizes", "8MiB")
    assert re.search(r"(?s)transport: tls\n.* basic\n", outcome.stdout), outcome.stdout
    assert "transport shm is unusable" in outcome.stderr
