"""What PyTorch would save for the backward. It is asked, on tensors without data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from .. import torch_internals as internals
from ..runtime.dry_run import dry_running
from .body import RegionBody

SAVING_THEIR_RESULTS = ("relu", "sigmoid", "tanh", "softmax", "log_softmax")  # in PyTorch, and in a region too


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()


@contextmanager
def watching_saved() -> Iterator[Callable[[], set[UntypedStorage]]]:
    """Yields a function that gives the memory that autograd is keeping."""
    alive: WeakSet[_Saved] = WeakSet()  # a step that no gradient can reach frees what it has saved

    def pack(tensor: Tensor) -> _Saved:
        alive.add(saved := _Saved(tensor))
        return saved

    with saved_tensors_hooks(pack, lambda saved: saved.tensor):
        yield lambda: {saved.tensor.untyped_storage() for saved in alive}


def saved_by_pytorch(
    body: RegionBody, operands: Sequence[Any], options: tuple[Any, ...], results: frozenset[int]
) -> frozenset[int]:
    """The indices of those that a backward from these results would unpack, in the caller's autocast mode."""
    body = replace(body, results=tuple(body.results[nth] for nth in sorted(results)))
    with dry_running(None), internals.faking(), watching_saved() as saved_storages:
        fakes = list(map(faked, operands))
        outputs, storages = body(*fakes, *options), saved_storages()
        del outputs
        return frozenset(
            nth for nth, x in enumerate(fakes) if isinstance(x, Tensor) and x.untyped_storage() in storages
        )


def faked(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return internals.fake_tensor(x, x.shape, x.stride()).requires_grad_(x.requires_grad)
