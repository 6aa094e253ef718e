"""TorchRL's own collectors with the scheme."""

import multiprocessing
import os
import pickle
import signal
import socket
from contextlib import contextmanager
from functools import partial

import pytest
import ray
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.collectors.distributed import DistributedCollector, RayCollector
from torchrl.envs import PendulumEnv
from torchrl.weight_update import SharedMemWeightSyncScheme

import tensorway
from tensorway.integrations.torchrl import TensorwayWeightSyncScheme

WORKERS, STEPS = 2, 16
PATIENCE = 60


def make_policy(action=0.0):
    """Its action is its bias, until its weight is trained."""
    linear = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(linear.weight)
    torch.nn.init.constant_(linear.bias, action)
    return TensorDictModule(Unsqueezed(linear), ["th"], ["action"])


class Unsqueezed(torch.nn.Sequential):
    def forward(self, angle):
        return super().forward(angle.unsqueeze(-1))


@contextmanager
def collecting(scheme, policy, kind=MultiSyncCollector, **options):
    collector = kind(
        [PendulumEnv] * WORKERS,
        policy,
        frames_per_batch=WORKERS * STEPS,
        weight_sync_schemes={"policy": scheme},
        **{"total_frames": 1 << 30, **options},
    )
    try:
        yield collector
    finally:
        collector.shutdown()


def actions(batch):
    """Each worker's, which must not have changed within the batch."""
    return [row.unique().item() for row in batch["action"].reshape(WORKERS, -1)]


def learn(scheme):
    """Policy gradients towards the action th / 4. The losses depend on the workers' weights."""
    policy, losses = make_policy(1.0), []
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    with collecting(scheme, policy, total_frames=30 * WORKERS * STEPS, reset_at_each_iter=True) as collector:
        collector.set_seed(0)
        for batch in collector:
            error = batch["action"].squeeze(-1) - batch["th"] / 4
            optimizer.zero_grad()
            (policy(batch.select("th"))["action"].squeeze(-1) * error).mean().backward()
            optimizer.step()
            collector.update_policy_weights_()
            losses.append(error.square().mean().item())
    return losses


def test_a_policy_learns_exactly_as_with_the_default_scheme():
    losses = learn(TensorwayWeightSyncScheme())
    assert losses == learn(SharedMemWeightSyncScheme(atomic=True))
    assert losses[-1] < losses[0] / 50


