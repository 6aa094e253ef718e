import os
import shutil
import tempfile
from pathlib import Path


def pytest_configure(config):
    """Keeps the user's key out of the real home. ccache and git still find their files there."""
    real = Path.home()
    os.environ.setdefault("XDG_CACHE_HOME", str(real / ".cache"))
    os.environ.setdefault("XDG_CONFIG_HOME", str(real / ".config"))
    os.environ.setdefault("GIT_CONFIG_GLOBAL", str(real / ".gitconfig"))
    home = os.environ["HOME"] = tempfile.mkdtemp(prefix="tensorway-home-")
    config.add_cleanup(lambda: shutil.rmtree(home))
