"""Every private torch API that the library uses."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import EntryPoint
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "tree_flatten", "tree_map_only", "tree_unflatten"]

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)  # raised for fake tensors
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
below_autograd = torch._C._AutoDispatchBelowAutograd
without_torch_functions = torch._C.DisableTorchFunction
without_transforms = torch._C._DisableFuncTorch
with_torch_functions = torch._C._EnableTorchFunction
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad  # type: ignore[attr-defined]
unwrap_if_transform_ended = _functorch.unwrap_if_dead
suggested_memory_format: Callable[[Tensor], torch.memory_format] = suggest_memory_format
tensor_without_storage: Callable[..., Any] = Tensor._make_wrapper_subclass
# Entering a function mode without the Python frames of a `with` block.
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack
count_function_modes = torch._C._len_torch_function_stack
# Much quicker than asking about one device.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# False inside a custom `Function`'s forward, where `no_grad` leaves it alone.
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]  # `retain_graph`
# As they appear in Dynamo's graphs.
_VIEW_ATTRIBUTES = {"T": "numpy_T", "mT": "mT", "H": "matrix_H", "mH": "mH"}
traced_attributes = {getattr(torch.ops.aten, op): name for name, op in _VIEW_ATTRIBUTES.items()}  # from torch 2.14
traced_pad = torch._C._nn.pad
traced_grad_mode = torch._C._set_grad_enabled
traced_without_effect = (torch._C._log_api_usage_once, torch._C._are_functorch_transforms_active)

_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode_active = torch._C._is_torch_function_mode_enabled
_unsafe_view = torch.ops.aten._unsafe_view.default
_jit_tracing = torch._C._is_tracing
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_MODE_KEYS = torch._C._TorchDispatchModeKey


def is_intercepted() -> bool:
    """Whether any transform, tracer or mode might be watching. Cheap enough for every call."""
    return bool(
        _transforms_active()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _function_mode_active()
        or _jit_tracing()
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    return _transforms_active() or forward_ad._current_level >= 0


def is_traced() -> bool:
    """Whether something that cannot see a kernel launch is recording torch operations."""
    return (
        _jit_tracing()
        or any(torch._C._get_dispatch_mode(key) for key in (_MODE_KEYS.FAKE, _MODE_KEYS.PROXY, _MODE_KEYS.FUNCTIONAL))
        or _pre_dispatch()
        or any(
            layer.key() == _functorch.TransformType.Functionalize for layer in _functorch.get_interpreter_stack() or ()
        )
    )


def unobserved() -> AbstractContextManager[Any]:
    """Hide the library's own work on metadata from whatever transforms and modes the caller is in."""
    return _unobserved() if _transforms_active() or _dispatch_modes() or _pre_dispatch() else without_torch_functions()


@contextmanager
def _unobserved() -> Iterator[None]:
    with without_transforms(), without_torch_functions(), _disable_current_modes():
        yield


def _pre_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def function_modes() -> list[Any]:
    """The function modes that would see a torch call."""
    return torch.overrides._get_current_function_mode_stack() if _function_mode_active() else []


def transform_level(tensor: Tensor | None = None) -> int:
    """How many `torch.func` transforms are active, or which of them wrapped this tensor."""
    return (_functorch.maybe_current_level() or 0) if tensor is None else _functorch.maybe_get_level(tensor)


def is_aten_operator(func: Any) -> bool:
    return getattr(func, "__module__", None) == "torch._ops.aten"


def has_autocast(operator: str, device_type: str) -> bool:
    """Whether the installed PyTorch's autocast has a rule for this ATen operator."""
    key: Any = f"Autocast{device_type.upper()}"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", key)


def changes_metadata(operator: str) -> bool:
    """Whether it is the name of an ATen operator such as `unsqueeze_`."""
    return any(torch.Tag.inplace_view in x.tags for x in _in_place_overloads(operator))


def written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    """The positions and names of those that an operator declares it writes. Empty for any other function."""
    return _written_arguments(func if isinstance(func, torch._ops.OpOverload) else getattr(func, "__name__", ""))


