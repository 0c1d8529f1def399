import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw

from .helpers import (
    DEVICE,
    FLOATS,
    INF,
    NAN,
    assert_equal,
    bits,
    check_against_float64,
    check_derivatives,
    doubles,
    randn,
    tensor,
)

NAMES = ["sigmoid", "tanh", None, "relu", "silu", "gelu"]
LAYOUTS = {  # shape, dim, chunks
    "stacked": ((3, 8, 16), 0, None),
    "stacked, odd": ((3, 7, 11), 0, None),
    "gate blocks": ((5, 6 * 32), -1, 6),
    "gate blocks, odd": ((5, 4 * 7), 1, 4),
    "middle": ((2, 4, 64), 1, 2),
    "interleaved": ((9, 4), -1, None),
    "interleaved, long": ((11003, 3), -1, None),
    "many": ((4, 131), -1, None),
}


def reference(x, names, dim):
    parts = zip(names, x.chunk(len(names), dim), strict=True)
    return torch.cat([getattr(functional, name)(part) if name else part for name, part in parts], dim)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, launches, layout, in_place):
    shape, dim, chunks = LAYOUTS[layout]
    names = [NAMES[index % 6] for index in range(chunks or shape[dim])]
    ours = (lambda x, *a: sw.activate_slices_(x.clone(), *a)) if in_place else sw.activate_slices
    check_against_float64(
        lambda x: ours(x, names, dim, chunks), lambda x: reference(x, names, dim), [randn(*shape, grad=True)]
    )
    assert len(launches) == (2 if backend == "triton" else 0)


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize(("shape", "dim"), [((3, 16), 0), ((2, 3), 1)])
@pytest.mark.parametrize("names", [NAMES[:3], NAMES[3:]])
def test_gradcheck(shape, dim, names):
    check_derivatives(lambda x: sw.activate_slices(x, names, dim), doubles(shape))
    check_derivatives(lambda x: sw.activate_slices_(x.clone(), names, dim), doubles(shape))


@pytest.mark.parametrize("shape", [(1, 1), (16, 3), (2, 5, 16), (3, 1, 4, 7)])
def test_brainstorms_stacked_blocks(backend, shape):
    blocks = [randn(*shape) for _ in range(3)]
    x = torch.stack(blocks).view(*shape, 3)
    sw.activate_slices_(x.view(3, -1), {1: "logistic"}, dim=0)
    sw.activate_slices_(x.view(3, -1), {0: "tanh"}, dim=0)
    x = x.view(3, *shape)
    assert_close(x[:2], torch.stack([blocks[0].tanh(), 1 / (1 + torch.exp(-blocks[1]))]))
    assert_equal(x[2], blocks[2])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dim", [0, 1])
def test_other_slices_pass_through_bit_for_bit(backend, dtype, dim):
    x = tensor([NAN, -0.0, INF, 1.0], dtype).repeat(64, 16)
    x.view(bits(x).dtype)[:, ::4] += 5  # a NaN with a payload
    x = x[:2].contiguous() if dim == 0 else x[:2].T.contiguous()
    y = sw.activate_slices(x.requires_grad_(), {-1: "tanh"}, dim)
    assert_equal(bits(y.select(dim, 0)), bits(x.select(dim, 0)))
    assert (torch.autograd.grad(y.sum(), x)[0].select(dim, 0) == 1).all()


@pytest.mark.parametrize(("shape", "dim", "chunks"), [((4, 50), 0, None), ((100, 64), 0, None), ((5, 4 * 33), 1, 4)])
def test_in_place_moves_only_the_named_slice(launches, shape, dim, chunks):
    x = randn(*shape)
    count = chunks or shape[dim]
    wanted = reference(x, [None, "tanh", *[None] * (count - 2)], dim)
    assert_close(sw.activate_slices_(x, {1: "tanh"}, dim, chunks), wanted)
    assert [launch.bytes for launch in launches] == [2 * x.nbytes // count]


def test_edge_cases(backend):
    x = randn(4, 6).T
    assert sw.activate_slices(x, {0: "tanh"}, 0, 3).stride() == x.stride()
    untouched = sw.activate_slices(x, {})
    assert torch.equal(untouched, x) and untouched.data_ptr() != x.data_ptr()
    assert_close(sw.activate_slices(x, ["tanh"] * 4), x.tanh())
    assert sw.activate_slices(torch.empty(0, 2, device=DEVICE), ["tanh", None]).shape == (0, 2)
    assert sw.activate_slices(torch.empty(2, 0, device=DEVICE), ["tanh", None], chunks=2).shape == (2, 0)
    assert sw.activate_slices(tensor([0, 3]), ["sigmoid", None]).tolist() == [0.5, 3]


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    names, x = {2: "tanh", 4: "relu"}, randn(3, 7, grad=True)
    with torch.inference_mode():
        sw.activate_slices(x, names)
    sw.activate_slices(x, names).sum().backward()
    assert (x.grad[:, 0] == 1).all()
