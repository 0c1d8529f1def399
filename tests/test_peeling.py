"""Tiles of several rows that each start somewhere else in a vector."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw

from .helpers import INF, assert_equal, check_against_float64, positive, randn

# Each remainder by 8, rows that may hold just one whole vector, and the two sides of a tile's longest row.
WIDTHS = [19, 77, 17, 18, 60, 71, 73, 197, 259, 262]


def rows_of(width):
    """Enough to leave the small spaces, with a last tile that is partly filled."""
    return 33100 // width | 1


def peels(launch):
    return launch.tiling.peeled is not None and launch.tiling.x_tile > 1 and launch.access_bytes == 16


@pytest.mark.thorough(sample=3)
@pytest.mark.parametrize("width", WIDTHS)
def test_a_softmax_finds_its_peak_in_either_end(launches, width):
    x = randn(rows_of(width), width, dtype=torch.bfloat16)
    rows = torch.arange(len(x), device=x.device)
    x[::5, width // 2] = -INF
    check_against_float64(sw.softmax, lambda x: x.softmax(-1), [x])
    x[rows, (rows // 8 - 8) % width] = 100  # whose exp overflows, unless it is the peak
    check_against_float64(sw.softmax, lambda x: x.softmax(-1), [x.requires_grad_()])
    assert len(launches) == 3 and all(map(peels, launches))


@pytest.mark.parametrize("width", [57, 135, 262])
@pytest.mark.parametrize("scale", ["for each row", "for each channel", "for all"])
def test_gradients_that_sum_along_the_rows(launches, width, scale):
    samples = rows_of(width) // 5 + 1
    x = positive(samples, 5, width + 8, dtype=torch.bfloat16, grad=True)
    shape = {"for each row": (samples, 5, 1), "for each channel": (5, 1), "for all": (1,)}[scale]

    def function(x, scale):
        return x[..., :width] * scale

    check_against_float64(sw.fuse(function), function, [x, positive(*shape, dtype=torch.bfloat16, grad=True)])
    assert any(map(peels, launches))


@pytest.mark.parametrize("width", [9, 49, 197])
def test_integer_sums_count_each_element_once(launches, width):
    x = (positive(rows_of(width), width) * 1000).int()
    assert_equal(sw.fuse(lambda x: x.sum(1))(x), x.sum(1))
    assert peels(launches[0])


def test_a_write_leaves_the_elements_between_its_rows(launches):
    def normalize(x):
        x.div_(x.amax(1, keepdim=True))

    x = positive(180, 211)
    wanted = x.clone()
    normalize(wanted[:, 4:201])
    sw.fuse(normalize)(x[:, 4:201])
    assert_equal(x, wanted)
    assert any(map(peels, launches))


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize("width", [197, 200])
@pytest.mark.parametrize(
    "function",
    [lambda x, y: F.dropout((x * y).softmax(1), 0.3), lambda x, y: F.dropout(x * y, 0.3)],
    ids=["held", "summed"],
)
def test_dropout_draws_the_same_along_either_side_of_a_tile(launches, function, width):
    inputs, found = [positive(171, width, grad=True), positive(171, 1, grad=True)], []
    seed = positive(171, width)
    for backend in ("triton", "eager"):
        with sw.backend(backend):
            torch.manual_seed(0)
            y = sw.fuse(function)(*inputs)
            found.append([y, *torch.autograd.grad(y, inputs, seed)])
    assert_equal(found[0][0] == 0, found[1][0] == 0)
    assert_close(found[0], found[1])
    assert any(map(peels, launches)) == (width == 197)
