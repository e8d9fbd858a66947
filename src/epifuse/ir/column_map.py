"""Strided maps from the columns of a node to the columns of the tensor that it reads or fills."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from epifuse.errors import refuse

MAX_LISTED = 2**22  # the most columns that may be enumerated in an array

Positions = TypeVar("Positions", bound=Any)  # an integer, or an array or tensor of them


class Split(Exception):
    """Raised when no single `Columns` can describe a list of columns.

    The caller must handle the list in two parts. `mask` is true for the columns of one part.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask


class Columns(NamedTuple):
    """A strided sequence of column indices, like a CuTe layout with an offset.

    Element i is found by splitting i into one coordinate per mode, and adding each coordinate times
    its stride to `offset`. Slices, attention heads, even and odd columns, and broadcasts all have
    this form:

        Columns(4, ((4, 1),))          4, 5, 6, 7
        Columns(1, ((3, 2),))          1, 3, 5
        Columns(0, ((2, 0), (3, 1)))   0, 0, 1, 1, 2, 2

    With no modes, the sequence is the single column `offset`, which broadcasts to any width.
    """

    offset: int = 0
    modes: tuple[tuple[int, int], ...] = ()  # (size, stride) pairs, innermost first

    @classmethod
    def run(cls, count: int, offset: int = 0, stride: int = 1) -> "Columns":
        """Return `count` columns that start at `offset` and lie `stride` apart."""
        return cls(offset, ((count, stride),) if count > 1 else ())

    @classmethod
    def fit(cls, positions: np.ndarray) -> "Columns":
        """Return the Columns that enumerates `positions`.

        Raises `Split` if only a prefix of the positions is strided.
        """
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
        """The length of the sequence."""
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
        """Return the column at `index`. Past the end, the outermost mode keeps its stride."""
        column = index * 0 + self.offset
        for size, stride in self.modes[:-1]:
            index, column = index // size, column + index % size * stride
        return column + index * self.modes[-1][1] if self.modes else column  # type: ignore[no-any-return]

    def array(self) -> np.ndarray:
        """Return every column of the sequence, in order."""
        check_listable(self.width)
        return self.at(np.arange(self.width))

    def scaled(self, factor: int, shift: int = 0) -> "Columns":
        """Return the sequence in which each column c becomes `c * factor + shift`."""
        modes = tuple((size, stride * factor) for size, stride in self.modes)
        return Columns(self.offset * factor + shift, modes if factor else ())


def check_listable(count: int) -> None:
    """Refuse an epilogue that would need more than `MAX_LISTED` columns to be enumerated."""
    if count > MAX_LISTED:
        raise refuse(f"it rearranges {count:,} columns, and the limit is {MAX_LISTED:,}")


def ravel(parts: Sequence[Columns], sizes: Sequence[int]) -> Columns:
    """Combine indices along dimensions of `sizes` into indices in their row-major flattening."""
    if len(parts) == 1:
        return parts[0]
    flat = np.zeros(1, np.int64)
    for part, size in zip(parts, sizes, strict=True):
        flat = flat * size + part.array()
    return Columns.fit(flat)


def unravel(flat: Columns, sizes: Sequence[int]) -> list[Columns]:
    """Split flat indices into indices along each dimension of `sizes`. The inverse of `ravel`."""
    if len(sizes) <= 1:
        return [flat] * len(sizes)
    return [Columns.fit(part) for part in np.unravel_index(flat.array(), sizes)]


def _leading_trues(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
