"""Compile and start a planned launch. Triton's private compiler and launcher APIs are used only here."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import driver

from ..formula.primitives import CHECKS
from ..planning.arguments import Reduction, RowPass, RowTerm, Runtime
from ..planning.edge_launch import EdgeLaunch
from ..planning.passes import Term
from ..planning.plan import H100_MULTIPROCESSORS, Launch
from ..sizes import pinned
from .edge_kernel import edge_kernel
from .language import INTERPRETED
from .map_kernel import map_kernel
from .source import exp_function, formula_function, triton_dtype

Starter = Callable[[tuple[Any, ...], tuple[Any, ...]], None]  # takes the pointers and the scalars

_POINTER_TYPES = {
    torch.bool: "*u8",
    torch.uint8: "*u8",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_LOADING = threading.Lock()  # Triton's lazy loading of a kernel is not safe between threads


class Options(NamedTuple):
    warps: int
    registers: int | None  # of a thread
    asserts: bool


def device_type() -> str | None:
    """The type of device whose tensors Triton can run kernels on, if any."""
    try:
        return "cpu" if INTERPRETED else str(driver.active.get_active_torch_device().type)
    except RuntimeError:
        return None


def check_device(device: torch.device) -> None:
    if device.type != device_type():
        raise RuntimeError(
            f"the triton backend cannot run tensors on {device}: it takes GPU tensors, or only CPU tensors if "
            "TRITON_INTERPRET=1 was set before Triton was imported"
        )


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if INTERPRETED:
        return H100_MULTIPROCESSORS
    return int(driver.active.utils.get_device_properties(device.index or 0)["multiprocessor_count"])


def compile_launch(launch: Launch | EdgeLaunch, target: GPUTarget) -> Any:
    """The compiled kernel for any target, which need not be present."""
    return _compile(*variant(launch, _takes_ptx(target)), target, 0)


def variant(launch: Launch | EdgeLaunch, ptx: bool) -> tuple[Any, tuple[Any, ...], Options]:
    """All that is compiled into a launch's kernel. Launches that agree on it share one."""
    kernel, arguments = _arguments(launch, ptx)
    return kernel, _mapped(arguments, _without_value), _options(launch)


