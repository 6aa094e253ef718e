"""Kills, stops, restarts and cuts off workers that exchange checked traffic. chaos_worker.cc has the checks.

A round is traffic with faults at random moments. With the faults still in force, every operation must end.
Then they are mended, and every worker must reach every other. After some rounds the group shuts down, under
one more fault, and a new one starts. The seed decides the faults and the traffic, but not the scheduling.
"""

import argparse
import os
import random
import select
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack

from network import Loopback, Network, enter_namespaces

HOSTS = 3
WORKERS = 5
PEER_TIMEOUT = 1.0
PATIENCE = 60
SETTINGS = [{}, {"TENSORWAY_CHANNELS": "local,shm,basic"}, {"TENSORWAY_TRANSPORTS": "tcp"}]
STRIPED = {"TENSORWAY_CHANNELS": "striped", "TENSORWAY_STRIPES": "3", "TENSORWAY_IO_THREADS": "2"}


class Worker:
    def __init__(self, name, command, variables, tally):
        self.process = subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self.name, self.tally = name, tally
        self.stopped = False
        self.unanswered = []
        self.introduced = False

    def tell(self, word):
        self.check()
        self.process.stdin.write(word.encode() + b"\n")
        self.unanswered.append(word)

    def catch_up(self):
        while self.unanswered:
            word = self.unanswered.pop(0)
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"{self.name} hangs in {word}"
            line = self.process.stdout.readline()
            assert line, f"{self.name} has ended with {self.process.wait()} in {word}"
            self.introduced, right, lost, other, longest = map(int, line.split())
            self.tally.update({"right": right, "peer lost": lost, "other errors": other})
            self.tally["longest ms"] = max(self.tally["longest ms"], longest)

    def check(self):
        assert self.process.poll() is None, f"{self.name} has ended with {self.process.returncode}"

    def set_stopped(self, stopped):
        self.stopped = stopped
        self.process.send_signal(signal.SIGSTOP if stopped else signal.SIGCONT)

    def end(self):
        self.process.kill()
        self.process.communicate()


