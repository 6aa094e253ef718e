"""What a router between two hosts can see and do, with default settings. The argument names the check."""

import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
from network import Network, enter_namespaces, shell

import tensorway

TIMEOUT = 90
ADDRESS, ROUTER, PORT = "10.77.1.2", "10.77.0.1", 29600
URL = f"tcp://{ADDRESS}:{PORT}"
TEXT = b"readable"
COUNT = 1 << 17
SIZE = COUNT * len(TEXT)
TLS_HANDSHAKE, TLS_ALERT = b"\x16\x03", b"\x15\x03"
PLAIN_OPENING = b"TENSORWY" + (1).to_bytes(4, "little") + (99).to_bytes(4, "little") + bytes(16)

# What runs on the hosts. Host 1 listens, and host 0 dials.

kept = {}


def enter_host(host):
    os.environ["TENSORWAY_HOST_ID"] = f"host{host}"
    with open(f"/run/netns/host{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def payload():
    return np.frombuffer(bytearray(TEXT * COUNT), np.int64)


def listen(**settings):
    kept["context"] = tensorway.Context(**settings)
    kept["listener"] = kept["context"].listen(URL)
    kept["exposure"] = kept["context"].expose(payload(), writable=True)
    return kept["exposure"].handle


def echo_all():
    """Returns how many messages came, each of them intact, and the error that ended the pipe."""
    pipe, count = kept["listener"].accept().wait(TIMEOUT), 0
    try:
        while True:
            message = pipe.receive(timeout=TIMEOUT)
            assert message.metadata == TEXT + bytes([count])
            assert np.array_equal(message.arrays, payload())
            count += 1
            pipe.send(message.arrays, TEXT)
    except tensorway.Error as error:
        return count, type(error).__name__


def send(url, count, handle=None, **settings):
    """Returns the error that stopped it, if any, and the addresses on which this host was listening."""
    with tensorway.Context(**settings) as context:
        try:
            pipe = context.connect(url)
            for index in range(count):
                pipe.send(payload(), TEXT + bytes([index]))
                assert np.array_equal(pipe.receive(timeout=TIMEOUT).arrays, payload())
        except tensorway.Error as error:
            return f"{type(error).__name__}: {error}", None
        if handle is not None:
            got = np.zeros(COUNT, np.int64)
            context.prepare_get(handle, got).wait().post(notice=TEXT).wait()
            context.prepare_put(handle, got).wait().post(notice=TEXT).wait()
            assert np.array_equal(got, payload())
        return None, (listening_addresses(0), listening_addresses(1))


def accepts_nothing():
    with suppress(TimeoutError):
        kept["listener"].accept().wait(0)
        return False
    return True


def close():
    kept["context"].close()


def identity(value):
    return value


def call(rank):
    import torch

    from tensorway import rpc

    options = rpc.BackendOptions(init_method=URL)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    tensor = torch.from_numpy(payload())
    text, answer = rpc.rpc_sync(1 - rank, identity, ((TEXT, tensor),))
    assert text == TEXT and torch.equal(answer, tensor)
    rpc.shutdown()


def control_a_mesh():
    import torch

    from tensorway import mesh

    class Reporter:
        def report(self, text):
            return text, os.environ["NCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"]

    with mesh.Context(listen=f"tcp://10.77.0.2:{PORT}") as context:
        world = mesh.world_mesh(context, context.request_hosts(1, TIMEOUT), gpu_per_host=2)
        assert world.spawn(Reporter).report(TEXT * COUNT).result(TIMEOUT)[0] == (
            TEXT * COUNT,
            "=eth0",
            "eth0",
        )
        with mesh.active_mesh(world):
            words = torch.full((COUNT,), int.from_bytes(TEXT, "little")).reduce("gpu", "max")
            fetched = mesh.fetch_shard(words).result(TIMEOUT)
        assert fetched.numpy().tobytes() == TEXT * COUNT
        return listening_addresses(1)


def listening_addresses(host):
    """One for each listening socket."""
    lines = shell(f"nsenter --net=/run/netns/host{host} ss -Hltn").splitlines()
    return [line.split()[3].rpartition(":")[0] for line in lines]


# What runs on the router.


@contextmanager
def capture():
    """Gives a buffer that gets every packet to and from host 0."""
    every_protocol = 3
    packets = bytearray()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 20)
        tap.bind(("to0", every_protocol))
        tap.settimeout(0.1)
        done = threading.Event()

        def record():
            while True:
                try:
                    packets.extend(tap.recv(1 << 17))
                except TimeoutError:
                    if done.is_set():
                        return

        recorder = threading.Thread(target=record)
        recorder.start()
        try:
            yield packets
        finally:
            done.set()
            recorder.join()


def expect_encrypted(packets):
    # The kernel drops packets while the recorder lags, so a capture may hold only a part.
    assert len(packets) > 100_000 and TLS_HANDSHAKE in packets
    assert TEXT not in packets and b"TENSORWY" not in packets


@contextmanager
def proxy(change):
    """Passes connections on to host 1. Each TLS record of the dialler's goes through `change`."""

    def pass_on(source, target, records):
        with suppress(OSError), source.makefile("rb") as stream:
            while header := stream.read(5):
                record = header + stream.read(int.from_bytes(header[3:], "big"))
                if records is not None:
                    records.append(record)
                    record = change(records)
                target.sendall(record)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while True:
                near, far = door.accept()[0], socket.create_connection((ADDRESS, PORT))
                sessions.append([])
                for ends in (near, far, sessions[-1]), (far, near, None):
                    threading.Thread(target=pass_on, args=ends, daemon=True).start()

    sessions = []
    with socket.create_server((ROUTER, 0)) as door:
        threading.Thread(target=serve, daemon=True).start()
        yield f"tcp://{ROUTER}:{door.getsockname()[1]}", sessions


