"""Broadcast shapes and the strides that PyTorch gives a result."""

from collections.abc import Sequence

Shape = tuple[int, ...]


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> Shape:
    result = [1] * max([0, *(len(shape) for shape in shapes)])
    for shape in shapes:
        for dim, size in zip(range(len(result) - 1, -1, -1), shape[::-1], strict=False):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b ({size}) at non-singleton "
                    f"dimension {dim}: shapes {' and '.join(str(tuple(s)) for s in shapes)} do not broadcast"
                )
    return tuple(result)


def broadcasts_to(own_shape: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(own_shape[::-1], shape[::-1], strict=False)
    return len(own_shape) <= len(shape) and not any(own != 1 and own != size for own, size in pairs)


def broadcast_strides(shape: Shape, own_shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """A tensor's strides over a shape that it broadcasts to."""
    missing = len(shape) - len(own_shape)
    own = zip(shape[missing:], own_shape, strides, strict=True)
    return (0,) * missing + tuple(stride if size == own_size else 0 for size, own_size, stride in own)


def statistics_shape(shape: Shape, reduced: Sequence[int]) -> Shape:
    """With ones along the reduced dimensions, which count from the end."""
    return tuple([1 if dim in reduced else size for dim, size in enumerate(shape, -len(shape))])


def row_shape(shape: Shape, reduced: Sequence[int]) -> Shape:
    """With ones along all others."""
    return tuple([size if dim in reduced else 1 for dim, size in enumerate(shape, -len(shape))])


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, for dimensions ordered from the innermost; row-major by default."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape))) if order is None else order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a range of memory, each once."""
    return _is_dense_in(shape, strides, sorted(range(len(shape)), key=strides.__getitem__))


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements of memory from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def dimension_order(shape: Shape, operand_strides: Sequence[Shape]) -> list[int]:
    """Dimensions from the innermost. The first operand that tells two apart decides, as in PyTorch."""

    def compare(inner: int, outer: int) -> int:
        for strides in operand_strides:
            if strides[inner] and strides[outer]:
                if strides[inner] != strides[outer]:
                    return strides[inner] - strides[outer]
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    # An insertion sort, since broadcast dimensions leave the comparison without a total order.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for position in reversed(range(start)):
            verdict = compare(order[position], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[position], order[moving], moving = order[moving], order[position], position
    return order


def result_strides(shape: Shape, operands: Sequence[tuple[Shape, Shape]]) -> Shape:
    """The strides of an elementwise result, from its operands' shapes and strides."""
    if all(own_shape == shape for own_shape, _ in operands):
        row_major = list(reversed(range(len(shape))))
        for order in [row_major, [1, 3, 2, 0]] if len(shape) == 4 else [row_major]:
            if 0 in shape or all(_is_dense_in(shape, strides, order) for _, strides in operands):
                return dense_strides(shape, order)
        if all(strides == operands[0][1] for _, strides in operands) and is_dense(*operands[0]):
            return operands[0][1]
    return dense_strides(shape, dimension_order(shape, [broadcast_strides(shape, *operand) for operand in operands]))


def strides_like(shape: Shape, strides: Shape) -> Shape:
    """A dense tensor's own strides; otherwise dense ones in the same order."""
    return strides if is_dense(shape, strides) else dense_strides(shape, dimension_order(shape, [strides]))


def _is_dense_in(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    expected = dense_strides(tuple(shape), order)
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, expected, strict=True))
