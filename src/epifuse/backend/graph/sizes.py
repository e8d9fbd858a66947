"""`Size`, a dimension's size that may be symbolic, and that compares without adding a guard."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sympy
import torch


class Size(NamedTuple):
    """A size in a traced graph. Two sizes are equal only if they are equal in every call."""

    hint: int  # the size in the call that was traced, or 0 if it depends on a tensor's values
    expr: Any  # an int, or an expanded SymPy expression in the graph's symbols

    @classmethod
    def of(cls, size: int | torch.SymInt) -> "Size":
        if isinstance(size, int):
            return cls(size, size)
        return cls._simplified(size.node.hint or 0, size.node.expr)

    @classmethod
    def _simplified(cls, hint: int, expr: Any) -> "Size":
        if isinstance(expr, int) or expr.is_Integer:
            return cls(int(expr), int(expr))
        return cls(int(hint), sympy.expand(expr))

    @property
    def is_static(self) -> bool:
        return isinstance(self.expr, int)

    def times(self, other: "Size") -> "Size":
        return self._simplified(self.hint * other.hint, self.expr * other.expr)

    def over(self, other: "Size") -> "Size | None":
        """Return the quotient, or None unless `other` divides this size in every call."""
        hint, rest = divmod(self.hint, other.hint)
        if rest or (self.is_static and other.is_static):
            return None if rest else Size(hint, hint)
        quotient = sympy.cancel(sympy.sympify(self.expr) / other.expr)
        return self._simplified(hint, quotient) if sympy.denom(quotient) == 1 else None


ONE = Size(1, 1)
Shape = tuple[Size, ...]


def shape_of(tensor: torch.Tensor) -> Shape:
    return tuple(map(Size.of, tensor.shape))


def product(sizes: Iterable[Size]) -> Size:
    total = ONE
    for size in sizes:
        total = total.times(size)
    return total


def hints(sizes: Iterable[int | torch.SymInt]) -> tuple[int, ...]:
    """Return the values that `sizes` had in the call that was traced."""
    return tuple(size if isinstance(size, int) else size.node.hint or 0 for size in sizes)
