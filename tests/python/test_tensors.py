"""Tensors as arguments and results."""

import random
from random import Random

import pytest
import torch
from harness import echo
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import tensorway
from tensorway import rpc
from tensorway.rpc import _native

pytestmark = [pytest.mark.usefixtures("workers"), pytest.mark.filterwarnings("ignore::UserWarning")]

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)


def round_trip(value, to="w1"):
    return rpc.rpc_sync(to, echo, (value,))


class Tagged(torch.Tensor):
    pass


class Weight(nn.Parameter):
    pass


class OwnReduce(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return super().__reduce_ex__(protocol)


def per_channel(x, zero_points):
    return torch.quantize_per_channel(x, torch.rand(6) + 0.1, zero_points, 0, torch.quint8)


ODD = {
    "empty": lambda x: torch.empty(0, 3),
    "empty view": lambda x: x[2:2],
    "scalar": lambda x: x[1, 2],
    "transposed": lambda x: x.t(),
    "strided": lambda x: x[1::2, ::3],
    "expanded": lambda x: x[:1].expand(1000, 8),
    "windows": lambda x: x.unfold(1, 3, 1),
    "channels last": lambda x: x.reshape(2, 3, 2, 4).to(memory_format=torch.channels_last),
    "conjugate": lambda x: torch.complex(x, -x).conj(),
    "negative": lambda x: torch.complex(x, -x).conj().imag,
    **({"named": lambda x: x.refine_names("rows", None)} if hasattr(torch.Tensor, "refine_names") else {}),
    "meta": lambda x: x.t().to("meta"),
    "needs grad": lambda x: x.requires_grad_() * 2,
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.qint8)[1:, ::2],
    "quantized, 32 bits": lambda x: torch.quantize_per_tensor(x, 0.1, 3, torch.qint32),
    "quantized, 4 bits": lambda x: torch.quantize_per_tensor(x[:5, :3], 0.1, 3, torch.quint4x2),
    "quantized, 2 bits": lambda x: torch.quantize_per_tensor(x[:5, :3], 0.1, 1, torch.quint2x4),
    "per channel": lambda x: per_channel(x, torch.arange(6)),
    "per channel, float": lambda x: per_channel(x, torch.rand(6)),
    "COO": lambda x: x.relu().to_sparse().requires_grad_(),
    "COO, uncoalesced": lambda x: torch.sparse_coo_tensor([[1, 1, 0]], x[:3], (4, 8)),
    "COO, empty": lambda x: (x * 0).to_sparse(),
    "CSR": lambda x: x.relu().to_sparse_csr(),
    "CSR, batched": lambda x: x.reshape(2, 3, 8).to_sparse_csr(),
    "CSR, unsorted": lambda x: torch.sparse_csr_tensor([0, 2], [3, 1], x[0, :2], (1, 4)),
    "CSR, empty": lambda x: (x * 0).to_sparse_csr(),
    "CSC": lambda x: x.relu().to_sparse_csc(),
    "BSR": lambda x: x.to_sparse_bsr((2, 4)),
    "BSR, transposed": lambda x: x.to_sparse_bsr((2, 4)).t(),
    "BSC": lambda x: x.to_sparse_bsc((3, 2)),
    "mkldnn": lambda x: x.to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor([x[:2], x[2:]]),
    "nested view": lambda x: torch.nested.nested_tensor([x[:2], x[2:]]).chunk(2, -1)[1].transpose(1, 2),
    "jagged": lambda x: torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged),
    "parameter": lambda x: nn.Parameter(x),
    "frozen parameter": lambda x: nn.Parameter(x, requires_grad=False),
    "sparse parameter": lambda x: nn.Parameter(x.to_sparse()),
    "subclass": lambda x: x.t().as_subclass(Tagged).requires_grad_(),
    "subclass of parameter": lambda x: Weight(x),
    "subclass with its own reduce": lambda x: x[1:].as_subclass(OwnReduce),
    "wrapper subclass": lambda x: TwoTensor(x, -x),
}


def elements(tensor):
    if tensor.is_meta:
        return tensor.shape
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    if isinstance(tensor, TwoTensor):
        return tensor.a.tolist(), tensor.b.tolist()
    tensor = tensor.detach()
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()


def traits(tensor):
    plain = tensor.layout == torch.strided and not tensor.is_nested
    return (
        (type(tensor), tensor.dtype, tensor.layout, tensor.device, tensor.requires_grad),
        (tensor.is_conj(), tensor.is_neg(), tensor.is_sparse and tensor.is_coalesced()),
        plain and (tensor.shape, tensor.stride(), getattr(tensor, "names", None)),
        tensor.is_quantized and tensor.qscheme(),
    )


@pytest.mark.parametrize("case", ODD)
def test_tensor_arrives_equal(case):
    sent = ODD[case](torch.randn(6, 8))
    got = round_trip(sent)
    assert traits(got) == traits(sent)
    assert elements(got) == elements(sent)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if "torch.q" not in str(dtype)], ids=str)
def test_every_dtype_arrives_bit_for_bit(dtype):
    raw = torch.randint(256, (64, 256 * dtype.itemsize), dtype=torch.uint8)
    whole = round_trip(raw.view(dtype))
    assert whole.dtype == dtype and torch.equal(whole.view(torch.uint8), raw)
    columns = round_trip(raw.view(dtype)[:, :2])
    assert columns.dtype == dtype and torch.equal(columns.view(torch.uint8), raw[:, : 2 * dtype.itemsize])


@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter, Tagged])
def test_attributes_travel(kind):
    sent = torch.ones(2).as_subclass(kind)
    sent.mask, sent.itself = torch.arange(2), sent
    got = round_trip(sent)
    assert type(got) is kind and got.mask.tolist() == [0, 1] and got.itself is got


