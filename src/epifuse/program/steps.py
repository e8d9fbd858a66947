"""The hashable form of the PyTorch calls that an epilogue made."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from epifuse.errors import UnsupportedEpilogue

# A step is (function, positional arguments, keyword pairs), and a plain tuple for speed. An
# argument is a constant, one of the two number marks, (index,) for an earlier step's value, or
# (type, items) for a sequence, a slice or a bool. A step that brings in a tensor has one of the
# three strings in place of a function.
Step = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]

ACCUMULATOR: Step = ("accumulator", (), ())
ARGUMENT: Step = ("argument", (), ())
CAPTURE: Step = ("capture", (), ())
FLOAT = object()
INTEGER = object()

_CASTS = frozenset({"float", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"})


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class StepError(Exception):
    """A step cannot be compiled. The recorder turns this into an error at the user's line."""

    reason: str
    kind: type[Exception]
    step: int = -1


def refuse(reason: str) -> StepError:
    return StepError(reason, UnsupportedEpilogue)


def step_name(step: Step) -> str:
    function = step[0]
    if function is getattr:
        return str(step[1][1])
    return str(getattr(function, "__name__", function)).removeprefix("__").removesuffix("__")


def is_cast(name: str, arguments: Sequence[Any], is_tensor: Callable[[Any], bool]) -> bool:
    """Whether the method `name` names a dtype, given the arguments that follow `self`."""
    if name in ("to", "type", "type_as"):
        return any(isinstance(item, torch.dtype) or is_tensor(item) for item in arguments)
    return name in _CASTS


def is_cast_step(step: Step) -> bool:
    arguments = [*step[1][1:], *(value for _, value in step[2])]
    return is_cast(step_name(step), arguments, lambda item: type(item) is tuple and len(item) == 1)


def decode(item: Any, values: Sequence[Any], numbers: Iterator[Any]) -> Any:
    """Rebuild an argument from the earlier steps' values and the next of the call's numbers."""
    if item is FLOAT or item is INTEGER:
        return next(numbers)
    if type(item) is not tuple:
        return item
    if len(item) == 1:
        return values[item[0]]
    kind, items = item
    if kind is bool:
        return items
    decoded = [decode(inner, values, numbers) for inner in items]
    return slice(*decoded) if kind is slice else kind(decoded)
