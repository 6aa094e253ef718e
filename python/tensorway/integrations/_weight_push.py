"""A trainer that tells chosen workers to take each version of `tensorway.weights`, and hears when they have.

Each worker has a pipe to the trainer, and first sends its number. The trainer answers every new pipe, and
each push, with an `Announcement`. The worker replies to each with the text of its error, or with nothing.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._context import Context
from .._errors import Closed, Error, InvalidArgument, RemoteError
from .._pipes import Pipe
from ..weights import Publisher


class Announcement(NamedTuple):
    """A version to take, or 0 if there is none yet. `layouts` has each tensor's shape, type and device."""

    url: str
    version: int
    layouts: dict[str, list[Any]]


_NOTHING = Announcement("", 0, {})


@dataclass
class _Worker:
    pipe: Pipe
    unanswered: int = 0

    def announce(self, announcement: Announcement) -> None:
        # If this fails, so does the wait for the reply.
        self.pipe.send(json.dumps(announcement).encode())
        self.unanswered += 1


class Pusher:
    """The trainer's end. `_lock` guards it, since a thread of its own accepts the workers."""

    def __init__(self, timeout: float, config: dict[str, Any]) -> None:
        self._timeout, self._config = timeout, config
        self._context = Context(**config)
        self._listener = self._context.listen()
        self.url = self._listener.url
        self._lock = threading.Lock()
        self._workers: dict[int, _Worker] = {}
        self._tensors: dict[str, Any] = {}
        self._publisher: Publisher | None = None
        self._latest = _NOTHING
        # Whom `_latest` is for. None stands for all, including those that connect later.
        self._recipients: Collection[int] | None = None

    def start_accepting(self) -> None:
        threading.Thread(target=self._accept, name="tensorway-weight-push", daemon=True).start()

    def _accept(self) -> None:
        with suppress(Closed):
            while True:
                pipe = self._listener.accept().wait()
                # A worker that has died by now is for its collector to report.
                with suppress(Error):
                    number = int(pipe.receive(timeout=self._timeout).metadata)
                    with self._lock:
                        worker = self._workers[number] = _Worker(pipe)
                        wanted = self._recipients is None or number in self._recipients
                        worker.announce(self._latest if wanted else _NOTHING)

    def _publish(self, tensors: Mapping[str, Any]) -> Announcement:
        layouts = {
            name: [list(tensor.shape), str(tensor.dtype), str(tensor.device)]
            for name, tensor in tensors.items()
        }
        version = self._latest.version + 1
        self._tensors.clear()
        self._tensors.update(tensors)
        if self._publisher is not None:
            # It refuses other names, types or ties than its first, as when a push has part of a model.
            with suppress(InvalidArgument):
                return Announcement(self._publisher.url, self._publisher.publish(version), layouts)
        replaced, self._publisher = self._publisher, Publisher(self._tensors, **self._config)
        if replaced is not None:
            replaced.close()
        return Announcement(self._publisher.url, self._publisher.publish(version), layouts)

    def _collect_replies(self) -> dict[int, Error]:
        """Waits until each worker has answered or failed, and returns the failures."""
        failures: dict[int, Error] = {}
        for number, worker in self._workers.items():
            while worker.unanswered:
                try:
                    reply = bytes(worker.pipe.receive(timeout=self._timeout).arrays.data)
                except Error as error:
                    failures[number] = error
                    break
                worker.unanswered -= 1
                if reply:
                    failures[number] = RemoteError(reply.decode())
        return failures

    def push(self, tensors: Mapping[str, Any], numbers: Collection[int] | None, wait: bool) -> None:
        """To the workers with these numbers, or to all. One that fails does not keep it from the others."""
        with self._lock:
            if unknown := sorted(set(numbers or ()) - self._workers.keys()):
                raise InvalidArgument(f"there is no worker {unknown[0]}, only {sorted(self._workers)}")
            # A subscriber takes the newest version, so none may still be fetching one that is meant for it.
            failures = self._collect_replies()
            self._latest, self._recipients = self._publish(tensors), numbers
            for number in self._workers if numbers is None else numbers:
                self._workers[number].announce(self._latest)
            if wait:
                failures |= self._collect_replies()
        for number, error in sorted(failures.items()):
            if numbers is None or number in numbers or isinstance(error, RemoteError):
                raise type(error)(f"worker {number} has not taken the weights: {error}") from error

    def close(self) -> None:
        self._context.close()
        if self._publisher is not None:
            self._publisher.close()


class PushReceiver:
    """A worker's end. One thread at a time may serve it, and any may close it."""

    def __init__(self, url: str, number: int, config: dict[str, Any]) -> None:
        self._context = Context(**config)
        self._pipe = self._context.connect(url)
        self._pipe.send(metadata=str(number).encode())

    def serve_one(
        self, take: Callable[[Announcement], None], timeout: float | None = None
    ) -> Exception | None:
        """Waits for an announcement and passes it to `take`. Reports what that raises, and returns it too."""
        announcement = Announcement(*json.loads(bytes(self._pipe.receive(timeout=timeout).arrays.data)))
        try:
            if announcement.version:
                take(announcement)
        except Exception as error:
            self._pipe.send(f"{type(error).__name__}: {error}".encode(errors="replace"))
            return error
        self._pipe.send(b"")
        return None

    def close(self) -> None:
        self._context.close()
