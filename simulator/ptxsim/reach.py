"""The bytes that a launch moves, from its code and its arguments, for launches that are too large to run."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from .parse import Function, Instruction

_NAME = re.compile(r"[%\w$]+")
Reach = dict[int, float]  # by the index of a parameter: the most bytes that a thread moves through it


def thread_reach(kernel: Function, pointers: set[int]) -> tuple[Reach, Reach]:
    """Of the loads, and of the stores. An access in a loop has no bound."""
    origins, looping = _origins(kernel, pointers), _looping(kernel)
    reads: Reach = defaultdict(float)
    writes: Reach = defaultdict(float)
    for index, instruction in enumerate(kernel.code):
        if "global" in instruction.mods and instruction.name in ("ld", "cp", "st", "atom", "red"):
            address = [arg for arg in instruction.args if arg[0] == "["][-1]
            sides = {"ld": [reads], "cp": [reads], "st": [writes]}.get(instruction.name, [reads, writes])
            for pointer in origins[_NAME.findall(str(address))[0]]:
                for side in sides:
                    side[pointer] += math.inf if index in looping else _width(instruction)
    return reads, writes


def bytes_moved(reach: Reach, tensors: Mapping[int, torch.Tensor], threads: int) -> int:
    """Each tensor's elements count once, unless the threads cannot reach that many."""
    by_view: Counter[tuple[int, int]] = Counter()
    for pointer, per_thread in reach.items():
        x = tensors[pointer]
        size = x.element_size() * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        by_view[x.data_ptr(), size] += int(min(per_thread * threads, size)) if threads else 0
    return sum(min(moved, size) for (_, size), moved in by_view.items())


def _origins(kernel: Function, pointers: set[int]) -> dict[str, set[int]]:
    """For each register, the pointers from which it is computed."""
    origins: dict[str, set[int]] = defaultdict(set, {kernel.params[index]: {index} for index in pointers})
    readers: dict[str, list[str]] = defaultdict(list)
    for instruction in kernel.code:
        is_access = any(arg[0] == "[" for arg in instruction.args) and "param" not in instruction.mods
        if len(instruction.args) > 1 and not is_access and instruction.name != "setp":
            for source in _NAME.findall(str(instruction.args[1:])):
                readers[source] += _NAME.findall(str(instruction.args[0]))
    changed = list(origins)
    while changed:
        source = changed.pop()
        for target in readers[source]:
            if not origins[source] <= origins[target]:
                origins[target] |= origins[source]
                changed.append(target)
    return origins


def _looping(kernel: Function) -> set[int]:
    jumps = [(kernel.labels[str(x.args[0])], index) for index, x in enumerate(kernel.code) if x.name == "bra"]
    return {index for start, end in jumps for index in range(start, end)}


def _width(access: Instruction) -> int:
    if access.name == "cp":
        return int(str(access.args[2]), 0)
    lanes = next((int(mod[1:]) for mod in access.mods if re.fullmatch(r"v\d", mod)), 1)
    return lanes * int(re.findall(r"\d+", access.mods[-1])[0]) // 8
