"""Loads torch, and checks that it is the release that the extension was built for."""

import importlib.util
import json
import shlex
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

_FOLDER = Path(__file__).parent


def _installed_from() -> str | None:
    """The folder, repository or archive that the installer has recorded (PEP 610), unless it is a wheel."""
    for file in _FOLDER.parents[1].glob("tensorway-*.dist-info/direct_url.json"):
        origin = json.loads(file.read_text())
        url: str = origin["url"]
        parts = urlsplit(url)
        if parts.path.endswith(".whl") or (parts.scheme == "file" and not Path(unquote(parts.path)).exists()):
            return None
        if repository := origin.get("vcs_info"):
            return f"{repository['vcs']}+{url}@{repository['commit_id']}"
        return url
    return None


def _pip_install(*arguments: str) -> str:
    command = shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    if importlib.util.find_spec("pip") is None:
        return f"{shlex.quote(sys.executable)} -m ensurepip && {command}"
    return command


def _how_to_build() -> str:
    source = _installed_from()
    # For a git URL, pip's cache would give the wheel for the earlier torch again.
    command = _pip_install("--force-reinstall", "--no-deps", "--no-cache-dir", source or ".")
    return f"run this{'' if source else ' in a checkout of tensorway'}:\n    {command}"


def load_torch() -> None:
    """Raises `ImportError`, with the command that mends it, if the extension or its torch is missing."""
    record = _FOLDER / "torch_version.txt"
    if not record.exists():
        raise ImportError(
            "this tensorway was built without torch, so it has pipes and weights, but no calls or mesh. "
            f"To build those, install the torch that you want and {_how_to_build()}"
        )
    # Torch's C++ interface changes with each release, but not between its builds for CPU and CUDA.
    release = record.read_text().partition("+")[0]
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"tensorway.rpc needs PyTorch: pip install torch=={release}", name="torch"
        ) from None
    if torch.__version__.partition("+")[0] != release:
        raise ImportError(
            f"this tensorway was built for torch {release}, but torch {torch.__version__} is installed. "
            f"Pipes and weights work with either. To build calls and the mesh again, {_how_to_build()}"
        )
