"""Checks the C++ code for include cycles, includes of a higher layer, and the progress lock out of place.

`./run lint` runs it. The rules for Python are import-linter's, in pyproject.toml.

usage: check_layers.py FILE...    with all C++ files, relative to the current folder
"""

from __future__ import annotations

import graphlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each layer, and those right below it. It may include these, and all that they may.
LAYERS = {
    "core": [],
    "transports": ["core"],
    "channels": ["core"],
    "rpc": ["core"],
    "builtin": ["transports", "channels", "rpc"],
    "tools": ["builtin"],
    "weights": ["builtin"],
    "rpc/torch": ["builtin"],
    "mesh": ["rpc/torch"],
    "python": ["mesh", "weights"],
}
LOCK = re.compile(r"\bEngine(Core)?::(Lock|Unlock)\b")
# The last is how the layers above complete a future without knowing of the lock.
LOCK_USERS = (
    "core/",
    "transports/",
    "channels/",
    "rpc/src/",
    "rpc/include/tensorway/rpc/detail/locking_promise.h",
)
INCLUDE = re.compile(r'^\s*#\s*include\s*(?:"(.+?)"|<(tensorway/.+?)>)', re.MULTILINE)


def layer_of(file: str) -> str | None:
    """None for tests, examples and benchmarks, which may use any layer."""
    return max((layer for layer in LAYERS if file.startswith(f"{layer}/")), key=len, default=None)


def layers_under(layer: str) -> set[str]:
    return {layer}.union(*map(layers_under, LAYERS[layer]))


def resolve(includer: str, name: str, files: set[str]) -> str | None:
    """Looks beside the includer, then in the folders around it, and then in each layer's public headers."""
    folders = [*Path(includer).parents, *(Path(layer, "include") for layer in LAYERS)]
    return next((path for folder in folders if (path := os.path.normpath(folder / name)) in files), None)


def findings(sources: dict[str, str]) -> Iterator[str]:
    files, includes = set(sources), {}
    for file, text in sources.items():
        names = [quoted or angled for quoted, angled in INCLUDE.findall(text)]
        includes[file] = [found for name in names if (found := resolve(file, name, files))]
        if (layer := layer_of(file)) is None:
            continue
        for included in includes[file]:
            if layer_of(included) not in layers_under(layer):
                yield f"{file}: includes {included}, which is not in {layer} or a layer below it"
        if LOCK.search(text) and not file.startswith(LOCK_USERS):
            yield f"{file}: names the progress lock, which is only for core, transports, channels and rpc/src"
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        yield f"include cycle: {' -> '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    sys.exit("\n".join(findings({file: Path(file).read_text() for file in sys.argv[1:]})) or None)
