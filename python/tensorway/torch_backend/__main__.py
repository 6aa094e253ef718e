"""Runs a program on the tensorway backend, along with every Python process that it starts."""

import os
import sys
from pathlib import Path

USAGE = """\
usage: python -m tensorway.torch_backend SCRIPT [ARG...]
       python -m tensorway.torch_backend -m MODULE [ARG...]

Runs the program as python would, with tensorway wherever it would use TensorPipe."""


def main() -> None:
    program = sys.argv[1:]
    if program[:1] in (["-h"], ["--help"]):
        return print(USAGE)
    if not program or (program[0].startswith("-") and program[0] not in ("-m", "-c")):
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit(
            "tensorway.torch_backend works through PYTHONPATH and site, so it cannot run under -E, -I or -S"
        )

    startup = str(Path(__file__).with_name("_startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    # The same command line, with the program in the place of this module: "-um NAME" leaves "-u".
    *flags, module = sys.orig_argv[1 : -len(program)]
    last = (module if module.startswith("-") else flags.pop()).partition("m")[0]
    os.execv(sys.executable, [sys.executable, *flags, *([last] if last != "-" else []), *program])


if __name__ == "__main__":
    main()
