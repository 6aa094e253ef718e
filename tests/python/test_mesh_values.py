"""Values that reach the controller, torch's modes, and what a mesh refuses."""

import io
import math
import operator

import numpy as np
import pytest
import torch
from harness import PATIENCE, run_script
from meshes import fail_where, fetch, fetch_all, next_line, numbers, remote, wait_for_file

from tensorway import mesh

READS = {
    "item": lambda n: n.item(),
    "bool": bool,
    "int": int,
    "float": float,
    "complex": complex,
    "format": lambda n: f"{n:d}",
    "tolist": lambda n: n.expand(2).tolist(),
    "index": lambda n: torch.arange(5)[n].shape,
    "bound": lambda n: torch.arange(5)[:n].shape,
    "list index": lambda n: "abcd"[n],
    "size": lambda n: torch.zeros(n, 2).shape,
    "scalar argument": lambda n: torch.full((2,), n).shape,
    "contains": lambda n: 1 in n[None],
    "equal": lambda n: torch.equal(n, torch.tensor(1)),
    "allclose": lambda n: torch.allclose(n, torch.tensor(1)),
    "numbers of an operator": lambda n: torch._choose_qparams_per_tensor(n.float()[None]),
    "tensor of a list": lambda n: torch.tensor([n, n]).shape,
    "numpy": lambda n: n.numpy().tolist(),
    "asarray": lambda n: np.asarray(n[None], dtype=float).tolist(),
}


@pytest.mark.parametrize("how", READS)
def test_a_value_is_read_only_if_all_ranks_agree(world, how):
    with mesh.active_mesh(None):
        expected = READS[how](torch.tensor(1))
    assert READS[how](numbers(world) * 0 + 1) == expected
    with pytest.raises(RuntimeError, match="differs between ranks"):
        READS[how]((numbers(world) < 3).long())


