"""Python runs this at the start of each process under `python -m tensorway.torch_backend`.

It imports neither torch nor tensorway: most processes that a job starts never call `init_rpc`.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType


def _redirect_tensorpipe(registry: ModuleType) -> None:
    init_backend = registry.init_backend

    def init_ours(backend: object, *args: object, **kwargs: object) -> object:
        if getattr(backend, "name", None) == "TENSORPIPE":
            importlib.import_module("tensorway.torch_backend")
            backend = registry.BackendType.TENSORWAY
        return init_backend(backend, *args, **kwargs)

    vars(registry)["init_backend"] = init_ours


class _ImportHook:
    """Sees every import, and redirects TensorPipe to us once torch's backend registry has loaded."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch.distributed.rpc.backend_registry":
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_redirect(module: ModuleType) -> None:
                execute(module)
                _redirect_tensorpipe(module)

            vars(spec.loader)["exec_module"] = execute_and_redirect
        return spec


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != here])
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _ImportHook)
_run_shadowed_sitecustomize()
