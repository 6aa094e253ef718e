"""Both ends of a pipe. The worker holds the two queues, and its helper process uses them by RPC."""

from __future__ import annotations

import itertools
import json
import pickle
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from dataclasses import asdict, replace
from typing import Any

import torch

from .._shared.launch import die_with_parent, python_command
from .._shared.settings import AgentSettings
from .state import WorkerMesh, this_worker

_FIRST_HELPER_ID = 2**31


class _Queues:
    def __init__(self, limit: int, helper: subprocess.Popen[bytes]) -> None:
        self.to_helper: deque[torch.Tensor] = deque()
        self.to_worker: deque[torch.Tensor] = deque()
        self.helper = helper
        self._limit = limit
        self._changed = threading.Condition()
        self._ended: str | None = None

    def put(self, queue: deque[torch.Tensor], tensor: torch.Tensor) -> str | None:
        """Waits for room. Returns None, or the reason why the pipe has ended."""
        with self._changed:
            self._changed.wait_for(lambda: len(queue) < self._limit or self._ended)
            if not self._ended:
                queue.append(tensor)
                self._changed.notify_all()
            return self._ended

    def get(self, queue: deque[torch.Tensor]) -> torch.Tensor | str:
        with self._changed:
            self._changed.wait_for(lambda: queue or self._ended)
            self._changed.notify_all()
            return queue.popleft() if queue else str(self._ended)

    def end(self, reason: str) -> None:
        with self._changed:
            self._ended = self._ended or reason
            self._changed.notify_all()


_ids = itertools.count(_FIRST_HELPER_ID)
# By the helper's id, until the helper has ended.
_running: dict[int, _Queues] = {}
# By the storage of the empty tensor that represents the pipe.
_open: weakref.WeakKeyDictionary[torch.UntypedStorage, _Queues] = weakref.WeakKeyDictionary()


def open_pipe(mesh: WorkerMesh, helper: bytes, max_messages: int, seed: int) -> torch.Tensor:
    worker, number = this_worker(), next(_ids)
    worker.agent.extend([(f"helper{number}", number, "")])
    process = subprocess.Popen(
        python_command("pipes"), stdin=subprocess.PIPE, env=worker.settings.environment()
    )
    queues = _running[number] = _Queues(max_messages, process)
    own = worker.agent.member(worker.rank)
    coordinates = {name: mesh.rank(name) for name in mesh.names}
    settings = asdict(replace(worker.settings, peer_host="127.0.0.1"))
    seed = (seed + mesh.processes.index(worker.rank)) % 2**64
    request = json.dumps([settings, own, number, coordinates, seed]).encode() + b"\n" + helper

    def watch() -> None:
        process.communicate(request)
        queues.end(f"the pipe's helper has ended with status {process.returncode}")
        del _running[number]

    threading.Thread(target=watch, name="tensorway-pipe", daemon=True).start()
    pipe = torch.empty(0)
    _open[pipe.untyped_storage()] = queues
    weakref.finalize(pipe.untyped_storage(), queues.end, "the pipe is closed")
    return pipe


def push(pipe: torch.Tensor, tensor: torch.Tensor) -> None:
    queues = _open[pipe.untyped_storage()]
    if reason := queues.put(queues.to_helper, tensor.to("cpu", copy=True)):
        raise EOFError(reason)


def pop(pipe: torch.Tensor, sizes: object, device: str, pin_memory: bool, **options: object) -> torch.Tensor:
    queues = _open[pipe.untyped_storage()]
    if isinstance(tensor := queues.get(queues.to_worker), str):
        raise EOFError(tensor)
    return (tensor.pin_memory() if pin_memory and torch.cuda.is_available() else tensor).to(device)


def close_all(timeout: float) -> None:
    """Closes all pipes, and gives each helper `timeout` seconds to take what was pushed."""
    for queues in list(_running.values()):
        queues.end("the pipe is closed")
    for queues in list(_running.values()):
        try:
            queues.helper.wait(timeout)
        except subprocess.TimeoutExpired:
            return


def _from_helper(number: int, tensor: torch.Tensor) -> str | None:
    return _running[number].put(_running[number].to_worker, tensor)


def _to_helper(number: int) -> torch.Tensor | str:
    return _running[number].get(_running[number].to_helper)


def _helper_failed(number: int, text: str) -> None:
    _running[number].end(f"the pipe's helper has failed:\n{text}")


class PipeEnd:
    """What a pipe's function is given."""

    def __init__(self, settings: AgentSettings, worker: tuple[str, int, str], number: int) -> None:
        self._agent, self._worker, self._number = settings.agent(f"helper{number}"), worker[1], number
        self._agent.start_as((f"helper{number}", number, ""))
        self._agent.extend([worker])

    def _call(self, function: Any, *args: object) -> torch.Tensor:
        answer: torch.Tensor | str = self._agent.call_sync(
            self._worker, function, (self._number, *args), None, 0
        )
        if isinstance(answer, str):
            raise EOFError(answer)
        return answer

    def push(self, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"a pipe carries tensors, not {type(tensor).__name__}")
        self._call(_from_helper, tensor.detach().cpu())

    def pop(self) -> torch.Tensor:
        return self._call(_to_helper)


def main() -> None:
    die_with_parent()
    settings, worker, number, coordinates, seed = json.loads(sys.stdin.buffer.readline())
    torch.manual_seed(seed)
    end = PipeEnd(AgentSettings(**settings), tuple(worker), number)
    try:
        function, args = pickle.load(sys.stdin.buffer)
        function(end, coordinates, *args)
    except Exception as error:
        if not isinstance(error, EOFError) or str(error) != "the pipe is closed":
            end._call(_helper_failed, traceback.format_exc())
