"""Each kind of tiling, at sizes large enough for the planner to choose it."""

import pytest
import torch

import stridewise as sw

from .helpers import DEVICE, assert_equal, check_against_float64, positive, randn

BROADCASTS = {
    "row": ((150, 256), (256,)),
    "row, width 1000": ((41, 1000), (1000,)),
    "row, odd width, ragged": ((67, 1001), (1001,)),
    "row, odd width, whole folds": ((192, 203), (203,)),
    "row, width 3": ((11003, 3), (3,)),
    "row, width 12": ((3001, 12), (12,)),
    "few long rows": ((3, 12000), (12000,)),
    "column": ((70, 520), (70, 1)),
    "column, odd width": ((70, 501), (70, 1)),
    "column, odd and long": ((3, 12003), (3, 1)),
    "column, width 1004": ((40, 1004), (40, 1)),
    "odd image channel": ((2, 3, 75, 75), (3, 1, 1)),
    "column, width 3": ((11003, 3), (11003, 1)),
    "few long columns": ((2, 20000), (2, 1)),
    "both ends": ((6, 10, 24, 24), (10, 1, 1)),
    "7x7 channel": ((64, 16, 7, 7), (16, 1, 1)),
    "7x7 channel, odd throughout": ((135, 5, 7, 7), (5, 1, 1)),
    "middle": ((3, 100, 128), (3, 1, 128)),
    "middle, odd width": ((3, 128, 101), (3, 1, 101)),
    "middle, tiny rows": ((1100, 4, 8), (1100, 1, 8)),
    "separate dimensions": ((4, 9, 6, 10, 16), (9, 1, 10, 1)),
    "outer product": ((130, 1), (1, 264)),
    "outer product, odd": ((131, 1), (1, 263)),
    "both broadcast": ((5, 1, 9, 64), (1, 13, 1, 64)),
    "small on the left": ((256,), (150, 256)),
    "one element": ((160, 256), (1,)),
    "one element, odd count": ((161, 255), (1,)),
    "same shape, odd count": ((161, 255), (161, 255)),
    "batch past the grid limit": ((66000, 1, 2), (1, 2, 1)),
}
STRIDED = {
    "transposed": lambda draw: (draw(200, 168), draw(168, 200).T),
    "transposed batch, odd": lambda draw: (draw(3, 101, 113), draw(3, 113, 101).mT),
    "channels_last": lambda draw: (draw(4, 20, 20, 24).permute(0, 3, 1, 2), draw(24, 1, 1)),
    "channels_last by NCHW": lambda draw: (draw(4, 20, 20, 24).permute(0, 3, 1, 2), draw(4, 24, 20, 20)),
    "halves": lambda draw: draw(130, 528).chunk(2, 1),
    "unaligned": lambda draw: (draw(130, 265)[:, 1:], draw(265)[1:]),
    "half aligned": lambda draw: (draw(130, 268)[:, 4:], draw(264)),
    "odd column of a slice": lambda draw: (draw(130, 271)[:, 3:266], draw(130, 1)),
    "odd column, mixed dtypes": lambda draw: (draw(130, 263), draw(130, 1).float()),
    "stepped": lambda draw: (draw(260, 528)[::2, ::2], draw(130, 1)),
    "expanded": lambda draw: (draw(264).expand(130, 264), draw(130, 264)),
    "mixed dtypes": lambda draw: (draw(130, 264), draw(264).float()),
}


def check(inputs, launches):
    inputs = [x.detach().requires_grad_() for x in inputs]
    (result,), _ = check_against_float64(sw.mul, torch.mul, inputs)
    wanted = torch.mul(*inputs)
    assert_equal(result, wanted)
    assert result.stride() == wanted.stride()
    assert 2 <= len(launches) <= 2 + sum(x.shape != result.shape for x in inputs)


@pytest.mark.thorough(sample=15)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", BROADCASTS)
def test_broadcasts(launches, name, dtype):
    check([positive(*shape, dtype=dtype) for shape in BROADCASTS[name]], launches)


@pytest.mark.thorough(sample=8)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", STRIDED)
def test_strided_operands(launches, name, dtype):
    check(STRIDED[name](lambda *shape: positive(*shape, dtype=dtype)), launches)


def test_a_cached_kernel_is_not_reused_for_another_alignment():
    base = randn(5000, dtype=torch.float16)
    for offset in (0, 1, 2, 4, 8):
        x = base[offset : offset + 4096]
        assert_equal(sw.add(x, x), x + x)


@pytest.mark.parametrize("stride", [2**30 + 8, 2**31 + 16])
def test_offsets_past_32_bits(stride):
    rows = 1 + 2**31 // stride + 1
    x = torch.empty((rows - 1) * stride + 8, dtype=torch.uint8, device=DEVICE).as_strided((rows, 8), (stride, 1))
    values = torch.arange(rows * 8, device=DEVICE, dtype=torch.uint8).view(rows, 8)
    x.copy_(values)
    assert_equal(sw.add(x, values[0]), values + values[0])
    assert_equal(sw.mul_(x, 2), values * 2)


def test_a_summed_gradient_reads_past_32_bits():
    x = torch.empty(2**31 + 24, dtype=torch.float16, device=DEVICE).as_strided((2, 8), (2**31 + 16, 1))
    x.copy_(randn(2, 8))
    scale = randn(8, dtype=torch.float16, grad=True)
    sw.mul(x, scale).sum().backward()
    assert_equal(scale.grad, x[0] + x[1])


@pytest.mark.gpu
@pytest.mark.sweep("--full-size")
def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**21 + 1, 1024, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = 2**21
    scale = torch.full((1024,), 3, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    y = sw.mul(x, scale)
    assert y[:-1].amin() == y[:-1].amax() == 3 and (y[-1] == 3 * 2**21).all()
    y.backward(torch.ones((), dtype=y.dtype, device=DEVICE).expand_as(y))
    assert (scale.grad == 2**22).all()
