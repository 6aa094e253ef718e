"""A seeded part of the search through torch's own samples."""

import random

from mesh_samples import OBSCURE, RIGHT, WRONG, entries, search

# These need special care, so they are always part of it.
ALWAYS = {"nn.LSTM"}


def test_torchs_samples_are_right_or_clearly_refused(shared_world):
    chosen = random.Random(0).sample(entries(), 80)
    chosen += [entry for entry in entries() if entry[0] in ALWAYS]
    outcomes = list(search(shared_world(host=0), chosen, most=2))
    assert [each for each in outcomes if each[1] in (WRONG, OBSCURE)] == []
    assert sum(outcome == RIGHT for _, outcome, _ in outcomes) > len(outcomes) * 0.8
