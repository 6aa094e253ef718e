"""`reduce` and `to_mesh`, and their gradients."""

import functools

import pytest
import torch
from meshes import fetch_all, numbers

from tensorway import mesh

FOLDS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def reduced(shards, reduction, scatter):
    """What each of these ranks gets."""
    if reduction == "stack":
        whole = torch.stack(shards)
        return list(whole.unbind(1)) if scatter else [whole] * len(shards)
    whole = sum(shards) / len(shards) if reduction == "avg" else functools.reduce(FOLDS[reduction], shards)
    return list(whole) if scatter else [whole] * len(shards)


def shard(number, dtype):
    """Not contiguous, and different on each rank."""
    return ((torch.arange(12).view(3, 4) * (number + 2) + number) % 5).to(dtype).T


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", [*FOLDS, "avg", "stack"])
def test_reductions(world, reduction, scatter):
    line = world.flatten("all")
    dtypes = [] if reduction == "avg" else [torch.int64, torch.int16, torch.uint8, torch.bool]
    dtypes += [] if reduction.startswith("b") else [torch.float32, torch.bfloat16, torch.float16]
    dtypes += [torch.complex64] if reduction in ("sum", "avg", "stack") else []
    for dtype in dtypes:
        with mesh.active_mesh(None):
            shards = [shard(number, dtype) for number in range(4)]
            expected = [each.tolist() for each in reduced(shards, reduction, scatter)]
        with mesh.active_mesh(line):
            tensor = shard(numbers(line), dtype)
            assert fetch_all(tensor.reduce("all", reduction, scatter)) == expected, dtype
            assert fetch_all(tensor) == [each.tolist() for each in shards]
            if not scatter and reduction != "stack":
                assert tensor.reduce_("all", reduction) is tensor
                assert fetch_all(tensor) == expected


def test_a_reduction_is_among_the_ranks_of_one_dimension(world):
    assert fetch_all(numbers(world).reduce("gpu")) == [1, 1, 5, 5]
    assert fetch_all(numbers(world).reduce("host", "stack")) == [[0, 2], [1, 3], [0, 2], [1, 3]]
    assert fetch_all(torch.ones(0).reduce("gpu", "stack")) == [[[], []]] * 4
    with mesh.active_mesh(narrow := world(gpu=slice(1, 2))):
        assert fetch_all(numbers(narrow).reduce("gpu")) == [0, 1]


def test_bad_reductions_are_refused(world):
    tensor = torch.ones(3)
    for error, text, arguments in [
        (KeyError, "no dimension 'rack'", ["rack"]),
        (ValueError, "must be one of", ["gpu", "median"]),
        (ValueError, "leading size must be 2", ["gpu", "sum", True]),
        (TypeError, "does not take torch.float32", ["gpu", "band"]),
    ]:
        with pytest.raises(error, match=text):
            tensor.reduce(*arguments)
    with pytest.raises(ValueError, match="in place"):
        tensor.reduce_("gpu", "stack")


@pytest.mark.parametrize("scatter", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "avg", "product", "min", "max", "stack"])
def test_gradients_of_reductions(world, reduction, scatter):
    def leaf(number):
        return (shard(number, torch.float64) + number / 8).requires_grad_()

    def loss(result, number):
        return (result * (number + 1)).square().sum()

    with mesh.active_mesh(None):
        leaves = [leaf(number) for number in range(4)]
        sum(map(loss, reduced(leaves, reduction, scatter), range(4))).backward()
    with mesh.active_mesh(line := world.flatten("all")):
        tensor = leaf(numbers(line))
        loss(tensor.reduce("all", reduction, scatter), numbers(line)).backward()
    with mesh.active_mesh(None):
        torch.testing.assert_close(fetch_all(tensor.grad), [each.grad.tolist() for each in leaves])


def test_gradient_of_a_reduction_in_place(world):
    leaf = numbers(world).double().requires_grad_()
    (leaf * 2).reduce_("gpu").square().backward()
    assert fetch_all(leaf.grad) == [16, 16, 80, 80]


def test_transfers_match_coordinates_by_name(world):
    number = numbers(world)
    swapped = world.rename(host="gpu", gpu="host")
    assert fetch_all(number.to_mesh(swapped)) == [0, 2, 1, 3]
    assert fetch_all(number.slice_mesh(host=1).to_mesh(world(host=0))) == [2, 3]
    assert fetch_all(number.slice_mesh(host=1).to_mesh(world)) == [2, 3, 2, 3]
    assert fetch_all(number.slice_mesh(host=0, gpu=1).to_mesh(world)) == [1] * 4
    with pytest.raises(ValueError, match="no dimension 'host'"):
        number.to_mesh(world(host=0))
    with pytest.raises(ValueError, match="'gpu' differs in size"):
        number.to_mesh(world(gpu=slice(1)))


def test_a_transfer_is_an_independent_copy(world):
    source = torch.ones(1 << 22)
    copied = source.to_mesh(world.rename(host="gpu", gpu="host"))
    source.add_(1)
    with mesh.active_mesh(copied.mesh):
        assert fetch_all(copied.mul_(3).double().mean()) == [3] * 4
    assert fetch_all(source.double().mean()) == [2] * 4


def test_the_gradient_of_a_broadcast_is_a_sum(world):
    leaf = numbers(world).double().requires_grad_()
    (leaf.slice_mesh(host=1).to_mesh(world) * numbers(world)).backward()
    assert fetch_all(leaf.grad) == [0, 0, 2, 4]
