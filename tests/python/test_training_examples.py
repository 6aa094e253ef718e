"""Each example, started as a user would, has the losses of the same model trained in one process."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import PATIENCE
from torch.nn.functional import mse_loss

EXAMPLES = Path(__file__).parents[2] / "examples"


def definitions(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


def check_losses(name, expected):
    output = subprocess.check_output([sys.executable, EXAMPLES / name], text=True, timeout=PATIENCE)
    assert [float(line.split()[-1]) for line in output.splitlines()] == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[0] / 3


def test_parameter_server_trains_like_a_local_model():
    example = definitions("parameter_server.py")
    model = example.make_model()
    inputs, targets = map(torch.cat, zip(*map(example.make_data, range(example.TRAINERS)), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, example.ROUNDS)
    losses = []
    for _ in range(example.ROUNDS):
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    check_losses("parameter_server.py", losses)


def test_pipeline_trains_like_a_local_model():
    example = definitions("pipeline_parallel.py")
    model = example.make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    losses = []
    for inputs, targets in example.make_batches():
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    check_losses("pipeline_parallel.py", losses)


def test_the_transformer_on_a_mesh_trains_like_a_local_model():
    example = definitions("mesh_transformer.py")
    model = example.make_model()
    optimizer = example.make_optimizer(model)
    losses = []
    for tokens in example.make_batches():
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    check_losses("mesh_transformer.py", losses)
