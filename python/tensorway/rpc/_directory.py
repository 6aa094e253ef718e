"""Finds the members of an open group through a c10d store."""

from __future__ import annotations

import logging
import secrets
import socket
from contextlib import suppress
from urllib.parse import urlparse

import torch.distributed as dist
from torch.distributed import FileStore, Store

from .. import InvalidArgument, PeerLost, _torch_compat
from . import _native
from ._rendezvous import FIXED_GROUP_KEY, store_key, without_prefixes
from ._secret import JobSecret, without_signature

_MEMBERS_KEY = store_key("member_urls")
_PROBE_SECONDS = 3.0


class Directory:
    """The signed URLs of an open group's members, oldest first, as the lines of one key.

    The list need be neither complete nor current: a newcomer needs only one living member, who tells it of
    the others. No lock is held between store operations, so a worker that dies there holds nobody up.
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
        """Joins the group and then lists this worker, in a number of store operations that does not grow."""
        own = secret.sign(worker.url()) + "\n"
        # Of workers that find no member, the one that lists itself first is the others' contact.
        seen = self.store.compare_set(_MEMBERS_KEY, "", own).decode()
        tried = {own}
        while seen != own:
            entries = seen.splitlines(keepends=True)
            if _introduce(worker, secret, [entry for entry in entries if entry not in tried], timeout):
                return self._add(own, seen, {secret.sign(url) + "\n" for _, _, url in worker.members()})
            tried.update(entries)
            # The fault may be this worker's own, so the others stay listed.
            wanted = seen + own
            if (seen := self.store.compare_set(_MEMBERS_KEY, seen, wanted).decode()) == wanted:
                return

    def _add(self, own: str, seen: str, members: set[str]) -> None:
        """Appends this worker. If nobody has changed the list since it was `seen`, also drops the absent."""
        kept = "".join(entry for entry in seen.splitlines(keepends=True) if entry in members and entry != own)
        if kept == seen or self.store.compare_set(_MEMBERS_KEY, seen, kept + own).decode() != kept + own:
            self.store.append(_MEMBERS_KEY, own)  # type: ignore[attr-defined]

    def close(self) -> None:
        """Frees the port, unless something else uses it. Does not wait for a host that may be gone."""
        with suppress(AttributeError):
            del self.store


def _introduce(worker: _native.Worker, secret: JobSecret, entries: list[str], timeout: float) -> bool:
    """Returns whether any of the listed workers has answered."""
    lines = [entry.rstrip("\n") for entry in entries]
    urls = [without_signature(line) for line in lines if secret.has_signed(line)]
    # Where nothing listens, an entry without this job's signature is left over from another job.
    for url in set(map(without_signature, lines)) - {worker.url(), *urls}:
        if _is_listening(url):
            raise secret.key.mismatch(f"the group's member at {url}")
    try:
        worker.introduce(urls, timeout)
    except PeerLost as error:
        logging.getLogger("tensorway.rpc").warning(
            "no earlier worker of the group answers, so this one starts it anew: %s", error
        )
        return False
    return bool(urls)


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
