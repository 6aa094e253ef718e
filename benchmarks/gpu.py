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
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing
from groups import NATIVE, STOCK, Figures, identity, module_of, size_text, time_step

import tensorway

SMALL, LARGE = 4 << 10, 256 << 20
SIZES = SMALL, 1 << 20, 16 << 20, LARGE
MANY = 1000
KERNEL_MS = 0.1, 1, 10, 100
# A slot is a quarter of the outbox.
OUTBOXES = "16MiB", "32MiB", "128MiB"
SECONDS_PER_FIGURE = 0.5

# By size, on the worker that answers.
_exposed: dict[int, torch.Tensor] = {}


def verdict(ratio: float, target: float | None) -> str:
    return f"{ratio:7.2f}" + (
        "" if target is None else f"  {'meets' if ratio >= target else 'MISSES'} {target}"
    )


def run_kernel(milliseconds: float) -> None:
    """On a clock of about 2 GHz."""
    torch.cuda._sleep(int(milliseconds * 2e6))  # type: ignore[no-untyped-call]


def keep_busy(device: str) -> Callable[[], None]:
    """Runs kernels of 1 ms on a stream of their own, until the result is called."""
    done = threading.Event()

    def work() -> None:
        torch.cuda.set_device(device)
        with torch.Stream(torch.device(device)) as stream:
            while not done.is_set():
                run_kernel(1)
                stream.synchronize()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()

    def stop() -> None:
        done.set()
        thread.join()

    return stop


def echo_rates(*arguments: str, **settings: str) -> list[Figures]:
    command = ["tensorway", "bench", "--json", "--sizes", ",".join(map(str, SIZES)), *arguments]
    variables = {f"TENSORWAY_{key.upper()}": value for key, value in settings.items()}
    run = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | variables)
    if run.returncode != 0:
        sys.exit(f"{' '.join(command)} failed.")
    rows: list[Figures] = json.loads(run.stdout)
    return rows


def print_rates(title: str, rows: list[Figures], limits: list[float], target: float | None) -> None:
    print(f"\n{title}\n{'size':>8}{'echo us':>12}{'GB/s':>10}{'peer GB/s':>12}{'ratio':>7}")
    for size, row, limit in zip(SIZES, rows, limits, strict=True):
        ratio = verdict(row["gb_per_s"] / limit, target if size == LARGE else None)
        print(
            f"{size_text(size):>8}{row['rtt_us']:12.1f}{row['gb_per_s']:10.2f}{limit:12.2f}{ratio}",
            flush=True,
        )


def print_ipc(title: str, far: str, target: float | None, *arguments: str, **settings: str) -> None:
    rows = echo_rates("--device", f"cuda:0,{far}", "--channel", "cuda_ipc", *arguments, **settings)
    limits = [row["copy_gb_per_s"] for row in rows]
    print_rates(f"cuda_ipc, {title}, beside a copy within the first GPU", rows, limits, target)


def print_pipes(far: str, busy: bool) -> None:
    stop = keep_busy(far) if busy else None
    print_ipc("exposed memory", far, None if busy else 0.8, "--expose")
    print_ipc("the outbox", far, None if busy else 0.4)
    staged, inner = echo_rates("--device", f"cuda:0,{far}", "--channel", "cuda_staged"), echo_rates()
    limits = [min(a["pinned_gb_per_s"], b["gb_per_s"]) for a, b in zip(staged, inner, strict=True)]
    title = "cuda_staged, beside the slower of a pinned copy and the CPU channel"
    print_rates(title, staged, limits, None if busy else 0.8)
    if stop:
        stop()


def print_outboxes(far: str, busy: bool) -> None:
    stop = keep_busy(far) if busy else None
    for size in OUTBOXES:
        print_ipc(f"an outbox of {size}", far, None, cuda_ipc_outbox=size)
    if stop:
        stop()


