"""Plans at full size, which need no kernel to run."""

import pytest
import torch

import stridewise as sw
from bench.compiling import OPERATIONS, kernel_count, launches, sized
from stridewise.models.explanation import planned_calls

pytestmark = [pytest.mark.no_kernels, pytest.mark.usefixtures("released_sizes")]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shapes",
    [
        ((50000, 768), (768,)),
        ((4099, 1003), (1003,)),
        ((3001, 1004), (1004,)),
        ((1000003, 5), (5,)),
        ((500000, 24), (24,)),
        ((4, 1 << 20), (1 << 20,)),
        ((4, 1 << 20), (4, 1)),
        ((32, 50257), (32, 1)),
        ((4096, 1001), (4096, 1)),
        ((6, 3, 225, 225), (3, 1, 1)),
        ((16, 256, 14, 14), (16, 256, 1, 1)),
        ((200000, 16), (200000, 1)),
        ((32, 96, 28, 28), (96, 1, 1)),
        ((128, 256, 13, 13), (256, 1, 1)),
        ((16, 197, 768), (16, 1, 768)),
        ((16, 256, 1001), (16, 1, 1001)),
        ((4096, 64, 64), (4096, 1, 64)),
        ((65536, 136), (136,)),
        ((8, 12, 384, 384), (1, 12, 1, 1)),
        ((8, 12, 384, 384), (8, 1, 384, 384)),
        ((16, 16, 32, 16, 64), (16, 1, 16, 1)),
        ((3001, 1001), ()),
        ((4096, 1), (2000,)),
    ],
)
def test_kinds_of_layout_get_wide_accesses_enough_programs_and_few_partial_sums(shapes, dtype):
    (call,) = planned_calls(sw.mul, [meta(*shape, dtype=dtype) for shape in shapes], {})
    for plan in (call.forward, call.backward):
        assert plan.launches[0].access_bytes == 16
        assert plan.launches[0].tiling.programs >= 132
        assert plan.bytes <= 1.05 * plan.floor_bytes + (1 << 20)
    assert len(call.forward.launches) == 1


LENGTHS = sorted(
    {
        *range(1, 140),
        *range(140, 1016, 13),
        *range(120, 1016, 56),
        *range(255, 265),
        *range(504, 520),
        *range(1016, 1025),
    }
)


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        *((rows, torch.bfloat16) for rows in (777, 4096, 5000, 8192, 50000, 1 << 20)),
        (264, torch.float32),
        (435174, torch.float32),
    ],
)
@pytest.mark.parametrize("name", OPERATIONS)
def test_lengths_up_to_1024_share_a_few_kernels(name, rows, dtype):
    for group in launches(sized(name, rows, LENGTHS, dtype)):
        assert 0 < kernel_count(group) <= 25


@pytest.mark.parametrize("width", [5, 12, 24, 65, 77, 100, 129, 197, 300, 513])
def test_a_norm_fills_over_half_of_its_tile_each_way(width):
    for launch, *_ in launches(sized("`rms_norm`", 1 << 16, [width])):
        assert (launch.tiling.x_tile if launch.tiling.peeled is None else launch.tiling.y_tile) < 2 * width


@pytest.mark.parametrize(("width", "access_bytes"), [(8, 16), (16, 16), (100, 8), (300, 8), (768, 16)])
def test_a_norms_backward_takes_the_widest_access_that_its_rows_allow(width, access_bytes):
    _, (launch, _) = launches(sized("`rms_norm`", 1 << 16, [width]))
    assert launch.access_bytes == access_bytes


@pytest.mark.parametrize("width", [768, 4096])
def test_a_norm_of_mixed_dtypes_is_one_pass_each_way(width):
    def add_and_norm(x, residual, weight, bias):
        return (total := x + residual), sw.layer_norm(total, (width,), weight, bias).bfloat16()

    wide = [meta(*shape, dtype=torch.float32) for shape in ((4096, width), (width,), (width,))]
    for group in launches([(sw.fuse(add_and_norm), [meta(4096, width), *wide])]):
        assert len([launch for launch in group if launch.tiling.kind != "finish"]) == 1


