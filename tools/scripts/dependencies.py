"""The package's dependencies, for scikit-build-core: a wheel needs the torch it links, if any."""

import os
import subprocess
import sys

SUPPORTED_TORCH = "torch>=2.11,<2.17"


def _links_torch() -> bool:
    """Reads the variable as CMake's `if` does."""
    value = os.environ.get("TENSORWAY_BUILD_TORCH", "ON")
    return value.upper() not in ("", "0", "OFF", "NO", "FALSE", "N")


def _torch_version() -> str | None:
    """Looks where `tensorway_find_python_package` of the CMake files does."""
    source = "import importlib.metadata as m; print(m.version('torch'))"
    for flags in [], ["-E"]:
        look = subprocess.run([sys.executable, *flags, "-c", source], capture_output=True, text=True)
        if look.returncode == 0:
            return look.stdout.strip().partition("+")[0]
    return None


def get_requires_for_dynamic_metadata(settings: object) -> list[str]:
    return [SUPPORTED_TORCH] if _links_torch() and not _torch_version() else []


def dynamic_wheel(settings: object) -> dict[str, bool]:
    return {"dependencies": True}


def dynamic_metadata(settings: object, project: object) -> dict[str, list[str]]:
    # Also without torch, so that building the rest later takes no further package.
    dependencies = ["cloudpickle>=2.2"]
    if _links_torch():
        version = _torch_version()
        dependencies.append(f"torch=={version}" if version else SUPPORTED_TORCH)
    return {"dependencies": dependencies}
