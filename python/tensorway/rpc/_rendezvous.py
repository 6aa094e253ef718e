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
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from typing import Generic, TypeVar
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist
from torch.distributed import PrefixStore, Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from .. import InvalidArgument, PeerLost, TimedOut
from . import _native
from ._devices import DeviceSettings
from ._secret import JobSecret, without_signature

T = TypeVar("T")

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


class _BlockingCall(threading.Thread, Generic[T]):
    """Runs one of torch's waits, which ignore Ctrl-C, so that the main thread can wait in `join` instead."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__(name="tensorway-rendezvous", daemon=True)
        self.outcome: Future[T] = Future()
        self._function = function
        self.start()

    def run(self) -> None:
        try:
            self.outcome.set_result(self._function())
        except Exception as error:
            self.outcome.set_exception(error)
        finally:
            # It refers to a store, whose port or file is freed only with the last reference.
            del self._function


def open_store(init_method: str, rank: int, size: int | None, timeout: float) -> Store:
    base, _, query = init_method.partition("?")
    fields = dict(parse_qsl(query)) | {"rank": rank, "world_size": -1 if size is None else size}
    url = f"{base}?" + "&".join(f"{key}={value}" for key, value in fields.items())
    opening = _BlockingCall(lambda: next(rendezvous(url, timeout=timedelta(seconds=timeout)))[0])
    try:
        opening.join()
        store: Store = opening.outcome.result()
        return store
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


# The steps of a round, last first, and what a step's key holds if the round has ended without it.
_STEPS = "members", "devices"
_REPLACED, _ABANDONED = b"replaced", b"abandoned"
# How long a thread that blocks on a key may take to notice that it has been set.
_WAKE_UP_SECONDS = 1.0
# Torch counts a wait's milliseconds in 32 bits.
_MAX_WAIT_SECONDS = 2e6


class RoundReplacedError(Exception):
    """A newcomer has begun another round, so the rendezvous starts over with `exchange_devices`."""


class Rendezvous:
    """One fixed group's `init_rpc`, on a store that may hold whatever earlier groups and killed jobs left.

    Workers meet in a round, which one key of the store names. A newcomer whose rank is already in that round
    cannot tell whether the holder lives, so it begins a new one, and those that are waiting follow. So the
    dead stay behind, and a rank that two living workers have shows up twice.

    In each step of a round every worker posts a record, and the last to do so publishes all under one key.
    The others block on that key, where the end of the round is published too. So a worker makes some twenty
    store operations, however large the group is and however long it waits.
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
            self._end_round(_ABANDONED)

    def exchange_devices(self, own: DeviceSettings) -> tuple[list[DeviceSettings], bytes]:
        """Returns every member's, and the job's nonce, to which each has added a random part."""
        self._enter_round()
        records = self._gather("devices", json.dumps([secrets.token_hex(16), asdict(own)]))
        nonce = hashlib.sha256("\n".join(records).encode()).digest()
        return [DeviceSettings(**json.loads(record)[1]) for record in records], nonce

    def exchange_members(self, own: Member, secret: JobSecret) -> list[Member]:
        """Returns every member, by rank. Afterwards no worker needs the store."""
        records = self._gather("members", secret.sign(json.dumps(asdict(own))))
        self._complete = True
        if self.store.add(self._key("readers"), 1) == self.size:
            self.store.set(self._key("readers/done"), "")
        if self.rank == 0:
            # It may be the store's host.
            self._wait_for("readers/done", "readers")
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

    def _end_round(self, why: bytes) -> None:
        """Wakes all who wait in this round. A step that has been published stays so."""
        for step in _STEPS:
            self.store.compare_set(self._key(f"{step}/all"), "", why)  # type: ignore[arg-type]

    def _enter_round(self) -> None:
        """Enters the store's current round, or for a worker whose round was replaced, the one after that."""
        newcomer = not self._round
        self._move_on()
        rank_is_free = self._claim_rank()
        if newcomer:
            if rank_is_free and not self.store.check([self._key("members/all")]) and self._claim_slot():
                return
            self._end_round(_REPLACED)
            self._move_on()
            self._claim_rank()
        if not self._claim_slot():
            raise InvalidArgument(
                f"some worker's rank is not unique: more than {self.size} workers have come with a "
                f"world_size of {self.size}"
            )

    def _move_on(self) -> None:
        """Begins a new round, unless another worker has already replaced the one that this worker knows."""
        self._round = self.store.compare_set(self._current, self._round, secrets.token_hex(8)).decode()

    def _claim_rank(self) -> bool:
        return self.store.add(self._key(f"rank/{self.rank}"), 1) == 1

    def _claim_slot(self) -> bool:
        self._slot = self.store.add(self._key("slots"), 1) - 1
        return self._slot < self.size

    def _gather(self, step: str, own: str) -> list[str]:
        """Returns every worker's record, each a line of text."""
        whole = f"{step}/all"
        self.store.set(self._key(f"{step}/{self._slot}"), own)
        if self.store.add(self._key(step), 1) == self.size:
            parts = self.store.multi_get([self._key(f"{step}/{slot}") for slot in range(self.size)])
            # A TCP store takes 8 MiB in a value, which the device maps of some hundred workers exceed.
            self.store.compare_set(self._key(whole), "", zlib.compress(b"\n".join(parts)))  # type: ignore[arg-type]
        self._wait_for(whole, step)
        published = self.store.get(self._key(whole))
        if published == _REPLACED:
            raise RoundReplacedError
        if published == _ABANDONED:
            raise PeerLost("another worker gave up on init_rpc; its own error says why")
        records = zlib.decompress(published).decode().split("\n")
        if len(records) != self.size or records[self._slot] != own:
            raise InvalidArgument("a stranger has changed the store: it lacks what this worker has put there")
        return records

    def _wait_for(self, name: str, counter: str) -> None:
        """Blocks until the round has that key. The key `counter` says how many workers have come."""
        key, left = self._key(name), min(max(self._deadline - time.monotonic(), 0), _MAX_WAIT_SECONDS)
        # A connection to a TCP store serves one thread at a time, and this one has to stay usable.
        store = self.store.clone() if isinstance(without_prefixes(self.store), TCPStore) else self.store  # type: ignore[attr-defined]
        waiting = _BlockingCall(partial(store.wait, [key], timedelta(seconds=left + _WAKE_UP_SECONDS)))
        del store
        try:
            waiting.join(left)
            if not waiting.outcome.done() and not self.store.check([key]):
                count = self.store.add(self._key(counter), 0)
                raise TimedOut(
                    f"only {count} of {self.size} workers joined within {self._timeout:g} s; "
                    "check that all are running, with the same init_method and world_size"
                )
        except BaseException:
            # Setting the key ends the thread, which would otherwise keep the store open.
            with suppress(RuntimeError):
                self.abandon()
                self.store.compare_set(key, "", _ABANDONED)  # type: ignore[arg-type]
                wait([waiting.outcome], _WAKE_UP_SECONDS)
            raise
        waiting.join()
        waiting.outcome.result()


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
