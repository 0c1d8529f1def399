"""Keep a function's traces, and find the one whose checks some sizes pass.

Where a check fails, the function would have gone another way. The trace of that way is kept under the failed check, so
the traces of one key form a decision tree.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..cache import FOR_ALL_SIZES, Section
from .tracing import Trace, current

T = TypeVar("T")

_MAX_DEPTH = 24  # of the tree. A function that pins its sizes stops being traced there
# Symbolic sizes may meet code that cannot take them, which costs only speed. The tests empty this, to see such code.
TRACING_ERRORS: tuple[type[Exception], ...] = (Exception,)

_first_calls: Section[tuple[Any, Any]] = Section(8, FOR_ALL_SIZES)  # their arguments and results
_replays: Section[Callable[[Any], Any]] = Section(32, FOR_ALL_SIZES)


def replayed(key: Hashable, function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`, which must depend on nothing but the arguments and the key. Those are tuples and dataclasses.

    A key's first call runs as it is. Later ones follow the sizes in which they differ from that one.
    """
    if current.get():  # it is part of its caller's trace
        return function(*args)
    found, gap = _search(key, args)
    if found:
        return found[0]  # type: ignore[no-any-return]
    if (first := _first_calls.find(key)) is None:
        _first_calls.put(key, (args, result := function(*args)))
        return result
    if gap is None:
        return function(*args)
    if first[0] == args:
        return first[1]  # type: ignore[no-any-return]
    try:
        replay = _traced(function, args, first[0])
        (result,) = replay(args)
    except TRACING_ERRORS:
        replay, result = (lambda _: 0), function(*args)  # a check that always fails, which uses up a level
    _replays.put(gap, replay)
    return result  # type: ignore[no-any-return]


def recall(key: Hashable, *args: Any) -> Any:
    """What `replayed` would give without calling its function, or None."""
    if found := _search(key, args)[0]:
        return found[0]
    first = _first_calls.find(key)
    return first[1] if first and first[0] == args else None


def _search(key: Hashable, args: tuple[Any, ...]) -> tuple[tuple[Any] | None, Hashable | None]:
    """The result, or else the key for a new trace, if the tree has room for one."""
    for _ in range(_MAX_DEPTH):
        if (replay := _replays.find(key)) is None:
            return None, key
        try:
            outcome = replay(args)
        except Exception:  # as for a view that these sizes lack
            outcome = -1
        if type(outcome) is tuple:
            return outcome, None
        key = replay, outcome
    return None, None


def _traced(function: Callable[..., Any], args: tuple[Any, ...], first_args: Any) -> Callable[[Any], Any]:
    token = current.set(trace := Trace())
    try:
        return trace.finish(function(*trace.receive("given", args, first_args)))
    finally:
        current.reset(token)
