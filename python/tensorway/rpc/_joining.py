"""Makes a worker and brings it into a group, for either front end."""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlparse

import torch
from torch.distributed import Store

from .. import InvalidArgument, PeerLost
from .._settings import as_text
from . import _native, _session
from ._devices import DeviceSettings
from ._directory import Directory
from ._options import MemberEvent, Options, WorkerInfo, check_name, check_options
from ._rendezvous import Member, Rendezvous, RoundReplacedError, listen_url
from ._secret import JobSecret, Key

NamesAndUrls = list[tuple[str, str]]


@dataclass(frozen=True)
class WorkerSetup:
    """A worker's checked options, and the three ways in which it joins a group.

    Each `joining_` method yields a new worker, which the `with` block must start. On any error it is stopped.
    """

    device_settings: DeviceSettings
    config: _native.Config
    options: Options
    key: Key

    @staticmethod
    def of(name: str, options: Options) -> WorkerSetup:
        """Checks all that needs no other worker."""
        check_name(name)
        check_options(options)
        device_settings = DeviceSettings.of(name, options.devices or [], options.device_maps or {})
        config = _native.Config(options.config_file, as_text(options.settings))
        return WorkerSetup(device_settings, config, options, Key.of(config))

    @contextmanager
    def joining_fixed(self, rendezvous: Rendezvous) -> Iterator[tuple[_native.Worker, NamesAndUrls]]:
        try:
            worker, members = self._exchange_addresses(rendezvous)
        except BaseException:
            rendezvous.abandon()
            raise
        finally:
            rendezvous.close()
        try:
            with _explaining_unsigned(self.key), _explaining_loopback(members):
                yield worker, [(member.name, member.url) for member in members]
                # Past this barrier every worker has let go of the store, so its port or file is free again.
                worker.sync(self.options.init_timeout)
        except BaseException:
            _session.stop(worker)
            raise

    def _exchange_addresses(self, rendezvous: Rendezvous) -> tuple[_native.Worker, list[Member]]:
        settings = self.device_settings
        while True:
            with suppress(RoundReplacedError):
                group, nonce = rendezvous.exchange_devices(settings)
                try:
                    devices, maps, problem = settings.own_devices(group), settings.own_maps(), ""
                except InvalidArgument as error:
                    # Published, so that every worker raises it: the mistake may be in another's device map.
                    devices, maps, problem = [], {}, str(error)
                secret = JobSecret(self.key, nonce)
                worker = self._make_worker(rendezvous.store, secret.text, devices, maps)
                try:
                    own = Member(settings.name, rendezvous.rank, worker.url(), not self.key.file, problem)
                    return worker, rendezvous.exchange_members(own, secret)
                except BaseException:
                    _session.stop(worker)
                    raise

    @contextmanager
    def joining_open(self, directory: Directory) -> Iterator[_native.Worker]:
        worker = None
        try:
            directory.refuse_if_fixed()
            secret = JobSecret(self.key, directory.nonce())
            devices, maps = self.device_settings.own_devices([]), self.device_settings.own_maps()
            worker = self._make_worker(directory.store, secret.text, devices, maps)
            yield worker
            directory.enter(worker, secret, self.options.init_timeout)
        except BaseException:
            directory.close()
            if worker is not None:
                _session.stop(worker)
            raise

    @contextmanager
    def joining_at(self, url: str) -> Iterator[_native.Worker]:
        """Joins the open group of the worker that listens at `url`."""
        host = urlparse(url).hostname
        if host is None:
            raise InvalidArgument(f"init_method must be like worker+tcp://HOST:PORT: got worker+{url}")
        worker = self._make_worker(
            host, self.key.text, self.device_settings.own_devices([]), self.device_settings.own_maps()
        )
        try:
            yield worker
            worker.introduce([url], self.options.init_timeout)
        except BaseException:
            _session.stop(worker)
            raise

    def _make_worker(
        self,
        store_or_host: Store | str,
        secret: str,
        devices: list[torch.device],
        maps: dict[str, list[tuple[torch.device, torch.device]]],
    ) -> _native.Worker:
        config, options = self.config, self.options
        config.secret = secret
        if self.key.file:
            config.accept_status_key()
        if isinstance(store_or_host, str):
            url = "" if config.interface else _native.url_towards(config, store_or_host)
        else:
            url = "" if config.interface else listen_url(store_or_host, config)
        threads, timeout = options.num_worker_threads, options.rpc_timeout
        worker = _native.Worker(self.device_settings.name, config, url, threads, devices, maps, timeout)
        _session.add(worker)
        if options.on_member_change is not None:
            worker.on_member_change(partial(_report, options.on_member_change))
        return worker


@contextmanager
def _explaining_unsigned(key: Key) -> Iterator[None]:
    """Adds a hint to `PeerLost`. A short secret signs nothing, so only a handshake shows a mismatch."""
    try:
        yield
    except PeerLost as error:
        if key.signs:
            raise
        raise PeerLost(f"{error}. Check that every worker has the same TENSORWAY_SECRET") from None


@contextmanager
def _explaining_loopback(members: list[Member]) -> Iterator[None]:
    """Adds a hint to `PeerLost`. Many hosts resolve their name to loopback, which no other host can reach."""
    try:
        yield
    except PeerLost as error:
        hidden = [member.name for member in members if _is_loopback(member.url)]
        if len(hidden) in (0, len(members)):
            raise
        raise PeerLost(
            f'{error}. Worker "{hidden[0]}" listens only on loopback; if it runs on another host than some '
            "worker, set TENSORWAY_INTERFACE there"
        ) from None


def _is_loopback(url: str) -> bool:
    try:
        return ipaddress.ip_address(urlparse(url).hostname or "").is_loopback
    except ValueError:
        return False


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
