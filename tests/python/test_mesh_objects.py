"""`DeviceMesh.spawn`."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import PATIENCE, until
from meshes import fail_where, fetch_all, next_line, numbers, wait_for_file
from torch import nn

from tensorway import mesh


class Runner:
    def __init__(self, kept=None):
        self.kept = kept

    def run(self, function, *args):
        return function(self, *args)


def run(handle, function, *args):
    return handle.run(function, *args).result(PATIENCE)


def total(self, ranks, dim, failing=None):
    if (number := 2 * ranks.rank("host") + ranks.rank("gpu")) == failing:
        raise ArithmeticError("as asked")
    dist.all_reduce(value := torch.tensor(number), group=ranks.group(dim))
    return value.item()


def test_methods_run_in_order_on_each_ranks_shard(world, tmp_path):
    class Collector:
        def __init__(self, first, *, scale):
            self.seen, self.scale = [first.item()], scale

        def add(self, shard):
            self.seen += (shard[shard > 1] * self.scale).tolist()

        def __call__(self):
            return self.seen

    number = numbers(world)
    collector = world.spawn(Collector, number * 1, scale=10)
    wait_for_file(torch.tensor(True), tmp_path / "go")
    first = collector.add(number)
    collector.add(shard=number.add_(1))
    with mesh.active_mesh(None):
        last = collector()
    assert not first.done()
    (tmp_path / "go").touch()
    assert last.result(PATIENCE) == [[0], [1, 20], [2, 20, 30], [3, 30, 40]]
    assert first.result(PATIENCE) == [None] * 4


def test_wrong_calls_are_refused_at_once(world):
    handle = world(host=0).spawn(Runner)
    with pytest.raises(AttributeError, match="no method 'walk'"):
        handle.walk()
    with pytest.raises(TypeError, match=r"Runner\.run cannot take argument function: .*another mesh"):
        handle.run(torch.ones(1))
    with pytest.raises(TypeError, match="missing a required argument"):
        handle.run()
    with pytest.raises(TypeError, match="takes a class"):
        world.spawn(3)
    assert run(handle, lambda self: self.kept) == [None, None]


def test_the_constructors_tensors_are_shared_and_local_ones_are_copied(world):
    def step(self, rate):
        self.kept(torch.ones(1)).backward()
        torch.optim.SGD(self.kept.parameters(), rate.item()).step()
        return self.kept.weight

    with mesh.active_mesh(None):
        local, rate = nn.Linear(1, 1, bias=False), torch.tensor(0.5)
        nn.init.ones_(local.weight)
    shared = mesh.replicate(local)
    for model in shared, local:
        assert [each.item() for each in run(world.spawn(Runner, model), step, rate)] == [0.5] * 4
    assert (shared.weight.item(), local.weight.item()) == (0.5, 1)


def test_a_method_gets_a_copy_that_it_must_not_write(world):
    handle, value = world.spawn(Runner), torch.ones(())
    run(handle, lambda self, shard: setattr(self, "kept", shard), value)
    value += 1
    assert run(handle, lambda self: self.kept.item()) == [1] * 4
    with pytest.raises(mesh.RemoteException, match=r"run wrote argument args\[0\]"):
        run(handle, lambda self, shard: shard.zero_(), value)
    assert value.item() == 2


def test_a_method_has_the_callers_modes_and_its_own_default_dtype(world):
    handle = world.spawn(Runner)
    with torch.no_grad(), torch.autocast("cpu"):
        modes = run(handle, lambda self: (torch.is_grad_enabled(), (torch.eye(1) @ torch.eye(1)).dtype))
    assert modes == [(False, torch.bfloat16)] * 4
    run(handle, lambda self: torch.set_default_dtype(torch.float64))
    assert torch.ones(1).tolist() == [1]
    assert run(handle, lambda self: torch.ones(1).dtype) == [torch.float64] * 4


def test_groups_follow_the_dimensions_and_the_default_has_all_ranks(world):
    handle, part = world.spawn(Runner), world(host=1).spawn(Runner)
    assert run(handle, total, world, "gpu") == [1, 1, 5, 5]
    run(part, lambda self, ranks: ranks.group("gpu").size(), world(host=1))
    assert run(handle, total, world, "host") == [2, 4, 2, 4]
    for each, size in (handle, 4), (part, 2):
        assert run(each, lambda self: (dist.get_rank(), dist.get_world_size())) == [
            (rank, size) for rank in range(size)
        ]
    with pytest.raises(mesh.RemoteException, match="only ranks on which"):
        run(part, total, world, "host")


@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize("cause", ["method", "argument"])
def test_a_failure_on_one_rank_ends_the_collectives_of_the_others(world, connected, cause):
    shared = torch.ones(1)
    handle = world.spawn(Runner, shared)
    if connected:
        run(handle, total, world, "gpu")
    if cause == "method":
        line = next_line()
        failed = handle.run(total, world, "gpu", 3)
    else:
        line = next_line()
        bad = fail_where(numbers(world) == 3, torch.ones(1))
        failed = handle.run(lambda self, ranks, _: total(self, ranks, "gpu"), world, bad)
    later = handle.run(id)
    for future in failed, later, mesh.fetch_shard(shared):
        error = future.exception(PATIENCE)
        assert (error.rank, error.controller_frames[-1].lineno) == (3, line)
        assert "as asked" in error.worker_traceback
    assert run(world.spawn(Runner), total, world, "gpu") == [1, 1, 5, 5]
    assert fetch_all(torch.ones(()).reduce("gpu")) == [2] * 4


def test_a_constructors_failure_reaches_the_methods(world):
    with pytest.raises(mesh.RemoteException, match="unexpected keyword argument 'colour'"):
        run(world.spawn(Runner, colour=1), id)


def test_dropping_the_handle_frees_the_objects_and_their_connections(world, tmp_path):
    class Last(Runner):
        def __del__(self):
            (tmp_path / str(os.getpid())).touch()

    def use():
        handle = world.spawn(Last)
        run(handle, total, world, "gpu")
        return run(handle, lambda self: os.getpid())

    def descriptors():
        return len(list(Path(f"/proc/{processes[0]}/fd").iterdir()))

    processes = use()
    until(lambda: len(list(tmp_path.iterdir())) == 4)
    before = descriptors()
    for _ in range(3):
        use()
    until(lambda: descriptors() <= before)


def test_compile_and_fsdp_run_unchanged(world):
    def train(self, ranks=None):
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.randn(2, 4)
        if ranks is not None:
            fully_shard(model, mesh=DeviceMesh.from_group(ranks.group("gpu"), "cpu"))
            inputs = inputs[ranks.rank("gpu")]
        loss = lambda outputs: outputs.square().mean()  # noqa: E731
        (loss if ranks is None else torch.compile(loss, backend="aot_eager"))(model(inputs)).backward()
        return model[0].weight.grad if ranks is None else model[0].weight.grad.full_tensor()

    with mesh.active_mesh(None):
        torch.testing.assert_close(run(world(host=1).spawn(Runner), train, world(host=1)), [train(None)] * 2)
