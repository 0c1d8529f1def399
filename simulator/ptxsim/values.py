"""PTX's types: between the raw bits of a register and the values that they stand for."""

import functools
import operator
import re

import numpy as np

from . import floats

Array = np.ndarray  # one element for each thread

_TYPE = re.compile(r"(?:[bsuf]\d+|bf16|tf32)(?:x2)?$|pred$")


@functools.cache
def is_type(modifier: str) -> bool:
    return bool(_TYPE.match(modifier))


@functools.cache
def width(kind: str) -> int:
    if kind == "pred":
        return 1
    return int(re.findall(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def is_float(kind: str) -> bool:
    return kind.startswith(("f", "bf", "tf"))


def decode(bits: Array, kind: str) -> Array:
    """Register bits as values of a PTX type. Halves widen, which loses nothing."""
    if kind == "pred":
        return bits.astype(bool, copy=False)
    size = width(kind) // 8
    bits = bits.astype(f"u{size}", copy=False)
    if kind == "bf16":
        return floats.from_bf16(bits).astype(np.float64)
    if kind == "f16":
        return bits.view(np.float16).astype(np.float64)
    return bits.view(f"{'f' if is_float(kind) else 'i' if kind[0] == 's' else 'u'}{size}")


def encode(values: Array, kind: str) -> Array:
    if kind == "pred":
        return values
    if kind == "bf16":
        return floats.to_bf16(values)
    size = width(kind) // 8
    if is_float(kind):
        return values.astype(f"f{size}", copy=False).view(f"u{size}")
    return values.astype(f"{'i' if kind[0] == 's' else 'u'}{size}", copy=False)


def pack(parts: list[Array], bits: int) -> Array:
    whole = f"u{bits * len(parts) // 8}"
    shifted = (p.astype(f"u{bits // 8}").astype(whole) << (bits * i) for i, p in enumerate(parts))
    return functools.reduce(operator.or_, shifted)
