"""Let the virtual environment in ``sys.argv[1]`` use the torch of the interpreter that runs this.

``--system-site-packages`` cannot do that when the torch is itself in a virtual environment.
"""

import importlib.util
import site
import sys
import sysconfig
from pathlib import Path


def main() -> None:
    venv = Path(sys.argv[1])
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no torch")
    home = Path(spec.origin).parent.parent
    print(f"run: using the torch in {home}")

    sites = {*site.getsitepackages(), site.getusersitepackages()}
    folders = dict.fromkeys([str(home), *(folder for folder in sys.path if folder in sites)])
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", vars={"base": str(venv)}))
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in folders]
    (packages / "shared_torch.pth").write_text("".join(lines))

    # The user's own torchrun would start workers that lack this environment's packages.
    torchrun = venv / "bin" / "torchrun"
    torchrun.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)


if __name__ == "__main__":
    main()
