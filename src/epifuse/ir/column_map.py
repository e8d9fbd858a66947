"""Which column of one tensor each column of another comes from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from epifuse.errors import refuse

MAX_LISTED = 2**22

Positions = TypeVar("Positions", bound=Any)  # an integer, or an array or tensor of them


class Split(Exception):
    """The columns asked for must be handled in two parts. `mask` marks one of them."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask


class Columns(NamedTuple):
    """A strided sequence of columns. With no modes it is one column, repeated as often as needed.

    Slices, heads, even and odd pairs and broadcasts are all of this form.
    """

    offset: int = 0
    modes: tuple[tuple[int, int], ...] = ()  # sizes and strides, innermost first

    @classmethod
    def run(cls, count: int, offset: int = 0, stride: int = 1) -> "Columns":
        return cls(offset, ((count, stride),) if count > 1 else ())

    @classmethod
    def fit(cls, positions: np.ndarray) -> "Columns":
        """Raises `Split` if only the first of the positions are strided."""
        modes, inner, rest = [], 1, positions - positions[0]
        while len(rest) > 1:
            stride = int(rest[1])
            size = 1 + _leading_trues(np.diff(rest) == stride)
            rows = rest[: len(rest) // size * size].reshape(-1, size)
            regular = size * _leading_trues((rows - rows[:, :1] == rows[0]).all(1))
            if regular < len(rest):
                raise Split(np.arange(len(positions)) < regular * inner)
            modes.append((size, stride))
            inner, rest = inner * size, rows[:, 0]
        return cls(int(positions[0]), tuple(modes) if any(step for _, step in modes) else ())

    @property
    def width(self) -> int:
        return math.prod(size for size, _ in self.modes)

    @property
    def first(self) -> int:
        """The lowest column."""
        return self.offset + sum((size - 1) * min(stride, 0) for size, stride in self.modes)

    @property
    def last(self) -> int:
        """The highest column."""
        return self.offset + sum((size - 1) * max(stride, 0) for size, stride in self.modes)

    def at(self, index: Positions) -> Positions:
        """Past the end, the outermost mode carries on."""
        column = index * 0 + self.offset
        for size, stride in self.modes[:-1]:
            index, column = index // size, column + index % size * stride
        return column + index * self.modes[-1][1] if self.modes else column  # type: ignore[no-any-return]

    def array(self) -> np.ndarray:
        check_listable(self.width)
        return self.at(np.arange(self.width))

    def scaled(self, factor: int, shift: int = 0) -> "Columns":
        modes = tuple((size, stride * factor) for size, stride in self.modes)
        return Columns(self.offset * factor + shift, modes if factor else ())


def check_listable(count: int) -> None:
    if count > MAX_LISTED:
        raise refuse(f"it rearranges {count:,} columns, and the limit is {MAX_LISTED:,}")


def ravel(parts: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    """Join positions along several dimensions into positions in their row-major flattening."""
    if len(parts) == 1:
        return parts[0]
    flat = np.zeros(1, np.int64)
    for part, size in zip(parts, sizes, strict=True):
        flat = flat * size + part.array()
    return Columns.fit(flat)


def unravel(flat: Columns, sizes: Sequence[int]) -> list[Columns]:
    if len(sizes) <= 1:
        return [flat] * len(sizes)
    return [Columns.fit(part) for part in np.unravel_index(flat.array(), sizes)]


def _leading_trues(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
