import copy
import pickle

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw
from bench.cases import gru, lstm
from stridewise.runtime.operands import tensors_in

from .helpers import DEVICE, check_against_float64, check_derivatives, doubles, other_work, randn, saved_by

GATES = [(sw.lstm_gates, lstm, (4, 1)), (sw.gru_gates, gru, (3, 3, 1))]


@pytest.mark.parametrize(("ours", "reference", "blocks"), GATES)
@pytest.mark.parametrize(
    ("leading", "width", "dtype"), [((), 5, torch.float64), ((2, 3), 24, torch.float32), ((7,), 13, torch.float32)]
)
def test_gates_take_one_launch_each_way(launches, ours, reference, blocks, leading, width, dtype):
    inputs = [randn(*leading, count * width, dtype=dtype, grad=True) for count in blocks]
    check_against_float64(ours, reference, inputs)
    assert len(launches) == 2
    assert {id(x) for x in saved_by(ours, *inputs)} <= {id(x) for x in inputs}


@pytest.mark.parametrize(("ours", "reference", "blocks"), GATES)
def test_gates_in_halves_and_with_a_broadcast_state(backend, ours, reference, blocks):
    inputs = [randn(*((6,) if count > 1 else ()), count * 16, dtype=torch.float16, grad=True) for count in blocks]
    check_against_float64(ours, reference, inputs, roundings=1024)  # the cheap tanh has 13 bits
    check_derivatives(ours, doubles(*[(2, count * 3) for count in blocks]))


def test_an_unused_output_needs_no_gradient(backend):
    inputs = doubles((2, 12), (2, 3))
    for index in (0, 1):
        assert_close(*(torch.autograd.grad(f(*inputs)[index].sum(), inputs) for f in (sw.lstm_gates, lstm)))


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu", "silu", "gelu"])
@pytest.mark.parametrize("dim", [0, -1])
def test_glu(backend, activation, dim):
    def reference(x):
        value, gate = x.chunk(2, dim)
        return value * getattr(functional, activation)(gate)

    check_against_float64(lambda x: sw.glu(x, dim, activation), reference, [randn(4, 3, 10, grad=True)])


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("leading", [(), (3,)])
def test_cells_match_pytorchs(name, bias, leading):
    def built(nn):
        torch.manual_seed(1)
        return getattr(nn, name)(4, 6, bias, device=DEVICE, dtype=torch.float64)

    ours, theirs, x = built(sw.nn), built(torch.nn), randn(*leading, 4, dtype=torch.float64)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    states = [cell(x, cell(x)) for cell in (ours, theirs)]
    assert_close(*states)
    assert_close(
        *(torch.autograd.grad(s[0].sum(), list(c.parameters())) for s, c in zip(states, (ours, theirs), strict=True))
    )


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_cells_sum_their_bias_gradients_in_the_gates_pass(launches, name):
    cell, x = getattr(sw.nn, name)(4, 6, device=DEVICE), randn(3, 4)
    h = tensors_in(cell(x))[0]
    seed = torch.ones_like(h)
    assert not other_work(lambda: torch.autograd.grad(h, (cell.bias_ih, cell.bias_hh), seed, retain_graph=True))
    assert len(launches) == 2
    h.backward(seed)
    assert cell.bias_ih.grad.data_ptr() != cell.bias_hh.grad.data_ptr()


def test_cells_refuse_a_state_that_would_only_broadcast():
    with pytest.raises(RuntimeError, match=r"\(1, 6\).*\(3, 6\)"):
        sw.nn.GRUCell(4, 6, device=DEVICE)(randn(3, 4), randn(1, 6))
    with pytest.raises(ValueError, match="3D"):
        sw.nn.LSTMCell(4, 6, device=DEVICE)(randn(1, 3, 4))


def test_modules_pickle_and_deep_copy():
    model = torch.nn.Sequential(
        sw.nn.Linear(3, 4, activation="tanh"),
        sw.nn.SliceActivation({1: "silu"}, chunks=2),
        sw.nn.GRUCell(4, 5),
        sw.nn.LSTMCell(5, 2),
    ).to(DEVICE)
    x = randn(2, 3)
    wanted = model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(x), wanted, rtol=0, atol=0)
    with pytest.raises(ValueError, match="'swish'"):
        sw.nn.SliceActivation(["swish"])
