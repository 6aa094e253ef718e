"""Configuration keys as keywords."""

import os
from collections.abc import Mapping, Sequence

Setting = str | int | float | bool | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def as_text(settings: Mapping[str, Setting]) -> dict[str, str]:
    """Converts each value to the text that its environment variable would have."""

    def text(key: str, value: Setting) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, str | int | float | os.PathLike):
            return str(value)
        if isinstance(value, list | tuple):
            return ",".join(str(item).replace("\\", "\\\\").replace(",", "\\,") for item in value)
        raise TypeError(f"the setting {key} cannot be a {type(value).__name__}")

    return {key: text(key, value) for key, value in settings.items()}
