"""Shows that the device tests have teeth: takes out one wait for a device at a time, and expects a failure.

Run it after ./run test, as: ./run exec python tests/standin/mutate.py [NAME...]
The checkout and its build stay as they are. test_mutants.py checks that the list is complete.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/release"
LIBRARY = "lib/libtensorway.so"
EXTENSION = "python/tensorway/rpc/_native*.so"


def plugin(name):
    return f"lib/tensorway/{name}.so"


def cpp(pattern):
    return ["bin/device_test", "--gtest_fail_fast", f"--gtest_filter={pattern}"]


def python(words, files="test_*_on_devices.py"):
    return [
        sys.executable,
        "-m",
        "pytest",
        "-x",
        "-k",
        f"standin and {words}",
        *sorted((ROOT / "tests/python").glob(files)),
    ]


# Name: the file, its text, what replaces that, what it is linked into, and the tests that must notice.
MUTANTS = {
    "send waits for its stream": (
        "core/src/pipe/pipe_impl.cc",
        "context_->record_stream_events(envelope.buffers)",
        "nullptr",
        LIBRARY,
        cpp("*cuda_ipc*stream*"),
    ),
    "receive waits for its stream": (
        "core/src/pipe/pipe_impl.cc",
        "context_->record_stream_events(targets)",
        "nullptr",
        LIBRARY,
        cpp("*cuda_ipc*stream*"),
    ),
    "a post waits for its stream": (
        "core/src/one_sided/client.cc",
        "client.context->record_stream_events(prepared.buffers)",
        "nullptr",
        LIBRARY,
        cpp("*cuda_ipc*get_and_put"),
    ),
    "an exposure waits for its stream": (
        "core/src/one_sided/exposure.cc",
        "context_.record_stream_events(buffers)",
        "nullptr",
        LIBRARY,
        cpp("*cuda_ipc*get_and_put"),
    ),
    "a result in place waits for its target's stream": (
        "rpc/src/device_placement.cc",
        "record_events(delivery.targets)",
        "nullptr",
        LIBRARY,
        python("in_place"),
    ),
    "an operator follows its arguments while it waits for references": (
        "rpc/torch/src/server.cc",
        "handover_.take();",
        "",
        EXTENSION,
        python("references"),
    ),
    "a mark is polled": (
        "core/src/stream_events.cc",
        " && events_.back()->done()",
        "",
        LIBRARY,
        cpp("*cuda_staged*stream*"),
    ),
    "copies end with their event": (
        "core/src/engine/offload.cc",
        "*end && !(*end)->done()",
        "false",
        LIBRARY,
        cpp("*cuda_ipc*sizes"),
    ),
    "cuda_ipc waits for its copies": (
        "channels/plugins/cuda_ipc/cuda_ipc.cc",
        "return start_copies(",
        "return NOT_AWAITED + start_copies(",
        plugin("cuda_ipc"),
        cpp("*cuda_ipc*sizes"),
    ),
    "cuda_staged waits for its copies": (
        "channels/plugins/cuda_staged/cuda_staged.cc",
        "return start_copies(",
        "return NOT_AWAITED + start_copies(",
        plugin("cuda_staged"),
        cpp("*cuda_staged*sizes"),
    ),
    "local waits for its copy": (
        "channels/src/local/local.cc",
        "copied = start_copies(",
        "copied = NOT_AWAITED + start_copies(",
        LIBRARY,
        cpp("*local*sizes"),
    ),
    "nccl waits for its kernel": (
        "channels/plugins/nccl/communicator.cc",
        "!finished_ || finished_->done()",
        "true",
        plugin("nccl"),
        cpp("*nccl*sizes"),
    ),
    "nccl records only behind its kernel": (
        "channels/plugins/nccl/communicator.cc",
        "if (state == ncclInProgress) return false;",
        "if (state == ncclInProgress && (!groups_.empty() || !joined_)) return false;",
        plugin("nccl"),
        cpp("*nccl*sizes"),
    ),
    "a cached block waits for its last uses": (
        "channels/plugins/cuda/block_cache.cc",
        "std::ranges::all_of(last_uses, &Event::done)",
        "true",
        plugin("cuda"),
        cpp("DeviceAgent*"),
    ),
    "calls and responses wait for their streams": (
        "rpc/src/device_placement.cc",
        "return record_events(tensors);",
        "return nullptr;",
        LIBRARY,
        cpp("DeviceAgent*"),
    ),
    "an arrival waits for its memory's last user": (
        "rpc/src/protocol.cc",
        "agent.placement().record_events(allocated)",
        "nullptr",
        LIBRARY,
        cpp("DeviceAgent*"),
    ),
    "a request is recorded on the handler's stream": (
        "rpc/src/device_placement.cc",
        "streams_->use(tensors);",
        "",
        LIBRARY,
        cpp("DeviceAgent*"),
    ),
    "a handover makes the taker wait": (
        "rpc/src/streams.cc",
        "runtime.wait(device, runtime.current_stream(device), *event);",
        "(void)runtime;",
        LIBRARY,
        cpp("DeviceAgent*"),
    ),
    "a handover is recorded on the taker's stream": (
        "rpc/src/streams.cc",
        "streams_->use(tensors_);",
        "",
        LIBRARY,
        cpp("DeviceAgent*"),
    ),
    "torch's events are polled": (
        "rpc/torch/src/common/devices.cc",
        "event_->query()",
        "true",
        EXTENSION,
        python("slow_kernel"),
    ),
    "torch's streams wait": (
        "rpc/torch/src/common/devices.cc",
        "event_->block(stream);",
        "(void)stream;",
        EXTENSION,
        python("callbacks"),
    ),
    "a result is recorded on the waiter's stream": (
        "rpc/torch/src/common/devices.cc",
        "runtime->record_use(buffer, runtime->current_stream(buffer.device));",
        "",
        EXTENSION,
        python("recycled"),
    ),
    "a view's base is recorded for packing": (
        "rpc/torch/src/codec/strided.cc",
        "storage_for_use(buffer_of(part.storage));",
        "{}",
        EXTENSION,
        python("packing"),
    ),
    "a tied target waits for its copy": (
        "python/src/pipes/streams.cc",
        "copied && !copied->done()",
        "false",
        "python/tensorway/_core*.so",
        python("tied", "test_array_devices.py"),
    ),
    "a waiter follows a future's value": (
        "python/src/future.cc",
        "handover_.take();\n    return value_",
        "return value_",
        EXTENSION,
        python("(callbacks or waiter)"),
    ),
    "a waiter follows a future's error": (
        "python/src/future.cc",
        "handover_.take();\n    const auto* unencoded",
        "const auto* unencoded",
        EXTENSION,
        python("callbacks"),
    ),
    "a callback follows the one before": (
        "python/src/future.cc",
        "callback_work_.take();",
        "",
        EXTENSION,
        python("callbacks"),
    ),
}

NOT_AWAITED = """#include <functional>
struct NotAwaited {} NOT_AWAITED;
inline std::function<bool()> operator+(NotAwaited, const std::function<bool()>&) {
  return [] { return true; };
}
"""


def commands_for(target):
    listing = subprocess.check_output(["ninja", "-C", BUILD, "-t", "commands", target], text=True)
    return listing.splitlines()


def build_mutant(copy, file, old, new, product):
    """Compiles the changed file, and links it ahead of the original or in its place."""
    source = ROOT / file
    target = str(next(BUILD.glob(product)).relative_to(BUILD))
    *others, link = commands_for(target)
    changed, mutant = copy / source.name, copy / "mutant.o"
    changed.write_text(NOT_AWAITED + source.read_text().replace(old, new))
    for words in map(shlex.split, others):
        if words[-2:] == ["-c", str(source)]:
            break
        if (
            "/Unity/" in words[-1]
            and words[-2] == "-c"
            and str(source) in (unit := Path(words[-1]).read_text())
        ):
            (copy / "unit.cc").write_text(unit.replace(str(source), str(changed)))
            changed = copy / "unit.cc"
            break
    original = words[words.index("-o") + 1]
    flags = words[: words.index("-MD")]
    subprocess.run(
        [*flags, "-w", "-O0", f"-I{source.parent}", "-c", changed, "-o", mutant], cwd=BUILD, check=True
    )
    link = link.replace(original, "").replace(f"-o {target}", f"-o {copy / target} {mutant}")
    subprocess.run(link, shell=True, cwd=BUILD, check=True)


def passes(copy, command):
    variables = {"LD_LIBRARY_PATH": f"{copy}/lib:{copy}/standin", "PYTHONPATH": f"{copy}/python"}
    # Streams that share a queue would wait for each other by accident.
    variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    command = ["timeout", "--signal=KILL", "120", *command]
    return subprocess.run(command, cwd=copy, env=os.environ | variables, capture_output=True).returncode == 0


def main():
    survivors = 0
    sound = set()
    for name in sys.argv[1:] or MUTANTS:
        file, old, new, product, command = MUTANTS[name]
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder)
            for part in "bin", "lib", "python/tensorway", "standin":
                shutil.copytree(BUILD / part, copy / part)
            if tuple(command) not in sound and not passes(copy, command):
                sys.exit(f"the tests for '{name}' fail even without a change")
            sound.add(tuple(command))
            build_mutant(copy, file, old, new, product)
            survived = passes(copy, command)
        survivors += survived
        print(f"{'SURVIVED' if survived else 'caught'}: {name}", flush=True)
    sys.exit(1 if survivors else 0)


if __name__ == "__main__":
    main()
