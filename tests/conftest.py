"""Tests force the Triton backend: on a GPU if there is one, else in Triton's interpreter.

`-p simcuda` gives them a simulated GPU, and `-p ptxsim` runs compiled kernels on CPU tensors: see simulator/README.md.
"""

import functools
import itertools
import os
import random
import sys
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available() and "ptxsim" not in sys.modules:
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import stridewise as sw
from stridewise import cache
from stridewise.kernels import compiler
from stridewise.planning import space
from stridewise.sizes import replays

from .helpers import SIMULATED_GPU

torch.set_num_threads(1)
replays.TRACING_ERRORS = ()
# The tilings of large tensors then begin at a size that the interpreter runs in a second.
RELEASED_SMALL, space.SMALL_SPACE_ELEMENTS = space.SMALL_SPACE_ELEMENTS, 1 << 15


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case of the slow tests, as CI does")
    parser.addoption("--full-size", action="store_true", help="use the sizes of real models, which need a real GPU")
    parser.addoption("--full-conformance", action="store_true", help="run every OpInfo input, not a fixed sample")
    parser.addoption("--layouts", type=int, default=2, help="large random layouts to run for each tiling")
    parser.addoption("--programs", type=int, default=1, help="multiplies the number of random programs of views")
    parser.addoption("--all-architectures", action="store_true", help="compile every model of transformers on the list")
    parser.addoption("--failures-at-once", action="store_true", help="print each failure when it happens")


class FailurePrinter:
    """A run that is killed never reaches pytest's own report."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\nFAILURE IN {report.nodeid}\n{report.longreprtext}")
            terminal.flush()

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config):
    if config.getoption("--failures-at-once") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailurePrinter(config))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A sweep is no gap, so it is left out without its flag, and not skipped."""
    items[:] = [item for item in items if all(config.getoption(*mark.args) for mark in item.iter_markers("sweep"))]
    is_thorough = config.getoption("--thorough") or config.getoption("--all-architectures")
    if not is_thorough and config.args_source is not pytest.Config.ArgsSource.ARGS:
        items[:] = [item for _, cases in itertools.groupby(items, lambda x: x.function) for item in sampled([*cases])]


def sampled(cases):
    """Seeded, since even steps would fall in with the cycles of parameters."""
    if mark := cases[0].get_closest_marker("thorough"):
        return random.Random(0).sample(cases, min(mark.kwargs.get("sample", 0), len(cases)))
    return cases


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("sparse") and SIMULATED_GPU:
        pytest.skip("the simulated GPU has no sparse tensors")


@pytest.fixture
def full_size(request):
    """Whether to use the sizes of real models. No test takes its size from the device."""
    return request.config.getoption("--full-size")


@pytest.fixture(autouse=True)
def kernels():
    torch.manual_seed(0)
    with sw.backend("triton"):
        yield


@pytest.fixture(params=["triton", "eager"])
def backend(request, kernels):
    with sw.backend(request.param):
        yield request.param


@pytest.fixture
def released_sizes(monkeypatch):
    monkeypatch.setattr(space, "SMALL_SPACE_ELEMENTS", RELEASED_SMALL)
    cache.clear()
    yield
    cache.clear()


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def one_fresh_process(monkeypatch):
    """For a trainer. Accelerate's settings are global, and some are written to the environment."""
    state, transformers = pytest.importorskip("accelerate.state"), pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", int(torch.cuda.is_available()))  # not DataParallel
    with mock.patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def launches(monkeypatch):
    """The list of kernel launches made during the test."""
    made, starter = [], compiler.starter

    def record(launch, start, *arguments):
        made.append(launch)
        start(*arguments)

    def recording_starter(launch, device):
        start = starter(launch, device)
        return functools.partial(record, launch, start)  # which a replay makes again for new sizes

    monkeypatch.setattr(compiler, "starter", recording_starter)
    cache.clear()
    yield made
    cache.clear()


@pytest.fixture
def variants(monkeypatch):
    """The distinct kernels that the test would compile. None is run."""
    found = set()
    monkeypatch.setattr(
        compiler, "starter", lambda launch, device: found.add(compiler.variant(launch, False)) or (lambda *_: None)
    )
    cache.clear()
    yield found
    cache.clear()
