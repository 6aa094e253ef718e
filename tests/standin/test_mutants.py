"""Keeps the list in mutate.py true to the source. Running the mutants takes too long for every change."""

import re

import pytest
from mutate import MUTANTS, ROOT

WAIT = re.compile(
    r"(return|=) start_copies\(|->mark_streams\(|(return |\.)mark\(|runtime\.wait\(|->block\("
    r"|->query\(|->done\(\)|(handover|made)_\.take\(|streams_->use\(|runtime->record_use\("
)


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_changes_one_place(name):
    file, old, *_ = MUTANTS[name]
    assert (ROOT / file).read_text().count(old) == 1


def test_every_wait_for_a_device_has_a_mutant():
    spared = []
    for layer in "core", "channels", "rpc", "python":
        for source in (ROOT / layer).rglob("*.cc"):
            text = source.read_text()
            for file, old, *_ in MUTANTS.values():
                if ROOT / file == source:
                    text = text.replace(old, "")
            spared += [f"{source}: {line.strip()}" for line in text.splitlines() if WAIT.search(line)]
    assert spared == []
