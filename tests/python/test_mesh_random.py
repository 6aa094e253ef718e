"""Seeding, saving and restoring the random state, and activation checkpointing."""

import threading

import pytest
import torch
from harness import PATIENCE
from meshes import fetch_all, remote
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tensorway import mesh

STREAMS = [mesh.Stream("first"), mesh.Stream("second")]


@remote
def draw_many():
    return sum(torch.rand((), dtype=torch.float64) for _ in range(100))


INSIDE, DRAWN = threading.Event(), threading.Event()


class AfterTheOtherStream(TorchDispatchMode):
    """Waits inside an operator, as a tensor subclass does for its collective."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        INSIDE.set()
        assert DRAWN.wait(PATIENCE / 2)
        return func(*args, **(kwargs or {}))


class Drawer:
    def draw(self):
        return torch.rand((), dtype=torch.float64).item()

    def draw_after_the_other(self):
        with AfterTheOtherStream():
            return self.draw()

    def draw_meanwhile(self):
        assert INSIDE.wait(PATIENCE)
        self.draw()
        DRAWN.set()

    def draw_in_a_child(self):
        loader = DataLoader([0], num_workers=1, collate_fn=lambda _: (torch.initial_seed(), self.draw()))
        return next(iter(loader))

    def backward_has_threads(self):
        return torch._C._is_multithreading_enabled()

    def seed(self, seed):
        torch.manual_seed(seed)

    def save(self):
        return torch.get_rng_state()

    def restore(self, states, ranks):
        torch.set_rng_state(states[ranks.rank("gpu")])

    def checkpointed(self):
        ones = torch.ones(64, requires_grad=True)
        (dropped := checkpoint(functional.dropout, ones, use_reentrant=False)).sum().backward()
        assert ones.grad.equal(dropped)
        return dropped.tolist()


def draws():
    """By operators and by functions, on streams that run at the same time."""
    drawn = []
    for stream in STREAMS * 2:
        with mesh.active_stream(stream):
            drawn += [torch.randn((), dtype=torch.float64), draw_many()]
    return [number for tensor in drawn for number in fetch_all(tensor)]


def test_a_seed_repeats_every_stream_and_ranks_differ(world):
    torch.manual_seed(1)
    first, later = draws(), draws()
    torch.manual_seed(2)
    other = draws()
    assert len({*first, *later, *other}) == 3 * len(first)
    with mesh.active_mesh(None):
        torch.manual_seed(1)
    assert draws() == first


def test_a_state_is_restored_and_forked(world, tmp_path):
    torch.save(torch.get_rng_state(), tmp_path / "state")
    with torch.random.fork_rng():
        first = draws()
    assert draws() == first != draws()
    with mesh.active_mesh(None):
        state = torch.load(tmp_path / "state")
    torch.set_rng_state(state)
    assert draws() == first


def test_another_mesh_of_the_shape_resumes_the_same_numbers(world):
    state, drawn = torch.get_rng_state(), []
    for host in range(2):
        torch.set_rng_state(state)
        with mesh.active_mesh(world(host=host)):
            drawn.append(draws())
    assert drawn[0] == drawn[1]


def test_a_pipes_helpers_are_seeded_too(world):
    def load(end, coordinates):
        end.push(torch.rand(()))

    pipes = []
    with mesh.active_mesh(world(host=0, gpu=0)):
        for _ in range(2):
            torch.manual_seed(1)
            pipes.append(mesh.create_pipe(load))
        assert pipes[0].pop([]).item() == pipes[1].pop([]).item()


def test_fetches_and_collectives_leave_the_state_alone(world):
    state = torch.get_rng_state()
    functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 2)] * 3).reduce("gpu").tolist()
    fetch_all(world.rank("gpu").to_mesh(world))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("stream", [None, STREAMS[0]])
def test_checkpointing_replays_dropout_on_any_stream_and_mesh(world, reentrant, stream):
    def drop_twice(x):
        with mesh.active_mesh(world(host=0)):
            moved = functional.dropout(x).to_mesh(world(host=1))
        with mesh.active_mesh(world(host=1)):
            return functional.dropout(moved)

    with mesh.active_mesh(world(host=0)), mesh.active_stream(stream or mesh.get_active_stream()):
        ones = torch.ones(256, requires_grad=True)
        dropped = checkpoint(drop_twice, ones, use_reentrant=reentrant)
        with mesh.active_mesh(world(host=1)):
            dropped.sum().backward()
    first, second = fetch_all(ones.grad)
    assert [first, second] == fetch_all(dropped) and first != second


def test_an_object_follows_the_controllers_state(world):
    def run():
        return drawer.draw().result(PATIENCE), drawer.checkpointed().result(PATIENCE)

    drawer = world.spawn(Drawer)
    torch.manual_seed(1)
    first, second = run(), run()
    state = torch.get_rng_state()
    third = run()
    assert len({*first[0], *second[0], *third[0]}) == 12
    torch.set_rng_state(state)
    assert run() == third
    torch.manual_seed(1)
    assert (run(), run()) == (first, second)


def test_an_object_that_seeds_or_saves_keeps_its_own_state(world):
    ranks = world(host=0)
    drawer, other = ranks.spawn(Drawer), ranks.spawn(Drawer)
    drawer.seed(5)
    torch.manual_seed(1)
    generator = torch.Generator().manual_seed(5)
    with mesh.active_mesh(None):
        expected = torch.rand((), dtype=torch.float64, generator=generator).item()
    assert drawer.draw().result(PATIENCE) == [expected] * 2

    drawer.restore(other.save().result(PATIENCE), ranks)
    torch.get_rng_state()
    assert drawer.draw().result(PATIENCE) == other.draw().result(PATIENCE)


def test_a_random_operator_that_waits_in_python_holds_up_no_stream_and_keeps_its_seed(world):
    drawers = []
    for stream in STREAMS:
        with mesh.active_stream(stream):
            drawers.append(world.spawn(Drawer))
    torch.manual_seed(1)
    expected = drawers[0].draw().result(PATIENCE)
    torch.manual_seed(1)
    with mesh.active_stream(STREAMS[0]):
        waiting = drawers[0].draw_after_the_other()
    with mesh.active_stream(STREAMS[1]):
        drawers[1].draw_meanwhile().result(PATIENCE)
    assert waiting.result(PATIENCE) == expected


def test_a_forked_child_draws_from_its_own_generator(world):
    for seed, drawn in world(host=0).spawn(Drawer).draw_in_a_child().result(PATIENCE):
        with mesh.active_mesh(None):
            generator = torch.Generator().manual_seed(seed)
            assert drawn == torch.rand((), dtype=torch.float64, generator=generator).item()


def test_a_backward_pass_stays_on_the_thread_that_has_the_generators(world):
    assert not any(world.spawn(Drawer).backward_has_threads().result(PATIENCE))
