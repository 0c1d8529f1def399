"""Whether a tensor that is written shares memory with itself or with one that is read."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..formula.shapes import extent, is_dense
from ..formula.windows import share_bytes


def span(tensor: Tensor) -> int:
    """Bytes from the start of its first element to the end of its last."""
    return tensor.nbytes if tensor.is_contiguous() else extent(tensor.shape, tensor.stride()) * tensor.element_size()


def check_no_internal_overlap(target: Tensor) -> None:
    if target.numel() and any(
        size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)
    ):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            f"location (shape {tuple(target.shape)}, strides {target.stride()}). Please clone() the tensor before "
            "performing the operation."
        )


def needs_copy(source: Any, target: Tensor) -> bool:
    """Whether an operand shares memory, or just a version counter, with another tensor that is written.

    Raises where PyTorch does, which is when both are dense but not the same. PyTorch lets the other overlaps race.
    """
    if source is target or not isinstance(source, Tensor):
        return False
    if not (source.numel() and target.numel() and _share_memory(source, target)):
        return source.untyped_storage() is target.untyped_storage()
    is_same = source.data_ptr() == target.data_ptr() and _layout(source) == _layout(target)
    if not is_same and is_dense(source.shape, source.stride()) and is_dense(target.shape, target.stride()):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            f"memory location (shapes {tuple(source.shape)} and {tuple(target.shape)} at storage offsets "
            f"{source.storage_offset()} and {target.storage_offset()}). Please clone() the tensor before performing "
            "the operation."
        )
    return True


def any_share_memory(tensors: Sequence[Any], spans: Mapping[int, int], written: Container[int]) -> bool:
    """Whether a written tensor shares memory with another, among those whose spans are given."""
    reaching: list[tuple[int, int]] = []  # the ends and indices of those that start earlier
    for start, index in sorted([(tensors[index].data_ptr(), index) for index, size in spans.items() if size]):
        reaching = [item for item in reaching if item[0] > start]
        for _, other in reaching:
            if (index in written or other in written) and _share_memory(tensors[index], tensors[other]):
                return True
        reaching.append((start + spans[index], index))
    return False


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.element_size(), [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def _share_memory(*tensors: Tensor) -> bool:
    return share_bytes(*((x.data_ptr(), x.shape, x.stride(), x.element_size()) for x in tensors))
