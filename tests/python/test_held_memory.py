"""Memory that a transfer or an exposure refers to stays allocated, whatever happens to its array."""

import contextlib
import ctypes
import gc
import mmap
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from harness import PATIENCE, until

import tensorway

# Over the largest block that malloc keeps, so that freeing it unmaps it.
COUNT = 9 << 20


def share(tensor):
    tensor.share_memory_()


def free(tensor):
    tensor.untyped_storage().resize_(0)


def free_and_regrow(tensor):
    free(tensor)
    tensor.untyped_storage().resize_(4 * COUNT)


def grow(tensor):
    tensor.resize_(COUNT + 1)


def assign_data(tensor):
    tensor.data = torch.zeros(COUNT)


def set_storage(tensor):
    tensor.set_(torch.zeros(COUNT))


def swap(tensor):
    torch.utils.swap_tensors(tensor, torch.zeros(COUNT))


MOVES = [share, free, free_and_regrow, grow]
REPLACEMENTS = [assign_data, set_storage, swap]


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def allocated_mib():
    """By malloc, which torch's storages come from."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    info = mallinfo()
    return (info.mapped + info.in_heap) >> 20


def get(context, exposure):
    target = np.zeros(COUNT, np.float32)
    context.prepare_get(exposure.handle, target).wait(PATIENCE).post().wait(PATIENCE)
    return target


@pytest.mark.parametrize("change", MOVES + REPLACEMENTS)
def test_a_sent_tensor_arrives_as_it_was(pair, change):
    sender, receiver = pair
    source = torch.full((COUNT,), 3.0)
    sender.send(source)
    change(source)
    unrelated = [torch.ones(COUNT) for _ in range(2)]
    assert (np.asarray(receiver.receive().arrays) == 3).all() and all(each.all() for each in unrelated)


@pytest.mark.parametrize("change", REPLACEMENTS)
def test_a_tensor_with_other_data_leaves_its_memory_behind(context, change):
    tensor = torch.ones(COUNT)
    exposure = context.expose(tensor, writable=True)
    change(tensor)
    unrelated = torch.zeros(COUNT)
    assert (get(context, exposure) == 1).all()
    context.prepare_put(exposure.handle, torch.full((COUNT,), 9.0)).wait(PATIENCE).post().wait(PATIENCE)
    assert (get(context, exposure) == 9).all() and not tensor.any() and not unrelated.any()


def test_a_cast_model_leaves_its_memory_behind(context):
    model = torch.nn.Linear(COUNT, 1, bias=False)
    before = model.weight.detach().flatten().clone()
    exposure = context.expose(model.weight)
    model.half()
    target = torch.zeros(1, COUNT)
    context.prepare_get(exposure.handle, target).wait(PATIENCE).post().wait(PATIENCE)
    assert torch.equal(target[0], before)


@pytest.mark.parametrize("move", MOVES)
def test_a_moved_allocation_stays_until_it_is_let_go(context, move):
    tensor = torch.ones(COUNT)
    exposure = context.expose(tensor)
    move(tensor)
    held = allocated_mib()
    exposure.revoke().wait(PATIENCE)
    until(lambda: allocated_mib() < held - 30)


def test_a_storage_gets_its_allocation_back(context):
    tensor = torch.ones(COUNT)
    storage = weakref.ref(tensor.untyped_storage())
    for exposure in [context.expose(tensor), context.expose(tensor[1:], writable=True)]:
        exposure.revoke().wait(PATIENCE)
        assert tensor.all()
    held = allocated_mib()
    del tensor
    until(lambda: storage() is None and allocated_mib() < held - 30)


@pytest.mark.parametrize("move", MOVES)
def test_transfers_refuse_an_exposure_that_has_moved(context, move):
    tensor, local = torch.ones(COUNT), torch.full((COUNT,), 9.0)
    exposure = context.expose(tensor, writable=True)
    transfers = [
        each(exposure.handle, local).wait(PATIENCE) for each in (context.prepare_get, context.prepare_put)
    ]
    move(tensor)
    for transfer in transfers:
        with pytest.raises(tensorway.InvalidArgument):
            transfer.post().wait(PATIENCE)
    assert (local == 9).all()


@pytest.mark.parametrize("direction", ["prepare_get", "prepare_put"])
@pytest.mark.parametrize("as_array", [torch.Tensor.detach, torch.Tensor.numpy])
def test_transfers_refuse_a_local_tensor_that_has_moved(context, direction, as_array):
    exposed, local = torch.ones(COUNT), torch.zeros(COUNT)
    exposure = context.expose(exposed, writable=True)
    transfer = getattr(context, direction)(exposure.handle, as_array(local)).wait(PATIENCE)
    share(local)
    with pytest.raises(tensorway.InvalidArgument):
        transfer.post().wait(PATIENCE)
    assert exposed.all() and not local.any()


def test_a_receive_into_a_freed_target_writes_nothing_else(pair):
    sender, receiver = pair
    target = torch.zeros(COUNT)
    sender.send(torch.ones(COUNT))
    receiving = receiver.next().wait(PATIENCE).receive(target)
    free(target)
    unrelated = [torch.zeros(COUNT) for _ in range(2)]
    # It may have been over by then.
    with contextlib.suppress(tensorway.InvalidArgument):
        receiving.wait(PATIENCE)
    assert not any(each.any() for each in unrelated)


@pytest.mark.parametrize("size", [0, 8])
@pytest.mark.parametrize("view", [lambda tensor: tensor, lambda tensor: tensor[::3]])
def test_a_tensor_without_its_memory_is_refused(pair, context, size, view):
    tensor = view(torch.ones(4))
    tensor.untyped_storage().resize_(size)
    for use in pair[0].send, context.expose:
        with pytest.raises(tensorway.InvalidArgument, match="freed, shrunk or moved"):
            use(tensor)


@pytest.mark.parametrize(
    "view",
    [torch.Tensor.numpy, lambda tensor: memoryview(tensor.numpy()[:]), lambda tensor: tensor.numpy().view()],
)
def test_a_numpy_view_holds_its_tensors_memory(pair, view):
    sender, receiver = pair
    source = torch.full((COUNT,), 3.0)
    array = view(source)
    sender.send(array)
    share(source)
    assert (np.asarray(receiver.receive().arrays) == 3).all()
    with pytest.raises(tensorway.InvalidArgument, match="take NumPy views of it anew"):
        sender.send(array)


def test_a_tensor_of_numpys_memory_is_held(pair):
    sender, receiver = pair
    array = np.full(COUNT, 3, np.float32)
    source, alive = torch.from_numpy(array), weakref.ref(array)
    del array
    sender.send(source)
    share(source)
    assert (np.asarray(receiver.receive().arrays) == 3).all()
    until(lambda: alive() is None)


def test_a_tensor_in_shared_memory_stays_there(context):
    tensor = torch.ones(COUNT).share_memory_()
    exposure = context.expose(tensor)
    assert tensor.share_memory_().is_shared()
    with pytest.raises(RuntimeError, match="not resizable"):
        free(tensor)
    tensor.add_(1)
    assert (get(context, exposure) == 2).all()


def test_a_lazy_clone_is_written_alone(pair):
    sender, receiver = pair
    original = torch.zeros(4)
    clone = original._lazy_clone()
    sender.send(torch.ones(4))
    receiver.receive(clone)
    assert clone.all() and not original.any()


def test_a_lazy_clone_of_a_held_tensor_does_not_share_its_memory(context):
    tensor = torch.zeros(4)
    with context.expose(tensor, writable=True), pytest.raises(RuntimeError):
        tensor._lazy_clone()


def resize_array():
    array = np.ones(8)
    return array[2:], lambda: array.resize(COUNT, refcheck=False)


def resize_bytearray(wrap):
    memory = bytearray(8)
    return wrap(memory), lambda: memory.extend(bytes(COUNT))


def close_mapping(wrap):
    memory = mmap.mmap(-1, 8)
    return wrap(memory), memory.close


def ndarray_on(memory):
    return np.ndarray(8, np.uint8, memory)


@pytest.mark.parametrize(
    "make",
    [
        resize_array,
        lambda: resize_bytearray(lambda memory: memory),
        lambda: resize_bytearray(ndarray_on),
        lambda: close_mapping(lambda memory: memory),
        lambda: close_mapping(ndarray_on),
    ],
)
def test_other_owners_cannot_take_their_memory_away(context, make):
    array, take_away = make()

    def succeeds():
        try:
            take_away()
        except (BufferError, ValueError):
            return False
        return True

    with context.expose(array, writable=True):
        assert not succeeds()
    until(succeeds)


def test_a_released_memoryview_leaves_its_memory(context):
    with memoryview(np.ones(COUNT, np.float32)) as view:
        exposure = context.expose(view)
    gc.collect()
    assert (get(context, exposure) == 1).all()


@pytest.mark.parametrize("take_away", [lambda array: array.delete(), jax.jit(jnp.negative, donate_argnums=0)])
def test_jax_cannot_take_its_memory_away(context, take_away):
    array = jnp.ones(COUNT) * 3
    exposure = context.expose(array)
    jax.block_until_ready(take_away(array))
    assert (get(context, exposure) == 3).all()


def test_a_deleted_jax_array_is_refused(pair):
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(tensorway.InvalidArgument, match="deleted"):
        pair[0].send(array)
