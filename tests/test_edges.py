"""Gathers and scatters inside formulas, beside the plain functions."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.planning import edge_launch as planning
from stridewise.runtime.operands import tensors_in

from . import graph_layers as layers
from .helpers import DEVICE, REAL_GPU, assert_equal, check_derivatives, compiled, other_work, randn, tensor

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("ignore:index_reduce")]

each_way_in = pytest.mark.parametrize("wrap", [sw.fuse, compiled])


@pytest.fixture
def short_runs(monkeypatch, launches):
    """So that a few edges need several rounds of carries."""
    monkeypatch.setattr(planning, "RUN_EDGES", 5)
    monkeypatch.setattr(planning, "CARRIED_RUN_EDGES", 5)


def graph(nodes=7, edges=43, shape=(2, 4), dtype=torch.float64, index_dtype=torch.int64):
    """Node 1 is a hub, and the last node has no edge."""
    senders, receivers = torch.randint(nodes - 1, (2, edges), device=DEVICE, dtype=index_dtype)
    receivers[::2] = 1
    return (
        randn(nodes, *shape, dtype=dtype, grad=True),
        randn(edges, *shape, dtype=dtype, grad=True),
        senders,
        receivers,
    )


def outcome(function, given, order=1):
    results, leaves = tensors_in(function(*given)), [x for x in given if x.requires_grad]
    found, last = [results, [y.stride() for y in results if y.numel() > 1 and 1 not in y.shape]], results
    for nth in range(order):
        total = sum(y.sin().sum() for y in last if y.requires_grad)
        last = torch.autograd.grad(total, leaves, create_graph=nth + 1 < order, materialize_grads=True)
        found.append(last)
    return found


@pytest.mark.thorough(sample=9)
@each_way_in
@pytest.mark.parametrize("layer", layers.LAYERS)
def test_results_and_gradients(short_runs, launches, wrap, layer):
    given = graph()
    assert_close(outcome(wrap(layer), given), outcome(layer, given))
    assert any(launch.tiling.kind == "edges" for launch in launches)


@pytest.mark.parametrize("layer", layers.LAYERS)
def test_third_derivatives_in_torch_operations(layer):
    given = graph()
    with sw.backend("eager"):
        assert_close(outcome(sw.fuse(layer), given, order=3), outcome(layer, given, order=3))


@pytest.mark.parametrize("layer", [layers.convolution, layers.distances, layers.dot_product_attention])
def test_second_derivatives_in_kernels(short_runs, layer):
    given = graph(index_dtype=torch.int32)
    assert_close(outcome(sw.fuse(layer), given, order=2), outcome(layer, given, order=2))


@pytest.mark.thorough
def test_forward_mode_and_batched_gradients():
    *leaves, senders, receivers = graph(4, 6, (1, 2))
    check_derivatives(lambda *leaves: sw.fuse(layers.convolution)(*leaves, senders, receivers), leaves)


@pytest.mark.parametrize("embed", [lambda w, i: F.embedding(i, w, 1), lambda w, i: torch.embedding(w, i, 1)])
def test_a_padding_row_has_a_tangent_but_no_gradient(backend, embed):
    def derivatives(function):
        along = lambda w, t: torch.func.jvp(lambda w: function(w, index), (w,), (t,))[1]  # noqa: E731
        return along(*given), torch.func.grad(lambda w, t: along(w, t).square().sum(), (0, 1))(*given)

    index, given = tensor([1, 0, 1, 2]), (randn(3, 4), randn(3, 4))
    plain = lambda w, index: embed(w, index).sin()  # noqa: E731
    assert_close(derivatives(sw.fuse(plain)), derivatives(plain))


def test_integers_are_added_with_a_whole_alpha():
    given = tensor([1, 2]), 0, tensor([0, 0, 1]), tensor([3, 5, 7])
    assert sw.fuse(torch.index_add)(*given, alpha=2.5).tolist() == [17, 16]


@pytest.mark.parametrize("dims", [(0, None, None, None), (None, 0, None, None), (0, 0, 0, None), (None, None, 0, 0)])
def test_vmap(dims):
    def slopes(function):
        each = torch.func.grad(lambda *given: function(*given).sin().sum(), (0, 1))
        return torch.vmap(each, dims)(*given)

    samples = [graph() for _ in range(3)]
    given = [torch.stack(x).detach() if dim == 0 else x[0].detach() for *x, dim in zip(*samples, dims, strict=True)]
    plain = lambda x, e, senders, receivers: x.index_add(0, receivers, x[senders] * e.sin())  # noqa: E731
    assert_close(slopes(sw.fuse(plain)), slopes(plain))


@pytest.mark.thorough(sample=1)
@each_way_in
@pytest.mark.parametrize("layer", [layers.convolution, layers.attention, layers.largest_message])
def test_any_number_of_edges(wrap, layer):
    ours = wrap(layer)
    for count in (0, 1, 2, 65):
        given = graph(edges=count)
        assert_close(outcome(ours, given), outcome(layer, given))


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 16), (2, 301), (1, 9000)])
def test_any_number_of_features(short_runs, shape):
    given = graph(4, 12 if shape[1] < 1000 else 2, shape)
    for layer in (layers.convolution, layers.dot_product_attention):
        assert_close(outcome(sw.fuse(layer), given), outcome(layer, given))


@pytest.mark.thorough
def test_new_indices_and_more_of_them_compile_no_kernel_of_edges(launches):
    from stridewise.kernels.compiler import variant

    counts = []
    for count in (200, 333, 2100):
        outcome(sw.fuse(layers.convolution), graph(count // 50, count))
        counts.append(len({variant(launch, False) for launch in launches if launch.tiling.kind == "edges"}))
    assert len(set(counts)) == 1


@pytest.mark.thorough(sample=2)
@each_way_in
@pytest.mark.parametrize(
    "layer", [layers.convolution, layers.attention, layers.dot_product_attention, layers.pair_forces]
)
def test_no_tensor_of_edges_by_features_is_stored(wrap, layer):
    x, e, *indices = graph(4, 128, shape=(2, 16))
    ours, sizes = wrap(layer), []
    given = x, e.detach()[:1], *indices

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        ignore_compile_internals = classmethod(lambda cls: True)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.extend(
                y.numel()
                for y in tensors_in(result)
                if not (func.is_view or y.is_meta or torch.compiler.is_compiling()) and type(y) is torch.Tensor
            )
            return result

    with Sizes():
        outcome(ours, given)
    assert max(sizes) <= e.numel() / 8


def test_the_layers_of_a_graph_and_their_backwards_sort_each_index_once():
    def network(x, w, edge_index):
        for _ in range(3):
            x = torch.zeros_like(x).index_add(0, edge_index[1], x[edge_index[0]].sin()) @ w
        return x

    x, _, *indices = graph(shape=(4,))
    given, ours = (x, randn(4, 4, dtype=torch.float64), torch.stack(indices)), compiled(network)
    assert_close(outcome(ours, given), outcome(network, given))
    with torch.profiler.profile() as profile:
        outcome(ours, given)
    assert (
        sum(
            event.name == "aten::sort" and event.cpu_parent.name != "aten::sort"
            for event in profile.events()
            if event.cpu_parent
        )
        == 2
    )


@each_way_in
def test_an_index_may_change_between_calls_and_before_the_backward(wrap):
    x, e, senders, receivers = given = graph()
    ours = wrap(layers.convolution)
    for _ in range(2):
        wanted, y = outcome(layers.convolution, given), ours(*given)
        receivers.data.copy_(receivers.flip(0).roll(1))
        senders.data.copy_(senders.roll(1))
        assert_close([[y], torch.autograd.grad(y.sin().sum(), (x, e))], wanted[::2])


def test_a_saved_index_may_come_back_in_a_buffer_that_is_used_again():
    def unpack(x):
        return buffers.setdefault((x.shape, x.dtype), torch.empty_like(x)).copy_(x)

    buffers, x = {}, randn(3, grad=True)
    for index, wanted in (([0, 0, 0, 1], [6, 2, 0]), ([2, 2, 2, 2], [0, 0, 8])):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, unpack):
            y = sw.fuse(lambda x, index: x[index] * 2)(x, tensor(index))
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == wanted


def test_an_index_that_the_graph_itself_changes():
    def function(x, index):
        first = (x[index] * 2).cumsum(0)
        index.data.add_(1).remainder_(len(x))
        return first + x[index] * 3

    x, _, index, _ = graph()
    assert_close(compiled(function)(x, index.clone()), function(x, index.clone()))


@each_way_in
def test_negative_indices(wrap):
    x = tensor([1.0, 2.0, 3.0], grad=True)
    y = wrap(lambda x, index: x[index] * 2)(x, tensor([-1, 2, -3]))
    assert y.tolist() == [6, 6, 2] and torch.autograd.grad(y.sum(), x)[0].tolist() == [2, 0, 4]


BAD = {
    "index_select": lambda x, index: x.index_select(0, index) * 2,
    "gather": lambda x, index: x.gather(0, index[:, None].expand(-1, 4)) * 2,
    "each element": lambda x, index: x.T.gather(1, index.repeat_interleave(4).view(4, 3)) * 2,
    "index_add": lambda x, index: x.index_add(0, index, x[:3] * 2),
    "embedding": lambda x, index: F.embedding(index, x) * 2,
    "beside one that wraps": lambda x, index: (x[many := index.repeat(4)] * 2).cumsum(0) + x.index_select(0, many),
}


@pytest.mark.skipif(REAL_GPU, reason="a failed assertion leaves a real GPU unusable")
@pytest.mark.parametrize("bad", [-1, 5, 2**32 + 1])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_index_fails(name, bad):
    wrap = compiled if name == "beside one that wraps" else sw.fuse
    with pytest.raises(RuntimeError, match="index out of bounds"):
        wrap(BAD[name])(randn(5, 4), tensor([0, bad, 2])).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_duplicates_are_all_added_and_rounded_once_with_the_same_bits_each_time(dtype):
    rows, index = (randn(4096, 3) * 9).to(dtype), torch.randint(5, (4096,), device=DEVICE)
    add = sw.fuse(lambda rows, index: torch.zeros_like(rows[:6]).index_add(0, index, rows))
    total = add(rows, index)
    wanted = torch.zeros(6, 3, dtype=torch.float64, device=DEVICE).index_add(0, index, rows.double())
    assert_close(total, wanted.to(dtype), **({"rtol": 1e-5, "atol": 1e-3} if dtype == torch.float32 else {}))
    assert not total[5].any()
    assert_equal(add(rows, index), total)
    assert not any("index_add" in name or "scatter" in name for name in other_work(lambda: add(rows, index)))


@pytest.mark.parametrize("shape", [(2, 3), (5, 1), (0, 3)])
def test_an_index_smaller_than_its_source(shape):
    def function(x, index, source):
        return x.scatter_add(0, index, source * 2)

    given = randn(4, 3, grad=True), torch.randint(4, shape, device=DEVICE), randn(6, 3)
    assert_close(outcome(sw.fuse(function), given), outcome(function, given))


@pytest.mark.parametrize(("reduce", "wanted"), [("sum", [-4, 9, 5]), ("mean", [-2, 9, 5]), ("amax", [-1, 9, 5])])
def test_without_the_tables_own_values(reduce, wanted):
    function = sw.fuse(lambda x, index, source: x.scatter_reduce(0, index, source, reduce, include_self=False))
    assert function(tensor([9.0, 9, 9]), tensor([0, 2, 0]), tensor([-1.0, 5, -3])).tolist() == wanted


@pytest.mark.parametrize("include_self", [False, True])
def test_ties_and_nans_share_gradients_as_in_pytorch(include_self):
    def function(x, index, source):
        return x.scatter_reduce(0, index, source, "amax", include_self=include_self)

    x, source = tensor([2.0, 0, 7, 1, 0], grad=True), tensor([2.0, 2, 1, -torch.inf, torch.nan, 3], grad=True)
    given = x, tensor([0, 0, 0, 1, 3, 3]), source
    assert_close(outcome(sw.fuse(function), given), outcome(function, given), equal_nan=True)


@each_way_in
def test_under_autocast_and_a_checkpoint(wrap):
    def function(x, e, senders, receivers):
        messages = x[senders] * F.linear(e, x[0, :1].expand(4, 4))
        return checkpoint(
            wrap(layers.convolution) if is_ours else layers.convolution,
            x,
            messages,
            senders,
            receivers,
            use_reentrant=False,
        )

    given, results = graph(dtype=torch.float32), []
    for is_ours in (True, False):  # noqa: B007
        results.append(outcome(torch.autocast(DEVICE, torch.bfloat16)(function), given))
    assert_close(*results, rtol=0.02, atol=0.02)


def test_auto_leaves_a_lone_lookup_and_explains_the_rest():
    with torch.device("meta"), sw.backend("auto"):
        x, e, index = torch.empty(10**5, 4, 32, requires_grad=True), torch.empty(1, 1, 1), torch.zeros(10**6).long()
        assert "lone lookup" in str(sw.explain(compiled(lambda x, index: x[index]), x, index))
        explanation = sw.explain(compiled(layers.attention), x, e, index, index.clone())
    assert explanation.eager_bytes > 4 * explanation.compiled_bytes
    assert "kernel edges" in str(sw.explain(sw.fuse(layers.convolution), *graph()))
