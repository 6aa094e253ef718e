"""Remote calls and a weight sync, between two processes on this machine.

The client sends a model to the server, runs it there and checks the answer. The same calls then run on
torch.distributed.rpc, for comparison. In between, the client publishes new versions of the weights, and the
server subscribes to them. All traffic stays on loopback.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.rpc as stock_rpc
import torch.multiprocessing
from torch import nn

import tensorway
from tensorway import rpc, weights

WORKERS = ("client", "server")


@cache
def model() -> nn.Module:
    """This process's copy, which starts with random weights of its own."""
    layers = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)]
    return nn.Sequential(*layers).requires_grad_(False)


def load_weights(state: dict[str, torch.Tensor]) -> None:
    model().load_state_dict(state, assign=True)


def predict(batch: torch.Tensor) -> Any:
    return model()(batch)


def ping() -> None:
    pass


def median_seconds(step: Callable[[], object]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + 0.4
    while len(times) < 10 or time.perf_counter() < deadline:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def use_server(call: Callable[..., Any]) -> dict[str, float]:
    """`call` is the `rpc_sync` of either library."""
    for parameter in model().parameters():
        parameter.normal_(std=0.03)
    state, batch = model().state_dict(), torch.randn(1, 784)

    call("server", load_weights, args=(state,))
    torch.testing.assert_close(call("server", predict, args=(batch,)), predict(batch))

    mib = sum(tensor.nbytes for tensor in state.values()) / 2**20
    steps = {
        "empty call": lambda: call("server", ping),
        "torch.add": lambda: call("server", torch.add, args=(batch, 1)),
        f"send {mib:.1f} MiB of weights": lambda: call("server", load_weights, args=(state,)),
        "run the model": lambda: call("server", predict, args=(batch,)),
    }
    return {name: median_seconds(step) for name, step in steps.items()}


def subscribe(url: str) -> weights.Subscriber:
    # Without shared memory, so that the weights travel as they would to another host.
    return weights.Subscriber(url, model().state_dict(), transports=["tls"], channels=["basic"])


def sync_weights() -> None:
    """The calls only tell the server when to update. The weights go from publisher to subscriber."""
    state, batch = model().state_dict(), torch.randn(1, 784)
    print(f"\n{'Weight sync over TLS':26}{'sent':>12}{'trainer waits':>17}{'server waits':>17}")
    with weights.Publisher(state, transports=["tls"], channels=["basic"], interface="lo") as publisher:
        subscriber = rpc.remote("server", subscribe, args=(publisher.url,)).rpc_sync()
        for share in 1, 1, 0.02:
            for tensor in state.values():
                tensor += 0.01 * torch.randn_like(tensor) * (torch.rand_like(tensor) < share)
            before = subscriber.metrics()["bytes_received"]
            began = time.perf_counter()
            version = publisher.publish()
            published = time.perf_counter()
            subscriber.update(version)
            updated = time.perf_counter()
            mib = (subscriber.metrics()["bytes_received"] - before) / 2**20
            torch.testing.assert_close(rpc.rpc_sync("server", predict, args=(batch,)), predict(batch))
            print(
                f"{f'version {version}, {share:.0%} changed':26}{mib:8.1f} MiB"
                f"{(published - began) * 1e3:14.1f} ms{(updated - published) * 1e3:14.1f} ms"
            )
        subscriber.close()
    print("After each version, the server's answer matches the client's.")


def print_route(route: rpc.Route | None) -> None:
    assert route is not None
    used = [f"{name} ({sent / 2**20:.0f} MiB)" for name, sent in route.bytes_sent.items() if sent]
    print(f"Route: messages over {route.transport}, large tensors over {', '.join(used)}.")
    for name, reason in route.unusable.items():
        print(f"  {name} was passed over: {reason}")


def worker(rank: int, config_file: Path, folder: str) -> None:
    torch.set_num_threads(1)
    is_client = rank == 0

    options = rpc.BackendOptions(init_method=f"file://{folder}/ours", config_file=config_file)
    try:
        rpc.init_rpc(WORKERS[rank], rank=rank, world_size=2, rpc_backend_options=options)
    except tensorway.InvalidArgument as error:
        sys.exit(f"{WORKERS[rank]}: {error}")
    if is_client:
        print(f"Two workers are up, configured by {config_file}.")
        ours = use_server(rpc.rpc_sync)
        print("The server's answer with the client's weights matches the client's own.")
        print_route(rpc.get_route("server"))
        sync_weights()
    rpc.shutdown()

    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    # Torch's RPC warns about its own use of Gloo.
    warnings.filterwarnings("ignore", "You are using a Backend")
    stock: Any = stock_rpc
    options = stock.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/stock")
    stock.init_rpc(WORKERS[rank], rank=rank, world_size=2, rpc_backend_options=options)
    if is_client:
        theirs = use_server(stock.rpc_sync)
        print(f"\n{'Median round trip':26}{'tensorway':>12}{'torch.distributed.rpc':>24}{'speed-up':>10}")
        for name, seconds in ours.items():
            print(
                f"{name:26}{seconds * 1e6:9.0f} us{theirs[name] * 1e6:21.0f} us{theirs[name] / seconds:9.1f}x"
            )
    stock.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = os.environ.get("TENSORWAY_CONFIG") or Path(__file__).with_suffix(".toml")
    parser.add_argument("--config", type=Path, default=default, help="default: %(default)s")
    config_file = parser.parse_args().config
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(worker, (config_file, folder), nprocs=2)  # type: ignore[attr-defined, no-untyped-call]
        except torch.multiprocessing.ProcessExitedException as error:  # type: ignore[attr-defined]
            sys.exit(f"The demo failed: {error}")


if __name__ == "__main__":
    main()
