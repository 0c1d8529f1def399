"""Mends Triton's interpreter, which has no libdevice, truncates to bf16 and retypes scalars."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_builder

_ONE_AT_A_TIME = threading.Lock()  # the interpreter patches triton.language while it runs


def device_function(function: Any) -> Any:
    """Plain Python runs inside an interpreted kernel, and far sooner than a nested `triton.jit`."""
    return function


def loop_bound(count: Any) -> Any:
    """Triton 3.6's interpreter cannot make an index of a scalar under NumPy 2.4."""
    return count.handle.data.item()


class _FailedAssertion(RuntimeError):
    pass


def device_assert(condition: Any, message: str) -> None:
    if not condition.handle.data.all():
        raise _FailedAssertion(message)


def _wrap(array: np.ndarray, dtype: Any, shape: Any = ()) -> Any:
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(shape)) if len(shape) else dtype)


def convert(x: Any, dtype: Any) -> Any:
    """A scalar comes back as a block of one, since the interpreter mistypes a comparison of scalars."""
    data, shape = np.array(x.handle.data), x.shape if len(x.shape) else (1,)
    if x.dtype == dtype:
        return _wrap(data, dtype, shape)
    if x.dtype.is_bf16():
        data = (data.astype(np.uint32) << 16).view(np.float32)
    if dtype.is_bf16():
        data = torch.from_numpy(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy()
    elif dtype.is_fp16():
        data = data.astype(np.float32)
    return _wrap(data.astype(_get_np_dtype(dtype)), dtype, shape)


def extremum(x: Any, axis: Any, largest: Any) -> Any:
    data = (np.max if largest else np.min)(x.handle.data, getattr(axis, "value", axis), keepdims=True)
    return _wrap(data, x.dtype, data.shape)


class _Libdevice:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        special: dict[str, Any] = {"pow": np.power, "nearbyint": np.rint, "rsqrt": lambda x: 1 / np.sqrt(x)}
        if name in ("erf", "erfc"):
            special[name] = lambda x: getattr(torch.from_numpy(x), name)().numpy()
        function = special.get(name) or getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)

        def call(*args: Any) -> Any:
            data = function(*(arg.handle.data.astype(np.float64) for arg in args))
            shape = data.shape if any(len(arg.shape) for arg in args) else ()
            return _wrap(data.astype(args[0].handle.data.dtype), args[0].dtype, shape)

        return call


libdevice = _Libdevice()


def typed_argument(type_name: str, value: Any) -> Any:
    """A launch argument with the type that the compiled kernel would give it."""
    dtype = tl.str_to_ty(type_name, None)
    if type_name.startswith("*"):
        return _wrap(np.array([value.data_ptr()], np.uint64), dtype)
    return _wrap(np.array([value], _get_np_dtype(dtype)), dtype)


def _splat(block_type: Any, scalar: Any) -> Any:
    """The interpreter types a comparison of scalars as its operands, and would spread it as integers."""
    if scalar.data.dtype == np.bool_:
        scalar.dtype = tl.int1
    return type(interpreter_builder).create_splat(interpreter_builder, block_type, scalar)


def interpret(kernel: Any, programs: int, arguments: tuple[Any, ...]) -> None:
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):
        # Its checks for overflow take most of its time, and report nothing outside Triton's debug mode.
        options = interpreter_builder.options
        interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
        interpreter_builder.create_splat = _splat
        try:
            kernel[(programs,)](*arguments)
        except InterpreterError as error:
            if isinstance(error.__cause__, _FailedAssertion):
                raise RuntimeError(*error.__cause__.args) from None
            raise
        finally:
            interpreter_builder.options = options
            del interpreter_builder.create_splat
