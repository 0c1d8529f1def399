"""Which of a model's modules to compile, found from its structure alone.

Its *layers* are the modules with children in a `ModuleList` or `ModuleDict`, or those of one class in a `Sequential`.
Each is compiled apart, so that equal ones share a graph and a checkpoint around one stays outside that.
"""

import enum
from collections import Counter
from collections.abc import Iterator

from torch import nn


class Part(enum.Enum):
    LAYER = enum.auto()  # compiled whole
    # It loops over layers, which Dynamo would have to unroll. Traced, libraries also build other masks here.
    HOLDER = enum.auto()
    OUTER = enum.auto()  # above a holder, and compiled around it. It may compute the loss
    OTHER = enum.auto()  # compiled whole, unless its caller is


def parts_of(module: nn.Module) -> dict[nn.Module, Part]:
    found: dict[nn.Module, Part] = {}
    _divide(module, found, is_layer=False, is_in_a_layer=False)
    return found if found or _is_only_a_list(module) else {module: Part.OTHER}


def _divide(module: nn.Module, found: dict[nn.Module, Part], is_layer: bool, is_in_a_layer: bool) -> None:
    below = list(_layers_below(module))
    # A stage is divided into its own layers, and a mixture into its experts. A block is not divided for its two norms,
    # nor for units of one product each, the last of which would then be cut off from the residual sum.
    large = [x for x in below if sum(map(_is_a_product, x.modules())) != 1]
    is_whole = not below or (is_in_a_layer and 2 * count_weights(*large) <= count_weights(module))
    if is_whole and not _is_only_a_list(module):
        if is_layer or not _is_a_product(module):
            found[module] = Part.LAYER if is_layer else Part.OTHER
        return
    layers = set(_layers_in(module))
    if not _is_only_a_list(module):
        found[module] = Part.HOLDER if layers else Part.OUTER
    for member in _members(module):
        _divide(member, found, member in layers, is_in_a_layer or member in layers)


def count_weights(*modules: nn.Module) -> int:
    weights = {x for module in modules for x in module.parameters() if not nn.parameter.is_lazy(x)}
    return sum(x.numel() for x in weights)


def is_lazy(module: nn.Module) -> bool:
    """Whether its first call has yet to draw some weights. Dynamo would give equal layers the same draws."""
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def _is_only_a_list(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def _is_a_product(module: nn.Module) -> bool:
    """Or a lookup. Alone it has nothing to fuse."""
    weights = (x for x in module.parameters() if not nn.parameter.is_lazy(x))
    return not any(True for _ in module.children()) and any(x.dim() > 1 for x in weights)


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, with the contents of a list in place of that."""
    for child in module.children():
        yield from _members(child) if isinstance(child, (nn.ModuleList, nn.ModuleDict)) else (child,)


def _layers_in(module: nn.Module) -> list[nn.Module]:
    """Those that its own `forward` calls."""
    own = set() if isinstance(module, (nn.ModuleList, nn.ModuleDict)) else set(module.children())
    blocks = [x for x in _members(module) if any(True for _ in x.children()) and not _is_only_a_list(x)]
    classes = Counter(map(type, blocks))
    return [x for x in blocks if x not in own or (isinstance(module, nn.Sequential) and classes[type(x)] > 1)]


def _layers_below(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    layers = set(_layers_in(module))
    for member in _members(module):
        yield from (member,) if member in layers else _layers_below(member)
