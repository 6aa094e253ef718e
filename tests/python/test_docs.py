"""The manual's code runs, its links lead somewhere, and its messages exist."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import pytest
from harness import run_script

ROOT = Path(__file__).parents[2]
PAGES = {
    str(page.relative_to(ROOT).with_suffix("")).removeprefix("docs/"): page
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
}
GUIDES = ["README", *sorted(page for page in PAGES if page.startswith("guides/"))]

ONE_WORKER = """
import torch
from tensorway import rpc
rpc.init_rpc("worker1", None, 0, 1, rpc.BackendOptions(init_method="file://STORE", interface="lo"))
"""
# What comes before and after the blocks of each page, which together are one program.
SETTINGS = {
    "README": ("", ""),
    "actors": (ONE_WORKER, "rpc.shutdown()"),
    "configuration": ("", "assert options.settings['transports'] == ['tls']"),
    "failures": ("from tensorway import rpc", ""),
    "mesh": ("", ""),
    "metrics": (ONE_WORKER, "assert 'tensorway_route_info' in text"),
    "migration": ("import os\nos.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT='0')", "rpc.shutdown()"),
    "profiling": (ONE_WORKER + "update, gradients = torch.neg, torch.ones(2)", "open('trace.json')"),
    "python": (ONE_WORKER, "assert options.device_maps"),
    "references": (ONE_WORKER, "assert total == rows.to_here().sum()"),
    "training": (
        ONE_WORKER
        + """
inputs, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
parameters, batches = [rpc.RRef(weight)], [inputs] * 2
loss_of = lambda batch: rpc.rpc_sync("worker1", torch.matmul, (batch, weight)).sum()
""",
        "assert gradient.sum() == 8 and weight.max() < 1 and torch.load('optimizer.pt')['state']",
    ),
    "transfers": ("", ""),
    "weights": ("", ""),
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def check_prints(source, output):
    promised = re.findall(r"print\(.*\)  # (.*)", source)
    assert not promised or output.splitlines() == promised


def snippets(page):
    """The Python blocks that are not files of a guide."""
    return [block for block in blocks(page, "python") if not re.match(r"# \w+\.py", block)]


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_prints_what_it_says(page, tmp_path):
    command = [sys.executable, ROOT / "tests/failure/guide_hosts.py", PAGES[page], "--quick"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    if output.startswith("skipped"):
        pytest.skip(output)


# tests/integrations runs the page that needs other frameworks.
@pytest.mark.parametrize("page", sorted(filter(snippets, PAGES.keys() - {"integrations"})))
def test_the_python_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = SETTINGS[page]
    source = "\n".join([before, *snippets(page), after])
    store = str(tmp_path / "store")
    run = run_script(source.replace("STORE", store).replace("/shared/group", store), TENSORWAY_INTERFACE="lo")
    assert run.returncode == 0, run.stderr
    check_prints(source, run.stdout)


def bare(code):
    return re.sub(r"\s+", "", re.sub(r"(^|\s)(//|# ).*", "", code))


@pytest.mark.parametrize("language", ["cpp", "cmake"])
def test_other_code_is_taken_from_files_that_the_tests_build(language):
    pattern = "*.cc" if language == "cpp" else "CMakeLists.txt"
    files = [bare(file.read_text()) for top in ("examples", "tests") for file in (ROOT / top).rglob(pattern)]
    found = [block for page in PAGES for block in blocks(page, language)]
    assert found
    for block in found:
        assert any(all(bare(line) in file for line in block.splitlines()) for file in files), block


def test_configuration_files_load(tmp_path):
    for block in blocks("configuration", "toml"):
        (tmp_path / "job.toml").write_text(block.replace("eth0", "lo"))
        subprocess.run(["tensorway", "doctor", "--config", tmp_path / "job.toml"], check=True)


def test_links_lead_to_files_and_headings():
    for page in PAGES.values():
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_the_site_and_the_readme_list_every_page():
    navigation, readme = (ROOT / "mkdocs.yml").read_text(), PAGES["README"].read_text()
    for name, page in PAGES.items():
        path = str(page.relative_to(ROOT))
        assert f" {path}\n" in navigation
        assert name.startswith(("api/", "README")) or f"({path})" in readme


@pytest.mark.parametrize("name", ["", ".autograd", ".mesh", ".optim", ".rpc", ".torch_backend", ".weights"])
def test_public_names_have_docstrings_and_a_page(name):
    module = importlib.import_module(f"tensorway{name}")
    assert any(f"::: {module.__name__}\n" in page.read_text() for page in PAGES.values())
    public = {name: getattr(module, name) for name in module.__all__}
    for name, kind in list(public.items()):
        for base in getattr(kind, "__mro__", ()):
            # The reference takes an extension's docstrings from its stub.
            if base.__module__.startswith("tensorway") and not base.__module__.endswith("._native"):
                public |= {
                    f"{name}.{key}": getattr(kind, key)
                    for key, member in vars(base).items()
                    if not key.startswith("_") and isinstance(member, property | FunctionType)
                }
    assert [name for name, value in public.items() if not value.__doc__] == []


def test_the_messages_of_the_troubleshooting_page_exist():
    folders = "builtin", "channels", "core", "python", "rpc", "transports"
    files = [
        file
        for top in folders
        for file in (ROOT / top).rglob("*")
        if file.suffix in (".cc", ".h", ".py", ".txt")
    ]
    source = re.sub(r'"\s*\n\s*f?"', "", "".join(file.read_text() for file in files))
    cells = re.findall(r"^\| (`.*?`) \|", PAGES["troubleshooting"].read_text(), re.MULTILINE)
    messages = re.findall("`(.*?)`", "".join(cells))
    assert messages
    assert [message for message in messages if message not in source] == []
