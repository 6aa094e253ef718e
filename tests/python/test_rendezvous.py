"""The ways in which workers meet, and the mistakes that init_rpc must name."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import PATIENCE, echo, join, options, run_workers

import tensorway
from tensorway import rpc
from tensorway.rpc._joining import _explaining_loopback
from tensorway.rpc._rendezvous import Member


def greet_and_leave(rank, size=2):
    assert rpc.get_worker_info() == rpc.WorkerInfo(f"w{rank}", rank)
    assert rpc.rpc_sync((rank + 1) % size, rpc.get_worker_info).id == (rank + 1) % size
    rpc.shutdown()


@pytest.fixture
def port():
    """Left to itself torch's store would listen on every interface, so the test hosts it as torchrun does."""
    listener = socket.create_server(("127.0.0.1", 0))
    number = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", number, is_master=True, master_listen_fd=listener.detach())
    yield store.port


def use_store_at(port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")


def by_variables(rank, port, rank_variable, size_variable):
    use_store_at(port)
    os.environ.update({rank_variable: str(rank), size_variable: "2"})
    for _ in range(3):
        rpc.init_rpc(f"w{rank}")
        greet_and_leave(rank)


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ],
)
def test_launchers_variables_give_the_rank(port, names):
    run_workers(by_variables, 2, port, *names)


def by_url(rank, port):
    use_store_at(port)
    url = f"tcp://127.0.0.1:{port}?rank={rank}&world_size=2"
    rpc.init_rpc(f"w{rank}", rpc_backend_options=rpc.BackendOptions(init_method=url))
    greet_and_leave(rank)


def test_tcp_url(port):
    run_workers(by_url, 2, port)


def by_tls(rank, port, folder, interface):
    use_store_at(port)
    files = {"tls_certificate": "worker.pem", "tls_key": "worker.key", "tls_ca": "ca.pem"}
    settings = {key: str(folder / name) for key, name in files.items()}
    chosen = rpc.BackendOptions(transports=["tls"], channels=["basic"], interface=interface, **settings)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=chosen)
    sent = torch.rand(1 << 20)
    assert torch.equal(rpc.rpc_sync(1 - rank, echo, (sent,)), sent)
    assert rpc.get_route(1 - rank).transport == "tls"
    rpc.shutdown()


@pytest.mark.parametrize("interface", ["lo", ""])
def test_tls_with_the_certificates_of_the_manual(port, tmp_path, interface):
    manual = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
    recipe = re.search(r"```sh\n(new=.*?)\n\n", manual, re.DOTALL)[1]
    subprocess.run(["sh", "-ec", recipe], cwd=tmp_path, check=True, capture_output=True)
    run_workers(by_tls, 2, port, tmp_path, interface)


def by_process_group(rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TENSORWAY_INTERFACE="lo")
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    for _ in range(2):
        rpc.init_rpc(f"w{rank}")
        greet_and_leave(rank)
    dist.barrier()


def test_name_alone_is_enough_after_init_process_group(tmp_path):
    run_workers(by_process_group, 2, tmp_path)


def again_after_giving_up(rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TENSORWAY_INTERFACE="lo")
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    if rank == 0:
        with pytest.raises(tensorway.TimedOut):
            rpc.init_rpc("w0", rpc_backend_options=rpc.BackendOptions(init_timeout=0.05))
    dist.barrier()
    rpc.init_rpc(f"w{rank}")
    greet_and_leave(rank)
    dist.barrier()


def test_failed_attempt_leaves_a_lasting_store_usable(tmp_path):
    run_workers(again_after_giving_up, 2, tmp_path)


def test_torchrun(tmp_path, port):
    script = tmp_path / "job.py"
    script.write_text(
        "import os\n"
        "from tensorway import rpc\n"
        "rank = int(os.environ['RANK'])\n"
        "rpc.init_rpc(f'w{rank}')\n"
        "os.write(1, f'{rank} called {rpc.rpc_sync(1 - rank, rpc.get_worker_info).name}\\n'.encode())\n"
        "rpc.shutdown()\n"
    )
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-conf=is_host=false"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    run = subprocess.run([*command, *meeting, script], stdout=subprocess.PIPE, text=True, timeout=PATIENCE)
    assert run.returncode == 0
    assert sorted(run.stdout.splitlines()) == ["0 called w1", "1 called w0"]