def sample(size: int, device: str) -> torch.Tensor:
    """The same on both workers."""
    return torch.arange(size // 4, dtype=torch.int32).to(device)


def exposed_twin(tensor: torch.Tensor) -> object:
    return tensorway.rpc.borrowed(_exposed[tensor.nbytes])


def time_calls(rpc: Any, library: str) -> Figures:
    def timed(step: Callable[[], object]) -> float:
        def whole() -> None:
            step()
            # A call may return with its copies merely enqueued.
            torch.cuda.synchronize()

        return time_step(whole, None, SECONDS_PER_FIGURE)

    def echo(function: Callable[..., object], value: torch.Tensor | list[torch.Tensor]) -> float:
        step = partial(rpc.rpc_sync, "1", function, (value,))
        for sent, returned in zip(
            *([each] if isinstance(each, torch.Tensor) else each for each in (value, step())), strict=True
        ):
            if not torch.equal(sent.cpu(), returned.cpu()):
                raise AssertionError("an echo differs from what was sent")
        return timed(step)

    times = {size_text(size): echo(identity, sample(size, "cuda:0")) for size in SIZES}
    times["many"] = echo(identity, [sample(SMALL, "cuda:0") for _ in range(MANY)])
    small = sample(SMALL, "cuda:0")

    def echo_behind(milliseconds: float) -> None:
        run_kernel(milliseconds)
        rpc.rpc_sync("1", identity, (small,))

    for length in KERNEL_MS:
        together, alone = timed(partial(echo_behind, length)), timed(partial(run_kernel, length))
        times[f"after {length} ms"] = together - alone - times[size_text(SMALL)]
    if library == NATIVE:
        large = sample(LARGE, "cuda:0")
        with tensorway.Context() as context, context.expose(large):
            times["exposed"] = echo(exposed_twin, large)
    return times


def worker(rank: int, library: str, far: str, busy: bool, folder: str) -> None:
    os.environ.update(TENSORWAY_INTERFACE="lo", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", "You are using a Backend")
    rpc = module_of(library)
    options = (rpc.BackendOptions if library == NATIVE else rpc.TensorPipeRpcBackendOptions)(
        init_method=f"file://{folder}/store", device_maps={"1": {"cuda:0": far}} if rank == 0 else {}
    )
    with ExitStack() as stack:
        if rank == 1 and library == NATIVE:
            _exposed[LARGE] = sample(LARGE, far)
            stack.enter_context(stack.enter_context(tensorway.Context()).expose(_exposed[LARGE]))
        if rank == 1 and busy:
            stack.callback(keep_busy(far))
        rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
        if rank == 0:
            Path(folder, "times").write_text(json.dumps(time_calls(rpc, library)))
        rpc.shutdown()


def print_calls(far: str, busy: bool, with_stock: bool) -> None:
    times: dict[str, Figures] = {}
    for library in [NATIVE, STOCK] if with_stock else [NATIVE]:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(worker, (library, far, busy, folder), 2)  # type: ignore[attr-defined, no-untyped-call]
            times[library] = json.loads(Path(folder, "times").read_text())
        # At once, in case the other library fails.
        print(
            f"{library}, us: { {name: round(time, 1) for name, time in times[library].items()} }", flush=True
        )
    if with_stock:
        print_comparison(times[NATIVE], times[STOCK], busy)


def print_comparison(ours: Figures, stock: Figures, busy: bool) -> None:
    small, large = size_text(SMALL), size_text(LARGE)
    rows = [(name, name, name, {small: 3.0, large: 1.0}.get(name)) for name in map(size_text, SIZES)]
    rows += [(f"{large}, exposed", "exposed", large, 1.5), (f"{MANY} x {small}", "many", "many", 5.0)]
    print(f"\nrpc_sync echo, median us\n{'':>20}{NATIVE:>12}{STOCK:>24}{'ratio':>7}")
    for title, own, other, target in rows:
        ratio = verdict(stock[other] / ours[own], None if busy else target)
        print(f"{title:>20}{ours[own]:12.1f}{stock[other]:24.1f}{ratio}")
    print("\nHow much longer an echo takes from the end of a kernel than on an idle stream, us")
    for name in (f"after {length} ms" for length in KERNEL_MS):
        print(f"{name:>20}{ours[name]:12.1f}{stock[name]:24.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["pipes", "calls", "outboxes"], help="default: pipes and calls")
    parser.add_argument(
        "--busy",
        action="store_true",
        help="run kernels on the far GPU: in the callee, or beside a pipe's ends",
    )
    parser.add_argument("--without-stock", action="store_true", help="time only tensorway's calls")
    args = parser.parse_args()
    far = "cuda:1" if torch.cuda.device_count() > 1 else "cuda:0"
    if torch.cuda.device_count() == 0 and (args.busy or args.only in (None, "calls")):
        sys.exit("torch sees no GPU.")
    if args.only in (None, "pipes"):
        print_pipes(far, args.busy)
    if args.only == "outboxes":
        print_outboxes(far, args.busy)
    if args.only in (None, "calls"):
        print_calls(far, args.busy, not args.without_stock)


if __name__ == "__main__":
    main()
