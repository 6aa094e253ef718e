"""Finds the members of an open group through a c10d store."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import suppress

from torch._C._distributed_c10d import FileStore, Store

from .. import PeerLost
from . import _native
from ._rendezvous import refuse_if_fixed, store_key


class Directory:
    """A list of URLs, which need be neither complete nor current: one living member tells of the others.

    It takes no lock, so a worker that dies while joining holds nobody up.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def enter(self, worker: _native.Worker, timeout: float) -> None:
        """Of two workers that enter at once, the second finds the first in the list."""
        # Only a file is sure to have lost the mark of a fixed group that has shut down.
        if isinstance(self.store, FileStore):
            refuse_if_fixed(self.store)
        earlier = self._update(lambda urls: urls | {worker.url()}) - {worker.url()}
        if self.store.check([store_key("fixed")]):
            earlier.add(self.store.get(store_key("fixed")).decode())
        try:
            worker.introduce(sorted(earlier), timeout)
        except PeerLost as error:
            logging.getLogger("tensorway.rpc").warning(
                "no earlier worker of the group answers, so this one starts it anew: %s", error
            )
            # The fault may be this worker's own, so the list stays.
            return
        absent = earlier - {url for _, _, url in worker.members()}
        if absent:
            self._update(lambda urls: urls - absent)

    def close(self) -> None:
        """Frees the port, unless something else uses it. Does not wait for a host that may be gone."""
        with suppress(AttributeError):
            del self.store

    def _update(self, change: Callable[[set[str]], set[str]]) -> set[str]:
        """Returns the list as it was."""
        key = store_key("members")
        seen = self.store.compare_set(key, "", "[]").decode()
        while True:
            urls = set(json.loads(seen))
            wanted = json.dumps(sorted(change(urls)))
            seen = self.store.compare_set(key, seen, wanted).decode()
            if seen == wanted:
                return urls
