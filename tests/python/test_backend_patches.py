"""What the backend changes inside torch, and when."""

import gc
import os
import pickle
import weakref

import cloudpickle
import pytest
import torch
from backend import join
from harness import echo, run_script, run_workers
from torch.distributed import rpc
from torch.nn.parallel import DistributedDataParallel


def test_importing_changes_nothing_in_torch_but_the_list_of_backends():
    run = run_script("""
        import sys, torch, torch.distributed.rpc

        def callables():
            found = {}
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] != "torch":
                    continue
                for key, value in list(vars(module).items()):
                    members = vars(value).items() if issubclass(type(value), type) else ()
                    for place, each in [(key, value), *((f"{key}.{k}", v) for k, v in members)]:
                        if callable(each):
                            found[f"{name}.{place}"] = each
            return found

        before = callables()
        import tensorway.torch_backend, tensorway.rpc, tensorway.autograd, tensorway.optim
        after = callables()
        assert "torch.nn.parallel.DistributedDataParallel._ddp_init_helper" in before
        assert torch.distributed.rpc.BackendType.TENSORWAY
        print(*[name for name in before if after[name] is not before[name]])
    """)
    assert (run.returncode, run.stdout.split()) == (0, []), run.stderr


def patched_functions():
    return [
        rpc.api._invoke_rpc,
        rpc.api._wait_all_workers,
        rpc.api._delete_all_user_and_unforked_owner_rrefs,
        rpc.internal._InternalRPCPickler.serialize,
        rpc.internal._InternalRPCPickler.deserialize,
        DistributedDataParallel._ddp_init_helper,
    ]


def test_each_group_patches_torch_and_its_shutdown_restores_it(tmp_path):
    run_workers(two_groups, 1, tmp_path)


def two_groups(rank, folder):
    originals = patched_functions()
    for graceful in False, True:
        (folder / str(graceful)).mkdir()
        join(rank, 1, folder / str(graceful))
        assert [function.__wrapped__ for function in patched_functions()] == originals
        assert rpc.rpc_sync("w0", echo, (1,)) == 1
        rpc.shutdown(graceful)
        assert patched_functions() == originals


def test_a_wrapper_that_someone_else_adds_survives_the_shutdown(tmp_path):
    run_workers(wrapped_again, 1, tmp_path)


def wrapped_again(rank, folder):
    join(rank, 1, folder)
    ours, calls = rpc.api._wait_all_workers, []
    theirs = rpc.api._wait_all_workers = lambda *args: calls.append(ours(*args))
    rpc.shutdown()
    assert rpc.api._wait_all_workers is theirs
    join(rank, 1, folder)
    rpc.shutdown()
    assert len(calls) == 2


def test_the_group_of_a_ddp_module_from_before_init_rpc_outlives_its_reducer(tmp_path):
    run_workers(early_module, 1, tmp_path)


def early_module(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=1)
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    join(rank, 1, folder)
    reducer, group = model.reducer, weakref.ref(model.process_group)
    torch.distributed.destroy_process_group()
    del model
    gc.collect()
    assert group() is not None
    del reducer
    gc.collect()
    assert group() is None
    rpc.shutdown()


def test_the_fast_paths_do_what_torch_does(tmp_path):
    run_workers(fast_paths, 1, tmp_path)


class Label(str):
    """A subclass of a scalar, which can hold a tensor."""


class Missing:
    def __reduce__(self):
        return getattr, (int, "absent")


def fast_paths(rank, folder):
    tensor, label, call = torch.ones(2), Label("x"), rpc.internal.PythonUDF
    label.tensor = tensor
    values = [None, 1.5, "text", b"bytes", label, [1], tensor]
    values += [call(echo, (value,), {}) for value in values] + [call(echo, [], {"value": v}) for v in values]
    expected = [rpc.internal.serialize(value) for value in values]
    join(rank, 1, folder)
    assert [rpc.internal.serialize(value) for value in values] == expected
    for to in "w0", 0, rpc.get_worker_info():
        assert rpc.rpc_sync(to, echo, (label,)).tensor.tolist() == [1, 1]
        assert rpc.rpc_async(to, echo, kwargs={"value": 3}).wait() == 3
    for to, error in ("w1", "could not find"), (["w0"], "Cannot get WorkerInfo"):
        with pytest.raises(ValueError, match=error):
            rpc.rpc_sync(to, echo, (1,))
    for more in (), (tensor,):
        with pytest.raises(RuntimeError, match=r"absent.*RPC pickler does not serialize"):
            rpc.rpc_sync("w0", echo, ((Missing(), *more),))
    rpc.internal._pickler = cloudpickle.Pickler
    assert rpc.rpc_sync("w0", lambda: 4) == 4
    rpc.internal._pickler = pickle.Pickler
    rpc.shutdown()