@pytest.mark.parametrize("case", [*ODD, "storage"])
def test_tensor_bytes_do_not_pass_through_pickle(case):
    x = torch.full((6, 8), 1.2345)
    pickled, *_ = _native.dumps(x.untyped_storage() if case == "storage" else ODD[case](x))
    assert bytes(x.untyped_storage())[:4] not in pickled


def test_aliases_stay_aliases():
    base = torch.ones(300, 300)
    sent = base, base, base[1], base[:, 2], base.view(torch.uint8)[7, 1:], base.as_subclass(Tagged)
    whole, same, *views, storage = round_trip((*sent, base.untyped_storage()))
    whole.zero_()
    assert same is whole and storage.data_ptr() == whole.data_ptr()
    assert not any(view.any() for view in views)


def random_view(rng, base):
    view = base if rng.random() < 0.8 else base.view(torch.int16)
    for dim in range(view.dim()):
        start = rng.randrange(view.size(dim))
        stop = rng.choice([start + 1, rng.randint(start + 1, view.size(dim))])
        view = view[(slice(None),) * dim + (slice(start, stop, rng.randint(1, 3)),)]
    return view.permute(rng.sample(range(3), 3))


@pytest.mark.parametrize("seed", range(4))
def test_random_views_behave_as_they_did_at_home(seed):
    rng = random.Random(seed)
    for _ in range(100):
        base = torch.arange(6 * 5 * 700, dtype=torch.int32).reshape(6, 5, 700).clone()
        sent = [random_view(rng, base) for _ in range(rng.randint(1, 4))]
        got = round_trip(sent)
        for mark, pair in enumerate(zip(sent, got, strict=True)):
            assert all(map(torch.equal, sent, got))
            for view in pair:
                view.fill_(-mark - 1)
        assert all(map(torch.equal, sent, got))


def bytes_held(views):
    return sum(
        {view.untyped_storage().data_ptr(): view.untyped_storage().nbytes() for view in views}.values()
    )


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: [x[7]],
        lambda x: [x[:, 7]],
        lambda x: [x[:600]],
        lambda x: [x[0], x[-1]],
        lambda x: [x[:, 7], x[:, 8]],
        lambda x: [x[:, 7], x[:, 7]],
        lambda x: [x[:, 7].as_subclass(Tagged)],
        lambda x: [nn.Parameter(x[7])],
    ],
)
def test_view_travels_without_its_base(cut):
    views = cut(torch.randn(1000, 1000))
    assert rpc.rpc_sync("w1", bytes_held, (views,)) <= sum(view.nbytes for view in views)
    assert all(map(torch.equal, round_trip(views), views))


def test_expanded_column_is_not_written_out():
    view = torch.randn(1000, 1000)[:, :1].expand(1000, 10**6)
    got = round_trip(view)
    assert bytes_held([got]) == 4000 and got.shape == view.shape and torch.equal(got[:, -1], view[:, -1])


@pytest.mark.parametrize("size", [0, 10, 10**6])
@pytest.mark.parametrize("to", ["w0", "w1"])
def test_received_tensor_is_a_private_resizable_copy(to, size):
    sent = torch.arange(size)
    got = round_trip(sent, to)
    got.add_(1).resize_(2 * size + 1)
    assert torch.equal(got[:size], sent + 1) and torch.equal(sent, torch.arange(size))


def test_sender_may_drop_a_tensor_at_once():
    futures = [rpc.rpc_async("w1", torch.sum, (torch.full((10**6,), value),)) for value in range(20)]
    assert [future.wait() for future in futures] == [value * 10**6 for value in range(20)]


def test_module_with_tied_weights_runs_remotely():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)).eval()
    model[2].weight = model[0].weight
    batch = torch.randn(4, 8)
    torch.testing.assert_close(rpc.rpc_sync("w1", model, (batch,)), model(batch))
    copy = round_trip(model)
    assert copy[2].weight is copy[0].weight


def test_many_tensors_in_one_call():
    sent = {index: torch.full((index % 2000,), index) for index in range(5000)}
    torch.testing.assert_close(round_trip(sent), sent)


def without_storage():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    return tensor


def test_tensor_that_cannot_be_sent_fails_only_its_call():
    with pytest.raises(tensorway.InvalidArgument, match="storage was freed"):
        round_trip(without_storage())
    with pytest.raises(tensorway.RemoteError, match="storage was freed"):
        rpc.rpc_sync("w1", without_storage)
    with pytest.raises(tensorway.InvalidArgument, match="vmap"):
        torch.vmap(round_trip)(torch.ones(2, 2))
    assert round_trip(torch.ones(())) == 1


def test_route_shows_the_channel_that_carried_a_tensor():
    round_trip(torch.ones(1 << 20), "w3")
    route = rpc.get_route("w3")
    assert route.transport == "shm" and sum(route.bytes_sent.values()) >= 4 << 20


def shared_pairs(views):
    """The pairs of views that have an element in common."""
    marks = []
    for view in views:
        for each in views:
            each.zero_()
        view.fill_(1)
        marks.append([bool(each.any()) for each in views])
    return marks


def test_random_boxes_of_one_array_share_elements_exactly_as_they_did(workers):
    random = Random(7)
    base = torch.zeros(6, 4, 4096)
    for _ in range(60):
        step = random.choice([1, 1, 2, 3])
        views = []
        for _ in range(random.randint(2, 3)):
            cuts = [sorted(random.sample(range(0, size + 1, max(size // 8, 1)), 2)) for size in base.shape]
            (a, b), (c, d), (e, f) = cuts
            views.append(base[a:b, c:d, e + random.randrange(step) : f : step])
        assert rpc.rpc_sync("w1", shared_pairs, (views,)) == shared_pairs(views)
