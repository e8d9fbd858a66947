"""Turns in-place writes into new Values, and keeps views and their bases consistent.

Values are immutable. Each meta tensor therefore has a mutable holder of its current Value: a
`Storage` if the tensor owns its memory, or an `Alias` if it is a view.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from epifuse.errors import refuse
from epifuse.lowering.values.value import Value


class ViewOp(NamedTuple):
    """A view and its inverse."""

    read: Callable[[Value], Value]  # base -> view
    write: Callable[[Value, Value], Value] | None  # (base, new view) -> new base, if writable


@dataclass
class Storage:
    """The current Value of a tensor that is not a view."""

    current: Value
    writable: bool = True

    def read(self) -> Value:
        return self.current

    def write(self, value: Value) -> None:
        if not self.writable:
            raise refuse(
                "it changes one of the caller's tensors, and an epilogue must be pure. "
                "Return the new value and pass the tensor as `out=`. For scratch, use `zeros_like`"
            )
        self.current = value


class Alias:
    """A view, which is recomputed when its base changes, and passes a write on to its base."""

    def __init__(self, base: "Storage | Alias", view_op: ViewOp) -> None:
        self._base, self._view_op = base, view_op
        self._base_value = base.read()
        self._view_value = view_op.read(self._base_value)

    def read(self) -> Value:
        if (current := self._base.read()) is not self._base_value:
            self._base_value, self._view_value = current, self._view_op.read(current)
        return self._view_value

    def write(self, value: Value) -> None:
        if self._view_op.write is None:
            raise refuse("it writes to an expanded tensor. Clone it first")
        self._base.write(self._view_op.write(self._base.read(), value))
