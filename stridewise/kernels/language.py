"""What kernel code is written with: Triton's own pieces, or the interpreter's stand-ins."""

import triton
import triton.language as tl

__all__ = [
    "INTERPRETED",
    "convert",
    "device_assert",
    "device_function",
    "extremum",
    "libdevice",
    "loop_bound",
]

INTERPRETED = bool(triton.knobs.runtime.interpret)

if INTERPRETED:
    from .interpreter import convert, device_assert, device_function, extremum, libdevice, loop_bound
else:
    from triton.language.extra import libdevice  # type: ignore[no-redef]

    device_assert, device_function = tl.device_assert, triton.jit

    @triton.jit
    def loop_bound(count: tl.tensor) -> tl.tensor:
        return count

    @triton.jit
    def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:  # type: ignore[misc]
        if x.dtype != dtype and (x.dtype.is_bf16() or x.dtype.is_fp16() or dtype.is_bf16() or dtype.is_fp16()):
            x = x.to(tl.float32)  # PyTorch converts halves through fp32
        return x.to(dtype)

    @triton.jit
    def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.maximum(a, b, tl.PropagateNan.ALL)

    @triton.jit
    def _smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return tl.minimum(a, b, tl.PropagateNan.ALL)

    @triton.jit
    def extremum(x: tl.tensor, axis: tl.constexpr, largest: tl.constexpr) -> tl.tensor:  # type: ignore[misc]
        """Unlike `tl.max`, it keeps a NaN."""
        return tl.reduce(x, axis, _larger, True) if largest else tl.reduce(x, axis, _smaller, True)
