"""The ``tensorway`` command of an installed wheel. The program stays in the package, beside its library."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # The program would inherit Python's habit of ignoring this signal.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "tensorway", ["tensorway", *sys.argv[1:]])
