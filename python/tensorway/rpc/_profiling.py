"""Puts calls, and what they ran on other workers, into torch's profiles.

Torch takes in foreign events only on the profiler's own tracks, without shapes, and not safely while it
stops. So they are recorded beside it, and added when its results are read. `patch_profiler` wraps
four methods of the class behind `torch.profiler.profile` for that.
"""

import functools
import gzip
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.autograd.profiler import profile
from torch.autograd.profiler_util import FunctionEvent

from .. import _torch_compat
from . import _native

# Above Linux's process ids, and so clear of the tracks that torch makes.
FIRST_PID = 10_000_000
# The attribute of a `profile` that holds its `Recording`.
RECORDING = "_tensorway_recording"
CATEGORIES = {"call": "rpc", "serve": "rpc", "operator": "cpu_op", "range": "user_annotation"}


@dataclass(slots=True)
class Event:
    """A `ProfiledEvent` of call_recorder.h. Times are in nanoseconds."""

    name: str
    worker: str
    kind: str
    rank: int
    call: int
    thread: int
    start: int
    end: int
    finished: bool
    dropped: int
    shapes: list[list[int]]
    track: int = 0


def arrange(rows: list[tuple[Any, ...]]) -> list[Event]:
    """Numbers the calls from 1, and gives those that overlap on a worker different tracks."""
    events = [
        Event(name.decode(errors="replace"), worker.decode(errors="replace"), *rest)
        for name, worker, *rest in rows
    ]
    events.sort(key=lambda event: event.start)
    numbers: dict[int, int] = {}
    by_thread: dict[tuple[int, int, int], list[Event]] = defaultdict(list)
    for event in events:
        event.call = numbers.setdefault(event.call, len(numbers) + 1)
        by_thread[event.rank, event.call, event.thread].append(event)
    # Even tracks are for calls and odd ones for serving, or a call would seem to be part of the work.
    free_from: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for thread_events in by_thread.values():
        first = thread_events[0]
        serving = first.kind != "call"
        ends = free_from[first.rank, serving]
        index = next((index for index, end in enumerate(ends) if end < first.start), len(ends))
        ends[index : index + 1] = [max(event.end for event in thread_events)]
        for event in thread_events:
            event.track = 2 * index + serving
    return events


def trace_entries(events: list[Event], base: int) -> Iterator[dict[str, Any]]:
    """In Chrome's format, whose times are microseconds after `base`."""
    for rank, worker in {event.rank: event.worker for event in events}.items():
        yield {"ph": "M", "name": "process_name", "pid": FIRST_PID + rank, "tid": 0, "args": {"name": worker}}
    for rank, track in sorted({(event.rank, event.track) for event in events}):
        position = {"ph": "M", "pid": FIRST_PID + rank, "tid": track + 1}
        name = f"{'serving' if track % 2 else 'calls'} {track // 2 + 1}"
        yield position | {"name": "thread_name", "args": {"name": name}}
    served = {event.call: event for event in reversed(events) if event.kind == "serve"}
    for event in events:
        position = {"pid": FIRST_PID + event.rank, "tid": event.track + 1, "ts": (event.start - base) / 1000}
        optional = {"Input Dims": event.shapes, "unfinished": not event.finished, "dropped": event.dropped}
        yield position | {
            "ph": "X",
            "cat": CATEGORIES[event.kind],
            "name": event.name,
            "dur": (event.end - event.start) / 1000,
            "args": {"worker": event.worker, "call": event.call} | {k: v for k, v in optional.items() if v},
        }
        flow = {"cat": "rpc", "name": "call", "id": event.call}
        if event.kind == "call" and event.call in served:
            yield position | flow | {"ph": "s"}
        elif event is served.get(event.call):
            yield position | flow | {"ph": "f", "bp": "e"}


