"""Getting models and data on and off a mesh, and training them as plain DDP does."""

import os
import subprocess
import sys
from pathlib import Path

import mesh_models
import pytest
import torch
from harness import PATIENCE
from mesh_models import NAMES, Trainer, make_batches, make_model, make_optimizer
from meshes import fetch, fetch_all, numbers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tensorway import mesh


@pytest.fixture
def ranks(shared_world):
    """Two of them, not active."""
    return shared_world(host=1)


@pytest.fixture(scope="module")
def with_ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    command += ["--local-addr=127.0.0.1", mesh_models.__file__, folder]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=2 * PATIENCE)
    return [torch.load(folder / str(rank)) for rank in range(2)]


def train(model, optimizer, batches):
    def average():
        mesh.average_gradients(model.parameters(), "gpu")

    return [mesh_models.step(model, optimizer, mesh.scatter(batch, "gpu"), average) for batch in batches]


def fetch_both(value):
    return [fetch(value, gpu=rank) for rank in range(2)]


@pytest.mark.parametrize("name", NAMES)
def test_operator_by_operator_it_trains_as_ddp_does(ranks, with_ddp, name):
    local, batches = make_model(name), make_batches()
    for batch in batches:
        # A model takes a mask of four dimensions as it is, without asking whether it has any padding.
        allowed = batch["attention_mask"].bool()[:, None, None, :].expand(-1, 1, mesh_models.LENGTH, -1)
        batch["attention_mask"] = allowed if name == "bert" else allowed.tril()
    with mesh.active_mesh(ranks):
        model = mesh.replicate(local)
        got = fetch_both((train(model, make_optimizer(model), batches), dict(model.state_dict())))
    torch.testing.assert_close(got, [outcomes[name, 0.0] for outcomes in with_ddp])


@pytest.mark.parametrize("name", NAMES)
def test_through_spawn_it_trains_as_ddp_does_with_dropout(ranks, with_ddp, name):
    trainer, batches = ranks.spawn(Trainer, name, 0.1, ranks), make_batches()
    with mesh.active_mesh(ranks):
        for batch in batches:
            trainer.step(mesh.scatter(batch, "gpu"))
    got = trainer.outcome().result(PATIENCE)
    torch.testing.assert_close(got, [outcomes[name, 0.1] for outcomes in with_ddp])


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_asks_whether_it_has_padding_is_refused(ranks, name):
    local, batch = make_model(name), make_batches()[0]
    with mesh.active_mesh(ranks), pytest.raises(RuntimeError, match="differs between ranks") as caught:
        mesh.replicate(local)(**mesh.scatter(batch, "gpu"))
    assert __file__ in str(caught.value) and "masking_utils.py" in str(caught.value)


def test_a_checkpoint_resumes_bit_for_bit_on_other_workers(shared_world, tmp_path):
    local, batches = make_model("gpt2", 0.1, "eager"), make_batches()
    with mesh.active_mesh(shared_world(host=0)):
        model = mesh.replicate(local)
        train(model, optimizer := make_optimizer(model), batches[:1])
        torch.save(
            (fetch((model.state_dict(), optimizer.state_dict())), torch.get_rng_state()), tmp_path / "s"
        )
        expected = fetch_both((train(model, optimizer, batches[1:]), model.state_dict()))
    (weights, moments), random = torch.load(tmp_path / "s")
    with mesh.active_mesh(shared_world(host=1)):
        model = mesh.replicate(local)
        model.load_state_dict(weights)
        (optimizer := make_optimizer(model)).load_state_dict(moments)
        torch.set_rng_state(random)
        got = fetch_both((train(model, optimizer, batches[1:]), model.state_dict()))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_save_pretrained_is_refused_and_spares_the_saved_weights(ranks, tmp_path):
    (local := make_model("gpt2")).save_pretrained(tmp_path)
    saved = (tmp_path / "model.safetensors").read_bytes()
    with mesh.active_mesh(ranks):
        model = mesh.replicate(local)
        with pytest.raises(RuntimeError, match=r"save_pretrained.*fetch_shard"):
            model.save_pretrained(tmp_path)
        weights = fetch(model.state_dict())
    assert (tmp_path / "model.safetensors").read_bytes() == saved
    local.load_state_dict(weights)
    local.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == saved


