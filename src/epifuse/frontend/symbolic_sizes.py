"""Sizes and numbers that are symbols, as they are under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.lowering.steps import SIZE, Step, with_integers

# A small integer is more likely to name a dimension or a part than to be a size.
_LARGEST_DIM = 2


def is_symbol(number: Any) -> bool:
    return isinstance(number, torch.SymInt | torch.SymFloat)


def example(number: Any) -> Any:
    """A value that a symbol may have, found without a guard. Data-dependent ones have no hint."""
    if not is_symbol(number):
        return number
    if number.node.hint is not None:
        return number.node.hint
    return 2 if isinstance(number, torch.SymInt) else 0.5


def same_size(one: Any, other: Any) -> bool:
    """Whether two sizes are equal for every value of their symbols."""
    if is_symbol(one) and is_symbol(other):
        return bool(one.node.expr == other.node.expr)
    return not is_symbol(one) and not is_symbol(other) and one == other


def with_sizes_marked(steps: Sequence[Step], sizes: Sequence[Any]) -> tuple[Step, ...]:
    """Name the integers that are one of `sizes`, so that `arange(M)` is one step for every M."""

    def marked(integer: Any) -> Any:
        if is_symbol(integer) or integer > _LARGEST_DIM:
            for axis in range(-1, -len(sizes) - 1, -1):
                if same_size(integer, sizes[axis]):
                    return (SIZE, axis)
        return int(integer)  # which makes a compiled graph guard on a symbol's value

    return with_integers(steps, marked)
