"""Builds tensorway from the bundle beside this script, tests and measures it, and writes a report.

It needs no network. Each case runs in processes of its own, so one that fails or hangs stops no other. The
build and the results are kept, so the next command goes on where this one has run out of time.
"""

import argparse
import contextlib
import filecmp
import hashlib
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import astuple, dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
CASE_SECONDS = 60.0
SMOKE_SECONDS = 30.0
MEASURING_SECONDS = 180.0
KEPT_CHARACTERS = 6000
FINE = "passed", "skipped"
# These watch the free memory of the whole GPU, so nothing may run beside them.
ALONE = re.compile("DeviceCache|empty_cache")
SKIPPED = re.compile(r"(?:: Skipped\n|^SKIPPED \[\d+\] \S+ )(.*)", re.MULTILINE)

SMOKE_CASES = "small_sizes", "split_messages", "both_directions", "slow_sending_stream"
SMOKE_FILTERS = {
    channel: ":".join(f"*Passes/{channel}_*_{case}" for case in SMOKE_CASES)
    for channel in ("cuda_ipc", "cuda_staged", "local", "nccl")
} | {
    "cuda_ipc, exposed memory": "Ipc.SendsPartsOfSeveralExposures:Ipc.KeepsRevoked*",
    "ucx gives way without RDMA": "Routing.Ucx*",
}

PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", "-p", "no:cacheprovider"]

TOOLS = ["tensorway_command", "tensorway_plugins"]
PYTHON = [*TOOLS, "tensorway_python", "tensorway_python_weights"]


@dataclass(frozen=True)
class Result:
    outcome: str
    seconds: float
    output: str