def starter(launch: Launch | EdgeLaunch, device: torch.device) -> Starter:
    """A function that starts the launch on the device's current stream."""
    if INTERPRETED:
        return functools.partial(_interpret, launch.tiling.programs, *_arguments(launch, False))
    active, index = driver.active, device.index or 0
    with _LOADING, torch.cuda.device(index) if device.type == "cuda" else contextlib.nullcontext():
        target = active.get_current_target()
        kernel, arguments = _arguments(launch, _takes_ptx(target))
        compiled = _compile(kernel, _mapped(arguments, _without_value), _options(launch), target, index)
        compiled[1, 1, 1]  # which loads it, or raises `OutOfResources`
    current_device, current_stream = active.get_current_device, active.get_current_stream
    run, function, metadata, knobs = compiled.run, compiled.function, compiled.packed_metadata, triton.knobs.runtime

    def start(programs: int, fixed: tuple[Any, ...], pointers: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                compiled[programs, 1, 1](pointers, scalars, *fixed)
        elif getattr(knobs.launch_enter_hook, "calls", True):  # a profiler is listening
            compiled[programs, 1, 1](pointers, scalars, *fixed)
        else:
            run(programs, 1, 1, current_stream(index), function, metadata, None, None, None, pointers, scalars, *fixed)

    return functools.partial(start, launch.tiling.programs, _values(arguments[2:]))


def _options(launch: Launch | EdgeLaunch) -> Options:
    asserts = any(step.op in CHECKS for step in launch.formula.steps)
    return Options(pinned(launch.tiling.warps), launch.tiling.registers, asserts)


def _takes_ptx(target: GPUTarget) -> bool:
    return target.backend == "cuda" and int(target.arch) >= 75


def _without_value(leaf: Runtime) -> Runtime:
    return leaf if leaf.value is None else Runtime(leaf.type, None, leaf.multiple_of)


def _values(tree: tuple[Any, ...]) -> tuple[Any, ...]:
    """In plain tuples, which the launcher reads faster than named ones."""
    return tuple([x.value if type(x) is Runtime else _values(x) if isinstance(x, tuple) else x for x in tree])


def _interpret(programs: int, kernel: Any, arguments: tuple[Any, ...], *given: tuple[Any, ...]) -> None:
    from .interpreter import interpret, typed_argument

    typed = (
        tuple(typed_argument(leaf.type, value) for leaf, value in zip(leaves, values, strict=True))
        for leaves, values in zip(arguments, given, strict=False)
    )
    fixed = _mapped(
        arguments[2:],
        lambda leaf: typed_argument(leaf.type, leaf.value),
        lambda leaf: triton.language.constexpr(leaf) if isinstance(leaf, int) else leaf,
    )
    interpret(kernel, programs, (*typed, *fixed))


def _arguments(launch: Launch | EdgeLaunch, ptx: bool) -> tuple[Any, tuple[Any, ...]]:
    ports = launch.tensors if isinstance(launch, EdgeLaunch) else launch.space.ports
    walks = isinstance(launch, Launch) and launch.tiling.walks
    pointers = tuple(
        Runtime(_POINTER_TYPES[port.dtype], None, 1 if port.is_index else port.alignment) for port in ports
    )
    dtypes = {step.detail[0]: step.dtype for step in launch.formula.steps if step.op == "input"}
    scalars = tuple(Runtime("fp64" if dtypes[operand].is_floating_point else "i64") for operand in launch.scalars)
    results = tuple(step for (step,) in launch.formula.results)
    reductions = tuple(term.step for row_pass in launch.passes for term in row_pass.terms)

    def function(*steps: int) -> Any:
        return formula_function(launch.formula, steps, reductions, launch.scalars, ptx)

    passes = tuple(
        RowPass(
            function(*(term.reads for term in terms)),
            tuple(_row_term(term, launch.formula.steps[term.step].dtype, walks, ptx) for term in terms),
            len(terms),
            None if position is None else function(position),
        )
        for terms, position in launch.passes
    )
    own: tuple[Any, ...]
    if isinstance(launch, EdgeLaunch):
        kernel, inputs, tile = edge_kernel, len(launch.layouts) - len(results), launch.tiling[1:4]
        reduction = Reduction(passes, len(passes), None, (1,), walks)
        own = (launch.layouts, launch.runs, launch.pointers, reduction, function(*results), inputs, len(results), *tile)
    else:
        kernel, inputs, tiling = map_kernel, sum(not port.is_output for port in ports), launch.tiling
        outputs = len(ports) - inputs - sum(port.is_statistic for port in ports)
        statistics = function(*results[outputs:]) if passes else None
        own = (*launch.geometry, Reduction(passes, len(passes), statistics, tiling.reduces, walks))
        own += (function(*results[:outputs]), inputs, outputs, tiling.loops, tiling.stages(launch.space))
    arguments = (pointers, scalars, *own)
    return kernel, _mapped(arguments, lambda leaf: Runtime(leaf.type, leaf.value, pinned(leaf.multiple_of)), pinned)


def _row_term(term: Term, dtype: torch.dtype, walks: bool, ptx: bool) -> RowTerm:
    if term.kind in ("exp", "half_exp"):
        return RowTerm("sum", triton_dtype(dtype), 0, exp_function(term.kind, walks, ptx))
    lowest, highest = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    identity = torch.finfo(dtype).min if term.kind == "peak" else {"amax": lowest, "amin": highest}.get(term.kind, 0)
    return RowTerm(term.kind, triton_dtype(dtype), identity, None)


def _mapped(tree: Any, runtime: Callable[[Runtime], Any], constant: Callable[[Any], Any] | None = None) -> Any:
    items = list(tree)
    for place, x in enumerate(tree):
        if isinstance(x, tuple):
            items[place] = runtime(x) if type(x) is Runtime else _mapped(x, runtime, constant)
        elif constant:
            items[place] = constant(x)
    return tuple.__new__(type(tree), items)  # keeps its names


def _leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(tree, tuple) and not isinstance(tree, Runtime):
        for index, item in enumerate(tree):
            yield from _leaves(item, (*path, index))
    else:
        yield path, tree


@functools.cache
def _compile(kernel: Any, arguments: tuple[Any, ...], own: Options, target: GPUTarget, device_index: int) -> Any:
    """Each device loads its own copy. None is ever dropped, since a CUDA graph may still launch it."""
    leaves = dict(_leaves(arguments))
    constants = {path: leaf for path, leaf in leaves.items() if not isinstance(leaf, Runtime)}
    assumptions = {
        path: [["tt.divisibility", leaf.multiple_of]]
        for path, leaf in leaves.items()
        if isinstance(leaf, Runtime) and leaf.multiple_of > 1
    }
    types = _mapped(arguments, lambda leaf: leaf.type, lambda _: "constexpr")
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, assumptions)
    # No contraction and no flushing, so that each step rounds as it does on the CPU.
    options: dict[str, Any] = {"num_warps": own.warps, "num_stages": 1, "enable_fp_fusion": False}
    if own.asserts:  # which Triton compiles only in debug mode, along with checks of its own for overflow
        options |= {"debug": True, "sanitize_overflow": False}
    if target.backend == "cuda":
        options |= {"enable_reflect_ftz": False, "maxnreg": own.registers}
    return triton.compile(source, target=target, options=options)
