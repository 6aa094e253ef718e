"""Times `tensorway.weights` beside a Gloo broadcast, and measures its traffic and memory.

One trainer holds a model of bfloat16 tensors, and changes a share of its elements before each step. The link
"host" is what each library picks on one host, and "tcp" is TCP over loopback. "slow" gives each process a
network namespace, whose link to a common bridge carries `--mbit` each way. Every step is checked.

ms, trainer_ms   the median time until every copy is current, and how much of it the trainer could not write
cpu_ms           the CPU time of all processes for that
trainer_sends    the bytes that the trainer sends in a step, as a multiple of the model
*_memory         the growth of a process's peak memory, as a multiple of the model. On one host a subscriber's
                 includes the trainer's snapshots, which it maps
"""

from __future__ import annotations

import argparse
import ctypes
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tensorway import weights

FORK = multiprocessing.get_context("fork")
CLONE_NEWUSER, CLONE_NEWNET = 0x1000_0000, 0x4000_0000
WARM_UP = 2
PATIENCE = 600


def shell(script: str) -> None:
    subprocess.run(["sh", "-ec", script], env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}, check=True)


def unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")


def make_network() -> None:
    """Moves this process into a namespace of its own, with a loopback device and a bridge."""
    user = os.getuid()
    unshare(CLONE_NEWUSER | CLONE_NEWNET)
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    shell("ip link set lo up; ip link add bridge0 up type bridge")


def join_bridge(rank: int, mbit: int) -> None:
    unshare(CLONE_NEWNET)
    limit = f"root tbf rate {mbit}mbit burst 256kb latency 20ms"
    outside = f"nsenter --target {os.getppid()} --net"
    shell(f"""
        ip link add eth0 type veth peer name port{rank} netns {os.getppid()}
        ip address add 10.79.0.{rank + 1}/24 dev eth0
        ip link set lo up; ip link set eth0 up; tc qdisc add dev eth0 {limit}
        {outside} sh -ec 'ip link set port{rank} master bridge0 up; tc qdisc add dev port{rank} {limit}'
    """)


def memory(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def join_gloo(
    rank: int, state: dict[str, torch.Tensor], args: argparse.Namespace
) -> tuple[Callable[[int], Any], Any]:
    dist.init_process_group(
        "gloo", f"file://{args.folder}/store", timedelta(seconds=PATIENCE), args.copies + 1, rank
    )

    def broadcast(step: int) -> None:
        works: list[Any] = [dist.broadcast(tensor, src=0, async_op=True) for tensor in state.values()]
        for work in works:
            work.wait()

    return broadcast, None


def join_tensorway(
    rank: int, state: dict[str, torch.Tensor], args: argparse.Namespace
) -> tuple[Callable[[int], Any], Any]:
    url = f"tcp://{'10.79.0.1' if args.link == 'slow' else '127.0.0.1'}:29700"
    config: dict[str, Any] = {"secret": "the benchmark's secret"}
    if args.link != "host":
        config["host_id"] = f"host{rank}"
    if args.link == "tcp":
        config["transports"] = ["tcp"]
    if rank == 0:
        publisher = weights.Publisher(state, url, **config)
        return publisher.publish, publisher
    return weights.Subscriber(url, state, in_place=args.in_place, **config).update, None


def work(system: str, rank: int, args: argparse.Namespace, barrier: Any, results: Any) -> None:
    torch.set_num_threads(1)
    if args.link == "slow":
        join_bridge(rank, args.mbit)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if args.link == "slow" else "lo"
    # Every tensor has the same values, which makes them quick to change and to check.
    torch.manual_seed(0)
    expected = torch.randn((args.mib << 19) // args.tensors).bfloat16()
    state = {f"layer{index}": torch.zeros_like(expected) for index in range(args.tensors)}
    barrier.wait()
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    sync, publisher = {"gloo": join_gloo, "tensorway": join_tensorway}[system](rank, state, args)
    steps = []
    for step in range(1, WARM_UP + args.steps + 1):
        expected.view(torch.int16).bitwise_xor_(torch.rand(len(expected)) < args.changed)
        if rank == 0:
            for tensor in state.values():
                tensor.copy_(expected)
        sent = publisher.metrics()["bytes_sent"] if publisher else 0
        barrier.wait()
        began, cpu = time.perf_counter(), time.process_time()
        sync(step)
        own = time.perf_counter() - began
        barrier.wait()
        figures = {"ms": time.perf_counter() - began, "trainer_ms": own, "cpu_ms": time.process_time() - cpu}
        steps.append({key: 1e3 * seconds for key, seconds in figures.items()})
        if publisher:
            steps[-1]["trainer_sends"] = (publisher.metrics()["bytes_sent"] - sent) / (args.mib << 20)
        barrier.wait()
        bits = expected.view(torch.int16).numpy()
        assert all((tensor.view(torch.int16).numpy() == bits).all() for tensor in state.values()), (
            "a copy differs"
        )
    medians = {key: statistics.median(step[key] for step in steps[WARM_UP:]) for key in steps[0]}
    results.put((rank, medians, (memory("VmHWM") - before) / (args.mib << 20)))
    barrier.wait()
    os._exit(0)


def measure(system: str, args: argparse.Namespace) -> None:
    make_network()
    size = args.copies + 1
    barrier, results = FORK.Barrier(size, timeout=PATIENCE), FORK.SimpleQueue()
    with tempfile.TemporaryDirectory() as args.folder:
        workers = [
            FORK.Process(target=work, args=(system, rank, args, barrier, results)) for rank in range(size)
        ]
        for worker in workers:
            worker.start()
        while any(worker.is_alive() for worker in workers) and not any(worker.exitcode for worker in workers):
            time.sleep(0.2)
        failed = any(worker.exitcode for worker in workers)
        for worker in workers:
            worker.kill()
    if failed:
        sys.exit(f"{system}: a worker has failed")
    _, medians, growths = zip(*sorted(results.get() for _ in workers), strict=True)
    figures = medians[0] | {"cpu_ms": sum(each["cpu_ms"] for each in medians)}
    figures |= {"trainer_memory": growths[0], "copy_memory": max(growths[1:])}
    if args.json:
        print(json.dumps({"system": system} | figures))
    else:
        print(f"{system:10}" + "".join(f"  {name} {value:.2f}" for name, value in figures.items()))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("systems", nargs="+", choices=["gloo", "tensorway"])
    parser.add_argument("--link", choices=["host", "tcp", "slow"], default="host")
    for name, default in {"mbit": 1000, "copies": 4, "mib": 256, "tensors": 256, "steps": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument(
        "--changed", type=float, default=1.0, help="the share of elements that a step changes"
    )
    parser.add_argument("--in-place", action="store_true")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each system")
    args = parser.parse_args()
    for system in args.systems:
        # Only a process with one thread may enter a user namespace.
        process = FORK.Process(target=measure, args=(system, args))
        process.start()
        process.join()
        if process.exitcode != 0:
            sys.exit(1)


if __name__ == "__main__":
    main()
