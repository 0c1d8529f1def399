"""The edge conventions that differ between releases of PyTorch, read from the installed one."""

import functools
import threading
from typing import Any, NamedTuple

import torch


class Conventions(NamedTuple):
    fmax_splits_ties: bool  # from 2.14; before, the first operand took a tie's whole gradient
    fmax_feeds_nan: bool  # in 2.14: beside a NaN, both operands get the whole gradient
    clamp_splits_ties: bool  # from 2.14, with a tensor bound; at a bound that is a number, the input then gets none
    clamp_drops_slack_bounds: bool  # in 2.16: an integer bound beyond the dtype's range is fine if it cannot bind
    # In some installations of 2.16. Otherwise a NaN counts as inside `hardtanh` and outside a shrink.
    nan_fails_ranges: bool


@functools.cache
def installed() -> Conventions:
    # A new thread is outside the caller's modes, transforms and saved-tensor hooks.
    # Not an executor's, which refuses work once the main thread has ended.
    found: list[Conventions] = []
    thread = threading.Thread(target=lambda: found.append(_observed()))
    thread.start()
    thread.join()
    return found[0]


def _observed() -> Conventions:
    def first_share(function: Any, *values: float) -> float:
        # With gaps, so that the CPU's scalar code runs. Its vectorized code has other conventions.
        result = function(*(torch.full((4,), x, device="cpu", requires_grad=True)[::2] for x in values))
        # Calling the node starts none of the engine's threads, which a later fork would lose.
        shares = result.grad_fn(torch.ones_like(result))
        return (shares[0] if len(values) > 1 else shares)[0].item()  # type: ignore[no-any-return]

    try:
        drops_slack_bounds = bool(torch.ones((), dtype=torch.int8, device="cpu").clamp(max=128))
    except RuntimeError:
        drops_slack_bounds = False
    return Conventions(
        fmax_splits_ties=first_share(torch.fmax, 1.0, 1.0) == 0.5,
        fmax_feeds_nan=first_share(torch.fmax, torch.nan, 1.0) == 1,
        clamp_splits_ties=first_share(torch.clamp_min, 1.0, 1.0) == 0.5,
        clamp_drops_slack_bounds=drops_slack_bounds,
        nan_fails_ranges=first_share(torch.nn.functional.hardtanh, torch.nan) == 0,
    )