def answer_to(request):
    """All that host 1 sends before it hangs up."""
    answer = b""
    with socket.create_connection((ADDRESS, PORT), TIMEOUT) as stranger, suppress(ConnectionError):
        stranger.sendall(request)
        while more := stranger.recv(1 << 16):
            answer += more
    return answer


def check_pipes(dialler, listener, network):
    def traffic(**settings):
        with capture() as packets:
            handle = listener.submit(listen, **settings).result(TIMEOUT)
            echoed = listener.submit(echo_all)
            assert dialler.submit(send, URL, 2, handle, **settings).result(TIMEOUT)[0] is None
            assert echoed.result(TIMEOUT) == (2, "Closed")
            listener.submit(close).result(TIMEOUT)
        return packets

    assert TEXT * 100 in traffic(transports=["shm", "tcp"])
    expect_encrypted(traffic())
    # Each end says that it is on the other's host.
    expect_encrypted(traffic(host_id="same", log="off"))


def check_tampering(dialler, listener, network):
    def in_second_message(change):
        def apply(records):
            before = sum(map(len, records[:-1]))
            return change(records) if before <= SIZE * 3 // 2 < before + len(records[-1]) else records[-1]

        return apply

    listener.submit(listen, log="off").result(TIMEOUT)
    for change in [
        lambda records: records[-1][:-100] + bytes([records[-1][-100] ^ 1]) + records[-1][-99:],
        lambda records: records[-2] + records[-1],
        lambda records: b"",
    ]:
        with proxy(in_second_message(change)) as (url, _):
            echoed = listener.submit(echo_all)
            assert dialler.submit(send, url, 3).result(TIMEOUT)[0].startswith("PeerLost")
            assert echoed.result(TIMEOUT) == (1, "PeerLost")

    with proxy(lambda records: records[-1]) as (url, sessions):
        echoed = listener.submit(echo_all)
        assert dialler.submit(send, url, 1).result(TIMEOUT)[0] is None
        assert echoed.result(TIMEOUT) == (1, "Closed")
    assert answer_to(b"".join(sessions[0])).startswith(TLS_HANDSHAKE)
    assert listener.submit(accepts_nothing).result(TIMEOUT)


def check_downgrade(dialler, listener, network):
    listener.submit(listen, log="off").result(TIMEOUT)
    alert = answer_to(PLAIN_OPENING)
    assert len(alert) == 7 and alert.startswith(TLS_ALERT)
    error, _ = dialler.submit(send, URL, 1, transports=["shm", "tcp"]).result(TIMEOUT)
    assert error.startswith("InvalidArgument") and "it speaks TLS" in error and "TRANSPORTS" in error

    for answer, cause in (PLAIN_OPENING, "does not speak TLS"), (alert, "TLS"), (b"", "PeerLost"):
        with socket.create_server((ROUTER, 0)) as door:
            sent = dialler.submit(send, f"tcp://{ROUTER}:{door.getsockname()[1]}", 1)
            with door.accept()[0] as impostor:
                impostor.sendall(answer)
                impostor.shutdown(socket.SHUT_WR)
                assert impostor.recv(1 << 16).startswith(TLS_HANDSHAKE)
                assert cause in sent.result(TIMEOUT)[0]
            door.setblocking(False)
            with suppress(BlockingIOError):
                raise AssertionError(f"it dialled again: {door.accept()}")


def check_rpc(dialler, listener, network):
    with capture() as packets:
        for worker in [listener.submit(call, 0), dialler.submit(call, 1)]:
            worker.result(TIMEOUT)
    expect_encrypted(packets)


def check_mesh(dialler, listener, network):
    command = [sys.executable, "-m", "tensorway.mesh.host", "--controller", f"tcp://10.77.0.2:{PORT}"]
    environment = os.environ | {"TENSORWAY_HOST_ID": "host1"}
    with capture() as packets, subprocess.Popen([*network.launcher(1), *command], env=environment) as host:
        try:
            addresses = dialler.submit(control_a_mesh).result(2 * TIMEOUT)
        finally:
            host.kill()
    expect_encrypted(packets)
    # The host's agent, and for each worker an agent and Gloo.
    assert len(addresses) >= 5 and set(addresses) == {ADDRESS}


def check_ucx(dialler, listener, network):
    listener.submit(listen, channels=["ucx"]).result(TIMEOUT)
    echoed = listener.submit(echo_all)
    error, addresses = dialler.submit(send, URL, 1, channels=["ucx"]).result(TIMEOUT)
    if error is not None and "this tensorway lacks" in error:
        return print(f"skipped: {error}")
    assert error is None, (error, echoed.result(TIMEOUT))
    assert [set(each) for each in addresses] == [{network.address(0)}, {ADDRESS}]


def main():
    if obstacle := enter_namespaces():
        return print(f"skipped: network namespaces cannot be made: {obstacle}")
    network = Network(2)
    for host in 0, 1:
        # A second network, which is not the job's.
        shell(f"""
            ip link add other{host} type veth peer name aux0 netns host{host}
            ip link set other{host} up
            ip -n host{host} address add 10.88.{host}.2/24 dev aux0
            ip -n host{host} link set aux0 up
        """)
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TENSORWAY_INTERFACE":
        os.environ.pop(name, None)
    os.environ["TENSORWAY_SECRET"] = "weak"
    spawn = multiprocessing.get_context("spawn")
    try:
        hosts = [ProcessPoolExecutor(1, spawn, enter_host, (host,)) for host in (0, 1)]
        globals()[f"check_{sys.argv[1]}"](*hosts, network)
        print("passed")
    finally:
        for child in multiprocessing.active_children():
            child.kill()


if __name__ == "__main__":
    main()
