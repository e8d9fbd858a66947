"""Sizes and scalars that are symbolic (`SymInt`, `SymFloat`), as under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.lowering.steps import SIZE, Step, with_integers

# An integer up to this value is more likely a dimension's number or an index than a size.
_LARGEST_DIM = 2


def is_symbol(scalar: Any) -> bool:
    return isinstance(scalar, torch.SymInt | torch.SymFloat)


def example(scalar: Any) -> Any:
    """Return a concrete value that `scalar` may have, without adding a guard.

    That is a symbol's hint. A data-dependent symbol has no hint, and gets an arbitrary value.
    """
    if not is_symbol(scalar):
        return scalar
    if scalar.node.hint is not None:
        return scalar.node.hint
    return 2 if isinstance(scalar, torch.SymInt) else 0.5


def same_size(one: Any, other: Any) -> bool:
    """Whether two sizes are equal for every value of their symbols."""
    if is_symbol(one) and is_symbol(other):
        return bool(one.node.expr == other.node.expr)
    return not is_symbol(one) and not is_symbol(other) and one == other


def with_sizes_marked(steps: Sequence[Step], sizes: Sequence[Any]) -> tuple[Step, ...]:
    """Return `steps` with each integer that equals one of `sizes` replaced by a SIZE mark.

    `arange(M)` is then the same step for every M.
    """

    def marked(integer: Any) -> Any:
        if is_symbol(integer) or integer > _LARGEST_DIM:
            for axis in range(-1, -len(sizes) - 1, -1):
                if same_size(integer, sizes[axis]):
                    return (SIZE, axis)
        return int(integer)  # for a symbol, this makes `torch.compile` guard on its value

    return with_integers(steps, marked)
