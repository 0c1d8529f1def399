import numpy as np
import pytest
import torch

import stridewise as sw

from .helpers import DEVICE, FLOATS, INF, NAN, assert_equal, assert_same_bits, check_derivatives, doubles, randn, tensor

EXACT = {"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh}


def worst_ulps(name, x, normal_only):
    finfo = torch.finfo(x.dtype)
    got = getattr(sw, name)(x).double().cpu().numpy()
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.double().cpu().numpy().astype(np.longdouble))
    assert (np.isnan(got) == np.isnan(exact)).all()
    kept = np.abs(exact) >= (finfo.tiny if normal_only else 0)
    ulp = finfo.eps * 2 ** np.floor(np.log2(np.maximum(np.abs(exact[kept]), finfo.tiny)))
    return np.max(np.abs(got[kept] - exact[kept]) / ulp)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_half_is_within_one_ulp(backend, name, dtype):
    everything = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    assert worst_ulps(name, everything, normal_only=False) <= 1


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 90), (torch.float64, 710)])
def test_singles_and_doubles_are_within_four_ulp(backend, name, dtype, reach):
    small = torch.logspace(-35, 1.5, 10000, dtype=dtype)
    x = torch.cat([torch.linspace(-reach, reach, 20000, dtype=dtype), small, -small]).to(DEVICE)
    assert worst_ulps(name, x, normal_only=True) <= 4


@pytest.mark.parametrize("dtype", FLOATS)
def test_limits(backend, dtype):
    x = tensor([50, -50, INF, -INF, 0.0, -0.0, NAN], dtype)
    assert_same_bits(sw.tanh(x), tensor([1, -1, 1, -1, 0.0, -0.0, NAN], dtype))
    assert_equal(sw.logistic(x[2:]), tensor([1, 0, 0.5, 0.5, NAN], dtype))


@pytest.mark.parametrize("name", EXACT)
def test_gradcheck_and_integer_input(backend, name):
    check_derivatives(getattr(sw, name), doubles((3, 4)))
    torch.testing.assert_close(getattr(sw, name)(tensor([-1, 0, 2])), getattr(torch, name)(tensor([-1, 0, 2])))


def test_strides_are_read_and_kept(backend):
    x = randn(32, 32).T
    assert_equal(sw.tanh(x), sw.tanh(x.contiguous()))
    assert sw.sigmoid(randn(120).as_strided((2, 3, 4, 5), (60, 1, 15, 3))).stride() == (60, 1, 15, 3)


def test_first_call_on_a_new_size_writes_once():
    assert (sw.sigmoid_(torch.zeros(1237, device=DEVICE)) == 0.5).all()
