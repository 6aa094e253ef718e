"""A `DistributedOptimizer.state_dict()` that release 0.1.0 saved. The file must never change."""

from pathlib import Path

import torch
from test_optim import Twins, assert_same, assert_same_state, named_groups

SAMPLE = Path(__file__).with_name("optimizer_v1.pt")


def test_training_goes_on_from_version_1(workers):
    """It has the state of three steps of `Twins()`, which a local optimizer repeats here."""
    before = Twins()
    local = torch.optim.Adam(named_groups(before.local), lr=0.01, amsgrad=True)
    for seed in 1, 2, 3:
        local.zero_grad()
        sum(before.loss(parameter, seed) for parameter in before.local).backward()
        local.step()
    saved = torch.load(SAMPLE, weights_only=True)
    assert_same(saved["state"], local.state_dict()["state"])

    after = Twins(("w2", "w2", "w1", "w0"), before.local)
    after.local, after.seed = before.local, 3
    _, remote = after.optimizers(torch.optim.Adam, named_groups, lr=0.5)
    remote.load_state_dict(saved)
    after.step((local, remote), count=2)
    assert_same_state((local, remote))
