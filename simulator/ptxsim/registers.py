"""Instructions that read and write only registers."""

from typing import Any

import numpy as np

from . import alu
from .errors import Unsupported
from .frame import Frame, Handlers
from .values import pack, width


def compute(frame: Frame, name: str, mods: list[str], to: Any, *sources: Any) -> None:
    """Any instruction without a handler of its own."""
    raw, takes_carry = [frame.read(source) for source in sources], name in ("addc", "subc", "madc")
    if takes_carry or "cc" in mods:
        carry = frame.carry[frame.active] if takes_carry else np.zeros(frame.count, bool)
        result, carry = alu.add_with_carry(name, mods, raw, carry)
        if "cc" in mods:
            frame.carry[frame.active] = carry
    else:
        result = alu.compute(name, mods, raw)
    frame.write(to, result)


def _mov(frame: Frame, mods: list[str], to: Any, source: Any) -> None:
    bits = width(mods[-1])
    if isinstance(source, list):
        frame.write(to, pack([frame.read(s) for s in source], bits // len(source)))
    elif isinstance(to, list):
        value = frame.read(source)
        for i, name in enumerate(to):
            frame.write(name, value >> i * bits // len(to))
    else:
        frame.write(to, frame.read(source))


def _setp(frame: Frame, mods: list[str], to: str, *sources: str) -> None:
    raw, names = [frame.read(s) for s in sources], to.split("|")
    if mods[-1].endswith("x2"):
        for name, shift in zip(names, (0, 16), strict=True):
            frame.write(name, alu.compute("setp", [*mods[:-1], mods[-1][:-2]], [r >> shift for r in raw]))
    elif len(names) == 1:
        frame.write(to, alu.compute("setp", mods, raw))
    else:
        raise Unsupported


HANDLERS: Handlers = {"mov": _mov, "setp": _setp}