@functools.cache
def _written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """Of one overload, or of all that have a name."""
    schemas = [x._schema for x in (_in_place_overloads(operator) if isinstance(operator, str) else [operator])]
    return tuple((position, x.name) for schema in schemas for position, x in enumerate(schema.arguments) if x.is_write)


def _in_place_overloads(operator: str) -> list[Any]:
    packet = getattr(torch.ops.aten, operator, None) if operator.endswith("_") and operator[:2] != "__" else None
    return [] if packet is None else [getattr(packet, name) for name in packet.overloads()]


def is_wrapping_for_vmap(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_add_batch_dim"


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def tensor_checker(examples: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether as many distinct tensors have these types, dispatch keys, dtypes, devices, sizes and strides, and
    require grad alike. It keeps no reference to the examples."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def below_transforms(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def hides_data(tensor: Tensor) -> bool:
    """Whether a tensor has no memory for a kernel to read, even below `torch.func`'s wrappers."""
    tensor = below_transforms(tensor)
    return (
        tensor.is_meta
        or _functorch.is_legacy_batchedtensor(tensor)
        or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    )


def overrides_functions(tensor: Tensor) -> bool:
    """Whether a subclass gives torch functions a meaning of its own."""
    handler = type(tensor).__torch_function__
    inherited = getattr(handler, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not inherited and propagates(type(tensor))


def propagates(subclass: type[Tensor]) -> bool:
    """Whether torch functions return this subclass. They do not return `Parameter`s, for one."""
    return subclass.__torch_function__ is not torch._C._disabled_torch_function_impl


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether it holds other tensors, as a DTensor does."""
    return hasattr(tensor, "__tensor_flatten__")


def unknown_to_fake_mode(tensor: Tensor) -> Tensor:
    """For a fake tensor, another like it to which its mode holds no weak reference."""
    if not isinstance(tensor, FakeTensor):
        return tensor
    with _unobserved():
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return FakeTensor(tensor.fake_mode, meta.requires_grad_(tensor.requires_grad), tensor.device)


def alias_with_own_version(tensor: Tensor) -> Tensor:
    """It passes gradients on, but autograd does not take it for a view."""
    return _unsafe_view(tensor, tensor.shape)  # type: ignore[no-any-return]


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def materialized(tensor: Tensor) -> Tensor:
    """The tensor with all of its values in memory: PyTorch keeps negations and zeros lazily."""
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor


def saved_tensor_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def saved_tensor_hooks_allowed() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined, no-any-return]


def is_in_a_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_node_number() -> int | None:
    """Autograd numbers its nodes as it makes them. This is that of the one whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()  # type: ignore[attr-defined]


def last_node_number() -> int:
    return torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined, no-any-return]


def is_protected_view(tensor: Tensor) -> bool:
    """Whether autograd refuses to record a write to this view, such as one of `chunk`'s."""
    autograd: Any = torch._C._autograd
    return tensor._is_view() and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo may inline this function, but not start a graph at it or below it."""
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


def has_inner_hooks(module: torch.nn.Module) -> bool:
    """Whether calling any module inside this one would run a hook."""
    return any(
        inner is not None and (has_global_hooks() or any(getattr(inner, x) for x in _HOOKS) or has_inner_hooks(inner))
        for inner in module._modules.values()
    )


def attribute_tables(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts to which assigning to its attributes writes."""
    return vars(module), module._buffers, module._parameters


def dynamo_settings(allowances: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator under which a code object may have so many times the usual number of graphs.

    Each graph then also checks that no module has gained a hook, since other modules than the traced ones will run it.
    """
    from torch._dynamo import config  # importing Dynamo takes seconds

    limits = {name: allowances * getattr(config, name) for name in ("recompile_limit", "accumulated_recompile_limit")}

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with config.patch(skip_nnmodule_hook_guards=False, **limits):
                return function(*args, **kwargs)

        return call

    return decorate


REPLICATING_METHOD = "_replicate_for_data_parallel"  # of a module
DYNAMO_REGISTRY = "torch._dynamo.backends.registry"


def add_dynamo_backend(registry: Any, backend: EntryPoint) -> None:
    """Not by `register_backend`, which would clash with an installed entry point as that is loaded."""
    registry._BACKENDS[backend.name] = backend


def example_number(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> Any:
    """Its value in the call that was traced, without a guard. None if it depends on data."""
    return number.node.hint


def fake_tensor(like: Tensor, shape: Any, strides: Any, dtype: torch.dtype | None = None) -> Tensor:
    with _unobserved():
        meta = torch.empty_strided(shape, strides, dtype=dtype or like.dtype, device="meta")
        return FakeTensor(_static_mode(), meta, like.device)


_of_this_thread = threading.local()


def _static_mode() -> FakeTensorMode:
    """A mode has state while it runs an operator."""
    if not hasattr(_of_this_thread, "mode"):
        _of_this_thread.mode = FakeTensorMode()
    return _of_this_thread.mode  # type: ignore[no-any-return]


@contextmanager
def faking() -> Iterator[None]:
    """For trying torch calls on the results of `fake_tensor`, out of sight of the caller's modes."""
    modes = [pop_function_mode() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with without_transforms(), _disable_current_modes(), _static_mode():
            yield
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)


def as_fake(values: Any, mode: Any = None) -> Any:
    """With each tensor that has memory replaced by its fake twin, by default in the active mode."""
    mode = mode or torch._C._get_dispatch_mode(_MODE_KEYS.FAKE)

    def twin(x: Tensor) -> Tensor:
        return mode.from_tensor(x) if type(x) in ORDINARY_TYPES and not x.is_meta else x

    with without_torch_functions():  # making a twin may read the tensor, which a mode must not replace
        return tree_map_only(Tensor, twin, values)


def checkpoint_context(body: torch.fx.GraphModule) -> Callable[[], Any] | None:
    """The user's `context_fn`."""
    return body.meta.get("_checkpoint_context_fn")


def object_of_a_graph(number: int) -> Any:
    """A stream or an event of the graph that is running."""
    return sys.modules["torch._dynamo.graph_bytecode_inputs"].get_external_object_by_index(number)


def mark_static(tensor: Tensor, dims: list[int]) -> None:
    for dim in dims:
        torch._dynamo.mark_static(tensor, dim)


def backend_failure() -> tuple[type[Exception], ...]:
    """What `torch.compile` raises when Inductor cannot compile a graph."""
    from torch._dynamo.exc import BackendCompilerFailed  # importing Dynamo takes seconds

    return (BackendCompilerFailed,)


def tracing_failure() -> type[Exception]:
    """What `torch.compile(fullgraph=True)` raises at a graph break, or if its backend raises."""
    from torch._dynamo.exc import TorchDynamoException  # importing Dynamo takes seconds

    return TorchDynamoException


def graph_break_after(graph: torch.fx.GraphModule) -> str | None:
    """The cause and the line of the break at which Dynamo ended this graph, if it did."""
    reason: Any = getattr(graph, "compile_subgraph_reason", None)
    return describe_break(reason.reason, reason.user_stack) if reason and reason.graph_break else None


def describe_break(message: str, stack: Sequence[Any]) -> str:
    return message.strip().partition("\n")[0] + "".join(f" at {x.filename}:{x.lineno}" for x in stack[-1:])


def describe_failure(error: Exception) -> str:
    return describe_break(str(error), getattr(error, "real_stack", None) or [])


def traced_code() -> list[CodeType]:
    """Of the functions that Dynamo has entered so far, in the frame that it is compiling."""
    return torch._guards.TracingContext.get_traced_code() or []


def while_tracing() -> Callable[[Callable[[Any], None]], None]:
    """For code that Dynamo is tracing: it calls a function at once, with the graph so far and the caller's locals."""
    from torch._dynamo.comptime import comptime  # importing Dynamo takes seconds

    return comptime
