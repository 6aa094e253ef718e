"""Makes a worker and brings it into a group, for either front end."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlparse

import torch
from torch._C._distributed_c10d import Store

from .. import InvalidArgument, PeerLost
from .._settings import as_text
from . import _native, _session
from ._devices import Wishes
from ._directory import Directory
from ._options import MemberEvent, Options, WorkerInfo, check_name, check_options
from ._rendezvous import Meeting, Member, listen_url, shared_secret

NamesAndUrls = list[tuple[str, str]]


@dataclass(frozen=True)
class Plan:
    """The body of each `joining_` block starts the worker. If anything fails, the worker is stopped."""

    wishes: Wishes
    config: _native.Config
    options: Options

    @staticmethod
    def of(name: str, options: Options) -> Plan:
        """Checks all that needs no other worker."""
        check_name(name)
        check_options(options)
        wishes = Wishes.of(name, options.devices or [], options.device_maps or {})
        return Plan(wishes, _native.Config(options.config_file, as_text(options.settings)), options)

    @contextmanager
    def joining_fixed(self, meeting: Meeting) -> Iterator[tuple[_native.Worker, NamesAndUrls]]:
        wishes, worker = self.wishes, None
        try:
            try:
                has_own_secret = bool(self.config.secret)
                try:
                    devices, maps, problem = wishes.own_devices(meeting.share(wishes)), wishes.own_maps(), ""
                except InvalidArgument as error:
                    # The exchange raises it on every worker, since the mistake may well be another's.
                    devices, maps, problem = [], {}, str(error)
                worker = self._make_worker(meeting.store, devices, maps)
                own = Member(wishes.name, meeting.rank, worker.url(), has_own_secret, problem)
                members = meeting.exchange(own)
            except BaseException:
                meeting.abandon()
                raise
            finally:
                meeting.close()
            with _explaining_loopback(members):
                yield worker, [(member.name, member.url) for member in members]
                # Past this barrier every worker has let go of the store, so its port or file is free again.
                worker.sync(self.options.init_timeout)
        except BaseException:
            if worker is not None:
                _session.stop(worker)
            raise

    @contextmanager
    def joining_open(self, directory: Directory) -> Iterator[_native.Worker]:
        worker = None
        try:
            worker = self._make_worker(directory.store, self.wishes.own_devices([]), self.wishes.own_maps())
            yield worker
            directory.enter(worker, self.options.init_timeout)
        except BaseException:
            directory.close()
            if worker is not None:
                _session.stop(worker)
            raise

    @contextmanager
    def joining_at(self, url: str) -> Iterator[_native.Worker]:
        """The open group of whoever listens at `url`."""
        host = urlparse(url).hostname
        if host is None:
            raise InvalidArgument(f"init_method must be like worker+tcp://HOST:PORT: got worker+{url}")
        worker = self._make_worker(host, self.wishes.own_devices([]), self.wishes.own_maps())
        try:
            yield worker
            worker.introduce([url], self.options.init_timeout)
        except BaseException:
            _session.stop(worker)
            raise

    def _make_worker(
        self,
        meeting_place: Store | str,
        devices: list[torch.device],
        maps: dict[str, list[tuple[torch.device, torch.device]]],
    ) -> _native.Worker:
        config, options = self.config, self.options
        if isinstance(meeting_place, str):
            url = "" if config.interface else _native.url_towards(config, meeting_place)
        else:
            config.secret = config.secret or shared_secret(meeting_place)
            url = "" if config.interface else listen_url(meeting_place, config)
        threads, timeout = options.num_worker_threads, options.rpc_timeout
        worker = _native.Worker(self.wishes.name, config, url, threads, devices, maps, timeout)
        _session.running.add(worker)
        if options.on_member_change is not None:
            worker.on_member_change(partial(_report, options.on_member_change))
        return worker


@contextmanager
def _explaining_loopback(members: list[Member]) -> Iterator[None]:
    """Many hosts resolve their own name to loopback, and so publish an address that no other can use."""
    try:
        yield
    except PeerLost as error:
        hidden = [member.name for member in members if re.match(r"\w+://(127\.|\[::1])", member.url)]
        if len(hidden) in (0, len(members)):
            raise
        raise PeerLost(
            f'{error}. Worker "{hidden[0]}" listens only on loopback; if it runs on another host than some '
            "worker, set TENSORWAY_INTERFACE there"
        ) from None


def _report(
    callback: Callable[[MemberEvent], object],
    name: str,
    rank: int,
    change: Any,
    incarnation: int,
    epoch: int,
    reason: bytes,
) -> None:
    try:
        text = reason.decode(errors="backslashreplace")
        callback(MemberEvent(WorkerInfo(name, rank), change, incarnation, epoch, text))
    except BaseException:
        logging.getLogger("tensorway.rpc").exception("on_member_change failed")
