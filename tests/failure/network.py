"""Hosts that are network namespaces, joined by a router whose links can be cut.

Everything is made inside a private user, mount and network namespace, and goes when this process does.
"""

import os
import shutil
import subprocess
import sys

PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"
PRIVATE = ["unshare", "--map-root-user", "--net", "--mount"]
INSIDE = "CHAOS_HAS_ITS_NAMESPACES"


def shell(script):
    done = subprocess.run(["sh", "-ec", script], env={"PATH": PATH}, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip())
    return done.stdout


def enter_namespaces():
    """Runs this program again inside them. Returns None there, or else why they cannot be made."""
    if INSIDE in os.environ:
        return None
    probe = (
        "ip link add name one type veth peer name two; nft add table ip probe; ss; mount -t tmpfs none /run"
    )
    try:
        shell(f"{' '.join(PRIVATE)} sh -ec '{probe}'")
    except RuntimeError as error:
        return str(error)
    os.execvpe(PRIVATE[0], [*PRIVATE, sys.executable, *sys.argv], os.environ | {INSIDE: "1"})


class Loopback:
    """One host, with nothing to cut."""

    def address(self, host):
        return "127.0.0.1"

    def launcher(self, host):
        return []

    def mend(self):
        pass


class Network:
    def __init__(self, hosts):
        assert INSIDE in os.environ
        self.hosts = hosts
        shell("""
            mount -t tmpfs none /run
            echo 1 >/proc/sys/net/ipv4/ip_forward
            nft 'add table ip chaos; add chain ip chaos cuts { type filter hook forward priority 0; }'
        """)
        for host in range(hosts):
            shell(f"""
                ip netns add host{host}
                ip link add to{host} type veth peer name eth0 netns host{host}
                ip address add 10.77.{host}.1/24 dev to{host}
                ip link set to{host} up
                ip -n host{host} address add {self.address(host)}/24 dev eth0
                ip -n host{host} link set eth0 up
                ip -n host{host} link set lo up
                ip -n host{host} route add default via 10.77.{host}.1
            """)
        # The kernel reports a carrier up to a second later, and until then UCX passes the interface over.
        for host in range(hosts):
            shell(f"until ip -n host{host} link show eth0 | grep -q 'state UP'; do sleep 0.01; done")

    def address(self, host):
        return f"10.77.{host}.2"

    def launcher(self, host):
        return [shutil.which("nsenter", path=PATH), f"--net=/run/netns/host{host}"]

    def cut(self, rule):
        shell(f"nft add rule ip chaos cuts {rule}")

    def mend(self):
        shell("nft flush chain ip chaos cuts")

    def connections(self, host):
        """Those to other hosts, as (address, port, peer's address, peer's port)."""
        lines = shell(f"ip netns exec host{host} ss -Htn state established").splitlines()
        ends = [(*line.split()[2].split(":"), *line.split()[3].split(":")) for line in lines]
        return sorted(end for end in ends if end[0] != end[2])
