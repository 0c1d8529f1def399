"""The device functions that formulas call, where Triton's operators are inexact or differ from PyTorch's."""

import triton.language as tl

from .language import convert, device_assert, device_function, libdevice

_LOG2_E = tl.constexpr(1.4426950408889634)
_LN2_HIGH = tl.constexpr(22713 / 2**15)  # short enough that its product with an exponent is exact
_LN2_LOW = tl.constexpr(0.6931471805599453 - 22713 / 2**15)


@device_function
def is_nonzero(x: tl.tensor) -> tl.tensor:
    return convert(x, tl.float32 if x.dtype.is_bf16() else x.dtype) != 0


@device_function
def after_loads(x: tl.tensor) -> tl.tensor:
    tl.debug_barrier()
    return x


@device_function
def checked(x: tl.tensor, is_valid: tl.tensor, mask: tl.tensor, MESSAGE: tl.constexpr) -> tl.tensor:
    """Outside the mask a tile holds arbitrary values, and a false alarm would end the process."""
    device_assert((is_valid != 0) | (mask == 0), MESSAGE)
    return x


@device_function
def negate(x: tl.tensor) -> tl.tensor:
    # Triton's own minus is 0 - x, which loses the sign of zero.
    return x * -1.0 if x.dtype.is_floating() else tl.zeros_like(x) - x


@device_function
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype.is_fp32() else a / b


@device_function
def square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype.is_fp32() else tl.sqrt(x)


@device_function
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@device_function
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)


