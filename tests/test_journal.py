"""After an error inside `fuse`, the writes that PyTorch had already made are taken back."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stridewise as sw

from .helpers import DEVICE, assert_equal, positive, tensor


def fail_after(write, state):
    """Python needs the values, so the write is made before the error."""

    def function(x):
        write(state)
        raise ValueError(state.tolist())

    with pytest.raises(ValueError, match=r"^\["):
        sw.fuse(function)(positive(2))


def counting(x, y, state):
    state["steps"] += 1
    x.mul_(state["steps"].item())
    state["scale"].mul_(2)
    if state["scale"].sum() > 0:  # which needs all of the writes so far
        state["steps"] += 1
    y.add_(1)
    return x + state["error"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("fails_in_python", [True, False])
def test_an_error_takes_back_the_writes_that_python_needed(backend, mode, fails_in_python):
    x, y = positive(3), positive(3) if fails_in_python else positive(1).expand(3)
    state = {"steps": torch.tensor(4), "scale": positive(2)} | ({} if fails_in_python else {"error": 0})
    before = copy.deepcopy((x, y, state))
    versions = [t._version for t in (x, y, state["steps"], state["scale"])]
    for _ in range(2):
        with mode(), pytest.raises(KeyError if fails_in_python else RuntimeError):
            sw.fuse(lambda x, y: counting(x, y, state))(x, y)
        assert_equal((x, y, state), before)
        assert [t._version for t in (x, y, state["steps"], state["scale"])] == versions


def test_a_backward_that_saved_values_that_were_taken_back_raises():
    state, weight, kept = positive(2), positive(2, grad=True), []

    def function(x):
        kept.append(torch.dot(state.add_(1), weight))
        raise ValueError

    with pytest.raises(ValueError, match=r"^$"):
        sw.fuse(function)(state + 1)
    state.add_(10)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kept[0].backward()


def transposing(s):
    s.add_(1)
    s.tolist()
    s.t_()


WRITES = {
    "transposing": transposing,
    "expanded": lambda s: s[:1].expand(3, 2).zero_(),
    "overlapping": lambda s: s[1:].mul_(2)[0].add_(s[0]),
    "transposed": lambda s: s.mul_(2).T.add_(1),
    "data": lambda s: s.data.mul_(2),
    "sampling": lambda s: s.normal_(),
    "indices": lambda s: s.__setitem__(tensor([1]), 0),
    "keyword": torch.nn.init.uniform_,
    "out": lambda s: torch.cumsum(s.clone(), 0, out=s),
    "inplace": lambda s: torch.nn.functional.rrelu(s.neg_(), training=True, inplace=True),
    "foreach": lambda s: torch._foreach_add_([s[0], s[1]], 1),
    "reshaping": lambda s: s.unsqueeze_(0).cumsum_(1),
    "swapping": lambda s: s.swapaxes_(0, 1),
    "overload": torch.ops.aten.normal_.default,
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("make", [lambda x: x, torch.nn.Parameter, lambda x: x.requires_grad_() * 1])
def test_any_write_to_any_tensor_is_taken_back(name, make):
    state = make(positive(2, 2))
    before, facts = state.detach().clone(), (state._version, state.data_ptr(), state.stride(), state.grad_fn)
    fail_after(torch.no_grad()(WRITES[name]), state)
    assert_equal(state.detach(), before)
    assert (state._version, state.data_ptr(), state.stride(), state.grad_fn) == facts


def test_a_backward_that_saved_the_old_values_still_runs():
    state, weight = positive(2), positive(2, grad=True)
    loss = torch.dot(state, weight)
    fail_after(torch.Tensor.normal_, state)
    loss.backward()
    assert_equal(weight.grad, state)


RECORDED = {
    "known": lambda s, w: s.mul_(w).exp_(),
    "unknown": lambda s, w: s.addmm_(w, w),
    "view": lambda s, w: s[0].copy_(w[1]).sigmoid_(),
    "reshaping": lambda s, w: s.unsqueeze_(0).mul_(w),
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_tensor_loses_the_history_that_a_write_gave_it(name):
    state, weight = positive(2, 2), positive(2, 2, grad=True)
    before = state.clone()
    fail_after(lambda s: RECORDED[name](s, weight), state)
    assert_equal(state, before)
    assert not state.requires_grad


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T])
def test_a_tensor_regains_its_own_history(name, view):
    leaf, weight, cotangent = positive(2, 2, grad=True), positive(2, 2, grad=True), positive(2, 2)
    state = view(leaf * 3)
    fail_after(lambda s: RECORDED[name](s, weight), state)
    assert_equal(state, view(leaf * 3))
    state.backward(view(cotangent))
    assert_equal(leaf.grad, cotangent * 3)
    assert weight.grad is None


def test_a_retained_gradient_survives():
    leaf, weight = positive(2, grad=True), positive(2, grad=True)
    state = leaf * 3
    state.retain_grad()
    fail_after(lambda s: s.mul_(weight), state)
    state.sum().backward()
    assert (state.grad.tolist(), leaf.grad.tolist(), weight.grad.tolist()) == ([1, 1], [3, 3], [0, 0])


def test_a_tangent_is_taken_back():
    primal, tangent = positive(2), positive(2)
    with forward_ad.dual_level():
        state = forward_ad.make_dual(primal.clone(), tangent.clone())
        fail_after(lambda s: s.cumsum_(0), state)
        assert_equal(tuple(forward_ad.unpack_dual(state)), (primal, tangent))


def test_an_error_of_vmap_leaves_nothing_written():
    def function(batched, single):
        single.add_(batched.add_(1))

    x = torch.zeros(2, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        torch.vmap(sw.fuse(function), (0, None))(x, positive(3))
    assert not x.any()


def test_an_overlap_that_pytorch_refuses_leaves_nothing_written(backend):
    def function(x, y):
        y.add_(x.add_(1))

    x = torch.zeros(4, device=DEVICE)
    with pytest.raises(RuntimeError, match="single memory location"):
        sw.fuse(function)(x[1:], x[:-1])
    assert (x.tolist(), x._version) == ([0] * 4, 0)


@pytest.mark.parametrize("new", [lambda w: torch.empty(4, device=DEVICE), torch.empty_like, lambda w: w * 2])
def test_the_functions_own_tensors_are_neither_copied_nor_taken_back(new):
    weight, x, kept = positive(4), positive(4), []

    @sw.fuse
    def function(x, fails):
        kept.append(new(weight).uniform_(-2, -1))
        if fails:
            raise ValueError
        return x * kept[-1]

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        function(x, False)
    assert not [event for event in profile.events() if event.name == "aten::clone" and event.cpu_parent is None]
    with pytest.raises(ValueError, match=r"^$"):
        function(x, True)
    assert ((kept[-1] >= -2) & (kept[-1] <= -1)).all()


def test_borrowed_memory_is_taken_back():
    array = torch.ones(2).numpy()
    fail_after(lambda s: torch.as_tensor(array).normal_(), positive(2))
    assert array.tolist() == [1, 1]


def test_a_checkpoint_that_stops_early_keeps_what_it_recomputed(backend):
    """It stops by raising an error."""

    def gradient(wrap):
        noise, x = positive(3), torch.ones(3, device=DEVICE, requires_grad=True)
        noisy = wrap(lambda x: x * noise.normal_())
        torch.manual_seed(0)
        first, _ = (checkpoint(noisy, x, use_reentrant=False) for _ in range(2))
        return torch.autograd.grad(first.sum(), x)

    assert_equal(gradient(sw.fuse), gradient(lambda function: function))


def test_a_selective_checkpoint_does_not_see_the_copies():
    def gradient(wrap):
        weight, x, state = torch.ones(3, 3, device=DEVICE), torch.ones(3, device=DEVICE, requires_grad=True), {}

        def function(x):
            if not state:  # so it is the function's own in the forward alone
                state["noise"] = torch.empty_like(weight)
            return x * torch.mm(state["noise"].normal_(), weight).cumsum(0)

        torch.manual_seed(0)
        contexts = create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
        y = checkpoint(wrap(function), x, use_reentrant=False, context_fn=lambda: contexts)
        return torch.autograd.grad(y.sum(), x)

    torch.testing.assert_close(gradient(sw.fuse), gradient(lambda function: function))


@pytest.mark.parametrize("size", [0, 2])
@pytest.mark.parametrize(
    "write", [lambda s: s.resize_(7).zero_(), lambda s: torch.cumsum(positive(7), 0, out=s.resize_(0))]
)
def test_a_resized_tensor_regains_its_shape_and_values(write, size):
    state = positive(size)
    before = state.clone()
    fail_after(write, state)
    assert_equal(state, before)


def test_an_empty_destination_stays_empty():
    state = positive(0)
    fail_after(lambda s: torch.cumsum(positive(3), 0, out=s), state)
    assert state.shape == (0,)


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_an_optimizer_regains_all_of_its_state(kind):
    weight = torch.nn.Parameter(positive(3))
    weight.grad = positive(3)
    optimizer = torch.optim.Adam([weight], **{kind: True})
    optimizer.step()
    before = copy.deepcopy((weight, optimizer.state[weight]))
    fail_after(lambda _: optimizer.step(), weight)
    assert_equal((weight, optimizer.state[weight]), before)


def test_what_was_stored_away_has_the_values_that_the_function_saw():
    state, kept = positive(3), []
    before = state.clone()

    def function(x):
        kept.append(state.unsqueeze_(0).cumsum_(1)[0, 1] * 2)
        raise KeyError

    with pytest.raises(KeyError):
        sw.fuse(function)(positive(2))
    assert_equal((state, kept), (before, [before[:2].sum() * 2]))


REFUSED = {
    "view": lambda h: sw.fuse(lambda x: x * h.chunk(2)[0].cumsum_(0))(positive(2)),
    "overlap": lambda h: sw.fuse(lambda x, y: x.add_(y))(h[1:], h[:-1]),
    "shape": lambda h: sw.fuse(lambda x: h.index_add_(0, tensor([0]), positive(3, 3)))(positive(2)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_write_that_pytorch_refuses_leaves_the_graph_usable(name):
    leaf = positive(4, grad=True)
    saved = leaf.exp()
    with pytest.raises((RuntimeError, IndexError), match=r"view|single memory location|[Ii]ndex|source"):
        REFUSED[name](saved)
    assert saved._version == 0
    assert_equal(torch.autograd.grad(saved.sum(), leaf), (saved.detach(),))


def test_a_write_that_cannot_be_taken_back_is_noted_on_the_error():
    other, state, weight = positive(2), positive(2).expand(2, 2).detach(), positive(2, grad=True)
    before = other.clone()

    def function(x):
        other.normal_()
        state[[0]] = weight
        raise KeyError

    with pytest.warns(UserWarning, match="expanded"), pytest.raises(KeyError, match="could not take back"):
        sw.fuse(function)(positive(2))
    assert_equal(other, before)


@pytest.mark.sparse
def test_a_view_of_a_sparse_tensor_is_left_to_pytorch():
    sparse = tensor([1.0, 2.0]).to_sparse()
    values = sparse.values()
    with forward_ad.dual_level():
        sw.fuse(lambda x: x * values.cumsum_(0))(positive(2))
    assert sparse.to_dense().tolist() == [1, 3]


def test_derivatives_of_torch_func_are_taken_back():
    def recovering(x):
        state = x * 3
        with pytest.raises(ZeroDivisionError):
            sw.fuse(lambda: (state.cumsum_(0), 1 / 0))()
        return state

    x, tangent = positive(2), positive(2)
    assert_equal(torch.func.jvp(recovering, (x,), (tangent,)), (x * 3, tangent * 3))
    assert_equal(torch.func.vjp(recovering, x)[1](tangent), (tangent * 3,))
