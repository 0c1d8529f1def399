import pytest
import torch
from torch.testing import assert_close

import stridewise as sw
from stridewise import cache

from .helpers import assert_equal, doubles, randn, value_and_gradients
from .twins import each_twin

pytestmark = pytest.mark.gpu


def test_auto_runs_kernels_and_takes_a_cpu_scalar(launches):
    x, scalar = randn(5, grad=True), torch.tensor(3.0, requires_grad=True)
    with sw.backend("auto"):
        sw.div(x, scalar).sum().backward()
        with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
            sw.add(x, torch.ones(5))
    assert len(launches) == 2 and scalar.grad.is_cpu
    assert_close((x.grad, scalar.grad), (torch.full_like(x, 1 / 3), -x.detach().sum().cpu() / 9))


@each_twin
def test_no_call_synchronizes_even_the_first(ours, theirs):
    inputs = doubles((3, 4), (4,))
    cache.clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = value_and_gradients(ours, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, value_and_gradients(theirs, inputs))


@each_twin
def test_cuda_graph_replays_on_new_data(ours, theirs):
    inputs, stream, graph = doubles((3000, 4), (4,)), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_gradients(ours, inputs)
    with torch.cuda.graph(graph, stream=stream):
        found = value_and_gradients(ours, inputs)
    with torch.no_grad():
        inputs[0].mul_(0.5)
    cache.clear()
    graph.replay()
    assert_close(found, value_and_gradients(theirs, [x.detach().requires_grad_() for x in inputs]))


def test_a_compiled_model_replays_in_a_cuda_graph_with_new_draws(launches, fresh_dynamo):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64)).cuda()
    compiled = torch.compile(lambda x: torch.nn.functional.dropout(model(x)), backend="stridewise")
    x, stream, graph = randn(300, 64), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step(run):
        y = run(x)
        return y.detach(), torch.autograd.grad(y.sin().mean(), list(model.parameters()))

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(compiled)
    with torch.cuda.graph(graph, stream=stream):
        found = step(compiled)
    masks = []
    for _ in range(2):
        x.normal_()
        graph.replay()
        masks.append(found[0] != 0)
        assert_close(found, step(lambda x: model(x) * masks[-1] * 2), rtol=1e-4, atol=1e-5)
    assert launches and not torch.equal(*masks)


def test_a_kernel_waits_for_its_side_stream():
    x, stream = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    sw.add(x, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        y = sw.add(x.fill_(2), 1)
    stream.synchronize()
    assert (y == 3).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    x = randn(100)
    assert_equal(sw.tanh(x.to("cuda:1")), sw.tanh(x))
    assert torch.cuda.current_device() == 0


def test_autocast_widens_what_pytorch_widens():
    def expression(x):
        return x.exp() * x, x.tanh() * x

    x, state = randn(3, 4, dtype=torch.bfloat16), randn(3, 4)
    with torch.autocast("cuda", torch.bfloat16):
        assert_close((sw.pow(x, 2), sw.softmax(x)), (torch.pow(x, 2), x.softmax(-1)))
        assert [y.dtype for y in sw.fuse(expression)(x)] == [y.dtype for y in expression(x)]
        assert len({nn.GRUCell(4, 4, device="cuda")(x, state).dtype for nn in (sw.nn, torch.nn)}) == 1


def test_a_backward_allocates_only_its_gradients():
    x, w = randn(2048, 1024, grad=True), randn(1024, grad=True)
    y, seed = sw.div(x, w), randn(2048, 1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y.backward(seed)
    assert torch.cuda.max_memory_allocated() - before <= x.nbytes + (1 << 20)


@pytest.mark.sweep("--full-size")
def test_accelerate_takes_only_large_awkward_calls_under_auto():
    x = torch.ones(1 << 14, 1 << 13, device="cuda")
    with sw.backend("auto"), sw.accelerate() as report:
        results = x * x[0], x * x, x[:8] * x[0], x[:, ::2] * 2
    assert report.taken == {"mul": 2}
    assert report.left == {("mul", "dense, of one shape and dtype"): 1, ("mul", "too small"): 1}
    assert [float(y.mean()) for y in results] == [1, 1, 1, 2]
