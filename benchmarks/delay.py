"""Two network namespaces, joined by a link that delays each packet.

Many kernels lack netem, so each namespace has a TUN device, and a process carries the packets between them.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import select
import socket
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from groups import FORK, Figures, in_processes

DELAY_S = 0.001
INTERFACE = "delayed"
# Large packets keep the carrier from being the bottleneck.
MTU = 65_000
CLONE_NEWUSER, CLONE_NEWNET = 0x1000_0000, 0x4000_0000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x4004_54CA, 0x1, 0x1000


def _enter_namespace(rank: int) -> int:
    """Moves this process, which must have one thread, into a new namespace. Returns its end of the link."""
    user = os.getuid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), IFF_TUN | IFF_NO_PI))
    steps = f"""link set lo up
        address add 10.78.0.{rank + 1}/24 dev {INTERFACE}
        link set {INTERFACE} mtu {MTU} up"""
    path = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, env=path, check=True)
    return device


def _probe(rank: int, store: str) -> Figures:
    try:
        _enter_namespace(rank)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return {"possible": 1}


def is_possible() -> bool:
    return bool(in_processes(1, _probe))


def plug_in(rank: int, socket_of_link: socket.socket) -> None:
    socket.send_fds(socket_of_link, [b"."], [_enter_namespace(rank)])


def _carry(plugs: socket.socket) -> None:
    ends = [socket.recv_fds(plugs, 1, 1)[1][0] for _ in range(2)]
    under_way: deque[tuple[float, int, bytes]] = deque()
    while True:
        patience = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for end in select.select(ends, [], [], patience)[0]:
            under_way.append((time.monotonic() + DELAY_S, ends[end == ends[0]], os.read(end, MTU)))
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])


@contextmanager
def delayed_link() -> Iterator[socket.socket]:
    """Gives the socket that two processes pass to `plug_in`."""
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    carrier = FORK.Process(target=_carry, args=(ours,), daemon=True)
    carrier.start()
    with ours, theirs:
        try:
            yield theirs
        finally:
            carrier.kill()
            carrier.join()
