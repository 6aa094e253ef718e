"""The programs of test_wheel.py, each of which runs in an environment of its own: ROLE FRAMEWORK ARG...

A program takes each step when it reads a line, and prints a line when the step is done.
"""

import pickle
import ssl  # noqa: F401 (so the system's OpenSSL is loaded beside the wheel's)
import sys
import threading

import numpy as np

import tensorway
from tensorway import weights

ROLE, FRAMEWORK, *ARGUMENTS = sys.argv[1:]
RANKS = 2
PATIENCE = 120

if FRAMEWORK == "torch":
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    own, taken = torch.tensor, torch.from_dlpack
elif FRAMEWORK == "jax":
    import jax.numpy as jnp

    own, taken = jnp.array, jnp.from_dlpack
else:
    own, taken = np.array, np.from_dlpack


def target_like(array):
    """JAX's arrays cannot be written, so its programs receive into NumPy's."""
    return np.zeros_like(array) if FRAMEWORK == "jax" else own(np.zeros_like(array))


def model(version):
    """Its values are exact in bfloat16, and a few of them change with each version."""
    random = np.random.default_rng(0)
    shapes = {"embedding": (1001, 600), "projection": (6, 7), "norm": (5,), "plain": (3, 2)}
    arrays = {name: random.integers(-100, 100, shape).astype(np.float32) for name, shape in shapes.items()}
    for array in arrays.values():
        array.flat[::50] = version
    return arrays


def distributed(arrays, store, rank, placements):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return tensors | {name: distribute_tensor(tensors[name], mesh, [how]) for name, how in placements.items()}


def train(store, rank):
    """Publishes uneven `DTensor`s of two types, and a plain tensor."""
    rank = int(rank)
    placements = {"embedding": Shard(0), "projection": Shard(1), "norm": Replicate()}
    tensors = distributed(model(0), store, rank, placements)
    tensors["embedding"] = tensors["embedding"].bfloat16()
    url = input() if rank else None
    with weights.Publisher(tensors, url, rank=rank, world_size=RANKS) as publisher:
        print(publisher.url)
        for line in sys.stdin:
            for name, array in model(int(line)).items():
                value = torch.tensor(array)
                if name in placements:
                    value = distribute_tensor(value, tensors[name].device_mesh, [placements[name]])
                tensors[name].copy_(value)
            print(publisher.publish())
    dist.destroy_process_group()


def publish():
    """Replaces its arrays for each version, as JAX requires."""
    arrays = {name: own(array) for name, array in model(0).items()}
    with weights.Publisher(arrays) as publisher:
        print(publisher.url)
        for line in sys.stdin:
            arrays.update({name: own(array) for name, array in model(int(line)).items()})
            print(publisher.publish())


def subscribe(url, transport, store=None, rank=None):
    """With a store, into `DTensor`s that are cut otherwise than the trainer's."""
    if store:
        tensors = distributed(model(0), store, int(rank), {"embedding": Shard(1), "norm": Shard(0)})
    else:
        tensors = {name: target_like(array) for name, array in model(0).items()}
    with weights.Subscriber(url, tensors, transports=[transport]) as subscriber:
        for line in sys.stdin:
            version = subscriber.update(int(line), PATIENCE)
            for name, array in model(version).items():
                whole = tensors[name].full_tensor() if hasattr(tensors[name], "placements") else tensors[name]
                np.testing.assert_array_equal(np.asarray(whole), array)
            print(version)
        assert (subscriber.metrics()["bytes_from_shared_memory"] > 0) == (transport == "shm")
    if store:
        dist.destroy_process_group()


def serve():
    """Doubles the array of each client, and lets it get and put a new one."""
    with tensorway.Context() as context, context.listen() as listener:
        print(listener.url)
        for _ in sys.stdin:
            with listener.accept().wait(PATIENCE) as pipe:
                array = taken(pipe.receive(timeout=PATIENCE).arrays) * 2
                with context.expose(array, writable=True) as exposure:
                    pipe.send(array, pickle.dumps(exposure.handle)).wait()
                    exposure.next_notice().wait(PATIENCE)
                    print(float(array.sum()))
                pipe.send().wait()


def visit(url, transport):
    values = np.arange(1 << 18, dtype=np.float32)
    with tensorway.Context(transports=[transport]) as context, context.connect(url) as pipe:
        arrived = threading.Event()
        reply = pipe.next()
        reply.add_done_callback(lambda _: arrived.set())
        pipe.send(own(values)).wait()
        assert arrived.wait(PATIENCE)
        message = reply.wait().receive().wait()
        np.testing.assert_array_equal(np.asarray(taken(message.arrays)), values * 2)

        handle, target = pickle.loads(message.metadata), target_like(values)
        context.prepare_get(handle, target).wait().post().wait()
        np.testing.assert_array_equal(np.asarray(target), values * 2)
        context.prepare_put(handle, own(np.ones_like(values))).wait().post(b"done").wait()
        pipe.receive(timeout=PATIENCE)


globals()[ROLE](*ARGUMENTS)
assert ("torch" in sys.modules) == (FRAMEWORK == "torch")
assert tensorway.__file__.startswith(sys.prefix)