def test_replicate_keeps_ties_and_an_optimizer_with_its_model(ranks):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(2)).square().sum().backward()
        optimizer.step()

    torch.manual_seed(0)
    local = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    local[2].weight = local[0].weight
    local[0].bias.requires_grad_(False)
    step(local, local_optimizer := make_optimizer(local))
    with mesh.active_mesh(ranks):
        with pytest.raises(ValueError, match=r"replicate\(\(model, optimizer\)\)"):
            mesh.replicate(local_optimizer)
        model, optimizer = mesh.replicate((local, local_optimizer))
        assert model[2].weight is model[0].weight and not model[0].bias.requires_grad
        step(model, optimizer)
        got = fetch_both(model.state_dict())
    step(local, local_optimizer)
    torch.testing.assert_close(got, [local.state_dict()] * 2)


def test_scatter_splits_along_one_dimension(shared_world):
    rows, leaf = torch.arange(8).view(2, 4).T, torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="active mesh"):
        mesh.scatter(rows, "gpu")
    with mesh.active_mesh(shared_world):
        low, high = rows[:2].tolist(), rows[2:].tolist()
        by_gpu, by_host = mesh.scatter(rows, "gpu"), mesh.scatter({"rows": [rows], "note": "text"}, "host")
        rows.zero_()
        assert fetch_all(by_gpu) == [low, high, low, high]
        assert fetch_all(by_host["rows"][0]) == [low, low, high, high] and by_host["note"] == "text"
        assert mesh.scatter(rows[:0], "gpu").shape == (0, 2)
        for error, text, arguments in [
            (ValueError, "multiple of 2", (rows[:3], "gpu")),
            (ValueError, "multiple of 2", (rows[0, 0], "gpu")),
            (ValueError, "detach", (leaf * 2, "gpu")),
            (KeyError, "no dimension", (rows, "rack")),
            (TypeError, "takes local tensors", (by_gpu, "gpu")),
            (TypeError, "dense", (rows.to_sparse(), "gpu")),
        ]:
            with pytest.raises(error, match=text):
                mesh.scatter(*arguments)


def test_scatter_sends_a_rank_only_its_part():
    def statuses():
        return ranks.spawn(lambda: Path("/proc/self/status")).read_text().result(PATIENCE)

    def peaks():
        return [int(text.split("VmHWM:")[1].split()[0]) << 10 for text in statuses()]

    whole = torch.ones(4, 1 << 23)
    with mesh.Context() as context:
        ranks = mesh.world_mesh(context, context.request_hosts(1), 4)(host=0)
        with mesh.active_mesh(ranks):
            mesh.scatter(whole[:, :1], "gpu")
            before = peaks()
            assert mesh.scatter(whole, "gpu").sum().item() == 1 << 23
            assert all(after - peak < whole.nbytes for peak, after in zip(before, peaks(), strict=True))


def test_gradients_of_any_size_type_and_layout_are_averaged(world):
    shapes = (3, 2), (1 << 21,), (), (0,), (1 << 19,), (1 << 19,), (1 << 19,)
    parameters = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    parameters += [torch.zeros(2, 3, dtype=torch.float64).T.requires_grad_()]
    for index, parameter in enumerate(parameters):
        (parameter * (numbers(world) + index)).sum().backward()
    mesh.average_gradients([*parameters, parameters[0], torch.ones(1, requires_grad=True)], "host")
    for index, parameter in enumerate(parameters):
        wanted = world.rank("gpu") + 1 + index
        assert (parameter.grad == wanted).all()
    with pytest.raises(ValueError, match="no parameters"):
        mesh.average_gradients(iter(()), "host")
    with pytest.raises(TypeError, match="local tensor"):
        mesh.average_gradients(fetch(parameters[0]), "host")


@pytest.mark.parametrize("processes", [0, 1])
def test_a_shuffling_loader_works_under_a_mesh(ranks, processes):
    loader = DataLoader(TensorDataset(torch.arange(8)), 4, shuffle=True, num_workers=processes)
    torch.manual_seed(0)
    expected = [batch.view(2, 2).tolist() for (batch,) in loader]
    torch.manual_seed(0)
    with mesh.active_mesh(ranks):
        assert [fetch_all(mesh.scatter(batch, "gpu")) for (batch,) in loader] == expected
        assert [batch.tolist() for (batch,) in DataLoader(TensorDataset(torch.arange(2)), 2)] == [[0, 1]]


@pytest.mark.timeout(4 * PATIENCE)
def test_the_example_survives_a_killed_worker_with_the_same_losses():
    def losses(*arguments):
        command = [sys.executable, Path(__file__).parents[2] / "examples/mesh_finetune.py", "--steps=4"]
        return subprocess.check_output([*command, *arguments], text=True, timeout=2 * PATIENCE).splitlines()

    plain = losses()
    assert losses("--kill-at=2") == plain
    assert float(plain[-1].split()[-1]) < float(plain[0].split()[-1])
