"""`NDSlice`, and the meshes that are made from a mesh."""

import pickle

import pytest
from meshes import fetch_all

from tensorway import mesh


def test_a_slice_is_a_sequence_of_ranks():
    ranks = mesh.NDSlice(3, [2, 3], [1, 4])
    assert list(ranks) == [3, 7, 11, 4, 8, 12]
    assert (len(ranks), ranks.ndim, ranks[4], ranks[-1], ranks.nditem([1, 1])) == (6, 2, 8, 12, 8)
    assert (ranks.index(8), ranks.coordinates(8)) == (4, [1, 1])
    assert 8 in ranks and 9 not in ranks
    assert list(mesh.NDSlice(5, [], [])) == [5]
    assert {pickle.loads(pickle.dumps(ranks))} == {ranks}
    with pytest.raises(AttributeError):
        ranks.offset = 0


@pytest.mark.parametrize(
    "fields", [(0, [2], []), (0, [0], [1]), (0, [2], [0]), (0, [2], [-1]), (0, [2, 2], [1, 1]), (-1, [], [])]
)
def test_a_bad_slice_is_refused(fields):
    with pytest.raises(ValueError):
        mesh.NDSlice(*fields)


def test_a_slice_refuses_what_is_outside():
    ranks = mesh.NDSlice(3, [2], [2])
    for error, look_up, argument in [
        (IndexError, ranks.__getitem__, 2),
        (IndexError, ranks.__getitem__, -3),
        (IndexError, ranks.nditem, [2]),
        (IndexError, ranks.nditem, [0, 0]),
        (ValueError, ranks.index, 4),
        (ValueError, ranks.coordinates, 1),
    ]:
        with pytest.raises(error):
            look_up(argument)


def layout(ranks):
    return {name: ranks.size(name) for name in ranks.names}, list(ranks.processes)


def test_selecting(world):
    assert layout(world) == ({"host": 2, "gpu": 2}, [0, 1, 2, 3])
    assert layout(world(host=1)) == ({"gpu": 2}, [2, 3])
    assert layout(world(gpu=slice(1, 2))) == ({"host": 2, "gpu": 1}, [1, 3])
    assert layout(world(host=-1, gpu=0)) == ({}, [2])
    assert layout(world.flatten("all")(all=slice(1, None, 2))) == ({"all": 2}, [1, 3])
    assert world(host=1) is world(host=1)
    for selection in 2, -3, slice(0, 3), slice(1, 1):
        with pytest.raises(IndexError, match="host="):
            world(host=selection)
    with pytest.raises(TypeError, match="no dimension 'rack'"):
        world(rack=0)


def test_splitting_flattening_and_renaming(world):
    line = world.flatten("all")
    assert line.split(all=("host", "gpu"), gpu=2) is world
    assert layout(line.split(all=("a", "b", "c"), a=1, c=4)) == ({"a": 1, "b": 1, "c": 4}, [0, 1, 2, 3])
    assert world.rename(host="gpu", gpu="host").names == ("gpu", "host")
    for sizes, text in (
        ({}, "at most one"),
        ({"a": 3}, "does not split"),
        ({"a": 2, "b": 1}, "does not split"),
    ):
        with pytest.raises(ValueError, match=text):
            line.split(all=("a", "b"), **sizes)
    with pytest.raises(ValueError, match="must differ"):
        world.rename(host="gpu")


def test_rank_is_each_workers_coordinate(world):
    assert fetch_all(world.rank("host")) == [0, 0, 1, 1]
    assert fetch_all(world.rank("gpu")) == [0, 1, 0, 1]
    assert fetch_all(world(gpu=1).rank("host")) == [0, 1]
