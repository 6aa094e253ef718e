"""Seeded random programs, against a model that holds every rank's shards in this process."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pytest
import torch
from harness import PATIENCE
from meshes import coordinates_of, fail_where, fail_writing_where, next_line, numbers
from test_mesh_collectives import FOLDS, reduced

from tensorway import mesh

STREAMS = [mesh.Stream("first"), mesh.Stream("second")]
STEPS = 120
PURE = [
    torch.add,
    torch.mul,
    torch.matmul,
    lambda a, b: a.flip(0) - b[1],
    lambda a, b: torch.cat([a, b])[1:3],
]
VIEWS = [torch.t, torch.detach, lambda a: a[:], lambda a: a.unsqueeze(0)[0]]
WRITES = [lambda a, b: a.add_(b + 1), lambda a, b: a[0].copy_(b[1] * 3), lambda a, b: a[:, 1].sub_(b.sum())]


@dataclass(eq=False)
class Family:
    """A tensor and its views, or a borrow and its views."""

    # The failures that have been written to the memory, each as its step and line.
    spoiled: set = field(default_factory=set)
    lender: "Family | None" = None
    writable: bool = True
    borrows: list = field(default_factory=list)

    def may_read(self):
        return not any(borrow.writable for borrow in self.borrows)

    def may_write(self):
        return self.writable and not self.borrows


@dataclass(eq=False)
class Value:
    tensor: mesh.Tensor
    # In the order of the mesh's ranks.
    shards: list
    inherited: set
    family: Family = field(default_factory=Family)

    @property
    def failures(self):
        return self.inherited | self.family.spoiled


@contextmanager
def beside(value):
    with mesh.active_mesh(value.tensor.mesh), mesh.active_stream(value.tensor.stream):
        yield


class Program:
    def __init__(self, world, seed):
        self.random = random.Random(seed)
        self.meshes = [world, world, world(host=0), world(host=1), world(gpu=1), world(host=1, gpu=0)]
        self.values, self.fetches, self.step = [], [], 0

    def create(self):
        ranks, start = self.random.choice(self.meshes), self.random.randrange(100)

        def make(number):
            return torch.arange(start, start + 4).view(2, 2) * (number + 1)

        with mesh.active_mesh(ranks), mesh.active_stream(self.random.choice(STREAMS)):
            tensor = make(numbers(ranks))
        self.values.append(Value(tensor, list(map(make, range(ranks.size()))), set()))

    def partner(self, a):
        place = a.tensor.mesh, a.tensor.stream
        return self.random.choice(
            [b for b in self.values if (b.tensor.mesh, b.tensor.stream) == place and b.family.may_read()]
        )

    def compute(self, a):
        b, function = self.partner(a), self.random.choice(PURE)
        with beside(a):
            tensor = function(a.tensor, b.tensor)
        self.values.append(Value(tensor, list(map(function, a.shards, b.shards)), a.failures | b.failures))

    def view(self, a):
        function = self.random.choice(VIEWS)
        with beside(a):
            tensor = function(a.tensor)
        self.values.append(replace(a, tensor=tensor, shards=list(map(function, a.shards))))

    def write(self, a):
        b, function = self.partner(a), self.random.choice(WRITES)
        if not a.family.may_write():
            with beside(a), pytest.raises(ValueError, match="borrow"):
                function(a.tensor, b.tensor)
            return
        with beside(a):
            function(a.tensor, b.tensor)
        for pair in zip(a.shards, b.shards, strict=True):
            function(*pair)
        a.family.spoiled |= a.failures | b.failures

    def reduce(self, a):
        ranks = a.tensor.mesh
        if not ranks.names:
            return
        dim, reduction = self.random.choice(ranks.names), self.random.choice([*FOLDS, "stack"])
        in_place = reduction != "stack" and a.family.may_write() and self.random.random() < 0.3
        scatter = not in_place and self.random.random() < 0.5
        places, shards = coordinates_of(ranks), []

        def square(result):
            return result.expand(2, 2).clone() if result.ndim < 3 else result[0] - 2 * result[1]

        for place in places:
            group = [a.shards[places.index(place | {dim: index})] for index in range(2)]
            shards.append(square(reduced(group, reduction, scatter)[place[dim]]))
        if in_place:
            with beside(a):
                a.tensor.reduce_(dim, reduction)
            for target, result in zip(a.shards, shards, strict=True):
                target.copy_(result)
            a.family.spoiled |= a.failures
        else:
            with beside(a):
                self.values.append(
                    Value(square(a.tensor.reduce(dim, reduction, scatter)), shards, a.failures)
                )

    def transfer(self, a):
        source, dest = a.tensor.mesh, self.random.choice(self.meshes)
        picked = [name for name in source.names if name not in dest.names or self.random.random() < 0.3]
        selection = {name: self.random.randrange(2) for name in picked}
        origins = [
            {name: (place | selection)[name] for name in source.names} for place in coordinates_of(dest)
        ]
        shards = [a.shards[coordinates_of(source).index(origin)].clone() for origin in origins]
        with beside(a):
            self.values.append(Value(a.tensor.slice_mesh(**selection).to_mesh(dest), shards, a.failures))

    def borrow(self, a):
        mutable = a.family.may_write() and self.random.random() < 0.5
        family = Family(a.family.spoiled, a.family, mutable)
        a.family.borrows.append(family)
        tensor = self.random.choice(STREAMS).borrow(a.tensor, mutable)
        self.values.append(replace(a, tensor=tensor, family=family))

    def drop(self, a):
        if a.family.borrows:
            return
        a.tensor.drop()
        assert all(b.tensor.dropped == (b.family is a.family) for b in self.values)
        self.values = [b for b in self.values if b.family is not a.family]
        if a.family.lender:
            a.family.lender.borrows.remove(a.family)

    def forget(self, a):
        if not a.family.lender:
            self.values.remove(a)

    def fail(self, a):
        with beside(a):
            here = numbers(a.tensor.mesh) == self.random.randrange(len(a.shards))
            if a.family.may_write() and self.random.random() < 0.5:
                line = next_line()
                fail_writing_where(here, a.tensor, f"in step {self.step}.")
                a.family.spoiled |= a.failures | {(self.step, line)}
            else:
                line = next_line()
                tensor = fail_where(here, a.tensor, f"in step {self.step}.")
                self.values.append(Value(tensor, [], a.failures | {(self.step, line)}))
        if not self.values[-1].shards:
            self.values[-1].shards = [shard.clone() for shard in a.shards]

    def fetch(self, a):
        with beside(a):
            for place, shard in zip(coordinates_of(a.tensor.mesh), a.shards, strict=True):
                self.fetches.append((mesh.fetch_shard(a.tensor, place), shard.tolist(), a.failures))

    def run(self, failing):
        actions = [self.compute, self.write, self.reduce] * 2
        actions += [self.view, self.transfer, self.borrow, self.drop, self.drop, self.forget, self.fetch]
        failing_steps = self.random.sample(range(STEPS), 4) if failing else []
        for self.step in range(STEPS):
            while len(readable := [a for a in self.values if a.family.may_read()]) < 4:
                self.create()
            action = self.fail if self.step in failing_steps else self.random.choice(actions)
            action(self.random.choice(readable[-10:]))
        for a in self.values:
            if a.family.may_read():
                self.fetch(a)


@pytest.mark.parametrize("failing", [False, True])
def test_random_programs_match_the_model(shared_world, failing):
    outcomes = set()
    for seed in range(15):
        program = Program(shared_world, seed)
        program.run(failing)
        for future, expected, failures in program.fetches:
            error = future.exception(PATIENCE)
            outcomes.add(error is None)
            if not failures:
                assert error is None, f"seed {seed}: {error}"
                assert future.result().tolist() == expected, f"seed {seed}"
                continue
            step, line = min(failures)
            assert error is not None, f"seed {seed}"
            assert f"ArithmeticError: in step {step}." in error.worker_traceback, f"seed {seed}"
            assert (error.controller_frames[-1].filename, error.controller_frames[-1].lineno) == (
                __file__,
                line,
            )
    assert outcomes == {True, not failing}
