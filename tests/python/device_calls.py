"""What the tests of calls with tensors on a device share. They run on real GPUs, or else on the stand-in."""

import torch
from devices import Gpus
from harness import join

from tensorway import rpc

COUNT = 1 << 18


def pair_main(rank, kind, folder, check, prepare, abrupt, settings):
    if prepare:
        prepare()
    gpus = Gpus(kind)
    maps = {"w1": {gpus[0]: gpus[1]}} if rank == 0 else {}
    join(rank, 2, folder, **{"device_maps": maps} | settings)
    if rank == 0:
        check(gpus)
    rpc.shutdown(graceful=not (abrupt and rank == 0))


def full(value, device, count=COUNT):
    return torch.empty(count, device=device).fill_(value)


def values(tensor):
    return tensor.cpu().unique().tolist()


def describe(tensor):
    return tensor.device, values(tensor)


def slowly_filled(gpus, device, value):
    tensor = full(-1, device)
    gpus.slow_kernel(device)
    return tensor.fill_(value)
