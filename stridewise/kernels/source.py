"""A formula as a Triton device function. Only numbers and the primitives' own spellings reach its text."""

import functools
import hashlib
import linecache
import struct
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from ..formula.graph import Formula, Step
from ..formula.primitives import PRIMITIVES
from . import arithmetic
from .language import device_function


def _type(dtype: torch.dtype) -> str:
    return f"tl.{str(dtype).removeprefix('torch.')}"


def _converted(name: str, dtype: torch.dtype) -> str:
    return f"is_nonzero({name})" if dtype == torch.bool else f"convert({name}, {_type(dtype)})"


def _constant(step: Step) -> str:
    if not step.dtype.is_floating_point:
        return _converted(f"tl.full([], {step.number}, tl.int64)", step.dtype)
    # As bits, since Triton would drop the sign of -0.0 and has no literal for NaN.
    (bits,) = struct.unpack("q", struct.pack("d", step.number))
    return _converted(f"tl.full([], {bits}, tl.int64).to(tl.float64, bitcast=True)", step.dtype)


def triton_dtype(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def _needed(formula: Formula, results: Sequence[int], statistics: Sequence[int]) -> list[int]:
    needed = set(results)
    for index in reversed(range(len(formula.steps))):
        if index in needed and index not in statistics:
            needed.update(formula.steps[index].args)
    return sorted(needed)


def formula_source(
    formula: Formula, results: Sequence[int], statistics: Sequence[int], scalars: Sequence[int], ptx: bool
) -> str:
    """The function of some steps, given the loaded values, the scalars and the reductions that are its `statistics`.

    Its last argument masks the elements that exist. `ptx` allows NVIDIA's approximate instructions.
    """
    loaded = [key for key in formula.inputs if key[0] not in scalars]
    lines = ["def formula(values, scalars, statistics, mask):"]
    for index in _needed(formula, results, statistics):
        step = formula.steps[index]
        args = [f"v{arg}" for arg in step.args]
        if index in statistics:
            text = f"statistics[{statistics.index(index)}]"
        elif step.op == "input" and step.detail[0] in scalars:
            text = _converted(f"scalars[{scalars.index(step.detail[0])}]", step.dtype)
        elif step.op == "input":
            text = _converted(f"values[{loaded.index(step.detail)}]", step.dtype)
        elif step.op == "constant":
            text = _constant(step)
        elif step.op == "cast":
            text = _converted(args[0], step.dtype)
        elif step.op == "unpack":  # these two come from packing.py
            bits = 8 * step.dtype.itemsize
            text = f"({args[0]} >> {step.detail * bits}).to(tl.uint{bits}).to({_type(step.dtype)}, bitcast=True)"
        elif step.op == "pack":
            bits = 8 * formula.steps[step.args[0]].dtype.itemsize
            text = f"{args[0]}.to(tl.uint{bits}, bitcast=True).to({_type(step.dtype)}) << {step.detail * bits}"
        else:
            text = PRIMITIVES[step.op].triton.format(*args, ptx=ptx)
        lines.append(f"    v{index} = {text}")
    returned = "".join(f"v{step}, " for step in results)
    return "\n".join([*lines, f"    return ({returned})", ""])


@functools.cache
def formula_function(
    formula: Formula, results: tuple[int, ...], statistics: tuple[int, ...], scalars: tuple[int, ...], ptx: bool
) -> Any:
    return _function(formula_source(formula, results, statistics, scalars, ptx))


def exp_function(name: str, walks: bool, ptx: bool) -> Any:
    """For the terms of a sum that is measured from its peak, where subnormals count for nothing.

    A held row's is spelled as the primitive of this name, so that the compiler shares it with the formula's own.
    """
    spelling = "flushing_exp({0}, {ptx})" if walks and name == "half_exp" else PRIMITIVES[name].triton
    return _function(f"def formula(x):\n    return {spelling.format('x', ptx=ptx)}\n")


@functools.cache
def _function(source: str) -> Any:
    """Kept as long as the kernels that are compiled with it."""
    # Triton tells the functions of one kernel apart by their names.
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    source = source.replace("formula", f"formula_{digest}", 1)
    name = f"<stridewise formula {digest}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # Triton reads source
    namespace = dict(vars(arithmetic))
    exec(compile(source, name, "exec"), namespace)
    return device_function(namespace[f"formula_{digest}"])