def unpack(contents: Path, folder: Path) -> bool:
    """Returns whether the bundle is new. Only files that differ get a new date, and so are built again."""
    stamp, digest = folder / "unpacked", hashlib.sha256(contents.read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return False
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        command = ["tar", "--extract", "--touch", "--no-same-owner", "--file", str(contents), "-C", scratch]
        subprocess.run(command, check=True)
        for fresh in Path(scratch).rglob("*"):
            old = folder / fresh.relative_to(scratch)
            if fresh.is_file() and old.is_file() and filecmp.cmp(fresh, old, shallow=False):
                shutil.copystat(old, fresh)
        for part in Path(scratch).iterdir():
            shutil.rmtree(folder / part.name, ignore_errors=True)
            part.replace(folder / part.name)
    stamp.write_text(digest)
    return True


class Check:
    """Only the main thread records results."""

    def __init__(self, folder: Path, report: Path, seconds: float, rehearsal: bool) -> None:
        self.folder, self.report, self.rehearsal = folder, report, rehearsal
        self.build = folder / "build"
        self.began = time.monotonic()
        self.deadline = self.began + seconds
        self.stored = folder / ("rehearsal.json" if rehearsal else "results.json")
        stored = json.loads(self.stored.read_text()) if self.stored.exists() else {}
        self.finished: set[str] = set(stored.pop("finished", []))
        self.results: dict[str, dict[str, Result]] = {
            stage: {name: Result(*fields) for name, fields in cases.items()}
            for stage, cases in stored.items()
        }
        self.stage = ""
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("TENSORWAY_")
        }
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        # Or JAX takes three quarters of the GPU, beside the other cases.
        self.environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        self.environment |= self.prepended("PATH", self.build / "bin", folder / "python/libucx/bin")
        self.environment |= self.prepended("PYTHONPATH", self.build / "python", folder / "python")
        # Where Debian keeps the part of OpenSSL's headers that depends on the processor.
        self.environment |= self.prepended(
            "CPLUS_INCLUDE_PATH", *folder.glob("system/usr/include/*-linux-gnu")
        )
        # Benchmarks and measurements ask for CUDA by name.
        self.as_cuda: dict[str, str] = {}
        if rehearsal:
            self.environment |= self.prepended("LD_LIBRARY_PATH", self.build / "standin")
            self.environment.setdefault("STANDIN_DEVICES", "1")
            self.as_cuda = self.prepended("PYTHONPATH", folder / "source/tests/standin/as_cuda")
            self.as_cuda["STANDIN_AS_CUDA"] = str(self.build / "standin/torch_device.so")

    def prepended(self, variable: str, *folders: Path) -> dict[str, str]:
        parts = [*map(str, folders), self.environment.get(variable, "")]
        return {variable: os.pathsep.join(filter(None, parts))}

    def run(self, command: list[str], limit: float = CASE_SECONDS, **variables: str) -> Result:
        start = time.monotonic()
        left = self.deadline - start
        if left <= 0:
            return Result("not run", 0, "")
        # A file, since a pipe would stay open for as long as any child lives.
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=self.folder / "source",
                    env=self.environment | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                return Result("failed", 0, str(error))
            try:
                outcome = "passed" if process.wait(min(limit, left)) == 0 else "failed"
            except subprocess.TimeoutExpired:
                outcome = "timed out" if limit <= left else "not run"
                # Ninja's compilers are in process groups of their own, which only it can end.
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output = log.read()
        return Result(outcome, time.monotonic() - start, output)

    def record(self, name: str, result: Result, shown: bool = False) -> Result:
        """The output of what has passed goes into the report only if it is to be `shown`."""
        kept = result.output.strip()[-KEPT_CHARACTERS:] if shown or result.outcome != "passed" else ""
        self.results.setdefault(self.stage, {})[name] = Result(result.outcome, result.seconds, kept)
        if self.stage == "smoke" or result.outcome in ("failed", "timed out"):
            print(f"{time.monotonic() - self.began:4.0f} s  {result.outcome}: {name}", flush=True)
        if result.outcome != "not run":
            self.save()
        return result

    def save(self) -> None:
        plain = {
            stage: {name: astuple(each) for name, each in cases.items()}
            for stage, cases in self.results.items()
        }
        self.stored.with_suffix(".new").write_text(json.dumps(plain | {"finished": sorted(self.finished)}))
        self.stored.with_suffix(".new").replace(self.stored)
        self.report.write_text(self.render())

    def is_due(self, name: str) -> bool:
        known = self.results.get(self.stage, {}).get(name)
        return known is None or known.outcome not in FINE

    def is_complete(self) -> bool:
        """Whether an earlier command has got through the stage, and found nothing wrong."""
        return self.stage in self.finished and set(self.outcomes([self.stage])) <= set(FINE)

    def show(self, name: str, command: list[str], /, **variables: str) -> None:
        if self.is_due(name):
            self.record(name, self.run(command, MEASURING_SECONDS, **variables), shown=True)

    def run_cases(self, cases: dict[str, list[str]], limit: float = CASE_SECONDS) -> None:
        def run(command: list[str]) -> Result:
            # So that work can pass a stream which a test has blocked.
            result = self.run(command, limit, CUDA_DEVICE_MAX_CONNECTIONS="32")
            skipped = SKIPPED.search(result.output) if result.outcome == "passed" else None
            return Result("skipped", result.seconds, skipped[1]) if skipped else result

        due = list(filter(self.is_due, cases))
        for name in filter(ALONE.search, due):
            self.record(name, run(cases[name]))
        with ThreadPoolExecutor(max(2, min(CORES // 2, 8))) as pool:
            running = {pool.submit(run, cases[name]): name for name in due if not ALONE.search(name)}
            for case in as_completed(running):
                self.record(running[case], case.result())

    def listed(self, command: list[str], names_in: Callable[[str], list[str]]) -> list[str]:
        listing = self.run(command)
        names = names_in(listing.output) if listing.outcome == "passed" else []
        if listing.outcome == "passed" and not names:
            listing = Result("failed", listing.seconds, "there are none")
        self.record("finding the cases", listing)
        return names

    def outcomes(self, stages: Iterable[str]) -> Counter[str]:
        return Counter(each.outcome for stage in stages for each in self.results.get(stage, {}).values())

    def summary(self) -> str:
        lines = []
        for stage in STAGES:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes([stage]).items())
            lines.append(f"- {stage}: {counts or 'not run'}")
        return "\n".join(lines)

    def render(self) -> str:
        revision = (self.folder / "revision").read_text().strip()
        where = (
            "a rehearsal on the stand-in driver, whose timings mean nothing" if self.rehearsal else "on a GPU"
        )
        parts = [f"# tensorway {revision}, {where}", self.summary()]
        for stage in filter(self.results.__contains__, STAGES):
            parts.append(f"## {stage}")
            for name, result in self.results[stage].items():
                parts.append(f"- {result.outcome}, {result.seconds:.1f} s: `{name}`")
                if result.output:
                    parts.append("\n".join(f"      {line}" for line in result.output.splitlines()))
        return "\n\n".join(parts) + "\n"

    def compile(self, targets: list[str]) -> bool:
        settings = [
            f"-DCMAKE_PREFIX_PATH={self.folder / 'system/usr'};{self.folder / 'python/libucx'}",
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
        if not (self.build / "build.ninja").exists():
            configured = self.run(["cmake", "-GNinja", "-S.", f"-B{self.build}", *settings], math.inf)
            if configured.outcome != "passed":
                self.record("build", configured)
                return False
        if self.rehearsal:
            targets = [*targets, "standin"] + ["standin_torch"] * ("tensorway_python" in targets)
        built = self.run(["ninja", "-C", str(self.build), f"-j{CORES}", *targets], math.inf)
        return self.record("build", built).outcome == "passed"

    def device_test(self, argument: str) -> list[str]:
        # Death tests start the program again, without searching PATH.
        return [str(self.build / "bin/device_test"), argument]

    def smoke(self) -> None:
        """Needs nothing that includes torch, which takes longest to build."""
        cases = {name: self.device_test(f"--gtest_filter={chosen}") for name, chosen in SMOKE_FILTERS.items()}
        self.run_cases(cases, SMOKE_SECONDS)
        if not self.rehearsal:
            self.show("nvidia-smi", ["nvidia-smi"])
        self.show("tensorway doctor", ["tensorway", "doctor"])
        self.show(
            "versions", [sys.executable, "-c", "import sys, torch; print(sys.version, torch.__version__)"]
        )

    def test_cpp(self) -> None:
        def names_in(listing: str) -> list[str]:
            names, suite = [], ""
            for indent, word in re.findall(r"^(  )?(\w\S*)", listing, re.MULTILINE):
                if indent:
                    names.append(suite + word)
                else:
                    suite = word
            # Backends take turns, so that one which hangs throughout cannot use up the time of the others.
            return sorted(names, key=lambda name: re.sub(r".*_(gpu\d|cpu)_", "~", name))

        names = self.listed(self.device_test("--gtest_list_tests"), names_in)
        self.run_cases({name: self.device_test(f"--gtest_filter={name}") for name in names})

    def run_pytest(self, *selection: str) -> None:
        names = self.listed(
            [*PYTEST, "--collect-only", *selection],
            lambda listing: [line for line in listing.splitlines() if "::test_" in line],
        )
        # A little under the limit of a case, so that pytest can still say where it hangs.
        self.run_cases({name: [*PYTEST, f"--timeout={CASE_SECONDS - 10}", name] for name in names})

    def test_python(self) -> None:
        tests = self.folder / "source/tests/python"
        files = [
            f"tests/python/{file.name}"
            for file in [*sorted(tests.glob("test_*devices.py")), tests / "test_optim.py"]
        ]
        self.run_pytest(*(["-k", "standin"] if self.rehearsal else ["-m", "gpu"]), *files)

    def test_pytorch(self) -> None:
        """Those that need more GPUs than there are bear the mark `skip`."""
        self.run_pytest("-m", "not skip", "tests/python/pytorch_suite.py")

    def time_gpu(self, part: str, *options: str) -> None:
        # Stock RPC calls the CUDA runtime, which finds no GPU on the stand-in.
        command = [sys.executable, "benchmarks/gpu.py", "--only", part, *options] + [
            "--without-stock"
        ] * self.rehearsal
        self.show(" ".join([part, *options]), command, **self.as_cuda)

    def benchmark(self) -> None:
        self.time_gpu("pipes")
        self.time_gpu("calls")

    def time_stripes(self) -> None:
        """Needs no GPU, but a GPU host has the cores on which stripes can show their gain."""
        self.show(f"stripes on {CORES} cores", [sys.executable, "benchmarks/stripes.py"])

    def measure(self) -> None:
        def of_driver(what: str, **variables: str) -> None:
            self.show(
                f"driver: {what}", [sys.executable, "tools/gpu/measure.py", what], **self.as_cuda, **variables
            )

        for what in "calls", "queues", "batches":
            of_driver(what)
        self.time_gpu("outboxes")
        for part in "pipes", "calls":
            self.time_gpu(part, "--busy")
        # The channel refuses this path, so UCX's own benchmark takes it, with an endpoint like the channel's.
        memory = "host" if self.rehearsal else "cuda"
        self.show(
            f"ucx: 256 MiB of {memory} memory over TCP",
            f"ucx_perftest -l -e -f -t tag_bw -m {memory} -s {256 << 20} -n 4 -w 1".split(),
            UCX_TLS="tcp" if self.rehearsal else "tcp,cuda_copy",
            UCX_NET_DEVICES="lo",
            UCX_PROTO_INFO="y",
            **self.prepended("LD_LIBRARY_PATH", self.folder / "python/libucx/lib"),
        )
        self.show(
            "cuda_staged: 256 MiB over TCP",
            ["tensorway", "bench", "--device", "cuda", "--sizes", "256MiB", "--transport", "tcp"],
            TENSORWAY_CHANNELS="cuda_staged,basic",
        )
        # Last, since its effect is undefined. The stand-in would fill all that memory.
        of_driver("freeing", STANDIN_MEMORY_MIB="256")


# In the order of their worth: what each has to build, and what it does.
STAGES: dict[str, tuple[list[str], Callable[[Check], None]]] = {
    "smoke": ([*TOOLS, "device_test"], Check.smoke),
    "stripes": (PYTHON, Check.time_stripes),
    "benchmarks": (PYTHON, Check.benchmark),
    "python": (PYTHON, Check.test_python),
    "cpp": ([*TOOLS, "device_test"], Check.test_cpp),
    "measurements": (PYTHON, Check.measure),
    "pytorch": (PYTHON, Check.test_pytorch),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STAGES, action="append", metavar="STAGE", help=", ".join(STAGES))
    parser.add_argument("--again", action="store_true", help="also repeat what has passed")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("~/.cache/tensorway-gpu-check"),
        help="keeps the build and the results; default: %(default)s",
    )
    parser.add_argument("--minutes", type=float, default=9, help="it ends by then; default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="use the stand-in driver in place of a GPU")
    args = parser.parse_args()
    contents, folder = Path(__file__).with_name("contents.tar.gz"), args.folder.expanduser().resolve()
    if not contents.exists():
        parser.error(f"{contents} is missing: run the copy of this script that ./run gpu-bundle makes")
    try:
        args.report.write_text("")
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / "unpacked").exists():
            parser.error(f"{folder} holds other files; give --folder one that is new or empty")
        (folder / "unpacked").touch()
    except OSError as error:
        parser.error(f"cannot write the report or the folder: {error}")

    if unpack(contents, folder):
        for results in folder.glob("*.json"):
            results.unlink()
    check = Check(folder, args.report, args.minutes * 60, args.rehearse)
    chosen = args.only or list(STAGES)
    for check.stage in chosen:
        if args.again:
            check.results.pop(check.stage, None)
            check.finished.discard(check.stage)
        targets, run = STAGES[check.stage]
        if not check.is_complete() and check.compile(targets):
            run(check)
            check.finished.add(check.stage)
        check.save()
    print(f"{check.summary()}\nThe report is {args.report}")
    outcomes = check.outcomes(chosen)
    if outcomes["not run"]:
        print("Time ran out. The same command goes on from here.")
    # Without the smoke stage's verdicts, the absence of failures says nothing.
    undecided = "smoke" in chosen and check.outcomes(["smoke"])["not run"]
    sys.exit(1 if outcomes["failed"] or outcomes["timed out"] or undecided else 0)


if __name__ == "__main__":
    main()
