"""What an error inside `fuse` leaves written: PyTorch's writes, and none of a kernel's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stridewise as sw

from .helpers import DEVICE, assert_equal, other_work, positive, tensor


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("fails_in_python", [True, False])
def test_pytorchs_writes_stay_and_a_kernels_are_not_made(backend, mode, fails_in_python):
    def function(x, y):
        steps.add_(1)
        x.mul_(steps.item())
        y.add_(1)
        if fails_in_python:
            raise KeyError

    x, y, steps = positive(3), positive(3) if fails_in_python else positive(1).expand(3), torch.tensor(4)
    before = x.clone(), y.clone()
    for count in (5, 6):
        with mode(), pytest.raises(KeyError if fails_in_python else RuntimeError):
            sw.fuse(function)(x, y)
        assert_equal((x, y), before)
        assert (steps, x._version) == (count, 0)


def test_a_write_to_a_row_copies_nothing():
    cache, position, row, x = positive(100, 4), tensor([7]), positive(1, 4), positive(4)
    function = sw.fuse(lambda x: x * cache.index_copy_(0, position, row)[7])
    assert other_work(lambda: function(x)) == ["aten.index_copy_.default"]
    assert_equal(function(x), x * row[0])


def test_what_was_stored_away_has_the_values_that_the_function_saw():
    state, kept = positive(3), []
    before = state.clone()

    def function(x):
        kept.append(state.cumsum_(0)[1] * 2)
        raise KeyError

    with pytest.raises(KeyError):
        sw.fuse(function)(positive(2))
    assert_equal((state, kept), (before.cumsum(0), [before[:2].sum() * 2]))


def test_a_checkpoint_that_stops_early_keeps_what_it_recomputed(backend):
    """It stops by raising an error."""

    def gradient(wrap):
        noise, x = positive(3), torch.ones(3, device=DEVICE, requires_grad=True)
        noisy = wrap(lambda x: x * noise.normal_())
        torch.manual_seed(0)
        first, _ = (checkpoint(noisy, x, use_reentrant=False) for _ in range(2))
        return torch.autograd.grad(first.sum(), x)

    assert_equal(gradient(sw.fuse), gradient(lambda function: function))


REFUSED = {
    "view": lambda h: sw.fuse(lambda x: x * h.chunk(2)[0].cumsum_(0))(positive(2)),
    "overlap": lambda h: sw.fuse(lambda x, y: x.add_(y))(h[1:], h[:-1]),
    "shape": lambda h: sw.fuse(lambda x: h.index_add_(0, tensor([0]), positive(3, 3)))(positive(2)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_write_that_pytorch_refuses_leaves_the_values(name):
    saved = positive(4, grad=True).exp()
    before = saved.detach().clone()
    with pytest.raises((RuntimeError, IndexError), match=r"view|single memory location|[Ii]ndex|source"):
        REFUSED[name](saved)
    assert_equal(saved.detach(), before)


@pytest.mark.parametrize("write", [sw.mul_, sw.fuse(lambda x, w: x.mul_(w))], ids=["built-in", "fuse"])
def test_a_protected_view_is_refused_before_the_write_on_a_later_call(backend, write):
    weight, whole = positive(4, grad=True), torch.ones(8, device=DEVICE)
    write(positive(4), weight)
    with pytest.raises(RuntimeError, match="view"):
        write(whole.chunk(2)[0], weight)
    assert (whole == 1).all()