def add_to_trace(path: Path, events: list[Event]) -> None:
    """Splices the events into the text, since parsing a large trace takes far longer than writing it."""
    trace = path.read_bytes()
    if compressed := trace.startswith(b"\x1f\x8b"):
        trace = gzip.decompress(trace)
    base = re.search(rb'"baseTimeNanoseconds":\s*(\d+)', trace)
    opening = re.search(rb'"traceEvents":\s*\[', trace)
    if not base or not opening:
        warnings.warn(f"{path} lacks the remote calls: export it as .json or .json.gz", stacklevel=4)
        return
    added = "".join(f"\n{json.dumps(entry)}," for entry in trace_entries(events, int(base[1])))
    with gzip.open(path, "wb") if compressed else path.open("wb") as file:
        view = memoryview(trace)
        for part in (view[: opening.end()], added.encode(), view[opening.end() :]):
            file.write(part)


def function_event(event: Event, origin: int, own_rank: int) -> FunctionEvent:
    result: Any = FunctionEvent(  # type: ignore[no-untyped-call]
        id=event.call,
        name=event.name,
        trace_name=event.name,
        overload_name="",
        # Torch finds an event's parent among those of the same thread and node.
        thread=event.track + 1,
        node_id=event.rank,
        start_us=(event.start - origin) / 1000,
        end_us=(event.end - origin) / 1000,
        input_shapes=event.shapes,
        concrete_inputs=[],
        kwinputs={},
        stack=[],
        flops=0,
        is_async=event.kind == "call",
        is_remote=event.kind != "call" or event.rank != own_rank,
        is_user_annotation=event.kind == "range",
    )
    result.worker = event.worker
    return result  # type: ignore[no-any-return]


@dataclass
class Recording:
    """What one `profile` has of calls: its recorder while it runs, and then the events."""

    recorder: _native.CallRecorder | None
    events: list[Event] = field(default_factory=list)

    def stop(self) -> list[Event]:
        if self.recorder is not None:
            self.events, self.recorder = arrange(self.recorder.stop()), None
        return self.events


def start_recording(profiler: Any) -> None:
    recorder = _native.CallRecorder(bool(profiler.record_shapes)) if profiler.use_cpu else None
    vars(profiler)[RECORDING] = Recording(recorder)


def events_of(profiler: profile) -> list[Event]:
    """Also stops the recording: a `with` that began before the patch calls the original `__exit__`."""
    recording: Recording | None = vars(profiler).get(RECORDING)
    return recording.stop() if recording else []


def start(original: Callable[..., Any], self: Any) -> None:
    original(self)
    start_recording(self)


def stop(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    events = events_of(self)
    result = original(self, *args, **kwargs)
    if cut := [event for event in events if event.dropped]:
        warnings.warn(
            f"the profile lacks the last {cut[0].dropped} events of {cut[0].name}, which is over the limit "
            "for one call: profile shorter calls",
            stacklevel=2,
        )
    return result


def parse(original: Callable[..., Any], self: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
    parsed = original(self, result, *args, **kwargs)
    if events := events_of(self):
        origin = result.trace_start_ns()
        # Whatever runs elsewhere starts after the call that asked for it.
        parsed += [function_event(event, origin, own_rank=events[0].rank) for event in events]
        parsed.sort(key=lambda event: (event.time_range.start, -event.time_range.end))
    return parsed


def export(original: Callable[..., Any], self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    result = original(self, path, *args, **kwargs)
    if events := events_of(self):
        add_to_trace(Path(path), events)
    return result


def wrap_method(function: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(original, *args, **kwargs)


@functools.cache
def patch_profiler() -> None:
    """For the start of the first group. It is never undone, since a profile may be read after a shutdown."""
    _torch_compat.PROFILE_START.apply(functools.partial(wrap_method, start))
    _torch_compat.PROFILE_STOP.apply(functools.partial(wrap_method, stop))
    _torch_compat.PROFILE_PARSE.apply(functools.partial(wrap_method, parse))
    _torch_compat.PROFILE_EXPORT.apply(functools.partial(wrap_method, export))
    if _torch_compat.is_profiler_on_this_thread():
        for profiler in _torch_compat.live_instances(profile):
            if getattr(profiler, "profiling_start_time_ns", 0) > getattr(
                profiler, "profiling_end_time_ns", 0
            ):
                start_recording(profiler)
