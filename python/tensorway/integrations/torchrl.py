"""A `WeightSyncScheme` for TorchRL's collectors, on `tensorway.weights`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.weight_update import WeightSyncScheme

from .._errors import Error, InvalidArgument
from ..weights import Subscriber
from ._weight_push import Announcement, Pusher, PushReceiver

__all__ = ["TensorwayWeightSyncScheme"]

# Where TorchRL keeps what a module's `get_extra_state` gives, such as the statistics of `VecNormV2`.
_EXTRA_STATE = "__extra_state__."


def _by_name(weights: TensorDictBase | Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for key, value in weights.items():
        if isinstance(value, torch.Tensor):
            tensors[key] = value
        elif isinstance(value, TensorDictBase | Mapping):
            tensors |= {f"{key}.{name}": tensor for name, tensor in _by_name(value).items()}
        else:
            raise InvalidArgument(f"only tensors can be sent, but {key!r} is a {type(value).__name__}")
    return tensors


class TensorwayWeightSyncScheme(WeightSyncScheme):
    """Each update gives a worker one whole version of the weights, between two calls of its policy.

    Args:
        sync: Whether an update waits until the workers have the weights. If not, the next one does.
        timeout: Seconds to wait for a worker that is alive but does not answer, and for a worker to fetch.
        config: Any configuration key. Between hosts, give the `interface` to listen on.
    """

    def __init__(self, *, sync: bool = True, timeout: float = 300.0, **config: Any) -> None:
        super().__init__()
        self.sync, self._timeout, self._config = sync, timeout, config
        # What workers learn from the pickled scheme.
        self._url: str | None = None
        self._policy_devices: list[torch.device | None] = []
        self._distributed = False
        self.__dict__.update(self._process_state())

    @staticmethod
    def _process_state() -> dict[str, Any]:
        """The attributes that belong to one process, as they are at first."""
        return {
            "_pusher": None,
            "_receiver": None,
            "_subscriber": None,
            "_subscribed_url": "",
            "_targets": {},
        }

    _pusher: Pusher | None
    _receiver: PushReceiver | None
    _subscriber: Subscriber | None
    _subscribed_url: str
    _targets: dict[str, torch.Tensor]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **self._process_state()}

    def create_transport(self, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("one publisher serves all workers, so there is no transport for each")

    def _module(self) -> torch.nn.Module | None:
        """None if the collector was given only a policy factory, or a policy without weights."""
        with suppress(AttributeError):
            if isinstance(self.model, torch.nn.Module):
                return self.model
        return None

    # The trainer's end.

    def _init_on_sender_impl(
        self, *, model_id: str = "policy", context: Any = None, model: Any = None, **others: Any
    ) -> None:
        self.model_id, self.context, self.model = model_id, context, model
        if isinstance(devices := getattr(context, "policy_device", None), list | tuple):
            self._policy_devices = list(devices)
        distributed = sys.modules.get("torchrl.collectors.distributed")
        self._distributed = distributed is not None and isinstance(context, distributed.DistributedCollector)
        self._pusher = Pusher(self._timeout, self._config)
        self._url = self._pusher.url

    def _setup_connection_and_weights_on_sender_impl(self, *, weights: Any = None, **others: Any) -> None:
        """Waits for no worker, so that the collector gets to report one that fails to start."""
        assert self._pusher is not None
        if weights is not None or self._module() is not None:
            self._push(weights, None, wait=False)
        self._pusher.start_accepting()

    def _push(self, weights: Any, numbers: Collection[int] | None, wait: bool) -> None:
        assert self._pusher is not None
        if weights is None and (weights := self._module()) is None:
            raise InvalidArgument(f"the collector has no module {self.model_id!r}; pass the weights to send")
        prepared = self.prepare_weights(weights, self.model_id, self.strategy, self.context)
        self._pusher.push(_by_name(prepared), numbers, wait)

    def send(self, weights: Any = None, worker_ids: int | list[int] | None = None) -> None:
        """Sends a module, a `TensorDict`, a state dict, or a dict from workers' indices to any of those."""
        if not self.synchronized_on_sender:
            raise Error("call init_on_sender() and connect() before send(), and shutdown() after it")
        numbers = [worker_ids] if isinstance(worker_ids, int) else worker_ids
        if isinstance(weights, dict) and weights and all(isinstance(key, int) for key in weights):
            for number in weights if numbers is None else numbers:
                self._push(weights[number], [number], self.sync)
        else:
            self._push(weights, numbers, self.sync)

    # A worker's end.

    def _init_on_receiver_impl(
        self,
        model_id: str,
        context: Any = None,
        model: Any = None,
        worker_idx: int | None = None,
        **others: Any,
    ) -> None:
        if self._url is None:
            raise Error("the scheme came to this worker before init_on_sender(), so it has no address")
        self.model_id, self.context, self.model, self.worker_idx = model_id, context, model, worker_idx
        # This gives the collector the lock that keeps an update out of a call of its policy.
        if isinstance(getattr(context, "_weight_update_lock", None), nullcontext):
            context.register_scheme_receiver({model_id: self}, synchronize_weights=False)

    def _setup_connection_and_weights_on_receiver_impl(self, *, worker_idx: int | None = None) -> None:
        if worker_idx is not None:
            self.worker_idx = worker_idx
        if self._url is None or self.worker_idx is None:
            raise InvalidArgument("a worker needs its worker_idx, in init_on_receiver() or connect()")
        self._receiver = PushReceiver(self._url, self._worker_id(), self._config)
        if error := self._receiver.serve_one(lambda first: self._take(first, first=True), self._timeout):
            raise error
        self._background_thread = threading.Thread(target=self._serve, args=(self._receiver,), daemon=True)
        self._background_thread.start()

    def _worker_id(self) -> int:
        """As in `worker_ids`, which counts from 0. A `DistributedCollector`'s workers have ranks, from 1."""
        assert self.worker_idx is not None
        return self.worker_idx - (1 if self._distributed else 0)

    def _serve(self, receiver: PushReceiver) -> None:
        # Until the trainer has gone, or `shutdown` is called.
        with suppress(Error):
            while True:
                receiver.serve_one(self._take)
        if self._subscriber is not None:
            self._subscriber.close()

    def _new_tensor(self, shape: list[int], dtype: str, device: str) -> torch.Tensor:
        chosen = dict(enumerate(self._policy_devices)).get(self._worker_id())
        return torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=chosen or device)

    def _give_own_memory(self, module: torch.nn.Module, layouts: dict[str, list[Any]], first: bool) -> None:
        """Pickling leaves a policy without memory, or with the trainer's, which no worker may write."""
        memory = {}
        for name, tensor in _by_name(TensorDict.from_module(module)).items():
            if tensor.is_meta and name in layouts:
                memory[name] = self._new_tensor(*layouts[name])
            # Torch cannot tell whether GPU memory is shared.
            elif (tensor.is_cpu and tensor.untyped_storage().is_shared()) or (first and self._distributed):
                memory[name] = tensor.detach().clone()
        if memory:
            self.strategy.apply_weights(module, memory, inplace=False)

    def _choose_targets(self, module: torch.nn.Module | None, layouts: dict[str, list[Any]]) -> None:
        """Makes `_targets` the module's own tensors, and new ones for those that it does not hold."""
        own = {} if module is None else _by_name(TensorDict.from_module(module))
        seen: set[int] = set()
        for name, layout in layouts.items():
            if name in own:
                # Tied weights are written once, so they need not be tied in what the trainer sends.
                if id(own[name]) not in seen:
                    self._targets[name] = own[name]
                seen.add(id(own[name]))
            elif module is not None and not name.startswith(_EXTRA_STATE):
                raise InvalidArgument(f"the worker's {self.model_id} has no tensor {name!r}")
            elif name not in self._targets:
                self._targets[name] = self._new_tensor(*layout)

    def _take(self, announcement: Announcement, first: bool = False) -> None:
        url, version, layouts = announcement
        module, collector = self._module(), self.context
        lock = getattr(collector, "_weight_update_lock", nullcontext())
        if url != self._subscribed_url:
            self._subscriber, self._targets = None, {}
        if self._subscriber is None and module is not None:
            with lock:
                self._give_own_memory(module, layouts, first)
        self._choose_targets(module, layouts)
        if self._subscriber is None:
            self._subscriber, self._subscribed_url = Subscriber(url, self._targets, **self._config), url
        # The policy goes on meanwhile.
        self._subscriber.prefetch(version).wait(self._timeout)
        with lock:
            # The policy may still be running on a stream of the collector's.
            for device in {target.device for target in self._targets.values() if target.is_cuda}:
                torch.cuda.synchronize(device)
            self._subscriber.update(version, self._timeout)
            weights = TensorDict(self._targets).unflatten_keys(".")
            if module is not None and any(name.startswith(_EXTRA_STATE) for name in layouts):
                self.strategy.apply_weights(module, weights)
                if self.model_id == "policy":
                    weights = weights.exclude(_EXTRA_STATE.rstrip("."))
            # The collector counts the update, and passes it on if it has workers of its own.
            if collector is not None and (not first or getattr(collector, "_weight_sync_schemes", None)):
                collector.update_policy_weights_(weights, model_id=self.model_id)

    def shutdown(self) -> None:
        self.synchronized_on_sender = False
        for end in self._pusher, self._receiver, self._subscriber:
            if end is not None:
                end.close()
        super().shutdown()
