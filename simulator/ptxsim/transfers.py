"""Instructions that load and store."""

from typing import Any

import numpy as np

from . import alu
from .errors import Unsupported
from .frame import Frame, Handlers
from .values import width

_ARRIVALS = np.random.default_rng(0)  # the order in which threads reach an atomic


def _cvta(frame: Frame, mods: list[str], to: str, source: str) -> None:
    """Local and global addresses are their own generic ones."""
    if "shared" in mods:
        raise Unsupported
    frame.write(to, frame.read(source))


def _ld(frame: Frame, mods: list[str], to: Any, address: str, *_policy: str) -> None:
    kind, names = mods[-1], to if isinstance(to, list) else [to]
    size = width(kind) // 8
    if "param" in mods:
        values = [frame.read_param(address, i * size) for i in range(len(names))]
    else:
        data, index = frame.open(mods, frame.address(address), size, len(names), False)
        values = [data[index + i] for i in range(len(names))]
    for name, value in zip(names, values, strict=True):
        frame.write(name, value.astype(f"{'i' if kind[0] == 's' else 'u'}{size}"))


def _st(frame: Frame, mods: list[str], address: str, source: Any, *_policy: str) -> None:
    names, size = source if isinstance(source, list) else [source], width(mods[-1]) // 8
    if "param" in mods:
        for i, name in enumerate(names):
            frame.write_param(address, i * size, size, frame.read(name))
        return
    data, index = frame.open(mods, frame.address(address), size, len(names), True)
    for i, name in enumerate(names):
        data[index + i] = frame.read(name).astype(data.dtype)


def _cp(frame: Frame, mods: list[str], *args: str) -> None:
    """An asynchronous copy to shared memory, done at once."""
    if not args or "wait_group" in mods:
        return
    if "bulk" in mods:
        raise Unsupported
    words, to, source = int(args[2], 0) // 4, frame.address(args[0]), frame.address(args[1])
    wanted = frame.read(args[3]) > 0 if len(args) > 3 else np.ones(frame.count, bool)
    shared, slot = frame.open(["shared"], to, 4, words, True)
    shared[slot[:, None] + np.arange(words)] = 0
    if wanted.any():
        warp = frame.batch.thread[frame.active][wanted] // 32
        data, index = frame.batch.memory.open(source[wanted], 4, words, warp, False)
        shared[slot[wanted, None] + np.arange(words)] = data[index[:, None] + np.arange(words)]


def _atom(frame: Frame, mods: list[str], to: Any, address: str, *sources: Any) -> None:
    kind, names = mods[-1], to if isinstance(to, list) else [to]
    name = next(m for m in mods if m in ("add", "min", "max", "and", "or", "xor", "exch", "cas"))
    data, index = frame.open(mods, frame.address(address), width(kind) // 8, len(names), True)
    if frame.batch.memory.launch:
        frame.batch.memory.launch.atomics += frame.count
    for lane, target in enumerate(names):
        values = [frame.read(s[lane] if isinstance(s, list) else s).astype(data.dtype) for s in sources]
        old, waiting = np.empty(frame.count, data.dtype), _ARRIVALS.permutation(frame.count)
        while waiting.size:  # One thread per address and round, in an order that varies.
            first = np.unique(index[waiting], return_index=True)[1]
            now, waiting = waiting[first], np.delete(waiting, first)
            old[now] = data[index[now] + lane]
            if name == "cas":
                new = np.where(old[now] == values[0][now], values[1][now], old[now])
            else:
                new = values[0][now] if name == "exch" else alu.compute(name, [kind], [old[now], values[0][now]])
            data[index[now] + lane] = new.astype(data.dtype)
        frame.write(target, old)


def _red(frame: Frame, mods: list[str], address: str, source: Any) -> None:
    _atom(frame, mods, ["_"] * len(source) if isinstance(source, list) else "_", address, source)


HANDLERS: Handlers = {"cvta": _cvta, "ld": _ld, "st": _st, "cp": _cp, "atom": _atom, "red": _red}
