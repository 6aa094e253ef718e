"""Builds tensorway from the bundle beside this script, tests and benchmarks it, and writes a report.

It needs no network. Each case runs in processes of its own, so one that fails or hangs stops no other.
"""

import argparse
import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
CASE_SECONDS = 60.0
KEPT_CHARACTERS = 4000
# These watch the free memory of the whole GPU, so nothing may run beside them.
ALONE = re.compile("GivesFreedMemoryBack|empty_cache")
SKIPPED = re.compile(r"(?:: Skipped\n|^SKIPPED \[\d+\] \S+ )(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str
    seconds: float
    output: str


class Check:
    """Each stage has a share of the time, counted from the start, so a slow one leaves room for others."""

    def __init__(self, folder: Path, report: Path, seconds: float, rehearsal: bool) -> None:
        self.folder, self.report, self.seconds, self.rehearsal = folder, report, seconds, rehearsal
        self.build = folder / "build"
        self.began = time.monotonic()
        self.stages: dict[str, list[Result]] = {}
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("TENSORWAY_")
        }
        self.prepend("PATH", self.build / "bin")
        self.prepend("PYTHONPATH", self.build / "python", folder / "python")

    def prepend(self, variable: str, *folders: Path) -> None:
        parts = [*map(str, folders), self.environment.get(variable, "")]
        self.environment[variable] = os.pathsep.join(filter(None, parts))

    def run(self, name: str, command: list[str], share: float, limit: float = CASE_SECONDS) -> Result:
        start = time.monotonic()
        limit = min(limit, self.began + share * self.seconds - start)
        if limit <= 0:
            return Result(name, "not run", 0, "its stage ran out of time")
        # A file, since a pipe would stay open for as long as any child lives.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.folder / "source",
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                return Result(name, "failed", 0, str(error))
            try:
                outcome = "passed" if process.wait(limit) == 0 else "failed"
            except subprocess.TimeoutExpired:
                outcome = "timed out"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output = log.read()
        if outcome == "passed" and (skipped := SKIPPED.search(output)):
            outcome, output = "skipped", skipped[1]
        return Result(name, outcome, time.monotonic() - start, output)

    def record(self, stage: str, result: Result) -> Result:
        self.stages.setdefault(stage, []).append(result)
        if result.outcome not in ("passed", "skipped") or not stage.endswith("tests"):
            print(f"{time.monotonic() - self.began:4.0f} s  {result.outcome}: {result.name}", flush=True)
        self.report.write_text(self.render())
        return result

    def run_cases(self, stage: str, cases: dict[str, list[str]], share: float) -> None:
        if not cases:
            self.record(stage, Result("finding the cases", "failed", 0, "there are none"))
        for name in filter(ALONE.search, cases):
            self.record(stage, self.run(name, cases[name], share))
        with ThreadPoolExecutor(max(2, min(CORES // 2, 8))) as pool:
            others = [name for name in cases if not ALONE.search(name)]
            for result in pool.map(lambda name: self.run(name, cases[name], share), others):
                self.record(stage, result)

    def summary(self) -> str:
        lines = []
        for stage, results in self.stages.items():
            counts = Counter(result.outcome for result in results)
            lines.append(f"- {stage}: {', '.join(f'{count} {outcome}' for outcome, count in counts.items())}")
        return "\n".join(lines)

    def render(self) -> str:
        revision = (self.folder / "revision").read_text().strip()
        where = "a rehearsal on the stand-in driver, without a GPU" if self.rehearsal else "on a GPU"
        parts = [
            f"# tensorway {revision}, {where}",
            f"After {time.monotonic() - self.began:.0f} s:",
            self.summary(),
        ]
        for stage, results in self.stages.items():
            parts.append(f"## {stage}")
            for result in results:
                parts.append(f"- {result.outcome}, {result.seconds:.1f} s: `{result.name}`")
                # The stand-in's timings mean nothing.
                dull = stage.endswith(("tests", "Build")) or (self.rehearsal and stage == "Benchmarks")
                if result.outcome != "passed" or not dull:
                    kept = result.output.strip()[-KEPT_CHARACTERS:]
                    parts.append("\n".join(f"      {line}" for line in kept.splitlines()))
        return "\n\n".join(parts) + "\n"

    def compile(self) -> None:
        system = self.folder / "system/usr"
        settings = [
            f"-DCMAKE_PREFIX_PATH={system};{self.folder / 'python/libucx'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            "-DCMAKE_BUILD_TYPE=Release",
            "-DTENSORWAY_BUILD_TORCH=ON",
            "-DTENSORWAY_BUILD_PYTHON=ON",
        ]
        # Torch's own NCCL, which is the one that a worker will have loaded.
        if (nvidia := importlib.util.find_spec("nvidia")) and nvidia.submodule_search_locations:
            settings.append(
                f"-DNCCL_ROOT={';'.join(f'{path}/nccl' for path in nvidia.submodule_search_locations)}"
            )
        # Where Debian keeps the part of OpenSSL's headers that depends on the processor.
        self.prepend("CPLUS_INCLUDE_PATH", *system.glob("include/*-linux-gnu"))
        targets = ["tensorway_python", "tensorway_command", "tensorway_plugins", "device_test"]
        targets += ["standin_torch"] * self.rehearsal
        for name, command in {
            "configure": ["cmake", "-GNinja", "-S.", f"-B{self.build}", *settings],
            "compile": ["ninja", "-C", str(self.build), f"-j{CORES}", "-k0", *targets],
        }.items():
            self.record("Build", self.run(name, command, 0.6, self.seconds))
        if self.rehearsal:
            self.prepend("LD_LIBRARY_PATH", self.build / "standin")

    def describe_host(self) -> None:
        versions = "import sys, torch; print(sys.version, torch.__version__)"
        commands = [[sys.executable, "-c", versions], ["tensorway", "doctor"]]
        for command in commands if self.rehearsal else [["nvidia-smi"], *commands]:
            self.record("Host", self.run(" ".join(command[-2:]), command, 0.65))

    def run_pytest(self, stage: str, selection: list[str], share: float) -> None:
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        listing = self.record(stage, self.run("listing", [*pytest, "--collect-only", *selection], share))
        names = [line for line in listing.output.splitlines() if "::test_" in line]
        # A little under the limit of a case, so that pytest can still say where it hangs.
        cases = {name: [*pytest, f"--timeout={CASE_SECONDS - 10}", name] for name in names}
        self.run_cases(stage, cases, share)

    def test_python(self) -> None:
        chosen = ["-k", "standin"] if self.rehearsal else ["-m", "gpu"]
        files = [
            f"tests/python/test_{name}.py"
            for name in ("devices", "backend_devices", "optim", "mesh_devices", "array_devices")
        ]
        self.run_pytest("Python tests", [*chosen, *files], 0.7)

    def test_pytorch(self) -> None:
        chosen = ["-k", "ParameterServer"] * self.rehearsal
        self.run_pytest("PyTorch's own tests", [*chosen, "tests/python/pytorch_suite.py"], 1)

    def test_cpp(self) -> None:
        # Death tests start the program again, without searching PATH.
        program = str(self.build / "bin/device_test")
        listing = self.record("C++ tests", self.run("listing", [program, "--gtest_list_tests"], 0.8))
        names, suite = [], ""
        for indent, word in re.findall(
            r"^(  )?(\w\S*)", listing.output * (listing.outcome == "passed"), re.MULTILINE
        ):
            if indent:
                names.append(suite + word)
            else:
                suite = word
        # Backends take turns, so that one which hangs throughout cannot use up the time of the others.
        names.sort(key=lambda name: re.sub(r".*_(gpu\d|cpu)_", "~", name))
        self.run_cases("C++ tests", {name: [program, f"--gtest_filter={name}"] for name in names}, 0.8)

    def benchmark(self) -> None:
        for part in ("pipes",) if self.rehearsal else ("pipes", "calls"):
            command = [sys.executable, "benchmarks/gpu.py", "--only", part]
            self.record("Benchmarks", self.run(part, command, 0.9, self.seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=7.8, help="it ends by then; default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in driver in place of a GPU")
    args = parser.parse_args()
    contents = Path(__file__).with_name("contents.tar.gz")
    if not contents.exists():
        parser.error(f"{contents} is missing: run the copy of this script that ./run gpu-bundle makes")
    try:
        args.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")

    with tempfile.TemporaryDirectory(prefix="tensorway-") as folder:
        check = Check(Path(folder), args.report, args.minutes * 60, args.rehearse)
        subprocess.run(["tar", "--extract", "--no-same-owner", "--file", contents, "-C", folder], check=True)
        check.compile()
        check.describe_host()
        check.test_python()
        check.test_cpp()
        check.benchmark()
        check.test_pytorch()
    print(f"{check.summary()}\nThe report is {args.report}")
    outcomes = {result.outcome for results in check.stages.values() for result in results}
    sys.exit(0 if outcomes <= {"passed", "skipped"} else 1)


if __name__ == "__main__":
    main()
