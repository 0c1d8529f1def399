"""Floating-point pieces NumPy lacks: fma, rounding modes, bfloat16, flush to zero."""

import ctypes
import functools
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_SOURCE = b"""
#include <math.h>
void fma4(long n, float *a, float *b, float *c, float *d) { while (n--) d[n] = fmaf(a[n], b[n], c[n]); }
void fma8(long n, double *a, double *b, double *c, double *d) { while (n--) d[n] = fma(a[n], b[n], c[n]); }
"""
_MODES = (
    {"rm": 0x400, "rp": 0x800, "rz": 0xC00}
    if platform.machine() == "x86_64"
    else {"rp": 0x400000, "rm": 0x800000, "rz": 0xC00000}
)
_libm = ctypes.CDLL("libm.so.6")


@functools.cache
def _fma_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        build = ["gcc", "-O2", "-frounding-math", "-shared", "-fPIC", "-xc", "-", "-lm"]
        subprocess.run([*build, "-o", f"{folder}/fma.so"], input=_SOURCE, check=True)
        return ctypes.CDLL(f"{folder}/fma.so")


def fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    arrays = [np.ascontiguousarray(v) for v in (a, b, c)] + [np.empty(a.shape, a.dtype)]
    pointers = [ctypes.c_void_p(v.ctypes.data) for v in arrays]
    getattr(_fma_library(), f"fma{a.itemsize}")(ctypes.c_long(a.size), *pointers)
    return arrays[3]


@contextmanager
def rounding(mods: list[str]) -> Iterator[None]:
    mode = next((_MODES[m] for m in mods if m in _MODES), 0)
    if mode:
        _fma_library()  # built before the mode changes, which the compiler would inherit
        _libm.fesetround(mode)
    try:
        yield
    finally:
        if mode:
            _libm.fesetround(0)


def flush(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(np.zeros_like(x), x), x)


def truncate(x: np.ndarray, bits: int) -> np.ndarray:
    """Keep `bits` fraction bits of a float64: the model of an approximate instruction."""
    kept = (x.view(np.uint64) >> (52 - bits) << (52 - bits)).view(np.float64)
    return np.where(np.isnan(x), x, kept)


def from_bf16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bf16(x: np.ndarray, toward_zero: bool = False) -> np.ndarray:
    single = x.astype(np.float32)
    bits = single.view(np.uint32)
    if x.dtype != np.float32:  # Round to odd first, so that two roundings equal one.
        inexact = (single != x) & np.isfinite(single)
        bits = np.where(inexact, (bits - (np.abs(single) > np.abs(x.astype(np.float64)))) | 1, bits)
    if not toward_zero:
        bits = bits + (0x7FFF + (bits >> 16 & 1))
    return np.where(np.isnan(single), 0x7FFF, bits >> 16).astype(np.uint16)
