"""Runs workers here for the controller of a mesh. Start it once on each machine, with any launcher.

It and its workers end when the controller does. Unless they share a home directory, both need the same
TENSORWAY_SECRET.
"""

from __future__ import annotations

import argparse
import os
import sys

from .. import Error
from ..rpc._rendezvous import LAUNCHERS
from ._shared.hosts import serve_controller


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tensorway.mesh.host", description=__doc__)
    parser.add_argument(
        "--controller",
        required=True,
        metavar="URL",
        help="its Context's `listen`, such as tcp://10.0.0.1:29600",
    )
    ranks = (os.environ.get(name) for name, _ in LAUNCHERS)
    parser.add_argument(
        "--rank",
        type=int,
        default=next(filter(None, ranks), "0"),
        help="hosts are handed out in this order; by default the launcher's",
    )
    parser.add_argument(
        "--timeout", type=float, default=1800, metavar="S", help="how long to wait for the controller"
    )
    arguments = parser.parse_args()
    try:
        if not serve_controller(arguments.controller, arguments.rank, arguments.timeout):
            sys.exit("tensorway.mesh.host: the controller is lost")
    except Error as error:
        sys.exit(f"tensorway.mesh.host: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