def configured(rank, folder):
    os.environ["TENSORWAY_CHANNELS"] = "shm"
    join(
        rank,
        2,
        folder,
        config_file=folder / "job.toml",
        channels=["basic"],
        spin_us=0,
        cma_allow_ptrace=False,
    )
    rpc.rpc_sync(1 - rank, echo, (torch.ones(1 << 20),))
    route = rpc.get_route(1 - rank)
    assert route.transport == "tcp" and list(route.bytes_sent) == ["basic"] and not route.unusable
    rpc.shutdown()


def test_code_wins_over_environment_and_file(tmp_path):
    (tmp_path / "job.toml").write_text('transports = ["tcp"]\nchannels = ["cma"]\nsecret = "ours"\n')
    run_workers(configured, 2, tmp_path)


def disagree(rank, folder, case):
    name, own_rank, more, text = {
        "name": ("same", rank, {}, "name 'same' is not unique"),
        "rank": (f"w{rank}", 0, {}, "rank 0 is not unique"),
        "secret": (f"w{rank}", rank, {"secret": "s"} if rank else {}, "every worker or none: w0 had none"),
    }[case]
    with pytest.raises(tensorway.InvalidArgument, match=text):
        rpc.init_rpc(name, rank=own_rank, world_size=2, rpc_backend_options=options(folder, **more))
    join(rank, 2, folder, init_method=f"file://{folder}/again")
    greet_and_leave(rank)


@pytest.mark.parametrize("case", ["name", "rank", "secret"])
def test_every_worker_hears_of_a_conflict_and_can_try_again(tmp_path, case):
    run_workers(disagree, 2, tmp_path, case)


@pytest.mark.parametrize(
    ("arguments", "settings", "text"),
    [
        ({"name": "a b"}, {}, "must match"),
        ({"name": ""}, {}, "non-empty"),
        ({"name": "a" * 128}, {}, "shorter than 128"),
        ({"rank": 2}, {}, "rank must be from 0"),
        ({"rank": -1}, {}, "rank is unknown"),
        ({"rank": -2, "world_size": None}, {}, "rank must be from 0"),
        ({}, {"interface": "nosuchif0"}, "nosuchif0.*lo"),
        ({}, {"channels": ["pigeon"]}, "pigeon.*basic"),
        ({}, {"chanels": ["basic"]}, "chanels.*channels"),
        ({}, {"config_file": "missing.toml"}, "missing.toml"),
        ({}, {"num_worker_threads": 0}, "num_worker_threads"),
        ({}, {"rpc_timeout": -1}, "rpc_timeout"),
        ({}, {"device_maps": {"w0": {"cuda:99": "cpu"}}}, "cannot use cuda:99"),
    ],
)
def test_mistake_is_named_without_waiting_for_the_others(tmp_path, arguments, settings, text):
    arguments = {"name": "w0", "rank": 0, "world_size": 2} | arguments
    with pytest.raises(tensorway.InvalidArgument, match=text):
        rpc.init_rpc(**arguments, rpc_backend_options=options(tmp_path, **settings))


def test_absent_worker_times_out(tmp_path):
    with pytest.raises(tensorway.TimedOut, match="only 1 of 2 workers"):
        join(0, 2, tmp_path, init_timeout=0.2)
    with pytest.raises(RuntimeError, match=r"^RPC has not been initialized"):
        rpc.get_worker_info()


def test_a_worker_that_listens_on_loopback_among_others_is_named():
    members = [
        Member("w0", 0, "tcp://127.0.1.1:9", False, ""),
        Member("w1", 1, "tcp://10.0.0.2:9", False, ""),
    ]
    with (
        pytest.raises(tensorway.PeerLost, match=r'refused\. Worker "w0" listens only on loopback'),
        _explaining_loopback(members),
    ):
        raise tensorway.PeerLost("refused")
    with pytest.raises(tensorway.PeerLost, match=r"refused$"), _explaining_loopback(members[:1]):
        raise tensorway.PeerLost("refused")


def test_settings_may_be_paths_with_commas(tmp_path):
    missing = tmp_path / "a,b.so"
    with pytest.raises(tensorway.InvalidArgument, match=re.escape(str(missing))):
        tensorway.Context(plugins=[missing], tls_key=tmp_path / "key.pem")
