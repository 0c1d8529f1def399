"""The checks that other tests rely on must be able to fail."""

import pytest
import torch

from .helpers import INF, NAN, assert_rounded, check_against_float64, positive, randn, tensor
from .terms import Terms

pytestmark = pytest.mark.no_kernels


@pytest.mark.parametrize(
    "function", [torch.exp, lambda x: x.softmax(0), lambda x: x.exp() * 2 - x.sigmoid()], ids=["exp", "softmax", "sum"]
)
def test_small_elements_cannot_hide_behind_large_ones(function):
    x = 6 * randn(1000)
    check_against_float64(function, function, [x])
    with pytest.raises(AssertionError, match="1 of 1000 elements"):
        check_against_float64(lambda x: function(x).index_fill(0, x.argmin(), 0), function, [x])


def test_a_small_gradient_cannot_either():
    x, w = positive(50, 2) * tensor([1e6, 1e-6]), positive(2, grad=True)
    check_against_float64(torch.mul, torch.mul, [x, w])
    with pytest.raises(AssertionError, match=r"first at \[1\]"):
        check_against_float64(lambda x, w: x * torch.stack([w[0], w[1].detach()]), torch.mul, [x, w])


def test_terms_are_what_was_added_up():
    x = tensor([[1e6, -1e6], [1e-3, 2e-3]], torch.float64)
    with Terms() as terms:
        total, difference = x.sum(1), x[:, 0] - x[:, 1]
    assert terms.of(total).tolist() == terms.of(difference).tolist() == [2e6, 3e-3]


@pytest.mark.parametrize(("got", "exact"), [(NAN, 1), (1, NAN), (INF, 1), (1, INF), (-INF, INF), (1e-30, 0)])
def test_special_values_match_only_themselves(got, exact):
    assert_rounded(tensor([exact], torch.float32), tensor([exact], torch.float64))
    with pytest.raises(AssertionError):
        assert_rounded(tensor([got], torch.float32), tensor([exact], torch.float64))
