"""The hashable form of the PyTorch calls that an epilogue made."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from epifuse.ir.graph import TensorType

# A step is (function, positional arguments, keyword pairs), and a plain tuple for speed. An
# argument is a constant, one of the two number marks, (index,) for an earlier step's value,
# (type, items) for a sequence, a slice or a bool, or (SIZE, axis) for one of the product's sizes.
# A step that brings in a tensor has one of the three strings in place of a function.
Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]

ACCUMULATOR: Step = ("accumulator", (), ())
ARGUMENT: Step = ("argument", (), ())
CAPTURE: Step = ("capture", (), ())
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
    """What an epilogue did, and to what."""

    steps: tuple[Step, ...]
    rows: tuple[int, ...]  # the sizes of the leading axes
    widths: tuple[int, ...]  # of the products
    tensors: tuple[TensorType, ...]
    numbers: tuple[float, ...]
    per_group: tuple[int, ...] | None = None  # the tensors that are, if the call is grouped


def vast_size(rank: int) -> int:
    """As large as it can be, if `rank + 1` of them are to fit in a meta tensor."""
    return 1 << min(30, 48 // (rank + 1))


def vast_rows(rows: Sequence[int]) -> tuple[int, ...]:
    """Stand-ins that differ from each other. Sizes of 0 and 1 broadcast differently, and stay."""
    return tuple(
        size if size < 2 else vast_size(len(rows)) + 2 * axis + 1 for axis, size in enumerate(rows)
    )


def set_grad_mode(enabled: bool, in_custom_function: bool) -> None:
    """The step that stands for entering or leaving `torch.no_grad`, or an `autograd.Function`."""
    torch.set_grad_enabled(enabled)


def step_name(step: Step) -> str:
    function = step[0]
    if function is getattr:
        return str(step[1][1])
    return str(getattr(function, "__name__", function)).removeprefix("__").removesuffix("__")


def is_cast(step: Step) -> bool:
    if step_name(step) not in ("to", "type", "type_as"):
        return step_name(step) in _CASTS
    return any(
        isinstance(item, torch.dtype) or (type(item) is tuple and len(item) == 1)
        for item in (*step[1][1:], *(value for _, value in step[2]))
    )


def viewed(steps: Sequence[Step], index: int) -> int:
    """The step whose elements this one only rearranges."""
    while step_name(steps[index]) in _VIEWS and steps[index][1]:
        first = steps[index][1][0]
        (index,) = first if len(first) == 1 else first[1][0]
    return index


def may_clamp_or_wrap(script: Script) -> bool:
    """Whether a trace with vast sizes could match by chance, as `acc[:, :M]` does if M > N."""
    vast = vast_size(len(script.rows)) - 1

    def is_risky(item: Any, is_position: bool) -> bool:
        if type(item) is not tuple or len(item) == 1 or item[0] is bool:
            return is_position and type(item) is int and abs(item) >= vast
        return item[0] is SIZE or any(is_risky(inner, is_position) for inner in item[1])

    return any(
        is_risky(item, step_name(step) in ("getitem", "setitem", "roll"))
        for step in script.steps
        if step_name(step) not in _TAKE_SHAPES
        for item in (*step[1], *(value for _, value in step[2]))
    )


def with_integers(steps: Sequence[Step], replace: Callable[[Any], Any]) -> tuple[Step, ...]:
    """The steps with each integer constant, symbolic or not, passed through `replace`."""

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


def decode(item: Any, values: Sequence[Any], numbers: Iterator[Any], sizes: Sequence[int]) -> Any:
    """Rebuild an argument from the earlier steps' values and the next of the call's numbers."""
    if item is FLOAT or item is INTEGER:
        return next(numbers)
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
    decoded = [decode(inner, values, numbers, sizes) for inner in items]
    return slice(*decoded) if kind is slice else kind(decoded)