@device_function
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    # Measuring from the nearer end makes weights 0 and 1 exact.
    return tl.where(tl.abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@device_function
def _safe_divisor(b: tl.tensor) -> tl.tensor:
    """1 in place of the integer divisors for which the machine's division is undefined."""
    undefined = (b == 0) | (b == -1) if b.dtype.is_int_signed() else b == 0
    return tl.where(undefined, tl.full([], 1, b.dtype), b)


@device_function
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        quotient = libdevice.trunc(divide(a, b))
    else:
        divisor = _safe_divisor(b)
        quotient = tl.where(divisor == b, a // divisor, a * b)  # a * b is 0 for 0, and -a for -1
    return quotient


@device_function
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.fmod(a, b) if a.dtype.is_floating() else a % _safe_divisor(b)


@device_function
def _rounded_up(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Whether the truncated quotient that left `rest` is above the floor."""
    return (rest != 0) & ((rest < 0) != (b < 0))


@device_function
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    return tl.where(_rounded_up(rest, b), rest + b, rest)


@device_function
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    correction = _rounded_up(rest, b).to(a.dtype)
    if a.dtype.is_floating():
        # Python's rule: flooring a / b would be wrong where the quotient rounds up to a whole number.
        near = divide(a - rest, b) - correction
        whole = libdevice.floor(near)
        whole = tl.where(near - whole > 0.5, whole + 1, whole)
        plain = divide(a, b)
        quotient = tl.where(b == 0, plain, tl.where(near == 0, libdevice.copysign(tl.zeros_like(plain), plain), whole))
    else:
        quotient = trunc_divide(a, b) - correction
    return quotient


@device_function
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        result = libdevice.pow(a, b)
    else:
        square, bits = tl.broadcast(a, b)
        result = tl.zeros_like(square) + 1
        for _ in range(a.dtype.primitive_bitwidth):
            result = tl.where((bits & 1) != 0, result * square, result)
            square *= square
            bits >>= 1
        if a.dtype.is_int_signed():
            result = tl.where((b < 0) & (a != 1) & (a != -1), tl.zeros_like(result), result)
    return result


@device_function
def power_of_number(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """PyTorch's shortcuts for common exponents, as branches that all threads take together."""
    one = tl.full([], 1, a.dtype)
    if (b >= -2) & (b <= 3) & (b == libdevice.floor(b)):
        factors = tl.abs(b)
        result = tl.where(factors >= 1, a, one) * tl.where(factors >= 2, a, one) * tl.where(factors >= 3, a, one)
        if b < 0:
            result = divide(one, result)
    elif b == 0.5:
        result = square_root(a)
    elif b == -0.5:
        result = libdevice.rsqrt(a)
    else:
        result = libdevice.pow(a, b)
    return result


@device_function
def sigmoid(x: tl.tensor) -> tl.tensor:
    return _fp32_sigmoid(x) if x.dtype.is_fp32() else 1 / (1 + libdevice.exp(negate(x)))


@device_function
def _fp32_sigmoid(x: tl.tensor) -> tl.tensor:
    """Without libdevice's exp: its `ex2.approx` may be 2 ULP off, and the reciprocal can double that."""
    # Beyond these bounds the result is 1 or 0. At the upper one, the scale below is infinity.
    t = minimum(maximum(negate(x), tl.full([], -80, tl.float32)), tl.full([], 89.5, tl.float32))
    # exp(t) = 2 ** n * exp(r). Adding the large number rounds n to a whole one, and leaves it in the low bits.
    shifted = tl.fma(t, _LOG2_E, 1.5 * 2**23)
    n = shifted - 1.5 * 2**23
    r = tl.fma(n, -_LN2_LOW, tl.fma(n, -_LN2_HIGH, t))
    series = tl.fma(tl.fma(tl.fma(tl.fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    exp_r = tl.fma(tl.fma(tl.fma(series, r, 0.5), r, 1.0), r, 1.0)
    # Halving both terms keeps 2 ** 128 from overflowing.
    half_scale = ((shifted.to(tl.int32, bitcast=True) + 126) << 23).to(tl.float32, bitcast=True)
    return tl.div_rn(tl.full([], 0.5, tl.float32), tl.fma(exp_r, half_scale, 0.5))


@device_function
def _instruction(TEXT: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r", [x], tl.float32, is_pure=True, pack=1)


@device_function
def _rough_reciprocal(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _instruction("rcp.approx.ftz.f32 $0, $1;", x) if PTX else 1 / x


@device_function
def _rough_exp2(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _instruction("ex2.approx.ftz.f32 $0, $1;", x) if PTX else tl.exp2(x)


@device_function
def flushing_exp(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """0 in place of a subnormal."""
    return _rough_exp2(x * _LOG2_E, PTX)


@device_function
def rough_exp(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    # Squaring keeps the subnormals, for less than `tl.exp` spends on looking for them.
    root = _rough_exp2(x * (0.5 * _LOG2_E), PTX)
    return root * root


@device_function
def rough_sigmoid(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    # Scaling both terms by 2 ** -16 delays the overflow until the result is below bf16's subnormals.
    return _rough_reciprocal(2.0**-16 + _rough_exp2(tl.fma(x, -_LOG2_E, -16.0), PTX), PTX) * 2.0**-16


@device_function
def rough_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    # Near zero the subtraction cancels, and tanh(x) is x to 13 bits.
    return tl.where(tl.abs(x) < 2.0**-6, x, 1 - 2 * _rough_reciprocal(1 + _rough_exp2(x * (2 * _LOG2_E), PTX), PTX))


@device_function
def hardware_tanh(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Good to 11 bits: enough for bf16, not for fp16."""
    return _instruction("tanh.approx.f32 $0, $1;", x) if PTX else rough_tanh(x, PTX)


@device_function
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 * (1 + libdevice.erf(x * 0.7071067811865476))


@device_function
def rough_normal_cdf(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Abramowitz and Stegun's 26.2.17. Its error of 7.5e-8 is about that of 1 + erf in fp32."""
    t = _rough_reciprocal(tl.fma(tl.abs(x), 0.2316419, 1.0), PTX)
    series = tl.fma(
        tl.fma(tl.fma(tl.fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.319381530
    )
    tail = series * t * _rough_exp2(tl.fma(x * x, -0.5 * _LOG2_E, -1.3257480647361593), PTX)  # log2(sqrt(2 pi))
    return tl.where(x < 0, tail, 1 - tail)


@device_function
def logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    gap = tl.where(a == b, tl.zeros_like(a), tl.abs(a - b))  # of equal infinities too
    return maximum(a, b) + libdevice.log1p(libdevice.exp(negate(gap)))


@device_function
def binary_cross_entropy(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    lowest = tl.full([], -100, x.dtype)
    return (target - 1) * maximum(libdevice.log1p(negate(x)), lowest) - target * maximum(libdevice.log(x), lowest)


@device_function
def _is_beyond(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether the machine's shift by this count is undefined."""
    return (count < 0) | (count >= x.dtype.primitive_bitwidth)


@device_function
def shift_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    beyond = _is_beyond(x, count)
    return tl.where(beyond, tl.zeros_like(x), x << tl.where(beyond, tl.zeros_like(count), count))


@device_function
def shift_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    beyond = _is_beyond(x, count)
    return tl.where(beyond, tl.zeros_like(x) - (x < 0).to(x.dtype), x >> tl.where(beyond, tl.zeros_like(count), count))


@device_function
def random_bits(seed: tl.tensor, index: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """As in formula/random.py. The compiler computes a counter's words once for all of its elements."""
    counter, lane = index >> (3 if BITS == 16 else 2), index & (128 // BITS - 1)
    low = counter.to(tl.uint32)
    high = (counter >> 32).to(tl.uint32) if index.dtype.is_int64() else low * 0
    a, b, c, d = tl.philox(seed, low, high, low * 0, low * 0)
    nth = lane >> 1 if BITS == 16 else lane
    word = tl.where(nth < 2, tl.where(nth == 0, a, b), tl.where(nth == 2, c, d))
    return (tl.where(lane & 1 == 0, word << 16 | word >> 16, word) if BITS == 16 else word).to(tl.int64)
