"""`Step` and `Script`, the hashable record of the PyTorch calls that an epilogue made.

The recorder writes steps on every call, and caches use them as keys. Lowering decodes them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from epifuse.ir.graph import TensorType

# A step is (function, positional arguments, keyword pairs). It is a plain tuple for speed. Each
# argument is encoded as one of these:
# - a constant, such as an int, a str, a dtype or None
# - FLOAT or INTEGER, a mark for the next scalar in `Script.scalars`
# - (index,), the value of an earlier step
# - (type, items), a tuple, a list or a slice; and (bool, value), so that True differs from 1
# - (SIZE, axis), one of the sizes of the matmul's output
Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]

# The steps that bring in a tensor have a string in place of a function.
ACCUMULATOR: Step = ("accumulator", (), ())
ARGUMENT: Step = ("argument", (), ())  # a tensor that was passed to the epilogue
CAPTURE: Step = ("capture", (), ())  # a tensor from elsewhere, such as the epilogue's closure
FLOAT = object()
INTEGER = object()
SIZE = object()

_CASTS = frozenset({"float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"})

_VIEWS = frozenset(
    [
        *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
        *("transpose", "permute", "T", "mT", "getitem", "chunk", "split", "unbind", "cat", "stack"),
    ]
)
_TAKE_SHAPES = frozenset(
    [
        *("view", "reshape", "unflatten", "expand", "broadcast_to", "arange", "one_hot"),
        *("new_empty", "new_zeros", "new_ones", "new_full", "layer_norm", "rms_norm"),
    ]
)


class FixedFloat(str):
    """A float that is part of its step, because PyTorch's choice of formula depends on its value.

    It is held as text, so that NaN equals itself and -0.0 differs from 0.0.
    """


class Script(NamedTuple):
    """All that lowering needs of one call: the steps, and the sizes and types of their inputs."""

    steps: tuple[Step, ...]
    rows: tuple[int, ...]  # the sizes of the leading axes
    widths: tuple[int, ...]  # N, for each matmul
    tensors: tuple[TensorType, ...]  # one for each ARGUMENT or CAPTURE step
    scalars: tuple[float, ...]  # the Python scalars: one for each FLOAT or INTEGER mark
    # The indices of the `ef.per_group` tensors, or None if the matmul is not grouped.
    per_group: tuple[int, ...] | None = None


def probe_size(rank: int) -> int:
    """Return a huge size, but small enough for a meta tensor with `rank + 1` such dimensions."""
    return 1 << min(30, 48 // (rank + 1))


def probe_rows(rows: Sequence[int]) -> tuple[int, ...]:
    """Return huge, distinct sizes for the leading axes, to test what depends on `rows`.

    Sizes of 0 and 1 are kept, since they broadcast differently.
    """
    return tuple(
        size if size < 2 else probe_size(len(rows)) + 2 * axis + 1 for axis, size in enumerate(rows)
    )


def set_grad_mode(enabled: bool, in_custom_function: bool) -> None:
    """The step for entering or leaving `torch.no_grad` or an `autograd.Function`."""
    torch.set_grad_enabled(enabled)


def step_name(step: Step) -> str:
    """Return the name of a step's function or attribute, without any double underscores."""
    function = step[0]
    if function is getattr:
        return str(step[1][1])
    return str(getattr(function, "__name__", function)).removeprefix("__").removesuffix("__")


def is_cast(step: Step) -> bool:
    """Whether `step` explicitly converts its tensor to a dtype."""
    if step_name(step) not in ("to", "type", "type_as"):
        return step_name(step) in _CASTS
    return any(
        isinstance(item, torch.dtype) or (type(item) is tuple and len(item) == 1)
        for item in (*step[1][1:], *(value for _, value in step[2]))
    )


def viewed(steps: Sequence[Step], index: int) -> int:
    """Follow views back from step `index`, and return the step that computed the elements."""
    while step_name(steps[index]) in _VIEWS and steps[index][1]:
        first = steps[index][1][0]
        (index,) = first if len(first) == 1 else first[1][0]
    return index


def may_clamp_or_wrap(script: Script) -> bool:
    """Whether lowering with probe sizes could give the same Program only by chance.

    For example, `acc[:, :M]` is clamped to all N columns for a huge M, and also for a real M > N.
    """
    huge = probe_size(len(script.rows)) - 1

    def is_risky(item: Any, is_position: bool) -> bool:
        if type(item) is not tuple or len(item) == 1 or item[0] is bool:
            return is_position and type(item) is int and abs(item) >= huge
        return item[0] is SIZE or any(is_risky(inner, is_position) for inner in item[1])

    return any(
        is_risky(item, step_name(step) in ("getitem", "setitem", "roll"))
        for step in script.steps
        if step_name(step) not in _TAKE_SHAPES
        for item in (*step[1], *(value for _, value in step[2]))
    )


def with_integers(steps: Sequence[Step], replace: Callable[[Any], Any]) -> tuple[Step, ...]:
    """Return `steps` with each integer constant, symbolic or not, passed through `replace`."""

    def visit(item: Any) -> Any:
        if type(item) in (int, torch.SymInt):
            return replace(item)
        if type(item) is tuple and item[0] in (tuple, list, slice):
            return (item[0], tuple(map(visit, item[1])))
        return item

    return tuple(
        step
        if type(step[0]) is str
        else (step[0], tuple(map(visit, step[1])), tuple((key, visit(v)) for key, v in step[2]))
        for step in steps
    )


def decode(item: Any, values: Sequence[Any], scalars: Iterator[Any], sizes: Sequence[int]) -> Any:
    """Rebuild an encoded argument from the earlier steps' `values`, the scalars and the sizes.

    Each FLOAT or INTEGER mark consumes the next item of `scalars`.
    """
    if item is FLOAT or item is INTEGER:
        return next(scalars)
    if type(item) is FixedFloat:
        return float(item)
    if type(item) is not tuple:
        return item
    if len(item) == 1:
        return values[item[0]]
    kind, items = item
    if kind is bool:
        return items
    if kind is SIZE:
        return sizes[items]
    decoded = [decode(inner, values, scalars, sizes) for inner in items]
    return slice(*decoded) if kind is slice else kind(decoded)
