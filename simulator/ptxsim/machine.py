"""Control flow: which threads run which instruction next.

Threads run in lockstep, which hides races. With a skew of 0 or 1, the blocks of that parity finish before the others
start, and the warps of that parity run ahead to each barrier.
"""

import ctypes
from typing import Any

import numpy as np

from . import registers, transfers, warps
from .errors import DeviceAssert, Fault, Unsupported
from .frame import ALL, Batch, Frame, Handlers
from .memory import GlobalMemory
from .parse import Instruction, Module
from .values import Array

_BATCH_THREADS = 1 << 15
_DONE = 1 << 30  # the position of a thread that has returned
_BARRIERS = {"bar", "barrier"}
_MEETING_POINTS = {*_BARRIERS, *warps.HANDLERS}
_JUMPS = {"bra", "brx", "ret", "exit"}
_NO_EFFECT = {*_BARRIERS, "fence", "membar", "griddepcontrol", "createpolicy", "prefetch"}


def launch(
    module: Module, grid: tuple[int, int, int], params: list[int], shared: int, memory: GlobalMemory, skew: int | None
) -> None:
    blocks, step = np.arange(grid[0] * grid[1] * grid[2]), max(1, _BATCH_THREADS // module.threads)
    named = dict(zip(module.entry.params, params, strict=False))
    with np.errstate(all="ignore"):
        for wave in [blocks] if skew is None else [blocks[skew::2], blocks[1 - skew :: 2]]:
            # Last blocks first: a GPU promises no order, so no kernel may rely on one.
            for first in reversed(range(0, len(wave), step)):
                batch = Batch(module, grid, wave[first : first + step], shared, memory)
                words = {name: {0: np.full(batch.size, bits, np.uint64)} for name, bits in named.items()}
                ahead = None if skew is None else batch.named["%warpid"] % 2 == skew
                _run(Frame(batch, module.entry, words), ALL, ahead)
    memory.close()


def _run(frame: Frame, threads: Any, ahead: Array | None = None) -> None:
    """Run a function to its end. The threads that `ahead` marks go first whenever they are not at a barrier."""
    code, counts = frame.function.code, frame.batch.memory.launch
    is_meeting = np.array([i.name in _MEETING_POINTS for i in code] + [True])
    is_barrier = np.array([i.name in _BARRIERS and "warp" not in i.mods for i in code] + [True])
    position = np.full(frame.batch.size, _DONE)
    position[threads] = 0
    while (live := position[position < _DONE]).size:
        has_turn: Any = True
        if ahead is not None and (free := ~is_barrier[np.minimum(position, len(code))]).any():
            has_turn = free & ahead if (free & ahead).any() else free
            live = position[has_turn]
        # Threads at a barrier or a warp-wide instruction wait for all that can still move.
        moving = live[~is_meeting[live]]
        at = int((moving if moving.size else live).min())
        group = np.flatnonzero((position == at) & has_turn)
        others = set(np.unique(live[live != at]).tolist())
        while True:
            instruction = code[at]
            at += 1
            if counts:
                counts.instructions += len(group)
            frame.select(group, instruction.guard)
            if instruction.name in _JUMPS:
                position[group] = at
                position[frame.active] = _destination(frame, instruction)
                break
            if frame.count and instruction.name not in _NO_EFFECT:
                _execute(frame, instruction)
            meets_others = others and (at in others or is_meeting[at])
            if meets_others or (ahead is not None and (is_barrier[at] or is_barrier[at - 1])):
                position[group] = at
                break


def _destination(frame: Frame, jump: Instruction) -> int | Array:
    labels = frame.function.labels
    if jump.name == "brx":
        targets = frame.function.branch_targets[str(jump.args[1])]
        return np.array([labels[target] for target in targets])[frame.read(jump.args[0])]
    return labels[str(jump.args[0])] if jump.name == "bra" else _DONE


def _execute(frame: Frame, instruction: Instruction) -> None:
    try:
        if handler := _HANDLERS.get(instruction.name):
            handler(frame, instruction.mods, *instruction.args)
        elif instruction.args:
            registers.compute(frame, instruction.name, instruction.mods, *instruction.args)
        else:
            raise Unsupported
    except Unsupported as error:
        raise Unsupported(str(error) or instruction.text) from None
    except Fault as fault:
        raise Fault(f"{fault}: {instruction.text}") from None


def _call(frame: Frame, mods: list[str], *operands: Any) -> None:
    if len(operands) < 2:
        raise Unsupported
    *results, name, arguments = operands
    if name == "__assertfail":
        message = ctypes.string_at(int(frame.params[arguments[0]][0][frame.active][0])).decode()
        raise DeviceAssert(f"CUDA error: device-side assert triggered: {message}")
    if (function := frame.batch.module.functions.get(name)) is None:
        raise Unsupported
    params = {param: frame.params[argument] for param, argument in zip(function.params, arguments, strict=False)}
    callee = Frame(frame.batch, function, params, frame)
    _run(callee, frame.active)
    for (result,) in results:
        frame.params[result] = callee.params["func_retval0"]


_HANDLERS: Handlers = {**registers.HANDLERS, **transfers.HANDLERS, **warps.HANDLERS, "call": _call}
