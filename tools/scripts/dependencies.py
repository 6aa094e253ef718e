"""The package's dependencies, for scikit-build-core: a wheel needs the torch that it was built with."""

import subprocess
import sys

SUPPORTED_TORCH = "torch>=2.11,<2.17"


def _torch_version() -> str | None:
    """Looks where `tensorway_find_python_package` of the CMake files does."""
    source = "import importlib.metadata as m; print(m.version('torch'))"
    for flags in [], ["-E"]:
        look = subprocess.run([sys.executable, *flags, "-c", source], capture_output=True, text=True)
        if look.returncode == 0:
            return look.stdout.strip().partition("+")[0]
    return None


def get_requires_for_dynamic_metadata(settings: object) -> list[str]:
    return [] if _torch_version() else [SUPPORTED_TORCH]


def dynamic_wheel(settings: object) -> dict[str, bool]:
    return {"dependencies": True}


def dynamic_metadata(settings: object, project: object) -> dict[str, list[str]]:
    version = _torch_version()
    return {"dependencies": ["cloudpickle>=2.2", f"torch=={version}" if version else SUPPORTED_TORCH]}
