"""The echo of one buffer over a pipe, by `tensorway bench`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys

from groups import Figures, settings_of, size_text


def measure_pipes(link: str, rounds: int, seconds: float) -> dict[str, Figures]:
    command = shutil.which("tensorway")
    if command is None:
        sys.exit("The tensorway command is not on PATH: start this with ./run bench.")
    output = subprocess.check_output([command, "bench", "--json"], env=os.environ | settings_of(link))
    return {size_text(row.pop("bytes")): row for row in json.loads(output)}


def print_pipes(link: str, figures: dict[str, Figures]) -> None:
    print(f"\n{f'Pipe echo, {link}':36}{'median us':>12}{'99th pct us':>24}{'GB/s':>10}")
    for size, row in figures.items():
        print(f"{size:36}{row['rtt_us']:12.1f}{row['rtt_p99_us']:24.1f}{row['gb_per_s']:10.2f}", flush=True)
