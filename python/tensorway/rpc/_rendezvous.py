"""Finds this worker's rank and meets the others through a c10d store."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import socket
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from .. import InvalidArgument, PeerLost, TimedOut
from . import _native
from ._devices import DeviceSettings
from ._secret import JobSecret, without_signature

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
    """Fills in what is not given from the URL, the default process group or the launcher's variables.

    As in PyTorch, a rank without a size asks for an open group, whatever the environment says.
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
    """Opens it on another thread, because torch ignores Ctrl-C while it waits for the other workers."""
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
    return f"tensorway/{name}"


# Holds the URL of a running fixed group's rank 0, so that a worker that omits the world size is rejected.
FIXED_GROUP_KEY = store_key("fixed")


def clear_fixed_group_key(store: Store) -> None:
    with suppress(RuntimeError):
        store.set(FIXED_GROUP_KEY, "")


def without_prefixes(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def listen_url(store: Store, config: _native.Config) -> str:
    """A URL on the interface that reaches the store's host, or else on that with this host's name."""
    store = without_prefixes(store)
    if isinstance(store, TCPStore):
        return _native.url_towards(config, store.host)
    try:
        return _native.url_towards(config, socket.gethostname())
    except InvalidArgument:
        return _native.url_towards(config, "127.0.0.1")


class RoundReplacedError(Exception):
    """A newcomer has begun another round, so the rendezvous starts over with `exchange_devices`."""


class Rendezvous:
    """One fixed group's `init_rpc`, on a store that may hold whatever earlier groups and killed jobs left.

    Workers meet in a round, which one key of the store names. A newcomer whose rank is already in that round
    cannot tell whether the holder lives, so it begins a new one, and those that are waiting follow. So the
    dead stay behind, and a rank that two living workers have shows up twice.

    In each step of a round every worker posts a record, and the last to do so publishes all under one key.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.store, self.rank, self.size = store, rank, size
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._current = store_key(f"{size}/round")
        self._round = ""
        self._slot = 0
        self._complete = False

    def abandon(self) -> None:
        """Ends this round for everyone, so that all can meet in the next if they try again."""
        # Then the others will find whatever this one has found.
        if self._complete:
            return
        # The store's host may be the very worker that is gone.
        with suppress(RuntimeError):
            self.store.set(self._key("abandoned"), "")

    def exchange_devices(self, own: DeviceSettings) -> tuple[list[DeviceSettings], bytes]:
        """Returns every member's, and the job's nonce, to which each has added a random part."""
        self._enter_round()
        records = self._gather("devices", json.dumps([secrets.token_hex(16), asdict(own)]))
        nonce = hashlib.sha256("\n".join(records).encode()).digest()
        return [DeviceSettings(**json.loads(record)[1]) for record in records], nonce

    def exchange_members(self, own: Member, secret: JobSecret) -> list[Member]:
        """Returns every member, by rank. Afterwards no worker needs the store."""
        records = self._gather("members", secret.sign(json.dumps(asdict(own))))
        self.store.add(self._key("readers"), 1)
        self._complete = True
        if self.rank == 0:
            # It may be the store's host.
            self._wait_until(lambda: self._count("readers") >= self.size, "readers")
        members = [Member(**json.loads(without_signature(record))) for record in records]
        _check_members(members)
        for member, record in zip(members, records, strict=True):
            if not secret.has_signed(record):
                raise secret.key.mismatch(f'worker "{member.name}"')
        if self.rank == 0:
            self.store.set(FIXED_GROUP_KEY, own.url)
        return sorted(members, key=lambda member: member.rank)

    def close(self) -> None:
        """Frees the port or removes the file, unless something else uses it."""
        del self.store

    def _key(self, name: str) -> str:
        return store_key(f"{self.size}/{self._round}/{name}")

    def _count(self, name: str) -> int:
        # Adding 0 would make a file store grow with every look.
        return int(self.store.get(self._key(name)))

    def _abandoned(self) -> bool:
        return self.store.check([self._key("abandoned")])

    def _enter_round(self) -> None:
        newcomer, fresh = not self._round, secrets.token_hex(8)
        self._round = self.store.compare_set(self._current, "", fresh).decode()
        rank_is_free = self._claim_rank()
        if newcomer:
            if rank_is_free and not self._abandoned() and self._claim_slot():
                return
            self._round = self.store.compare_set(self._current, self._round, fresh).decode()
            self._claim_rank()
        if not self._claim_slot():
            raise InvalidArgument(
                f"some worker's rank is not unique: more than {self.size} workers have come with a "
                f"world_size of {self.size}"
            )

    def _claim_rank(self) -> bool:
        return self.store.add(self._key(f"rank/{self.rank}"), 1) == 1

    def _claim_slot(self) -> bool:
        self._slot = self.store.add(self._key("slots"), 1) - 1
        return self._slot < self.size

    def _gather(self, step: str, own: str) -> list[str]:
        """Returns every worker's record, each a line of text."""
        whole = self._key(f"{step}/all")
        self.store.set(self._key(f"{step}/{self._slot}"), own)
        if self.store.add(self._key(step), 1) == self.size:
            parts = self.store.multi_get([self._key(f"{step}/{slot}") for slot in range(self.size)])
            # A TCP store takes 8 MiB in a value, which the device maps of some hundred workers exceed.
            self.store.set(whole, zlib.compress(b"\n".join(parts)))  # type: ignore[arg-type]

        def published() -> bool:
            # In this order, since a worker that has read it may at once give up or begin the next round.
            replaced, abandoned = self.store.get(self._current).decode() != self._round, self._abandoned()
            if self.store.check([whole]):
                return True
            if replaced:
                raise RoundReplacedError
            if abandoned:
                raise PeerLost("another worker gave up on init_rpc; its own error says why")
            return False

        self._wait_until(published, step)
        records = zlib.decompress(self.store.get(whole)).decode().split("\n")
        if len(records) != self.size or records[self._slot] != own:
            raise InvalidArgument("a stranger has changed the store: it lacks what this worker has put there")
        return records

    def _wait_until(self, condition: Callable[[], bool], counter: str) -> None:
        # The store's own wait ignores Ctrl-C.
        pause = 0.001
        while not condition():
            if time.monotonic() > self._deadline:
                raise TimedOut(
                    f"only {self._count(counter)} of {self.size} workers joined within {self._timeout:g} s; "
                    "check that all are running, with the same init_method and world_size"
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.05)


def _check_members(members: list[Member]) -> None:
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
