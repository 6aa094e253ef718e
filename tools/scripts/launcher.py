#!python
"""The ``tensorway`` command of an installed wheel. The program stays in the package, beside its library."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

spec = importlib.util.find_spec("tensorway")
if spec is None or spec.origin is None:
    sys.exit(f"tensorway is not installed for {sys.executable}")
# The program would inherit Python's habit of ignoring this signal.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execv(Path(spec.origin).parent / "bin" / "tensorway", ["tensorway", *sys.argv[1:]])
