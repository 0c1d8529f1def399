"""The package, the docs, the examples and the benchmark as a user meets them."""

import ast
import doctest
import graphlib
import importlib
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stridewise as sw
from stridewise import __main__ as demonstration

from .helpers import DEVICE, INTERPRETED, ROOT, run_python

PUBLIC = {name: getattr(module, name) for module in (sw, sw.nn) for name in module.__all__ if name != "nn"}
LAYERS = [
    "torch_internals",
    "cache",
    "sizes",
    "backends",
    "formula",
    "planning",
    "kernels",
    "autograd",
    "runtime",
    "tensors",
    "lowering",
    "fusion",
    "ops",
    "nn",
    "dynamo",
    "models",
    "__init__",
    "__main__",
]


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name):
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"sw": sw, "torch": torch}, name, None, None)
    with sw.backend("auto" if DEVICE == "cuda" else "triton"):
        result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert result.attempted and not result.failed
    assert re.search(rf"\b{name}\b", (ROOT / "docs/api.md").read_text())


@pytest.mark.parametrize(
    "path",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in p.read_text()],
    ids=lambda p: p.name,
)
def test_snippets_in_the_docs(request, monkeypatch, fresh_dynamo, path):
    namespace = {}
    if "Trainer(" in path.read_text():
        request.getfixturevalue("one_fresh_process")
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)  # here the batches are made on the device
    with torch.device(DEVICE):
        for snippet in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
            exec(snippet, namespace)
    assert "sw" in namespace


@pytest.mark.no_kernels
def test_links_in_the_docs():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[bs]*/README.md")]:
        for file, anchor in re.findall(
            r"\]\(([\w./-]*)(?:#([\w-]+))?\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings}, (page.name, anchor)


@pytest.mark.parametrize("name", ["peephole_lstm", "force_field", "dense_classifier"])
def test_examples(launches, name):
    is_slow = INTERPRETED and name == "force_field"  # its hundreds of walks over edges take minutes there
    with sw.backend("auto" if is_slow else "triton"):
        importlib.import_module(f"examples.{name}").main(DEVICE)
    assert launches or is_slow


@pytest.mark.no_kernels
def test_the_demonstration_runs_without_triton_and_the_import_touches_no_gpu(tmp_path, full_size):
    code = (
        "import sys; sys.modules['triton'] = sys.modules['transformers'] = None;"
        "import torch, stridewise; assert not torch.cuda.is_initialized();"
        "from stridewise.__main__ import main; sys.exit(main(sys.argv[1:]))"
    )
    output = run_python("-c", code, *([] if full_size else ["--tiny"]), cwd=tmp_path)
    assert "backend: eager" in output and output.count("matches eager PyTorch") == 3
    if DEVICE == "cuda":
        assert output.count("timed: ") == 3
    else:
        ratios = [float(ratio) for ratio in re.findall(r"counted: .* over ours: ([\d.]+)", output)]
        assert len(ratios) == 3 and min(ratios) > 1.5 and "speed-up" not in output


@pytest.mark.parametrize(
    "wrong",
    [lambda x, row: x / row + 0.01, lambda x, row: x / row + 0 * (row - row.detach()).abs().sqrt()],
    ids=["value", "nan_gradient"],
)
def test_the_demonstration_fails_on_a_mismatch(monkeypatch, capsys, launches, fresh_dynamo, wrong):
    monkeypatch.setattr(sw, "div", wrong)
    for figure in ("timed", "counted"):
        monkeypatch.setattr(demonstration, figure, lambda way: "")
    assert demonstration.main(["--tiny"]) == 1 and launches
    assert re.findall(r"(matches|DIFFERS FROM) eager", capsys.readouterr().out) == [
        "matches",
        "matches",
        "DIFFERS FROM",
    ]


@pytest.mark.thorough
@pytest.mark.no_kernels
def test_ddp_fsdp_and_dtensor_on_two_ranks(tmp_path):
    def rank(number):
        environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
        return run_python("-m", "tests.distributed_worker", str(number), str(tmp_path / "store"), **environment)

    with ThreadPoolExecutor(2) as pool:
        assert all("rank passed" in output for output in pool.map(rank, range(2)))


def imported_files(path):
    """Those of the package that a file imports, wherever it does so."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in node.names:
                choices = (base / f"{name.name}.py", base / name.name / "__init__.py", base.with_suffix(".py"))
                choices += (base / "__init__.py",)
                yield next(file for file in choices if file.exists())


@pytest.mark.no_kernels
def test_imports_point_down_without_a_cycle_and_only_kernels_import_triton():
    def layer(path):
        return LAYERS.index(path.relative_to(ROOT / "stridewise").parts[0].removesuffix(".py"))

    imports = {path: set(imported_files(path)) for path in (ROOT / "stridewise").rglob("*.py")}
    for path, imported in imports.items():
        assert all(layer(other) <= layer(path) for other in imported), path
        assert path.parent.name == "kernels" or not re.search(r"^\s*(import|from) triton", path.read_text(), re.M)
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.no_kernels
def test_nothing_imports_a_test_file():
    for path in (ROOT / "tests").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                imported = re.findall(r"\w+", ast.unparse(node))
                assert not any(name.startswith("test_") for name in imported), f"{path.name}: {ast.unparse(node)}"


@pytest.mark.thorough
@pytest.mark.no_kernels
@pytest.mark.parametrize("first", ["pass", "import torch._dynamo; torch.compiler.list_backends()"])
def test_the_backends_name_works_from_a_bare_checkout_and_no_distribution_is_added(tmp_path, first):
    shutil.copytree(ROOT / "stridewise", tmp_path / "stridewise")
    code = f"""
import importlib.metadata as metadata, sys, torch
find = metadata.MetadataPathFinder.find_distributions
metadata.MetadataPathFinder.find_distributions = lambda *args: (x for x in find(*args[-1:]) if x.name != "stridewise")
{first}
names, had_dynamo = [x.name for x in metadata.distributions()], "torch._dynamo" in sys.modules
import stridewise
assert names == [x.name for x in metadata.distributions()] and had_dynamo == ("torch._dynamo" in sys.modules)
assert not [name for name, module in sys.modules.items() if name.startswith("stridewise") and module.__name__ != name]
print(torch.compile(lambda x: x * 2, backend="stridewise")(torch.ones(1)), stridewise.__file__)
"""
    assert f"tensor([2.]) {tmp_path}" in run_python("-c", code, cwd=tmp_path, PYTHONPATH="")
