"""Streams, borrows and pipes."""

import os

import pytest
import torch
from harness import PATIENCE, until
from meshes import fail_where, fetch, fetch_all, has_ended, numbers, remote, touch, wait_for_file

from tensorway import mesh

SIDE = mesh.Stream("side")


def test_active_stream_nests(world):
    main = mesh.get_active_stream()
    with mesh.active_stream(SIDE):
        assert mesh.get_active_stream() is torch.ones(1).stream is SIDE
        with mesh.active_stream(main):
            assert mesh.get_active_stream() is main
        assert mesh.get_active_stream() is SIDE
    assert mesh.get_active_stream() is main


def test_streams_overlap_even_in_collectives(world, tmp_path):
    held = wait_for_file(world.rank("gpu") == 0, tmp_path / "go").long().reduce("gpu")
    with mesh.active_stream(SIDE):
        touch(torch.ones(1).reduce("gpu"), tmp_path / "go")
    assert fetch_all(held) == [1] * 4


def test_the_first_use_of_a_borrow_waits_for_the_owner(world, tmp_path):
    owned = torch.zeros(2)
    owned += wait_for_file(torch.tensor(True), tmp_path / "go")
    borrowed = SIDE.borrow(owned)
    with mesh.active_stream(SIDE):
        # Work before the first use does not wait.
        assert fetch(torch.ones(())).item() == 1
        future = mesh.fetch_shard(borrowed)
    (tmp_path / "go").touch()
    assert future.result(PATIENCE).tolist() == [1, 1]


def test_the_owner_waits_for_the_last_use_and_no_longer(world, tmp_path):
    owned = torch.zeros(2)
    borrowed = SIDE.borrow(owned, mutable=True)
    with mesh.active_stream(SIDE):
        borrowed[0] += wait_for_file(torch.tensor(True), tmp_path / "first")
        later = wait_for_file(torch.tensor(True), tmp_path / "second")
    borrowed.drop()
    doubled = owned * 2
    touch(doubled, tmp_path / "second")
    (tmp_path / "first").touch()
    assert fetch_all(doubled) == [[2, 0]] * 4
    assert fetch_all(later) == [True] * 4


def test_a_borrow_forbids_conflicts_in_views_too(world):
    owned = torch.zeros(2)
    view = owned[:1]
    shared = SIDE.borrow(owned)
    assert fetch_all(view + 1) == [[1]] * 4
    for conflict in view.zero_, owned.drop, lambda: SIDE.borrow(view, mutable=True):
        with pytest.raises(ValueError, match="is borrowed"):
            conflict()
    with mesh.active_stream(SIDE), pytest.raises(ValueError, match=r"argument self: .*not mutable"):
        shared[:1].zero_()
    shared.drop()
    exclusive = SIDE.borrow(view, mutable=True)
    for conflict in owned.neg, lambda: fetch(view), lambda: SIDE.borrow(owned):
        with pytest.raises(ValueError, match="borrowed mutably"):
            conflict()
    del exclusive, conflict
    assert fetch_all(owned.add_(1)) == [[1, 1]] * 4


def test_gradients_cross_streams(world):
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    borrowed = SIDE.borrow(leaf * 3)
    with mesh.active_stream(SIDE):
        borrowed.square().sum().backward()
    assert leaf.grad.stream is leaf.stream
    assert fetch_all(leaf.grad) == [[18, 36]] * 4


def scale(end, coordinates, factor):
    end.push(torch.tensor([os.getpid()]))
    while True:
        end.push(end.pop() * factor + coordinates["gpu"])


def test_a_pipe_is_ordered_and_ends_with_its_handle(world):
    with mesh.active_mesh(ranks := world(host=1)):
        pipe = mesh.create_pipe(scale, 10, max_messages=2)
        helpers = fetch_all(pipe.pop([1], dtype=torch.int64))
        popped = []
        for step in range(20):
            pipe.push(torch.full((2,), step) + numbers(ranks) / 2)
            popped.append(pipe.pop([2], requires_grad=True))
        assert popped[0].requires_grad
        assert fetch_all(torch.stack(popped)[:, 0]) == [list(range(0, 200, 10)), list(range(6, 200, 10))]

        for wrong in {"sizes": [3]}, {"sizes": [2], "dtype": torch.int32}:
            pipe.push(torch.ones(2))
            with pytest.raises(mesh.RemoteException, match="expects"):
                fetch(pipe.pop(**wrong))
        pipe.push(torch.ones(2))
        assert fetch_all(pipe.pop([2])) == [[10, 10], [11, 11]]

        pipe.push(fail_where(torch.tensor(True), torch.ones(2)))
        with pytest.raises(mesh.RemoteException, match="as asked"):
            fetch(pipe.pop([2]))
    del pipe
    until(lambda: all(has_ended(pid) for (pid,) in helpers))


@remote
def count_then_fail(end, coordinates, folder):
    for number in range(4):
        end.push(torch.tensor(number))
        (folder / str(number)).touch()
    raise OSError("the disk is gone")


def test_a_pipe_is_bounded_and_reports_its_helpers_failure(world, tmp_path):
    with mesh.active_mesh(world(host=0, gpu=0)):
        pipe = mesh.create_pipe(count_then_fail, tmp_path, max_messages=2)
        until((tmp_path / "1").exists)
        for number in range(4):
            assert not (tmp_path / str(number + 2)).exists()
            assert pipe.pop([], dtype=torch.int64).item() == number
        with pytest.raises(mesh.RemoteException, match="the disk is gone"):
            fetch(pipe.pop([]))
        with pytest.raises(TypeError, match="'colour'"):
            pipe.pop([], colour=1)
    with pytest.raises(ValueError, match="max_messages"):
        mesh.create_pipe(scale, max_messages=0)
