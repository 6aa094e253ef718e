"""Finds this worker's rank and meets the others through a c10d store."""

from __future__ import annotations

import json
import os
import secrets
import socket
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from .. import InvalidArgument, PeerLost, TimedOut
from . import _native
from ._devices import Wishes

# Open MPI comes before Slurm, whose variables describe the launcher when mpirun runs inside an allocation.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


@dataclass(frozen=True)
class Member:
    name: str
    rank: int
    url: str
    has_own_secret: bool
    # Why it cannot have the devices that the group names on it, if it cannot.
    problem: str


def _number(source: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InvalidArgument(f"{source} must be a whole number: got {text!r}") from None


def rank_and_size(init_method: str, rank: int | None, size: int | None) -> tuple[int, int | None]:
    """What the arguments leave open comes from the URL, the default process group or the launcher.

    As in PyTorch, a rank without a size asks for an open group, whatever the surroundings say.
    """
    sources = [(dict(parse_qsl(urlparse(init_method).query)), "rank", "world_size")]
    if rank is None:
        if dist.is_initialized():
            group = {"rank": str(dist.get_rank()), "size": str(dist.get_world_size())}
            sources.append((group, "rank", "size"))
        sources += [(dict(os.environ), *names) for names in LAUNCHERS]
    for values, rank_key, size_key in sources:
        if rank is None and values.get(rank_key):
            rank = _number(rank_key, values[rank_key])
        if size is None and values.get(size_key):
            size = _number(size_key, values[size_key])
    if rank is None:
        raise InvalidArgument(
            "this worker's rank is unknown: pass rank, start the workers with torchrun, srun or mpirun, or "
            "initialise the default process group first"
        )
    if size is None and not 0 <= rank < 2**32:
        raise InvalidArgument(f"rank must be from 0 to {2**32 - 1}: got {rank}")
    if size is not None and not 0 <= rank < size:
        raise InvalidArgument(f"rank must be from 0 to world_size - 1: got rank {rank} and world_size {size}")
    return rank, size


def open_store(init_method: str, rank: int, size: int | None, timeout: float) -> Store:
    """Torch waits for the other workers without a look at signals, so it does that on another thread."""
    base, _, query = init_method.partition("?")
    fields = dict(parse_qsl(query)) | {"rank": rank, "world_size": -1 if size is None else size}
    url = f"{base}?" + "&".join(f"{key}={value}" for key, value in fields.items())
    opened: Future[Store] = Future()

    def run() -> None:
        try:
            stores = rendezvous(url, timeout=timedelta(seconds=timeout))
            opened.set_result(next(stores)[0])
        except Exception as error:
            opened.set_exception(error)

    thread = threading.Thread(target=run, name="tensorway-rendezvous", daemon=True)
    thread.start()
    thread.join()
    try:
        return opened.result()
    except (dist.DistStoreError, dist.DistNetworkError) as error:
        if "timed out" not in str(error).lower():
            raise
        who = "this worker has not" if size is None else f"not all {size} workers"
        raise TimedOut(f"{who} reached {base} within {timeout:g} s: {error}") from None


def store_key(name: str) -> str:
    # torchrun keeps its store when it restarts the workers.
    return f"tensorway/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def refuse_if_fixed(store: Store) -> None:
    """For a worker that is about to join an open group."""
    if store.check([store_key("fixed")]):
        # Programs written for PyTorch look for the first sentence.
        raise InvalidArgument(
            "RPC group mixes statically and dynamically initialized members which is not supported. "
            "A group with a world_size has met through this init_method, and has not shut down"
        )


def unmark_fixed(store: Store) -> None:
    with suppress(RuntimeError):
        store.delete_key(store_key("fixed"))


def shared_secret(store: Store) -> str:
    """The first worker's proposal."""
    return store.compare_set(store_key("secret"), "", secrets.token_hex(32)).decode()


def listen_url(store: Store, config: _native.Config) -> str:
    """On the interface that reaches the store's host, or that has this host's name."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return _native.url_towards(config, store.host)
    try:
        return _native.url_towards(config, socket.gethostname())
    except InvalidArgument:
        return _native.url_towards(config, "127.0.0.1")


class Meeting:
    """One fixed group's `init_rpc` on a store, which other groups may be using too."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._complete = False

        # Counting arrivals in the store tells the rounds apart, whatever each process has been through.
        while True:
            turn, self._seat = divmod(store.add(store_key(f"{size}/arrivals"), 1) - 1, size)
            self._prefix = store_key(f"{size}/{turn}")
            if not self._abandoned():
                break

    def _abandoned(self) -> bool:
        return self.store.check([f"{self._prefix}/abandoned"])

    def abandon(self) -> None:
        """Ends this round for everyone, so that all can meet in the next if they try again."""
        # Then the others will find whatever this one has found.
        if self._complete:
            return
        # The store's host may be the very worker that is gone.
        with suppress(RuntimeError):
            self.store.set(f"{self._prefix}/abandoned", "")

    def share(self, own: Wishes) -> list[Wishes]:
        """Returns every member's."""
        self.store.set(f"{self._prefix}/wishes/{self._seat}", json.dumps(asdict(own)))
        return [Wishes(**json.loads(self.store.get(key))) for key in self._wait_for("wishes")]

    def exchange(self, own: Member) -> list[Member]:
        """Returns every member, by rank. Afterwards no worker needs the store."""
        self.store.set(f"{self._prefix}/member/{self._seat}", json.dumps(asdict(own)))
        members = [Member(**json.loads(self.store.get(key))) for key in self._wait_for("member")]
        if self.rank == 0:
            # So that it can turn away a worker that takes the group for an open one.
            self.store.set(store_key("fixed"), own.url)
        self.store.add(f"{self._prefix}/read/{self._seat}", 1)
        self._complete = True
        if self.rank == 0:
            # It may be the store's host.
            self._wait_for("read")
        _check(members)
        return sorted(members, key=lambda member: member.rank)

    def close(self) -> None:
        """Frees the port or removes the file, unless something else uses it."""
        del self.store

    def _wait_for(self, topic: str) -> list[str]:
        keys = [f"{self._prefix}/{topic}/{seat}" for seat in range(self.size)]
        # The store's own wait ignores Ctrl-C.
        pause = 0.001
        while not self.store.check(keys):
            if time.monotonic() > self._deadline:
                came = sum(self.store.check([key]) for key in keys)
                raise TimedOut(
                    f"only {came} of {self.size} workers joined within {self._timeout:g} s; check that all "
                    "are running, with the same init_method and world_size"
                )
            if self._abandoned() and not self.store.check(keys):
                raise PeerLost("another worker gave up on init_rpc; its own error says why")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        return keys


def _check(members: list[Member]) -> None:
    for field in "name", "rank":
        value, count = Counter(getattr(member, field) for member in members).most_common(1)[0]
        if count > 1:
            raise InvalidArgument(f"the worker {field} {value!r} is not unique: {count} workers have it")
    for member in members:
        if member.problem:
            raise InvalidArgument(member.problem)
    without = [member.name for member in members if not member.has_own_secret]
    if 0 < len(without) < len(members):
        raise InvalidArgument(f"set TENSORWAY_SECRET on every worker or none: {', '.join(without)} had none")