def test_updates_of_every_form_and_then_a_dead_worker():
    policy = make_policy(1.0)
    with collecting(TensorwayWeightSyncScheme(), policy, track_policy_version=True) as collector:
        update = collector.update_policy_weights_

        def check(*expected):
            assert actions(collector.next()) == list(expected)

        torch.nn.init.constant_(policy.module[0].bias, 2)
        check(1, 1)
        update()
        batch = collector.next()
        assert actions(batch) == [2, 2]
        assert batch["next", "policy_version"].unique().item() == collector.policy_version == 1
        update(make_policy(3), worker_ids=1)
        check(2, 3)
        update({0: TensorDict.from_module(make_policy(4)), 1: make_policy(5).state_dict()})
        check(4, 5)
        update({"module.0.bias": torch.tensor([6.0], dtype=torch.float64)})
        check(6, 6)

        with pytest.raises(tensorway.InvalidArgument, match="no worker 2"):
            update(worker_ids=[0, 2])
        with pytest.raises(tensorway.RemoteError, match=r"worker 0 .* no tensor 'other'"):
            update({"module.0.bias": torch.ones(1), "other": torch.ones(1)})
        with pytest.raises(tensorway.RemoteError, match=r"module\.0\.bias"):
            update({"module.0.weight": torch.ones(1, 1), "module.0.bias": torch.ones(2)})
        check(6, 6)

        os.kill(collector.procs[0].pid, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(tensorway.PeerLost, match="worker 0"):
                update()
        update(make_policy(7), worker_ids=1)


class Halves(torch.nn.Module):
    """Its action is 0 unless it sees two versions at once."""

    def __init__(self):
        super().__init__()
        self.halves = torch.nn.ParameterList(torch.zeros(1 << 18) for _ in range(2))

    def forward(self, angle):
        first, second = (half.mean()[None] for half in self.halves)
        return first - second, first


def test_a_running_policy_never_sees_a_mix_of_versions():
    policy = TensorDictModule(Halves(), ["th"], ["action", "seen"])
    with collecting(TensorwayWeightSyncScheme(sync=False), policy, MultiAsyncCollector) as collector:
        version = 0
        for batch in collector:
            assert not batch["action"].any()
            if batch["seen"].min() > 100:
                break
            for _ in range(10):
                version += 1
                TensorDict.from_module(policy).data.fill_("module", version)
                collector.update_policy_weights_()


def test_workers_with_a_policy_factory_keep_their_weights_until_the_first_update():
    with collecting(TensorwayWeightSyncScheme(), None, policy_factory=partial(make_policy, 1)) as collector:
        assert actions(collector.next()) == [1, 1]
        with pytest.raises(tensorway.InvalidArgument, match="pass the weights"):
            collector.update_policy_weights_()
        collector.update_policy_weights_(make_policy(2))
        assert actions(collector.next()) == [2, 2]


def test_a_worker_that_fails_to_start_is_reported_by_its_collector():
    with (
        pytest.raises(TypeError, match="unexpected keyword"),
        collecting(TensorwayWeightSyncScheme(), make_policy(), policy_factory=partial(make_policy, other=1)),
    ):
        pass


class Stateful(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.tied, self.count = self.weight, torch.zeros(())

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def check_in_fork(scheme, updated, expected):
    model = Stateful()
    scheme.init_on_receiver(model_id="policy", model=model, worker_idx=0)
    scheme.connect()
    for _ in range(2):
        assert torch.equal(model.weight, expected) and model.count == 5
        # As a worker's batch norm does, which the next update must undo although nothing has changed.
        torch.nn.init.zeros_(model.weight)
        updated.send(None)
        updated.recv()
    scheme.shutdown()


@pytest.mark.parametrize("config", [{}, {"transports": ["tls"]}])
def test_extra_state_and_tied_weights_reach_a_forked_worker_without_a_collector(config):
    scheme, model = TensorwayWeightSyncScheme(**config), Stateful()
    model.count += 5
    scheme.init_on_sender(model=model)
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(
        target=check_in_fork, args=(scheme, theirs, model.weight), daemon=True
    )
    worker.start()
    theirs.close()
    scheme.connect()
    for _ in range(2):
        ours.recv()
        scheme.send(scheme.weights.clone())
        ours.send(None)
    worker.join()
    assert worker.exitcode == 0
    scheme.shutdown()


def test_a_policy_may_have_no_weights_and_a_dropped_scheme_releases_its_workers():
    trainer, model = TensorwayWeightSyncScheme(), torch.nn.Identity()
    trainer.init_on_sender(model=model)
    trainer.connect()
    worker = pickle.loads(pickle.dumps(trainer))
    worker.init_on_receiver(model_id="policy", model=model, worker_idx=0)
    worker.connect()
    thread = worker._background_thread
    trainer.send()
    del trainer
    thread.join(PATIENCE)
    assert not thread.is_alive()


def check_remote_workers(collector, policy):
    batches = iter(collector)
    assert actions(next(batches)) == [1, 1]
    torch.nn.init.constant_(policy.module[0].bias, 2)
    collector.update_policy_weights_()
    collector.update_policy_weights_(make_policy(3), worker_ids=0)
    # One batch may have been under way.
    next(batches)
    assert actions(next(batches)) == [3, 2]
    assert policy.module[0].bias == 2


def test_the_distributed_collector(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    policy, scheme = make_policy(1), TensorwayWeightSyncScheme()
    with collecting(scheme, policy, DistributedCollector, sync=True, launcher="mp") as remote:
        check_remote_workers(remote, policy)


def test_the_ray_collector():
    path = os.pathsep.join([os.path.dirname(__file__), os.environ["PYTHONPATH"]])
    ray_options = {
        "num_cpus": 2,
        "include_dashboard": False,
        "runtime_env": {"env_vars": {"PYTHONPATH": path}},
    }
    options = {"ray_init_config": ray_options, "remote_configs": {"num_cpus": 1, "num_gpus": 0}, "sync": True}
    policy, scheme = make_policy(1), TensorwayWeightSyncScheme()
    try:
        with collecting(scheme, policy, RayCollector, **options) as collector:
            collector.update_policy_weights_()
            check_remote_workers(collector, policy)
    finally:
        ray.shutdown()
