"""Distributed autograd is not in this release: a tensor that a call carries arrives as a new leaf."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"tensorway.autograd has no {name!r}: distributed autograd is not in this release")
