"""Traced tensors, each held as a function from the elements that are wanted to a node.

Views then cost nothing: they only change which elements are asked of the tensors behind them.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from epifuse.errors import StepError, refuse
from epifuse.ir.column_map import Columns, Split, unravel
from epifuse.ir.graph import COLUMNS, is_axis

MAX_PIECES = 64

Shape = tuple[int, ...]
# What is known of each dimension: that it is a leading axis, that it is COLUMNS, or nothing.
Roles = tuple[int | None, ...]


class Lookup(NamedTuple):
    node: int


# For each dimension: the leading axis that it runs along, a position for each column that is
# wanted, or a computed position. None where the size is 1.
Entry = int | Columns | Lookup | None
Index = tuple[Entry, ...]

# A builder yields each value and index that it needs, and is sent that node. So a long chain of
# steps takes no recursion.
Building = Generator[tuple["Value", Index], int, int]


class Value:
    def __init__(
        self,
        shape: Shape,
        dtype: torch.dtype,
        build: Callable[[Index], Building | int],
        roles: Roles | None = None,
        sources: Sequence["Value"] = (),
    ) -> None:
        self.shape, self.dtype, self.build = shape, dtype, build
        pairs = zip(shape, roles or (None,) * len(shape), strict=True)
        self.roles = tuple(None if size == 1 else role for size, role in pairs)
        self.from_product: bool = any(source.from_product for source in sources)
        self.has_elements: bool = any(source.has_elements for source in sources)  # of the product
        self.has_reduction: bool = any(source.has_reduction for source in sources)
        self.counts_up = False  # it is `arange(n)`
        self.step = -1  # of the epilogue, for errors
        self.nodes: dict[Index, int] = {}

    @property
    def is_summary(self) -> bool:
        """Whether the product reaches it only through reductions."""
        return self.has_reduction and not self.has_elements

    def own(self, index: Index) -> Index:
        """The index for this value, when it is broadcast to the dimensions of `index`."""
        pairs = zip(index[len(index) - len(self.shape) :], self.shape, strict=True)
        return tuple(None if size == 1 else entry for entry, size in pairs)


def broadcast(values: Sequence[Value]) -> tuple[Shape, Roles]:
    sizes, roles = [], []
    for dim in range(-max(len(value.shape) for value in values), 0):
        present = [value for value in values if len(value.shape) >= -dim]
        distinct = {value.shape[dim] for value in present} - {1}
        if len(distinct) > 1:
            raise StepError(
                f"shapes {' and '.join(str(value.shape) for value in values)} do not broadcast. "
                "A per-column tensor has shape (N,), a per-row one (M, 1), and a convolution's "
                "per-channel one (C, 1, 1). One for each group goes in `ef.per_group`",
                ValueError,
            )
        sizes.append(distinct.pop() if distinct else 1)
        roles.append({value.roles[dim] for value in present} - {None} or {None})
    axes = [role for known in roles for role in known if is_axis(role)]
    if any(len(known) > 1 for known in roles) or len(set(axes)) < len(axes):
        raise refuse("it pairs one row of the product with other rows. Do that to the result")
    return tuple(sizes), tuple(known.pop() for known in roles)


def resolve(value: Value, index: Index) -> int:
    """The node for those elements of the value."""

    def start() -> Building:
        return (yield value, index)

    stack: list[tuple[Value, Index, Building]] = [(value, value.own(index), start())]
    reply: Any = None
    while stack:
        owner, key, building = stack[-1]
        try:
            if isinstance(reply, Exception):
                wanted, where = building.throw(reply)
            else:
                wanted, where = building.send(reply)
        except StopIteration as finished:
            owner.nodes[key] = reply = finished.value
            stack.pop()
        except (Split, StepError) as error:
            if isinstance(error, StepError) and error.step < 0:
                error.step = owner.step
            reply = error
            stack.pop()
        else:
            where = wanted.own(where)
            reply = wanted.nodes.get(where)
            if reply is None:
                stack.append((wanted, where, _building(wanted, where)))
    if isinstance(reply, Exception):
        try:
            raise reply
        finally:
            del reply  # its traceback holds this frame, and through it the callers' tensors
    return int(reply)


def _building(value: Value, index: Index) -> Building:
    outcome = value.build(index)
    return outcome if isinstance(outcome, int) else (yield from outcome)


def pieces(value: Value, roles: Roles) -> Iterator[tuple[int, Columns]]:
    """The whole value, as nodes and the columns that each covers. `cat` makes several."""
    dims = [dim for dim, role in enumerate(roles) if not is_axis(role)]
    sizes = [value.shape[dim] for dim in dims]
    wide = [dim for dim in dims if value.shape[dim] != 1]
    pending: list[Any] = [Columns.run(int(np.prod(sizes)))] if all(sizes) else []
    for _ in range(4 * MAX_PIECES):
        if not pending:
            return
        wanted = pending.pop()
        try:
            columns = wanted if isinstance(wanted, Columns) else Columns.fit(wanted)
            parts = dict(zip(wide, unravel(columns, [value.shape[d] for d in wide]), strict=True))
            index = tuple(parts.get(dim, role) for dim, role in enumerate(roles))
            yield resolve(value, index), columns
        except Split as split:
            positions = wanted.array() if isinstance(wanted, Columns) else wanted
            pending += [
                positions[split.mask != split.mask[0]],
                positions[split.mask == split.mask[0]],
            ]
    raise too_many_pieces()


def too_many_pieces() -> StepError:
    return refuse(
        f"it rearranges columns in more than {MAX_PIECES} separate pieces. Do that to the result"
    )


def settled_roles(value: Value, rows: Shape) -> Roles:
    """Take a dimension that the product did not reach for the leading axis that it matches."""
    roles = list(value.roles)
    if len(value.shape) > len(rows) or value.shape == rows:
        for dim, size in enumerate(rows):
            axis = dim - len(rows) + COLUMNS
            if roles[dim] is None and value.shape[dim] == size != 1 and axis not in roles:
                roles[dim] = axis
    return tuple(roles)
