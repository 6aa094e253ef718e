"""Follows a page of the manual as a reader would, on the hosts node0 and node1, which are network namespaces.

A Python block that starts with `# NAME.py` is (part of) that file. A `text` block is the expected output of
the shell blocks before it in its section, which run at the same time, as in separate terminals; `...` in it
stands for any text. A shell block runs on node0 unless it starts with `# On node1`. One that is introduced by
"Once it" waits until the block before it has printed something.

Usage, in an empty folder: guide_hosts.py PAGE [--quick]
With --quick it leaves out the section "Run ... on one host", whose program the next section runs on two.
"""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from network import Network, enter_namespaces, shell

PATIENCE = 120


def write_files(page):
    for source, name in re.findall(r"^```python\n(# (\w+\.py).*?)^```", page, re.MULTILINE | re.DOTALL):
        with open(name, "a") as file:
            file.write(source)


def steps_of(page):
    """Yields each step's commands, each with whether it waits for the one before, and its expected output."""
    commands, waits = [], False
    for match in re.finditer(r"^```(\w+)\n(.*?)^```|^## |^Once it ", page, re.MULTILINE | re.DOTALL):
        if match[1] == "sh":
            commands.append((match[2], waits))
        elif match[1] == "text":
            yield commands, match[2]
        if match[1] == "text" or match[0] == "## ":
            commands = []
        waits = match[0] == "Once it "


def start(network, command, log):
    host = int(command.startswith("# On node1"))
    environment = os.environ | {"HOME": os.path.abspath(f"home{host}"), "TENSORWAY_HOST_ID": f"node{host}"}
    os.makedirs(environment["HOME"], exist_ok=True)
    if command.startswith("# On node"):
        environment["TENSORWAY_SECRET"] = "5e" * 32
    script = f"hostname node{host}\n{command}wait"
    # `timeout` ends the command's processes even if this one is killed.
    launcher = [*network.launcher(host), "unshare", "--uts", "timeout", str(PATIENCE)]
    with open(f"{log}.out", "w") as out, open(f"{log}.err", "w") as err:
        return subprocess.Popen(
            [*launcher, "bash", "-ec", script],
            env=environment,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )


def printed(logs, suffix):
    return "".join(Path(f"{log}.{suffix}").read_text() for log in logs)


def run_step(network, commands, expected):
    processes, deadline = [], time.monotonic() + PATIENCE
    try:
        for index, (command, waits) in enumerate(commands):
            while waits and not (printed([index - 1], "out") or printed([index - 1], "err")):
                assert time.monotonic() < deadline, "the first command printed nothing"
                time.sleep(0.01)
            processes.append(start(network, command, index))
        statuses = [process.wait(deadline - time.monotonic()) for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
        print(printed(range(len(processes)), "err"), file=sys.stderr)
    output = printed(range(len(processes)), "out")
    pattern = re.escape(expected).replace(re.escape("...\n"), ".*").replace(re.escape("..."), ".*")
    assert not any(statuses) and re.fullmatch(pattern, output, re.DOTALL), f"{commands}: {statuses}\n{output}"


def main():
    if obstacle := enter_namespaces():
        return print(f"skipped: network namespaces cannot be made: {obstacle}")
    network = Network(2)
    names = [f"{network.address(host)} node{host}\n" for host in range(2)]
    Path("hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
    # There is no name server here, and torch would wait 5 s for one at each connection.
    Path("nsswitch.conf").write_text("hosts: files\n")
    shell("for file in hosts nsswitch.conf; do mount --bind $file /etc/$file; done")
    page = Path(sys.argv[1]).read_text()
    write_files(page)
    if sys.argv[2:] == ["--quick"]:
        page = re.sub(r"^## Run \w+ on one host.*?(?=^## )", "", page, flags=re.MULTILINE | re.DOTALL)
    steps = list(steps_of(page))
    assert steps
    for commands, expected in steps:
        run_step(network, commands, expected)


if __name__ == "__main__":
    main()