def test_a_disagreement_shows_the_line_the_values_and_the_ways_out(world):
    with pytest.raises(RuntimeError) as caught:
        line = next_line()
        (numbers(world) // 3 + 0.5).item()
    for part in "host=0, gpu=0: 0.5", "host=1, gpu=1: 1.5", f'{__file__}", line {line}':
        assert part in str(caught.value)
    for way_out in "reduce", "fetch_shard", "spawn":
        assert way_out in str(caught.value)


def test_nan_agrees_and_an_array_is_read_only(world):
    assert math.isnan((torch.zeros(()) / 0).item())
    array = (torch.zeros(2) / 0).numpy()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    assert np.array(torch.ones(2)).flags.writeable


@remote
def double(tensor):
    tensor.data.mul_(2)


def test_a_count_is_known_without_waiting_until_anything_else_writes_it(world, tmp_path):
    count = torch.tensor(0.0)
    wait_for_file(torch.tensor(True), tmp_path / "go")
    count += 2
    assert count.item() == 2
    (tmp_path / "go").touch()

    def through_a_borrow(count):
        borrowed = (side := mesh.Stream("side")).borrow(count, mutable=True)
        with mesh.active_stream(side):
            borrowed.mul_(2)
        borrowed.drop()

    for write in double, through_a_borrow, lambda c: c[None].mul_(2), lambda c: c.reduce_("gpu"):
        write(count := torch.tensor(3.0))
        count += 1
        assert count.item() == 7
    assert torch.tensor(2.0**24).add_(1).item() == 2**24
    with pytest.raises(mesh.RemoteException, match="as asked"):
        torch.tensor(0.0).add_(fail_where(torch.tensor(True), torch.ones(()))).add_(1).item()


WRITES = {
    "operator": lambda tensor: tensor[0].mul_(2),
    "data": lambda tensor: tensor.data.mul_(2),
    "numpy": lambda tensor: np.asarray(tensor[1:]).fill(2),
}


def scale_second(first, second, how):
    WRITES[how](second["weight"])
    return first.data + float(first.numpy().sum())


@pytest.mark.parametrize("how", WRITES)
def test_a_write_that_the_stand_in_lacks_fails_and_spoils_the_argument(world, how):
    first, weight = torch.ones(2), torch.ones(2)
    function = mesh.remote_function("test_mesh_values.scale_second")(lambda first, second, how: first + 1)
    for failed in function(first, {"weight": weight}, how), weight + 1:
        with pytest.raises(mesh.RemoteException, match=r"scale_second wrote argument second\['weight'\]"):
            fetch(failed)
    assert first.tolist() == [1, 1]
    with pytest.raises(mesh.RemoteException, match="preprocess wrote"):
        mesh.fetch_shard(first, preprocess=mesh.remote_function("torch.neg_")(abs)).result(PATIENCE)


def test_a_failure_reaches_memory_that_was_shared_by_set(world):
    source = torch.ones(2)
    alias = torch.empty(0).set_(source)
    source += fail_where(torch.tensor(True), torch.ones(2))
    with pytest.raises(mesh.RemoteException, match="failed command"):
        fetch(alias)


@remote
def under_modes(x):
    return x @ x, torch.ones(1), torch.tensor([torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_remote_function_runs_under_the_callers_modes(world, mode):
    def run():
        x = torch.ones(2, 2) / 3
        before = under_modes(x)
        with mode():
            during = under_modes(x)
            return before, during, x @ x

    with mesh.active_mesh(None):
        x = torch.ones(2, 2) / 3
        plain = under_modes.__wrapped__(x)
        with mode():
            expected = plain, under_modes.__wrapped__(x), x @ x
    got = fetch(run())
    with mesh.active_mesh(None):
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_workers_follow_the_default_dtype(world):
    def run(function):
        return torch.ones(2) / 3, torch.arange(3) / 3, torch.arange(3).sin(), function(torch.ones(1, 1))

    try:
        for dtype in torch.float64, torch.bfloat16, torch.float32:
            torch.set_default_dtype(dtype)
            got = fetch(run(under_modes))
            with mesh.active_mesh(None):
                torch.testing.assert_close(got, run(under_modes.__wrapped__), rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@remote
def torch_settings():
    cudnn = torch.backends.cudnn
    precision = ["highest", "high", "medium"].index(torch.get_float32_matmul_precision())
    flags = torch.are_deterministic_algorithms_enabled(), cudnn.enabled, cudnn.deterministic, cudnn.allow_tf32
    return torch.tensor([precision, *flags])


def test_workers_follow_determinism_and_precision(world):
    assert torch_settings().tolist() == [0, False, True, False, True]
    try:
        torch.use_deterministic_algorithms(True)
        # Under that setting, torch fills new memory.
        assert torch.empty(64).isnan().all()
        for index, precision in (1, "high"), (2, "medium"):
            torch.set_float32_matmul_precision(precision)
            with torch.backends.cudnn.flags(enabled=False, deterministic=True, allow_tf32=False):
                assert torch_settings().tolist() == [index, True, False, True, False]
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
    assert torch_settings().tolist() == [0, False, True, False, True]


def test_a_gradient_through_a_remote_function_is_refused(world):
    sine = mesh.remote_function("torch.sin")(torch.sin)

    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda context, x: sine(x))
        backward = staticmethod(lambda context, gradient: gradient)

    leaf = torch.zeros((), requires_grad=True)
    with pytest.raises(RuntimeError, match=r"cannot follow remote function torch\.sin"):
        (sine(leaf) * 2).backward()
    (sine(leaf.detach()) + Sine.apply(leaf)).backward()
    assert fetch_all(leaf.grad) == [1] * 4


def test_local_tensors_stay_local_and_do_not_mix(world):
    local, remote_ones = fetch(torch.ones(2)), torch.ones(2)
    assert type(local * 2) is torch.Tensor and (2**local - 1 / local).tolist() == [1, 1]
    for infix in operator.add, operator.iadd, operator.matmul, operator.pow, operator.eq, operator.mod:
        for pair in (local, remote_ones), (remote_ones, local):
            with pytest.raises(TypeError, match="local tensor; send it with replicate"):
                infix(*pair)


@pytest.mark.parametrize(
    ("text", "attempt"),
    [
        ("torch.compile.*with spawn", lambda x: torch.compile(lambda x: x * 2, backend="eager")(x)),
        ("depends on the data.*with spawn", lambda x: x[x > 0]),
        ("without data.*with spawn", lambda x: x.to_sparse()),
        ("no data.*fetch_shard", lambda x: torch.save(x, io.BytesIO())),
        ("no data.*fetch_shard", np.from_dlpack),
        ("no data.*fetch_shard", lambda x: x.apply_(abs)),
        ("generator.*manual_seed", lambda x: x.normal_(generator=torch.Generator())),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(world, text, attempt):
    with pytest.raises((TypeError, RuntimeError), match=text):
        attempt(torch.ones(2))


def test_the_first_error_of_a_process_passes_through_torch_unchanged():
    run = run_script(
        "import torch, tensorway.mesh\n"
        "with torch._subclasses.FakeTensorMode():\n"
        "    torch.ones(2)[torch.ones(2) > 0]"
    )
    assert "DynamicOutputShapeException" in run.stderr.splitlines()[-1]
