"""Ray Direct Transport between real actors."""

import gc
import os
import signal
import time

import pytest
import ray
import torch
from ray.experimental import set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager

import tensorway
import tensorway.integrations.ray
from tensorway.integrations._spare_buffers import SpareBuffers

PATIENCE = 60
LARGE = 3 << 20
TRANSPORTS = "tensorway", "tensorway_borrowed"


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    """Runs what it is given, with a dict for its state."""

    def __init__(self):
        self.state = {}

    def run(self, function, *args):
        return function(self.state, *args)

    @ray.method(tensor_transport="tensorway")
    def make(self, function, *args):
        return function(self.state, *args)


def get(reference):
    return ray.get(reference, timeout=PATIENCE)


@pytest.fixture(scope="module")
def actors():
    path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
    environment = {"TENSORWAY_PEER_TIMEOUT_S": "2", "PYTHONPATH": path}
    ray.init(num_cpus=1, include_dashboard=False, runtime_env={"env_vars": environment})
    yield Actor.remote(), Actor.remote()
    ray.shutdown()


def sample(state=None):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(LARGE // 64, 64, generator=generator)
    return {
        "large": matrix,
        "transposed": matrix.t(),
        "column": matrix[:1, 3],
        "expanded": matrix[0, :1].expand(5),
        "types": [matrix.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.int64)],
        "conjugated": torch.view_as_complex(matrix[:4, :2].contiguous()).conj(),
        "parameter": torch.nn.Parameter(matrix[:2]),
        "computed": torch.ones(2, requires_grad=True) * 2,
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
        "number": 7,
    }


def check_sample(state, value):
    torch.testing.assert_close(value, sample(), rtol=0, atol=0)
    value["large"].add_(1)


def keep_ones(state):
    state["kept"] = torch.ones(LARGE)
    return state["kept"]


def total(state, tensor):
    return tensor.sum().item()


def exposures(state, transport):
    return len(get_tensor_transport_manager(transport.upper())._exposures)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tensors_of_every_kind_reach_actors_and_the_driver(actors, transport):
    source, target = actors
    reference = source.make.options(tensor_transport=transport).remote(sample)
    for _ in range(2):
        get(target.run.remote(check_sample, reference))
    check_sample(None, get(reference))


def test_a_result_may_have_no_tensors(actors):
    source, target = actors
    assert get(target.run.remote(lambda _, value: value, source.make.remote(lambda _: "text"))) == "text"


def test_receivers_get_the_value_at_the_return(actors):
    source, target = actors
    reference = source.make.remote(keep_ones)
    get(source.run.remote(lambda state: state["kept"].zero_().untyped_storage().resize_(0).nbytes()))
    assert get(target.run.remote(total, reference)) == LARGE


def test_put_reaches_an_actor_and_a_task_that_never_imported_the_transport(actors):
    tensor = torch.ones(LARGE)
    reference = ray.put(tensor, _tensor_transport="tensorway")
    tensor.zero_()
    assert get(actors[1].run.remote(total, reference)) == LARGE
    assert get(ray.remote(lambda boxed: ray.get(boxed[0]).sum().item()).remote([reference])) == LARGE


def test_get_fills_the_targets_that_are_set(actors):
    reference, target = actors[0].make.remote(keep_ones), torch.zeros(LARGE)
    set_target_for_ref(reference, [target])
    assert get(reference) is target
    assert target.sum() == LARGE


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_an_object_is_freed_with_its_last_reference(actors, transport):
    source, target = Actor.remote(), actors[1]
    reference = source.make.options(tensor_transport=transport).remote(keep_ones)
    assert get(target.run.remote(total, reference)) == LARGE
    assert get(source.run.remote(exposures, transport)) == 1
    del reference
    get(source.run.remote(lambda state: wait_tensor_freed(state["kept"], PATIENCE)))
    assert get(source.run.remote(exposures, transport)) == 0


def test_memory_is_reused_only_once_no_view_of_it_is_left(actors):
    def filled(value):
        return get(actors[0].make.remote(lambda _: torch.full([LARGE], value)))

    view = filled(1.0)[5:].numpy()
    address = filled(2.0).data_ptr()
    again = filled(3.0)
    assert again.data_ptr() == address
    assert (view == 1).all() and (again == 3).all()


def test_spare_buffers_are_bounded_and_expire():
    with tensorway.Context() as context:
        bounded, brief = SpareBuffers(context._native, 25, PATIENCE), SpareBuffers(context._native, 25, 0.2)
        for buffers in bounded, brief:
            [buffers.take(10) for _ in range(3)]
        assert len(bounded._spare) == 2
        while brief._spare:
            time.sleep(0.01)


def keep_sparse(state):
    state["kept"] = torch.eye(2).to_sparse()
    return state["kept"]


def keep_freed(state):
    keep_ones(state).untyped_storage().resize_(0)
    return state["kept"]


@pytest.mark.parametrize(("make", "message"), [(keep_sparse, "0 is sparse"), (keep_freed, "has been freed")])
def test_a_tensor_that_cannot_travel_is_refused_and_freed(actors, make, message):
    source, target = actors
    reference = source.make.remote(make)
    with pytest.raises(tensorway.InvalidArgument, match=message):
        get(reference)
    with pytest.raises(ray.exceptions.RayTaskError, match=message):
        get(target.run.remote(total, reference))
    del reference
    gc.collect()
    get(source.run.remote(lambda state: wait_tensor_freed(state["kept"], PATIENCE)))


def test_a_frozen_or_dead_source_fails_the_receiver_which_goes_on(actors):
    source, target = Actor.remote(), actors[1]
    process = get(source.run.remote(lambda _: os.getpid()))
    reference = source.make.remote(keep_ones)
    assert get(target.run.remote(total, reference)) == get(reference).sum() == LARGE

    os.kill(process, signal.SIGSTOP)
    try:
        with pytest.raises(ray.exceptions.RayTaskError, match="PeerLost"):
            get(target.run.remote(total, reference))
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(reference, timeout=0.2)
    finally:
        os.kill(process, signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayTaskError, match="PeerLost"):
        get(target.run.remote(total, reference))
    assert get(target.run.remote(total, actors[0].make.remote(keep_ones))) == LARGE


def links(state):
    peers = get_tensor_transport_manager("TENSORWAY")._context.metrics()
    return {peer["transport"] for peer in peers.values()}


def test_actors_on_different_hosts_use_tls(actors):
    elsewhere = Actor.options(runtime_env={"env_vars": {"TENSORWAY_HOST_ID": "other"}}).remote()
    get(elsewhere.run.remote(check_sample, actors[0].make.remote(sample)))
    assert get(elsewhere.run.remote(links)) == {"tls"}


def test_an_actor_that_ray_has_restarted_sends_and_receives(actors):
    # A local class is pickled by value, so its actor has only the modules that it imports itself.
    @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=-1)
    class Restarted:
        def __init__(self):
            import tensorway.integrations.ray  # noqa: F401

        @ray.method(tensor_transport="tensorway")
        def double(self, tensor):
            return os.getpid(), tensor * 2

    actor, ones = Restarted.remote(), actors[0].make.remote(keep_ones)
    process, _ = get(actor.double.remote(ones))
    os.kill(process, signal.SIGKILL)
    other_process, doubled = get(actor.double.remote(torch.ones(LARGE)))
    assert other_process != process and doubled.sum() == 2 * LARGE
    assert get(actor.double.remote(ones))[1].sum() == 2 * LARGE
