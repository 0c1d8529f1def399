"""Instructions that only compute: raw register bits in, raw bits out."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from . import floats
from .errors import Unsupported
from .values import Array, decode, encode, is_float, is_type, pack, width

_MODELLED = {"rn", "rz", "rm", "rp", "rna", "rni", "rzi", "rmi", "rpi", "ftz", "sat", "relu", "approx", "full"}
_MODELLED |= {"lo", "hi", "wide", "l", "r", "wrap", "clamp", "NaN", "xorsign", "abs"}


def compute(name: str, mods: list[str], raw: list[Array]) -> Array:
    kinds = [m for m in mods if is_type(m)]
    if not kinds or not (name in ("setp", "testp") or _MODELLED.issuperset(set(mods) - set(kinds))):
        raise Unsupported
    kind = kinds[-1]
    if name == "cvt":
        return _convert(mods, kinds[0], kind, raw)
    if name == "selp":
        return np.where(raw[2], raw[0], raw[1])
    if kind.endswith("x2"):
        half = width(kind) // 2
        lane = [kind[:-2] if m == kind else m for m in mods]
        return pack([compute(name, lane, [r >> shift for r in raw]) for shift in (0, half)], half)
    values = [decode(r, kind) for r in raw]
    if "ftz" in mods and kind == "f32":
        values = [floats.flush(v) for v in values]
    if name == "setp":
        result = _compare(mods[0], values[0], values[1])
        return _BITWISE[mods[1]](result, raw[2]) if mods[1] in _BITWISE else result
    if name == "testp":
        return _classify(mods[0], values[0])
    if is_float(kind):
        with floats.rounding(mods):
            result = _float(name, mods, kind, values)
        return encode(_finish(result, mods, kind), kind)
    return _integer(name, mods, kind, values, raw)


def add_with_carry(name: str, mods: list[str], raw: list[Array], carry: Array) -> tuple[Array, Array]:
    """The result and the carry (or borrow) of an addition, subtraction or multiply-add of many words."""
    unsigned = f"u{width(mods[-1])}"
    *factors, second = raw
    if name.startswith("mad"):
        factors = [compute("mul", ["hi" if "hi" in mods else "lo", mods[-1]], factors)]
    a, b, carry = (decode(bits, unsigned) for bits in (factors[0], second, carry))
    if name.startswith("sub"):
        return a - b - carry, (a < b) | (a - b < carry)
    return a + b + carry, (a + b < a) | (a + b + carry < carry)


_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_PLAIN: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": np.abs,
}
_SPECIAL: dict[str, Callable[[Array], Array]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": lambda x: 1 / x,
}


def _compare(how: str, a: Array, b: Array) -> Array:
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered if how == "nan" else ~unordered
    base = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(how, how[:2])
    result = getattr(operator, base)(a, b)
    return result | unordered if how.endswith("u") else result & ~unordered


def _classify(question: str, x: Array) -> Array:
    subnormal = (x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)
    answers = {"finite": np.isfinite(x), "infinite": np.isinf(x), "number": x == x, "notanumber": x != x}
    return (answers | {"subnormal": subnormal, "normal": np.isfinite(x) & ~subnormal})[question]


def _finish(x: Array, mods: list[str], kind: str) -> Array:
    if "sat" in mods:
        x = np.where(np.isnan(x), 0, np.clip(x, 0, 1)).astype(x.dtype)
    if "relu" in mods:
        x = np.maximum(x, 0)
    return floats.flush(x.astype(np.float32)) if "ftz" in mods and kind == "f32" else x


def _float(name: str, mods: list[str], kind: str, values: list[Array]) -> Array:
    if name in _PLAIN:
        return _PLAIN[name](*values)
    if name in ("fma", "mad"):
        return floats.fma(*values)
    if name == "copysign":
        return np.copysign(values[1], values[0])
    if name in ("min", "max"):
        keep_nan, drop_nan = (np.minimum, np.fmin) if name == "min" else (np.maximum, np.fmax)
        result = functools.reduce(
            keep_nan if "NaN" in mods else drop_nan, map(np.abs, values) if "abs" in mods else values
        )
        return (
            np.where(np.signbit(values[0]) != np.signbit(values[1]), -result, result) if "xorsign" in mods else result
        )
    if name == "div":
        if "approx" not in mods and "full" not in mods:
            return values[0] / values[1]
        reciprocal = floats.truncate(1 / values[1].astype(np.float64), 23)
        if "approx" in mods:  # A divisor past 2^126 gives zero.
            reciprocal = np.where(np.abs(reciprocal) < np.finfo(np.float32).tiny, reciprocal * 0, reciprocal)
        return (values[0] * reciprocal).astype(np.float32)
    if name in _SPECIAL:
        if "approx" not in mods or (kind == "f64" and "ftz" not in mods):
            return _SPECIAL[name](values[0])
        bits = 11 if name == "tanh" else 20 if kind == "f64" else 23
        return floats.truncate(_SPECIAL[name](values[0].astype(np.float64)), bits)
    raise Unsupported


def _integer(name: str, mods: list[str], kind: str, values: list[Array], raw: list[Array]) -> Array:
    bits = width(kind)
    if name in ("mul", "mad"):
        if "lo" in mods:
            product = values[0] * values[1]
        else:
            wide = object if bits == 64 else f"{values[0].dtype.kind}{bits // 4}"
            product = values[0].astype(wide) * values[1].astype(wide)
            if "hi" in mods:
                product = (product >> bits).astype(values[0].dtype)
        return product + raw[2].astype(product.dtype) if name == "mad" else product
    if name in _PLAIN:
        return _PLAIN[name](*values)
    if name in _BITWISE:
        return _BITWISE[name](*values)
    if name == "not":
        return ~values[0]
    if name in ("min", "max"):
        return (np.minimum if name == "min" else np.maximum)(*values)
    if name in ("div", "rem"):
        rest = np.fmod(values[0], values[1])
        return (
            rest if name == "rem" else np.where(values[1] == 0, ~np.zeros_like(rest), (values[0] - rest) // values[1])
        )
    if name in ("shl", "shr"):
        count = np.minimum(raw[1].astype(np.uint32), bits).astype(values[0].dtype)
        return values[0] << count if name == "shl" else values[0] >> count
    if name == "shf":
        count = (values[2] & 31 if "wrap" in mods else np.minimum(values[2], 32)).astype(np.uint64)
        both = pack(values[:2], 32)
        return (both << count >> 32 if "l" in mods else both >> count).astype(np.uint32)
    if name == "bfe":
        start, length = (np.minimum(r & 255, bits).astype(values[0].dtype) for r in raw[1:])
        return np.where(length == 0, 0, values[0] >> start << (bits - length) >> (bits - length))
    if name == "bfi":
        mask = ((np.ones_like(values[0]) << (values[3] & 255)) - 1) << (values[2] & 255)
        return values[1] & ~mask | (values[0] << (values[2] & 255)) & mask
    if name == "prmt" and len(mods) == 1:
        both, picked = pack(values[:2], 32), []
        for i in range(4):
            pick = values[2] >> 4 * i & 15
            byte = both >> (pick & 7).astype(np.uint64) * 8 & 255
            picked.append(np.where(pick & 8, (byte >> 7) * 255, byte))
        return pack(picked, 8)
    if name in ("clz", "popc"):
        count_bits = (lambda x: bits - x.bit_length()) if name == "clz" else int.bit_count
        return np.array([count_bits(x) for x in values[0].tolist()], np.uint32)
    raise Unsupported


def _convert(mods: list[str], to: str, source: str, raw: list[Array]) -> Array:
    if to.endswith("x2"):
        return pack([_convert(mods, to[:-2], source, [r]) for r in reversed(raw)], 16)
    x = decode(raw[0], source)
    if "ftz" in mods and source == "f32":
        x = floats.flush(x)
    for mod, to_whole in (("rni", np.rint), ("rzi", np.trunc), ("rmi", np.floor), ("rpi", np.ceil)):
        if mod in mods:
            x = to_whole(x)
    if to == "tf32":
        return (x.view(np.uint32) + 0x1000) & 0xFFFFE000
    if to == "bf16":
        return floats.to_bf16(x, toward_zero="rz" in mods)
    if to == "f16" and not {"rz", "rm", "rp"}.isdisjoint(mods):
        raise Unsupported
    if is_float(to):
        with floats.rounding(mods):
            x = x.astype(f"f{width(to) // 8}")
        return encode(_finish(x, mods, to), to)
    if is_float(source) or "sat" in mods:
        limits = np.iinfo(f"{'i' if to[0] == 's' else 'u'}{width(to) // 8}")
        x = np.clip(np.where(x != x, 0, x).astype(np.longdouble), limits.min, limits.max)
    return encode(x, to)
