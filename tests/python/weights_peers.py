"""Publishers and subscribers in processes of their own, and a model whose every version is known."""

import os
import socket
from contextlib import contextmanager

import numpy as np
from harness import PATIENCE, PROCESSES

from tensorway import weights

MIB = 1 << 20
# As if each process had a host of its own, and the default settings.
TCP = {"transports": ["tls"], "channels": ["basic"]}


_reserved = []


def free_url():
    """The port stays bound, without listening, so that the kernel gives it to nobody who asks for any."""
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"tcp://127.0.0.1:{holder.getsockname()[1]}"


def model(value=0, mib=4):
    """Each element says which version it belongs to."""
    return {f"layer{index}": np.full(mib * MIB // 16, value, np.int32) for index in range(4)}


def part_of_model(mib, rank, world_size):
    """A rank's arrays, and the same as shards."""
    tensors = model(0, mib // world_size)
    return tensors, {
        name: weights.Shard(array, [rank * array.size], [world_size * array.size])
        for name, array in tensors.items()
    }


def fill(tensors, value):
    for array in tensors.values():
        array[...] = value


def values_in(tensors):
    return {int(extreme) for array in tensors.values() for extreme in (array.min(), array.max())}


def publish_all(stack, *by_rank):
    """Publishes version 1 from a rank for each mapping, and returns the publishers."""
    ranks = []
    for rank, tensors in enumerate(by_rank):
        url = ranks[0].url if ranks else None
        ranks.append(stack.enter_context(weights.Publisher(tensors, url, rank=rank, world_size=len(by_rank))))
        ranks[-1].publish()
    return ranks


def fetch(url, tensors, **options):
    with weights.Subscriber(url, tensors, **options) as subscriber:
        subscriber.update(timeout=PATIENCE)
        return subscriber.metrics()


class Trainer:
    """Holds its rank's rows of `model`. Version n has the value n + `bias`."""

    def __init__(self, url, mib=4, bias=0, rank=0, world_size=1, **config):
        self.bias, self.version = bias, 0
        self.tensors, shards = part_of_model(mib, rank, world_size)
        self.publisher = weights.Publisher(shards, url, rank=rank, world_size=world_size, **config)

    def step(self):
        fill(self.tensors, self.version + 1 + self.bias)
        self.version = self.publisher.publish()
        return self.version

    def train(self):
        while True:
            self.step()

    def metrics(self):
        return self.publisher.metrics()


class Copy:
    def __init__(self, url, mib=4, rank=0, world_size=1, **config):
        self.tensors, shards = part_of_model(mib, rank, world_size)
        self.subscriber = weights.Subscriber(url, shards, **config)

    def update(self, version=None):
        """The version, and the values that the tensors then have."""
        return self.subscriber.update(version, PATIENCE), values_in(self.tensors)

    def prefetch(self):
        return self.subscriber.prefetch().wait(PATIENCE)

    def metrics(self):
        return self.subscriber.metrics()


def _serve(connection, kind, args, config):
    served = kind(*args, **config)
    connection.send(os.getpid())
    while True:
        method, args = connection.recv()
        connection.send(getattr(served, method)(*args))


class Remote:
    """Runs the methods of an object in another process."""

    def __init__(self, process, connection):
        self.process, self.connection = process, connection
        self.pid = self.result()

    def start(self, method, *args):
        self.connection.send((method, args))

    def result(self):
        assert self.connection.poll(PATIENCE), "the process hangs"
        return self.connection.recv()

    def call(self, method, *args):
        self.start(method, *args)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.join()


@contextmanager
def remote(kind, *args, **config):
    here, there = PROCESSES.Pipe()
    process = PROCESSES.Process(target=_serve, args=(there, kind, args, config))
    process.start()
    there.close()
    try:
        yield Remote(process, here)
    finally:
        process.kill()
        process.join()
