"""Finds the exception that a process is dying of, which Python does not pass to exit handlers."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable
from types import CodeType


def describe(error: BaseException | None) -> str | None:
    """Its type, text and place; None for no error, or an exit that no error has led to."""
    while isinstance(error, SystemExit):
        # `torch.multiprocessing.spawn` exits from the handler of the worker's exception.
        error = error.__context__ if error.code else None
    if error is None:
        return None
    text = "".join(traceback.format_exception_only(error)).strip()
    frames = traceback.extract_tb(error.__traceback__)
    return f"{text} (at {frames[-1].filename}:{frames[-1].lineno})" if frames else text


def uncaught() -> BaseException | None:
    """During the exit: the exception that has ended the main program, if one has."""
    error: BaseException | None = getattr(sys, "last_value", None)
    # An interactive prompt and a test runner also store the exceptions that they catch in `sys.last_value`.
    if error is None or hasattr(sys, "ps1") or error.__traceback__ is None:
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None


def watch_child(on_end: Callable[[BaseException | None], None]) -> None:
    """In a child of `multiprocessing`, which catches its target's exception: calls `on_end` with that."""
    if multiprocessing.parent_process() is None:
        return
    if sys.version_info < (3, 12):
        # Finalizers run while the exception is still on its way.
        multiprocessing.util.Finalize(None, lambda: on_end(sys.exc_info()[1]), exitpriority=100)
    else:
        _monitor(on_end)


def _monitor(on_end: Callable[[BaseException | None], None]) -> None:
    run = type(multiprocessing.current_process()).run.__code__

    def on_unwind(code: CodeType, _offset: int, error: BaseException) -> None:
        if code is run:
            on_end(error)

    monitoring = vars(sys)["monitoring"]
    # The other tool ids are reserved for debuggers, coverage, profilers and optimizers.
    for tool in 3, 4:
        if monitoring.get_tool(tool) in (None, "tensorway"):
            monitoring.free_tool_id(tool)
            monitoring.use_tool_id(tool, "tensorway")
            monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
            monitoring.set_events(tool, monitoring.events.PY_UNWIND)
            return
