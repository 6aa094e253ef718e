"""Large echoes over plain TCP and TLS, on `basic` and on stripes: their rates, and which threads do the work.

Both ends are on this host, so N stripes need 2N cores to scale. It needs no torch, and runs as a script too.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import secrets
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import tensorway

SIZE = 256 << 20
ECHOES = 3
PAIRS = 3
IO_THREAD = "tensorway-io"
FORK = multiprocessing.get_context("fork")

Figures = dict[str, float]


def aes_256_gcm_rate() -> float:
    """GB/s of one core, on data in its cache, with the OpenSSL that tensorway has loaded."""
    crypto = ctypes.CDLL("libcrypto.so.3")
    crypto.EVP_CIPHER_CTX_new.restype = crypto.EVP_aes_256_gcm.restype = ctypes.c_void_p
    cipher = ctypes.c_void_p(crypto.EVP_CIPHER_CTX_new())
    algorithm = ctypes.c_void_p(crypto.EVP_aes_256_gcm())
    assert crypto.EVP_EncryptInit_ex(cipher, algorithm, None, bytes(32), bytes(12)) == 1
    block, written = ctypes.create_string_buffer(256 << 10), ctypes.c_int()
    began = time.thread_time_ns()
    for _ in range(SIZE // len(block)):
        assert crypto.EVP_EncryptUpdate(cipher, block, ctypes.byref(written), block, len(block)) == 1
    nanoseconds = time.thread_time_ns() - began
    crypto.EVP_CIPHER_CTX_free(cipher)
    return SIZE / nanoseconds


def cpu_by_thread() -> Counter[tuple[str, str]]:
    """Nanoseconds so far, by the name and id of each of this process's threads."""
    return Counter(
        {
            ((task / "comm").read_text().strip(), task.name): int((task / "schedstat").read_text().split()[0])
            for task in Path("/proc/self/task").iterdir()
        }
    )


def serve_echoes(config: dict[str, Any], parent: Connection) -> None:
    with tensorway.Context(**config) as context:
        listener = context.listen()
        parent.send(listener.url)
        pipe, array = listener.accept().wait(), np.empty(SIZE, np.uint8)
        for _ in range(1 + ECHOES):
            pipe.receive(out=array)
            pipe.send(array).wait()
        # The threads of the other end must last until their time has been read.
        parent.recv()


def time_echoes(transport: str, stripes: int) -> Figures:
    config: dict[str, Any] = {"transports": [transport], "secret": secrets.token_hex(), "interface": "lo"}
    config |= {"channels": ["striped" if stripes else "basic"], "stripes": stripes, "io_threads": stripes}
    ours, theirs = FORK.Pipe()
    server = FORK.Process(target=serve_echoes, args=(config, theirs), daemon=True)
    server.start()
    theirs.close()
    source = np.arange(SIZE // 8, dtype=np.uint64).view(np.uint8)
    target = np.empty_like(source)
    with tensorway.Context(**config) as context:
        pipe = context.connect(ours.recv())

        def echo() -> int:
            began = time.perf_counter_ns()
            sent = pipe.send(source)
            pipe.receive(out=target)
            sent.wait()
            return time.perf_counter_ns() - began

        echo()
        target.fill(0)
        before = cpu_by_thread()
        nanoseconds = statistics.median(echo() for _ in range(ECHOES))
        spent = cpu_by_thread() - before
        ours.send(None)
    server.join()
    assert np.array_equal(source.view(np.uint64), target.view(np.uint64))

    # This end has sent and received each byte, so its time is that of both ends of a one-way transfer.
    per_byte = {thread: cpu / (ECHOES * SIZE) for thread, cpu in spent.items()}
    parallel = sorted((cpu for (name, _), cpu in per_byte.items() if name == IO_THREAD), reverse=True)
    total = sum(per_byte.values())
    figures = {"gb_per_s": 2 * SIZE / nanoseconds, "cpu_ns_per_byte": total}
    figures["serial_share"] = 1 - sum(parallel) / total
    return figures | {f"io_thread_{index}_ns_per_byte": cpu for index, cpu in enumerate(parallel)}


def measure_stripes(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    """Its length is fixed, whatever `rounds` and `seconds` say."""

    def timed(transport: str, stripes: int) -> Figures:
        # In a new process, so that this one has no context when it forks.
        with ProcessPoolExecutor(1, FORK) as process:
            return process.submit(time_echoes, transport, stripes).result()

    def of_ideal(pair: tuple[Figures, Figures, float]) -> float:
        tcp, tls, aes = pair
        return tls["gb_per_s"] * (1 / tcp["gb_per_s"] + 1 / aes)

    # The rate between two cores drifts on a virtual machine, so only neighbouring runs are compared.
    pairs = [(timed("tcp", 0), timed("tls", 0), aes_256_gcm_rate()) for _ in range(PAIRS)]
    tcp, tls, aes = median = sorted(pairs, key=of_ideal)[PAIRS // 2]
    figures = {"tcp, basic": tcp, "tls, basic": tls}
    for transport in "tcp", "tls":
        for stripes in [1, 4] + [8] * (len(os.sched_getaffinity(0)) >= 16):
            figures[f"{transport}, {stripes} striped"] = timed(transport, stripes)
    figures["summary"] = {
        "aes_256_gcm_gb_per_s": aes,
        "tls_of_ideal": of_ideal(median),
        "tls_four_stripes_over_one": figures["tls, 4 striped"]["gb_per_s"]
        / figures["tls, 1 striped"]["gb_per_s"],
        "serial_share": max(row["serial_share"] for name, row in figures.items() if "striped" in name),
    }
    return figures


def print_stripes(link: str, figures: dict[str, Figures]) -> None:
    rows = dict(figures)
    summary = rows.pop("summary")
    print(f"\n{'Echo of 256 MiB':24}{'GB/s':>8}{'CPU ns/byte':>14}{'serial':>9}   ns/byte of each I/O thread")
    for name, row in rows.items():
        threads = " ".join(f"{cpu:.3f}" for key, cpu in row.items() if key.startswith("io_thread"))
        totals = f"{row['gb_per_s']:8.2f}{row['cpu_ns_per_byte']:14.3f}{row['serial_share']:9.1%}"
        print(f"{name:24}{totals}   {threads}")
    print(
        f"tls is {summary['tls_of_ideal']:.0%} of 1 / (1 / tcp + 1 / AES-256-GCM), where AES-256-GCM is "
        f"{summary['aes_256_gcm_gb_per_s']:.2f} GB/s on one core; the target is 85%\n"
        f"With stripes, up to {summary['serial_share']:.1%} of the CPU time is outside the I/O threads; "
        "the target is under 10%\n"
        f"Four TLS stripes are {summary['tls_four_stripes_over_one']:.2f} times one on "
        f"{len(os.sched_getaffinity(0))} cores; the target is 3 on 8 or more",
        flush=True,
    )


if __name__ == "__main__":
    print_stripes("tcp", measure_stripes("tcp", 1, 0))
