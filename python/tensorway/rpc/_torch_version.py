"""Checks that the installed torch is the release that the extension was built for."""

from pathlib import Path


def check_torch(version: str) -> None:
    """Torch's C++ interface changes with each release, but not between its builds for CPU and CUDA."""
    record = Path(__file__).with_name("torch_version.txt")
    if not record.exists():
        raise ImportError("this tensorway was built without torch; build it with TENSORWAY_BUILD_TORCH=ON")
    built_for = record.read_text()
    if version.partition("+")[0] != built_for.partition("+")[0]:
        raise ImportError(
            f"this tensorway was built for torch {built_for}, but torch {version} is installed. Build it "
            "again in its source folder, with: pip install --force-reinstall --no-deps ."
        )
