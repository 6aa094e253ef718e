"""Finds the members of an open group through a c10d store."""

from __future__ import annotations

import json
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from urllib.parse import urlparse

import torch.distributed as dist
from torch.distributed import FileStore, Store

from .. import InvalidArgument, PeerLost, _torch_compat
from . import _native
from ._rendezvous import FIXED_GROUP_KEY, store_key, without_prefixes
from ._secret import JobSecret, without_signature

_PROBE_SECONDS = 3.0


class Directory:
    """A list of signed URLs, which need be neither complete nor current: a living member tells of the others.

    It takes no lock, so a worker that dies while joining holds nobody up.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def refuse_if_fixed(self) -> None:
        """Raises if a fixed group is running on this store. Clears the key that a killed one has left."""
        url = self.store.get(FIXED_GROUP_KEY).decode() if self.store.check([FIXED_GROUP_KEY]) else ""
        if not url:
            return
        if _is_file_of_process_group(self.store) or _is_listening(url):
            # Programs written for PyTorch look for the first sentence.
            raise InvalidArgument(
                "RPC group mixes statically and dynamically initialized members which is not supported. "
                "A group with a world_size has met through this init_method, and has not shut down"
            )
        self.store.compare_set(FIXED_GROUP_KEY, url, "")

    def nonce(self) -> bytes:
        """The job's random nonce, which the first worker to ask chooses."""
        return self.store.compare_set(store_key("nonce"), "", secrets.token_hex(16))

    def enter(self, worker: _native.Worker, secret: JobSecret, timeout: float) -> None:
        """Of two workers that enter at once, the second finds the first in the list."""
        own, is_listening = secret.sign(worker.url()), cache(_is_listening)

        def trusted(entries: set[str]) -> set[str]:
            return {without_signature(entry) for entry in entries if secret.has_signed(entry)}

        def add_own(entries: set[str]) -> set[str]:
            # Where nothing listens, the entry is left over from another job.
            for url in set(map(without_signature, entries)) - trusted(entries | {own}):
                if is_listening(url):
                    raise secret.key.mismatch(f"the group's member at {url}")
            return entries | {own}

        earlier = self._update(add_own) - {own}
        try:
            worker.introduce(sorted(trusted(earlier)), timeout)
        except PeerLost as error:
            logging.getLogger("tensorway.rpc").warning(
                "no earlier worker of the group answers, so this one starts it anew: %s", error
            )
            # The fault may be this worker's own, so the list stays.
            return
        absent = earlier - {secret.sign(url) for _, _, url in worker.members()}
        if absent:
            self._update(lambda entries: entries - absent)

    def close(self) -> None:
        """Frees the port, unless something else uses it. Does not wait for a host that may be gone."""
        with suppress(AttributeError):
            del self.store

    def _update(self, change: Callable[[set[str]], set[str]]) -> set[str]:
        """Returns the list as it was."""
        key = store_key("members")
        seen = self.store.compare_set(key, "", "[]").decode()
        while True:
            entries = set(json.loads(seen))
            wanted = json.dumps(sorted(change(entries)))
            seen = self.store.compare_set(key, seen, wanted).decode()
            if seen == wanted:
                return entries


def _is_listening(url: str) -> bool:
    """Connects but sends nothing: a handshake with an unsigned address could be relayed to a member."""
    try:
        address = urlparse(url)
        socket.create_connection((address.hostname, address.port or 0), _PROBE_SECONDS).close()
    except (OSError, ValueError):
        return False
    return True


def _is_file_of_process_group(store: Store) -> bool:
    """Whether the default process group uses this file. If so, no earlier job has left keys in it."""
    if not dist.is_initialized():
        return False
    theirs = without_prefixes(_torch_compat.default_store())
    if not isinstance(store, FileStore) or not isinstance(theirs, FileStore):
        return False
    return bool(store.path == theirs.path)  # type: ignore[attr-defined]