@pytest.mark.parametrize("width", [64, 128, 256, 1024])
def test_aligned_rows_of_mixed_dtypes_fill_their_tile(width):
    masked = sw.fuse(lambda x, hidden: x.masked_fill(hidden, -1e4).float().softmax(-1))
    for (launch,) in launches([(masked, [meta(8192, width), meta(8192, width, dtype=torch.bool)])]):
        assert launch.tiling.x_tile == width and launch.tiling.peeled is None


@pytest.mark.parametrize("width", [49, 65, 77, 197, 255, 257, 401, 577, 1023, 1025, 2049, 4099])
def test_odd_rows_of_a_softmax_are_held_wide_and_fill_half_of_their_tile(width):
    for (launch,) in launches([(sw.softmax, [meta(8192, width)])]):
        assert launch.access_bytes == 16 and not launch.tiling.walks and launch.tiling.y_tile < 2 * width


@pytest.mark.parametrize(("sines", "is_peeled"), [(1, True), (12, False)])
def test_a_formula_that_is_bound_by_arithmetic_is_not_compiled_again_for_a_peel(sines, is_peeled):
    series = sw.fuse(lambda x: sum(torch.sin(x * n) for n in range(1, sines + 1)).softmax(-1))
    for (launch,) in launches([(series, [meta(4096, 1001)])]):
        assert (launch.tiling.peeled is not None) == is_peeled


def test_a_long_row_in_short_runs_stays_wide():
    (launch,), _ = launches([(sw.fuse(lambda x: x - x.mean((1, 3), keepdim=True)), [meta(64, 256, 32, 16)])])
    assert launch.access_bytes == 16


@pytest.mark.parametrize("width", [2, 3, 5, 8, 12, 32, 64, 200, 768, 4096])
def test_partial_sums_are_finished_in_a_few_steps(width):
    _, (_, finish) = launches([(sw.mul, [meta((1 << 25) // width // 64 * 64, width), meta(width)])])
    assert finish.tiling.y_tiles <= 12


def test_explain_names_the_backend_shape_kernels_width_and_bytes():
    with sw.backend("auto"):
        explanation = sw.explain(
            sw.div, torch.empty(4, 512, 1000, dtype=torch.bfloat16), other=torch.empty(1000, dtype=torch.bfloat16)
        )
    for fact in ("backend: eager", "not on a GPU", "merged shape (2048, 1000)", "kernel sum_across", "16-byte"):
        assert fact in str(explanation)
    assert explanation.forward_bytes == 2 * (2 * 2048 * 1000 + 1000)
    assert 3 <= explanation.backward_bytes / (2 * 2048 * 1000) < 3.2


def test_explain_sees_alignment_and_writes_nothing():
    x = torch.ones(4097)[1:]
    assert "4-byte" in str(sw.explain(sw.mul_, x, 3))
    assert (x == 1).all() and x._version == 0


def test_explain_covers_each_call_of_a_module_and_says_why_a_call_falls_back():
    model = torch.nn.Sequential(sw.nn.Linear(8, 64, activation="tanh"), sw.nn.SliceActivation({0: "relu"}, chunks=2))
    text = str(sw.explain(lambda x: sw.softmax(sw.fuse(lambda y: y * y)(model(x))), torch.ones(4, 8)))
    assert [line.split()[0] for line in text.splitlines() if line[0] != " "] == [
        "linear",
        "activate_slices",
        "fuse",
        "softmax",
    ]
    assert "no kernel takes torch.complex64" in str(sw.explain(sw.mul, torch.ones(2, dtype=torch.complex64), 2))


def test_explain_leaves_a_modules_state_alone():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), sw.nn.Linear(8, 4, activation="relu"))
    assert sw.explain(lambda x: model(x).sum().backward(), torch.ones(3, 8)).forward_bytes == 4 * 2 * 12
    assert model[0].num_batches_tracked == 0 and model[0].weight.grad is None
