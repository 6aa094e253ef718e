"""`DTensor`s at both ends: FSDP2, tensor parallelism and both, with uneven and empty shards."""

import pytest
import torch
import torch.distributed as dist
from harness import PATIENCE, run_workers
from weights_peers import TCP, free_url

import tensorway
from tensorway import weights

RANKS = 4


def check_dtensors(rank, store, url):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    line, grid = (
        init_device_mesh("cpu", (RANKS,)),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
    )
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict(
        {
            name: torch.nn.Linear(6, rows)
            for name, rows in [("fsdp", 5), ("tp", 7), ("both", 10), ("row", 3), ("few", 2)]
        }
    )
    wholes = {name: tensor.clone() for name, tensor in layers.state_dict().items()}
    styles = {name: ColwiseParallel() for name in ("tp", "both", "few")} | {"row": RowwiseParallel()}
    parallelize_module(layers, grid["tp"], styles)
    fully_shard(layers["fsdp"], mesh=line)
    for name in "both", "row", "few":
        fully_shard(layers[name], mesh=grid["dp"])
    sources = dict(layers.state_dict())
    wholes["twice"] = torch.randn(3, 5)
    sources["twice"] = distribute_tensor(wholes["twice"], grid, [Shard(1), Shard(1)])

    plain = {name: torch.zeros_like(whole, dtype=torch.bfloat16) for name, whole in wholes.items()}
    sharded = {
        name: distribute_tensor(torch.zeros_like(whole), grid, [Replicate(), Shard(whole.ndim - 1)])
        for name, whole in wholes.items()
    }
    with (
        weights.Publisher(sources, url, rank=rank, world_size=RANKS) as publisher,
        weights.Subscriber(url, plain) as first,
        weights.Subscriber(url, sharded, **TCP) as second,
    ):
        for version in 1, 2:
            publisher.publish()
            assert first.update(version, PATIENCE) == second.update(version, PATIENCE) == version
            for name, whole in wholes.items():
                assert torch.equal(plain[name], whole.bfloat16()), name
                assert torch.equal(sharded[name].full_tensor(), whole), name
                whole.mul_(2)
                sources[name].mul_(2)
    with pytest.raises(tensorway.InvalidArgument, match=r'tensor "sum".*redistribute'):
        weights.Publisher({"sum": DTensor.from_local(torch.ones(2), line, [Partial()])})
    dist.destroy_process_group()


def test_dtensors(tmp_path):
    run_workers(check_dtensors, RANKS, tmp_path / "store", free_url())
