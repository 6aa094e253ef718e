"""The trainer's end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import Closed, InvalidArgument
from . import _native
from ._binding import Model
from ._endpoint import Endpoint, checked_integer


class Publisher(Endpoint[_native.Publisher]):
    """Offers versions of a model's weights to subscribers. Every rank of the trainer makes one, in any order.

    Args:
        tensors: Maps names to the arrays, `DTensor`s or `Shard`s that this rank holds, as a state dict does.
            Or a `torch.nn.Module`, whose state dict is then taken anew for each version.
        url: Where rank 0 listens, such as "tcp://trainer0:29700". Pass the same one on all ranks. On rank 0,
            port 0 or None picks a free port.
        rank: This process's rank in the trainer.
        world_size: The number of ranks in the trainer.
        **config: Any configuration key, such as `secret`.

    Attributes:
        url (str): What subscribers and other ranks connect to, with the real port.
    """

    def __init__(
        self,
        tensors: Mapping[str, Any] | Model,
        url: str | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        **config: Any,
    ) -> None:
        rank, world_size = (
            checked_integer("rank", rank, 0, 32),
            checked_integer("world_size", world_size, 1, 32),
        )
        super().__init__(
            tensors,
            False,
            config,
            lambda context, sources: _native.Publisher(context, sources, url or "", rank, world_size),
        )
        self.url = self._native.url()
        self._has_other_ranks = world_size > 1
        # Why the last `publish` failed, if other ranks may have counted that version.
        self._failure: str | None = None

    def publish(self, version: int | None = None) -> int:
        """Copies this rank's tensors as a new version, and returns the version's number.

        It returns as soon as training may write the tensors again, and waits for no subscriber and no other
        rank. Subscribers see the version once all ranks have published it.

        Args:
            version: A number above the last one, and the same on all ranks. By default it counts from 1.
                A rank of several must pass it after a call that has raised.
        """
        if version is not None:
            version = checked_integer("version", version, 1, 63)
        elif self._failure is not None:
            # Whether this repeats that step or follows it, a wrong guess would mix steps in every version.
            raise InvalidArgument(
                "pass the version: this rank's count may differ from the others', since its last publish "
                f"failed with {self._failure}"
            )
        try:
            self._current_binding().follow_current_streams()
            published = self._native.publish(version)
        except BaseException as error:
            if self._has_other_ranks and not isinstance(error, Closed):
                self._failure = f"{type(error).__name__}: {error}"
            raise
        self._failure = None
        return published

    def close(self) -> None:
        """Lets the connected subscribers fetch the last version, and then frees its memory and connections.

        It stops waiting for them after `peer_timeout_s` without progress. Later calls raise `Closed`.
        """
        super().close()
