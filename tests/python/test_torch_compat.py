"""`_torch_compat.py` is the one module that uses torch's private names."""

import ast
from pathlib import Path

import pytest
from harness import run_script

PACKAGE = Path(__file__).parents[2] / "python" / "tensorway"
# Underscored names that the standard library documents.
STANDARD = {"_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def names_defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def foreign_private_names(tree, own):
    """Private imports from torch, and private attributes that are torch's or that `own` lacks."""
    for node in ast.walk(tree):
        paths = []
        match node:
            case ast.Import(names=names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names, level=0):
                paths = [f"{module}.{alias.name}" for alias in names]
            case (
                ast.Attribute(attr=name)
                | ast.Call(func=ast.Name(id="getattr" | "setattr"), args=[_, ast.Constant(str(name)), *_])
            ) if is_private(name):
                if name not in own | STANDARD or ast.unparse(node).startswith("torch."):
                    yield node.lineno, name
        for path in paths:
            if path.partition(".")[0] == "torch" and any(map(is_private, path.split("."))):
                yield node.lineno, path


def test_no_other_module_uses_a_private_name_of_torch():
    files = [file for file in PACKAGE.rglob("*.py") if file.name != "_torch_compat.py"]
    # The extension points that these implement are themselves private, and have tests of their own.
    files = [file for file in files if file.parent.name != "integrations"]
    trees = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in files}
    own = {name for tree in trees.values() for name in names_defined_in(tree)} | {file.stem for file in files}
    found = [
        f"{file}:{line}: {name}"
        for file, tree in trees.items()
        for line, name in foreign_private_names(tree, own)
    ]
    assert len(trees) > 1
    assert not found, "\n".join(["move these to _torch_compat.py:", *found])


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch import _C",
        "torch._ours",
        "tensor._version",
        "getattr(operator, '_schema')",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(foreign_private_names(ast.parse(source), {"_ours"}))


def test_a_missing_name_stops_only_the_part_that_needs_it():
    run = run_script("""
        import torch
        del torch._C._dispatch_has_kernel
        import tensorway
        with tensorway.Context() as context, context.expose(torch.ones(2), writable=True):
            print("exposed")
        import tensorway.rpc
    """)
    error = run.stderr.splitlines()[-1]
    assert run.stdout == "exposed\n"
    assert error.startswith("ImportError: tensorway (rpc) cannot use torch")
    assert "_dispatch_has_kernel" in error