class Group:
    def __init__(self, program, kind, network, chance, tally, stripes):
        self.program, self.kind, self.network, self.chance, self.tally = program, kind, network, chance, tally
        self.settings = chance.choice(SETTINGS)
        if stripes:
            self.settings = STRIPED | {"TENSORWAY_TRANSPORTS": stripes}
        self.workers = {}
        self.ports = free_ports() if isinstance(network, Loopback) else list(range(7000, 7000 + WORKERS))
        self.faults = [self.kill, self.kill, self.restart, self.stop, self.stop, self.resume]
        if isinstance(network, Network):
            self.faults += [self.partition, self.drop_one_way, self.cut_connection, self.reset, self.mend]

    def url(self, index):
        return f"tcp://{self.network.address(index % HOSTS)}:{self.ports[index]}"

    def start(self, index):
        host = index % HOSTS if isinstance(self.network, Network) else 0
        variables = self.settings | {
            "TENSORWAY_HOST_ID": f"host{host}",
            "TENSORWAY_PEER_TIMEOUT_S": str(PEER_TIMEOUT),
            "TENSORWAY_SECRET": "chaos",
            "TENSORWAY_LOG": os.environ.get("TENSORWAY_LOG", "off"),
        }
        arguments = [self.chance.getrandbits(63), self.kind, index, *map(self.url, range(WORKERS))]
        command = [*self.network.launcher(host), self.program, *map(str, arguments)]
        self.workers[index] = Worker(f"w{index}", command, variables, self.tally)
        return self.workers[index]

    def running(self):
        return [worker for worker in self.workers.values() if not worker.stopped]

    def tell_all(self, word):
        for worker in self.running():
            worker.tell(word)
        for worker in self.running():
            worker.catch_up()

    def kill(self):
        if len(self.workers) > 2:
            worker = self.workers.pop(self.chance.choice(sorted(self.workers)))
            worker.check()
            worker.end()

    def restart(self):
        self.kill()
        index = self.chance.choice(sorted(set(range(WORKERS)) - set(self.workers)))
        contact = self.chance.choice(sorted(self.workers))
        worker = self.start(index)
        if self.kind == "open":
            worker.tell(self.url(contact))
        worker.tell("go")

    def stop(self):
        self.chance.choice(list(self.workers.values())).set_stopped(True)

    def resume(self):
        for worker in self.workers.values():
            worker.set_stopped(False)

    def two_hosts(self):
        return [self.network.address(host) for host in self.chance.sample(range(HOSTS), 2)]

    def partition(self):
        both = "{{ {}, {} }}".format(*self.two_hosts())
        self.network.cut(f"ip saddr {both} ip daddr {both} drop")

    def drop_one_way(self):
        self.network.cut("ip saddr {} ip daddr {} drop".format(*self.two_hosts()))

    def reset(self):
        self.network.cut(
            "ip saddr {} ip daddr {} meta l4proto tcp reject with tcp reset".format(*self.two_hosts())
        )

    def cut_connection(self):
        """As a firewall does that forgets one. It may be a pipe's control connection or that for tensors."""
        connections, place = self.network.connections(self.chance.randrange(HOSTS)), self.chance.random()
        if connections:
            ends = connections[int(place * len(connections))]
            for way in ends, ends[2:] + ends[:2]:
                self.network.cut("ip saddr {} tcp sport {} ip daddr {} tcp dport {} drop".format(*way))

    def mend(self):
        self.network.mend()

    def inflict(self, fault):
        self.tally[fault.__name__] += 1
        fault()

    def recover(self):
        self.mend()
        self.resume()
        self.tell_all("drain")
        for index in sorted(set(range(WORKERS)) - set(self.workers)):
            self.start(index)
        self.tell_all("wake")
        # Only one that nobody has met yet is helped, and by a single contact.
        met = [index for index, worker in self.workers.items() if worker.introduced] or [0]
        for worker in self.workers.values():
            if self.kind == "open" and not worker.introduced:
                worker.tell(self.url(met[0]))
                worker.catch_up()
        self.tell_all("settle")

    def play(self, rounds, faults):
        for _ in range(rounds):
            self.recover()
            self.tell_all("go")
            for fault in self.chance.sample(self.faults, min(faults, len(self.faults))):
                time.sleep(self.chance.expovariate(3 / PEER_TIMEOUT))
                self.inflict(fault)
            time.sleep(PEER_TIMEOUT / 5)
            self.tell_all("drain")
        self.recover()
        self.inflict(self.chance.choice([fault for fault in self.faults if fault != self.restart]))
        self.tell_all("leave")
        for worker in self.running():
            assert worker.process.wait(PATIENCE) == 0, f"{worker.name} did not exit cleanly"

    def close(self):
        for worker in self.workers.values():
            worker.end()


def free_ports():
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(WORKERS)
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the built chaos_worker")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--group", choices=["fixed", "open"], help="by default, the seed chooses")
    parser.add_argument("--minutes", type=float, default=0, help="go on with the next seeds for this long")
    parser.add_argument(
        "--stripes", choices=["tcp", "tls"], help="send all tensors over stripes of this kind"
    )
    options = parser.parse_args()

    obstacle = enter_namespaces()
    if obstacle:
        print(f"no links are cut, because network namespaces cannot be made: {obstacle}")
    network = Loopback() if obstacle else Network(HOSTS)
    tally, seed, end = Counter(), options.seed, time.monotonic() + 60 * options.minutes
    while seed == options.seed or time.monotonic() < end:
        chance = random.Random(seed)
        drawn = chance.choice(["fixed", "open"])
        group = Group(options.program, options.group or drawn, network, chance, tally, options.stripes)
        try:
            group.play(rounds=2, faults=6)
        except BaseException:
            print(f"to repeat: {sys.argv[0]} {options.program} --group {group.kind} --seed {seed}")
            raise
        finally:
            group.close()
        seed += 1
    print(f"seeds {options.seed} to {seed - 1}:", ", ".join(f"{key} {count}" for key, count in tally.items()))
    assert tally["right"] > 0


if __name__ == "__main__":
    main()
