"""Times pipes and calls on GPU memory, each beside its peer, and says which targets they meet.

The two ends use the first two GPUs, or share the only one. Run it as: ./run exec python benchmarks/gpu.py
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.multiprocessing
from groups import NATIVE, STOCK, Figures, identity, module_of, size_text, time_step

SIZES = 4 << 10, 1 << 20, 16 << 20, 256 << 20
CALL_TARGETS = {4 << 10: 3.0, 256 << 20: 1.5}
PIPE_TARGET = 0.8


def verdict(ratio: float, target: float | None) -> str:
    return f"{ratio:7.2f}" + (
        "" if target is None else f"  {'meets' if ratio >= target else 'MISSES'} {target}"
    )


def echo_rates(*arguments: str) -> list[Figures]:
    command = ["tensorway", "bench", "--json", "--sizes", ",".join(map(str, SIZES)), *arguments]
    run = subprocess.run(command, stdout=subprocess.PIPE)
    if run.returncode != 0:
        sys.exit(f"{' '.join(command)} failed.")
    rows: list[Figures] = json.loads(run.stdout)
    return rows


def print_pipes(far: str) -> None:
    on_gpus = partial(echo_rates, "--device", f"cuda:0,{far}", "--channel")
    direct, staged, inner = on_gpus("cuda_ipc"), on_gpus("cuda_staged"), echo_rates()
    copy_limits = [row["copy_gb_per_s"] for row in direct]
    staged_limits = [min(a["pinned_gb_per_s"], b["gb_per_s"]) for a, b in zip(staged, inner, strict=True)]
    for title, rows, limits in (
        ("cuda_ipc, beside a copy within the first GPU", direct, copy_limits),
        ("cuda_staged, beside the slower of a pinned copy and the CPU channel", staged, staged_limits),
    ):
        print(f"\n{title}\n{'size':>8}{'echo us':>12}{'GB/s':>10}{'peer GB/s':>12}{'ratio':>7}")
        for size, row, limit in zip(SIZES, rows, limits, strict=True):
            ratio = verdict(row["gb_per_s"] / limit, PIPE_TARGET if size == SIZES[-1] else None)
            print(
                f"{size_text(size):>8}{row['rtt_us']:12.1f}{row['gb_per_s']:10.2f}{limit:12.2f}{ratio}",
                flush=True,
            )


def worker(rank: int, library: str, far: str, folder: str) -> None:
    os.environ.update(TENSORWAY_INTERFACE="lo", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", "You are using a Backend")
    rpc = module_of(library)
    options = (rpc.BackendOptions if library == NATIVE else rpc.TensorPipeRpcBackendOptions)(
        init_method=f"file://{folder}/store", device_maps={"1": {"cuda:0": far}} if rank == 0 else {}
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)

    def echo(tensor: torch.Tensor) -> object:
        returned = rpc.rpc_sync("1", identity, (tensor,))
        # A call may return with its copies merely enqueued.
        torch.cuda.current_stream().synchronize()
        return returned

    if rank == 0:
        tensors = (torch.randn(size // 4, device="cuda:0") for size in SIZES)
        times = [time_step(partial(echo, tensor), tensor, 1) for tensor in tensors]
        Path(folder, "times").write_text(json.dumps(times))
    rpc.shutdown()


def print_calls(far: str) -> None:
    times: dict[str, list[float]] = {}
    for library in NATIVE, STOCK:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(worker, (library, far, folder), 2)  # type: ignore[attr-defined, no-untyped-call]
            times[library] = json.loads(Path(folder, "times").read_text())
        # At once, in case the other library fails.
        print(f"{library}, us: {', '.join(f'{time:.1f}' for time in times[library])}", flush=True)
    print(f"\nrpc_sync echo, median us\n{'size':>8}{NATIVE:>12}{STOCK:>24}{'ratio':>7}")
    for size, ours, stock in zip(SIZES, times[NATIVE], times[STOCK], strict=True):
        print(f"{size_text(size):>8}{ours:12.1f}{stock:24.1f}{verdict(stock / ours, CALL_TARGETS.get(size))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["pipes", "calls"], help="default: both")
    args = parser.parse_args()
    far = "cuda:1" if torch.cuda.device_count() > 1 else "cuda:0"
    if args.only != "calls":
        print_pipes(far)
    if args.only != "pipes":
        if torch.cuda.device_count() == 0:
            sys.exit("torch sees no GPU.")
        print_calls(far)


if __name__ == "__main__":
    main()
