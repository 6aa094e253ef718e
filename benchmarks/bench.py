"""Times tensorway on this machine, beside torch.distributed.rpc.

The link "host" is what each library picks between processes on one host. "tcp" keeps both to TCP, as between
two hosts, though over loopback. "delayed" is TCP between network namespaces, with 1 ms of delay each way;
only the calls are timed on it, training only on "host", and stripes only on "tcp". A figure is the median of
a round, and the best of the rounds.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from pathlib import Path

import delay
import torch
from calls import measure_calls, print_calls
from chart import draw_chart
from controller import measure_mesh, print_mesh
from echoes import measure_pipes, print_pipes
from groups import Figures
from large_groups import measure_large_groups, print_large_groups
from scale import measure_scale, print_scale
from strain import measure_strain
from stripes import measure_stripes, print_stripes
from training import measure_training, print_training
from transfers import measure_transfers, print_transfers

PARTS = {
    "pipes": (measure_pipes, print_pipes),
    "calls": (measure_calls, print_calls),
    "strain": (measure_strain, print_calls),
    "scale": (measure_scale, print_scale),
    "groups": (measure_large_groups, print_large_groups),
    "mesh": (measure_mesh, print_mesh),
    "stripes": (measure_stripes, print_stripes),
    "training": (measure_training, print_training),
    "transfers": (measure_transfers, print_transfers),
}
LINKS = ["host", "tcp", "delayed"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", choices=LINKS, action="append", help="repeatable; default: all")
    parser.add_argument("--only", choices=list(PARTS), action="append", help="repeatable; default: all")
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each workload; default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON in place of tables")
    parser.add_argument(
        "--chart",
        type=Path,
        default=Path(__file__).parents[1] / "build" / "speed.svg",
        metavar="SVG",
        help="where to draw the calls' speed-up; default: build/speed.svg",
    )
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.seconds < math.inf:
        parser.error("--rounds and --seconds must be positive")
    if not args.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {args.chart.parent}")
    if args.link == ["delayed"] and "calls" not in (args.only or PARTS):
        parser.error("only the calls are timed on the delayed link")
    if args.only == ["training"] and "host" not in (args.link or LINKS):
        parser.error("training is timed only on the host link")
    if args.only == ["stripes"] and "tcp" not in (args.link or LINKS):
        parser.error("stripes are timed only on the tcp link")
    return args


def main() -> None:
    args = parse_arguments()
    if not args.json:
        print(f"{len(os.sched_getaffinity(0))} cores, torch {torch.__version__}", flush=True)
    report: dict[str, dict[str, dict[str, Figures]]] = {}
    for link in args.link or LINKS:
        for part in args.only or PARTS:
            if (link == "delayed" and part != "calls") or (link != "host" and part == "training"):
                continue
            if link != "tcp" and part == "stripes":
                continue
            if link == "delayed" and not delay.is_possible():
                print("No delayed link: it needs user namespaces, /dev/net/tun and ip.", file=sys.stderr)
                continue
            measure, show = PARTS[part]
            report.setdefault(link, {})[part] = figures = measure(link, args.rounds, args.seconds)
            if not args.json:
                show(link, figures)
    if args.json:
        print(json.dumps(report, indent=2))
    if calls := {link: parts["calls"] for link, parts in report.items() if "calls" in parts}:
        draw_chart(calls, args.chart)
        print(f"\nThe chart is in {args.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
