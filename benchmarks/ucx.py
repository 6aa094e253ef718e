"""The ucx channel beside UCX's own ucx_perftest, on the same UCX transports.

Run it as: ./run exec python benchmarks/ucx.py
"""

import argparse
import csv
import importlib.util
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

MIB = 1 << 20
PATIENCE_S = 300


def find_perftest() -> tuple[str, dict[str, str]]:
    """The program, and the environment in which both sides of the comparison use its UCX."""
    environment = dict(os.environ, UCX_NET_DEVICES="lo")
    wheel = importlib.util.find_spec("libucx")
    if wheel is not None and wheel.origin is not None:
        prefix = Path(wheel.origin).parent
        folders = [str(prefix / "lib"), environment.get("LD_LIBRARY_PATH", "")]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return str(prefix / "bin" / "ucx_perftest"), environment
    program = shutil.which("ucx_perftest")
    if program is None:
        sys.exit("ucx_perftest is not on PATH; pip install libucx-cu13 brings it")
    return program, environment


def output_of(command: list[str], environment: dict[str, str]) -> str:
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def is_listening(port: int) -> bool:
    # Connecting would take the place of the server's one client.
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def perftest_rtt_us(program: str, size: int, environment: dict[str, str]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port: int = spare.getsockname()[1]
    rounds = max(7, min(2000, 1024 * MIB // size))
    with subprocess.Popen([program, "-p", str(port)], env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            while not is_listening(port):
                if server.poll() is not None:
                    sys.exit("the ucx_perftest server did not start")
                time.sleep(0.01)
            test = ["-t", "tag_lat", "-s", str(size), "-n", str(rounds), "-w", str(rounds // 10 + 1)]
            report = output_of([program, "127.0.0.1", "-p", str(port), *test, "-f", "-v"], environment)
        finally:
            server.kill()
    *_, final = csv.DictReader(line for line in report.splitlines() if line.count(",") > 5)
    # It reports half of a round trip.
    return 2 * float(final["50.0_percentile_lat"])


def tensorway_rtt_us(size: int, environment: dict[str, str]) -> float:
    command = ["tensorway", "bench", "--channel", "ucx", "--sizes", str(size), "--json"]
    return float(json.loads(output_of(command, environment))[0]["rtt_us"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 16, 256], metavar="MIB")
    parser.add_argument("--tls", nargs="+", default=["tcp", "shm"], help="values of UCX_TLS to compare on")
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs, of which the median counts")
    options = parser.parse_args()
    if min(options.repeats, *options.sizes) < 1:
        parser.error("sizes and repeats must be positive")
    program, common = find_perftest()

    print("Median round trips. The ratio is tensorway's rate over ucx_perftest's.\n")
    print(f"{'UCX_TLS':<8} {'MiB':>5} {'ucx_perftest us':>16} {'tensorway us':>13} {'GB/s':>6} {'ratio':>6}")
    for tls in options.tls:
        environment = dict(common, UCX_TLS=tls)
        for mebibytes in options.sizes:
            size = mebibytes * MIB
            pairs = [
                (perftest_rtt_us(program, size, environment), tensorway_rtt_us(size, environment))
                for _ in range(options.repeats)
            ]
            theirs, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
            rate = 2 * size / ours / 1e3
            row = f"{tls:<8} {mebibytes:>5} {theirs:>16.1f} {ours:>13.1f} {rate:>6.2f} {theirs / ours:>6.0%}"
            print(row, flush=True)


if __name__ == "__main__":
    main()
