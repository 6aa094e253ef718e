"""Puts calls, and what they ran on other workers, into torch's profiles.

Torch takes in foreign events only on the profiler's own tracks, without shapes, and not safely while it
stops. So they are recorded beside it, and added when its results are read. Importing this module extends
four methods of the class behind `torch.profiler.profile` to that end.
"""

import functools
import gzip
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.autograd.profiler import profile
from torch.autograd.profiler_util import FunctionEvent

from . import _native

# Above Linux's process ids, and so clear of the tracks that torch makes.
FIRST_PID = 10_000_000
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
    strands: dict[tuple[int, int, int], list[Event]] = defaultdict(list)
    for event in events:
        event.call = numbers.setdefault(event.call, len(numbers) + 1)
        strands[event.rank, event.call, event.thread].append(event)
    # Even tracks are for calls and odd ones for serving, or a call would seem to be part of the work.
    free_from: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for strand in strands.values():
        first = strand[0]
        serving = first.kind != "call"
        ends = free_from[first.rank, serving]
        index = next((index for index, end in enumerate(ends) if end < first.start), len(ends))
        ends[index : index + 1] = [max(event.end for event in strand)]
        for event in strand:
            event.track = 2 * index + serving
    return events


def trace_entries(events: list[Event], base: int) -> Iterator[dict[str, Any]]:
    """In Chrome's format, whose times are microseconds after `base`."""
    for rank, worker in {event.rank: event.worker for event in events}.items():
        yield {"ph": "M", "name": "process_name", "pid": FIRST_PID + rank, "tid": 0, "args": {"name": worker}}
    for rank, track in sorted({(event.rank, event.track) for event in events}):
        place = {"ph": "M", "pid": FIRST_PID + rank, "tid": track + 1}
        name = f"{'serving' if track % 2 else 'calls'} {track // 2 + 1}"
        yield place | {"name": "thread_name", "args": {"name": name}}
    served = {event.call: event for event in reversed(events) if event.kind == "serve"}
    for event in events:
        place = {"pid": FIRST_PID + event.rank, "tid": event.track + 1, "ts": (event.start - base) / 1000}
        optional = {"Input Dims": event.shapes, "unfinished": not event.finished, "dropped": event.dropped}
        yield place | {
            "ph": "X",
            "cat": CATEGORIES[event.kind],
            "name": event.name,
            "dur": (event.end - event.start) / 1000,
            "args": {"worker": event.worker, "call": event.call} | {k: v for k, v in optional.items() if v},
        }
        arrow = {"cat": "rpc", "name": "call", "id": event.call}
        if event.kind == "call" and event.call in served:
            yield place | arrow | {"ph": "s"}
        elif event is served.get(event.call):
            yield place | arrow | {"ph": "f", "bp": "e"}


def add_to_trace(path: Path, events: list[Event]) -> None:
    """Splices them in, since parsing a large trace would take many times as long as writing it did."""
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


def extends(name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method of `profile` with a function that gets the original first."""

    def install(function: Callable[..., Any]) -> None:
        original = getattr(profile, name)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(profile, name, method)

    return install


def events_of(profiler: profile) -> list[Event]:
    return getattr(profiler, "_tensorway_events", [])


@extends("_start_trace")
def start(original: Callable[..., Any], self: Any) -> None:
    original(self)
    if self.use_cpu:
        self._tensorway_recorder = _native.CallRecorder(bool(self.record_shapes))


@extends("__exit__")
def stop(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    recorder = vars(self).pop("_tensorway_recorder", None)
    self._tensorway_events = arrange(recorder.stop()) if recorder else []
    result = original(self, *args, **kwargs)
    if cut := [event for event in events_of(self) if event.dropped]:
        warnings.warn(
            f"the profile lacks the last {cut[0].dropped} events of {cut[0].name}, which is over the limit "
            "for one call: profile shorter calls",
            stacklevel=2,
        )
    return result


@extends("_parse_kineto_results")
def parse(original: Callable[..., Any], self: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
    parsed = original(self, result, *args, **kwargs)
    if events := events_of(self):
        origin = result.trace_start_ns()
        # Whatever runs elsewhere starts after the call that asked for it.
        parsed += [function_event(event, origin, own_rank=events[0].rank) for event in events]
        parsed.sort(key=lambda event: (event.time_range.start, -event.time_range.end))
    return parsed


@extends("export_chrome_trace")
def export(original: Callable[..., Any], self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
    result = original(self, path, *args, **kwargs)
    if events := events_of(self):
        add_to_trace(Path(path), events)
    return result
