"""Runs torch's own samples of operators and modules on two ranks with different data, and compares locally.

For every operator and module: ./run exec python tests/python/mesh_samples.py
"""

import argparse
import copy
import itertools
import random
import re
import warnings
from collections import Counter

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from tensorway import mesh

RIGHT, RANDOM, REFUSED, WRONG, OBSCURE = "right", "random", "refused", "WRONG", "OBSCURE"
INVALID = "fails locally"
# The last is torch's own, for a write in place that would have to resize its target.
REFUSALS = re.compile(
    "differs between ranks|with spawn|replicate or scatter|only dense|doesn't match the broadcast shape"
)
UNINITIALISED = re.compile("empty|resize_")


class NoticeRandom(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        before = torch.default_generator.get_state()
        result = func(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.seen |= not before.equal(torch.default_generator.get_state())
        return result


def is_dense(tensor):
    return tensor.layout == torch.strided and not tensor.is_nested


def memory_of(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def laid_out_as(tensor, memory):
    made = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    made = made.conj() if tensor.is_conj() else made
    return made.detach().requires_grad_(tensor.requires_grad)


def local_copy(tensor):
    return laid_out_as(tensor, memory_of(tensor).clone()) if is_dense(tensor) else tensor


def on_mesh(*pair):
    """Each rank gets one of the two, with its strides."""
    if not torch.is_tensor(pair[0]):
        return pair[0]
    if not is_dense(pair[0]):
        return mesh.replicate(pair[0])
    with mesh.active_mesh(None):
        both = torch.cat([memory_of(each) for each in pair])
    return laid_out_as(pair[0], mesh.scatter(both, "gpu"))


def outline(arguments):
    """All but the data."""

    def of(leaf):
        if not torch.is_tensor(leaf):
            return repr(leaf)
        layout = (leaf.stride(), leaf.storage_offset(), len(memory_of(leaf))) if is_dense(leaf) else id(leaf)
        return leaf.shape, leaf.dtype, layout

    leaves, structure = tree_flatten(arguments)
    return list(map(of, leaves)), structure


def observe(function, arguments):
    """The results, the arguments afterwards, and the gradients."""
    results = tree_leaves(function(*arguments))
    tensors = [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]
    roots = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    leaves = [each for each in tensors if each.requires_grad and each.is_leaf]
    gradients = []
    if roots and leaves:
        weights = [torch.arange(each.numel()).cos().view(each.shape).to(each.dtype) for each in roots]
        gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True, materialize_grads=True)
    return tree_map_only(torch.Tensor, torch.Tensor.detach, [results, tensors, list(gradients)])


def compare(ranks, name, function, pair):
    """Gives the outcome, and its details."""
    try:
        with NoticeRandom() as noticed:
            for each in pair:
                observe(function, tree_map_only(torch.Tensor, local_copy, each))
        expected = [observe(function, tree_map_only(torch.Tensor, local_copy, each)) for each in pair]
    except Exception as error:
        return INVALID, repr(error)
    try:
        with mesh.active_mesh(ranks):
            # A repeated call takes a shorter way through the controller.
            observed = [observe(function, tree_map(on_mesh, *pair)) for _ in range(2)]
            # A few make their results without an operator, and so locally.
            observed = tree_map_only(lambda leaf: type(leaf) is torch.Tensor, mesh.replicate, observed)
            futures = [mesh.fetch_shard(observed, {"gpu": rank}) for rank in range(2)]
        got = [future.result() for future in futures]
    except Exception as error:
        return REFUSED if REFUSALS.search(str(error)) else OBSCURE, f"{type(error).__name__}: {error}"[-500:]
    unpredictable = noticed.seen or UNINITIALISED.search(name)
    if unpredictable:
        got, expected = tree_map_only(torch.Tensor, torch.zeros_like, (got, expected))
    for one, other in zip(tree_leaves(got), tree_leaves([[each] * 2 for each in expected]), strict=True):
        try:
            if torch.is_tensor(other):
                # With a subclass among its arguments, torch may pick another formula.
                torch.testing.assert_close(one, other, rtol=1e-3, atol=1e-4, equal_nan=True)
            else:
                assert one == other or (one != one and other != other), f"{one} is not {other}"
        except (AssertionError, TypeError) as error:
            return WRONG, str(error)
    return RANDOM if unpredictable else RIGHT, ""


def pairs_of(make, most, seed):
    """`make` gives samples. Where their shapes or numbers are random too, both ranks get the same."""
    by_rank = []
    for rank in range(2):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(2 * seed + rank)
        by_rank.append(list(make()))
    pairs = list(enumerate(zip(*by_rank, strict=False)))
    if most is not None and len(pairs) > most:
        pairs = random.Random(seed).sample(pairs, most)
    return [(index, (a, b if outline(a[1]) == outline(b[1]) else a)) for index, (a, b) in pairs]


def operator_cases(op, most, seed):
    supported = op.supported_dtypes("cpu")
    for dtype in [each for each in (torch.float32, torch.int64, torch.complex64) if each in supported]:
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        for variant, function in ("", op), ("in place ", op.inplace_variant):
            if function is None or (variant and dtype != torch.float32):
                continue

            def make(dtype=dtype, grad=differentiable and not variant):
                for sample in op.sample_inputs("cpu", dtype, requires_grad=grad, set_seed=False):
                    yield None, ((sample.input, *sample.args), sample.kwargs)

            for index, pair in pairs_of(make, most, seed):
                call = lambda args, kwargs, function=function: function(*args, **kwargs)  # noqa: E731
                yield f"{variant}{dtype} {index}", call, [arguments for _, arguments in pair]


def module_cases(info, most, seed):
    for training in True, False:

        def make(training=training):
            for sample in info.module_inputs_func(info, "cpu", torch.float32, True, training):
                if (given := sample.forward_input) is not None:
                    module = info.module_cls(
                        *sample.constructor_input.args, **sample.constructor_input.kwargs
                    )
                    if info.is_lazy:
                        module(*given.args, **given.kwargs)
                    state = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
                    yield module.train(training), (state, given.args, given.kwargs)

        for index, pair in pairs_of(make, most, seed):

            def call(state, args, kwargs, module=pair[0][0]):
                # Its other tensors, such as a loss's weights, are on the mesh as its buffers.
                return torch.func.functional_call(copy.copy(module), state, tuple(args), kwargs)

            yield f"training={training} {index}", call, [arguments for _, arguments in pair]


def entries():
    operators = [(op.full_name, operator_cases, op) for op in op_db]
    return operators + [(info.name, module_cases, info) for info in module_db]


def search(ranks, chosen, most=None, seed=0):
    """Gives each sample's name, outcome and details."""
    for name, cases, info in chosen:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for case, function, pair in cases(info, most, seed):
                yield f"{name} {case}", *compare(ranks, name, function, pair)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="?", default="", help="a regular expression; default: all")
    parser.add_argument(
        "--most", type=int, default=12, help="samples for each operator and type; default: 12"
    )
    args = parser.parse_args()
    chosen = [entry for entry in entries() if re.search(args.names, entry[0])]
    counts = Counter()
    with mesh.Context(spin_us=0) as context:
        ranks = mesh.world_mesh(context, context.request_hosts(1), 2)(host=0)
        for name, outcome, details in search(ranks, chosen, args.most):
            counts[outcome] += 1
            if outcome in (REFUSED, WRONG, OBSCURE):
                print(outcome, name, repr(details), flush=True)
    print(f"{len(chosen)} operators and modules: {dict(counts)}")
    raise SystemExit(counts[WRONG] + counts[OBSCURE] > 0)


if __name__ == "__main__":
    main()
