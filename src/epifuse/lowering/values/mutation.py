"""The value behind each meta tensor, kept right when a view of it is written to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from epifuse.errors import refuse
from epifuse.lowering.values.value import Value


class ViewOp(NamedTuple):
    """How a view follows from its base, and the base from a changed view."""

    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value] | None


@dataclass
class Storage:
    held: Value
    writable: bool = True

    def read(self) -> Value:
        return self.held

    def write(self, value: Value) -> None:
        if not self.writable:
            raise refuse(
                "it changes one of the caller's tensors, and an epilogue must be pure. "
                "Return the new value and pass the tensor as `out=`. For scratch, use `zeros_like`"
            )
        self.held = value


class Alias:
    def __init__(self, base: "Storage | Alias", view_op: ViewOp) -> None:
        self._base, self._lens = base, view_op
        self._seen = base.read()
        self._held = view_op.read(self._seen)

    def read(self) -> Value:
        if (current := self._base.read()) is not self._seen:
            self._seen, self._held = current, self._lens.read(current)
        return self._held

    def write(self, value: Value) -> None:
        if self._lens.write is None:
            raise refuse("it writes to an expanded tensor. Clone it first")
        self._base.write(self._lens.write(self._base.read(), value))
