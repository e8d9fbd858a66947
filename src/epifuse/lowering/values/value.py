"""`Value`, a traced tensor, held as a function from the requested elements to a node.

Views then cost nothing: they only change which elements are requested of the underlying tensors.
For example, asking `acc[:, 4:]` for its columns 0..3 asks the accumulator for columns 4..7.

One node cannot always supply all the requested columns, as when they span two parts of a
`torch.cat`. The Value then raises `Split`, and the caller requests each *piece* separately.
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
# The role of each dimension: the leading axis that it follows, COLUMNS, or None if that is unknown.
# A tensor argument's dimensions have no role until they are broadcast with the accumulator's.
Roles = tuple[int | None, ...]


class Lookup(NamedTuple):
    """A position that is computed at run time, by `node`."""

    node: int


# An Index says which elements are requested. For each dimension it has the leading axis that the
# dimension follows, a position for each requested column, a computed position, or None where the
# size is 1.
Entry = int | Columns | Lookup | None
Index = tuple[Entry, ...]

# A Value's `build` function may be a generator. It yields each (value, index) that it needs, is
# sent the node for that, and returns its own node. So a long chain of steps needs no recursion.
Building = Generator[tuple["Value", Index], int, int]


class Value:
    """A tensor whose nodes are built on demand: `build(index)` gives the node for `index`.

    `sources` are the Values that this Value is computed from, and pass on their flags.
    """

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
        self.from_accumulator: bool = any(source.from_accumulator for source in sources)
        # Whether the accumulator reaches this Value by some path that has no reduction.
        self.has_unreduced_accumulator: bool = any(
            source.has_unreduced_accumulator for source in sources
        )
        self.has_reduction: bool = any(source.has_reduction for source in sources)
        self.counts_up = False  # whether this Value is `arange(n)`
        self.step = -1  # the step of the epilogue that produced this Value, for errors
        self.nodes: dict[Index, int] = {}  # the nodes built so far

    @property
    def is_summary(self) -> bool:
        """Whether this Value is a statistic: it has a reduction, and no unreduced accumulator."""
        return self.has_reduction and not self.has_unreduced_accumulator

    def local_index(self, index: Index) -> Index:
        """Return the index into this Value, when it is broadcast to the dimensions of `index`."""
        pairs = zip(index[len(index) - len(self.shape) :], self.shape, strict=True)
        return tuple(None if size == 1 else entry for entry, size in pairs)


def broadcast(values: Sequence[Value]) -> tuple[Shape, Roles]:
    """Return the shape and roles of `values` broadcast together. Their roles must agree."""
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
        raise refuse("it pairs one row of the matmul with other rows. Do that to the result")
    return tuple(sizes), tuple(known.pop() for known in roles)


def resolve(value: Value, index: Index) -> int:
    """Return the node for the elements `index` of `value`, building whatever it depends on.

    This drives the `build` generators from an explicit stack. An exception is thrown into the
    generator that made the request, just as a recursive call would propagate it.
    """

    def start() -> Building:
        return (yield value, index)

    stack: list[tuple[Value, Index, Building]] = [(value, value.local_index(index), start())]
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
            where = wanted.local_index(where)
            reply = wanted.nodes.get(where)
            if reply is None:
                stack.append((wanted, where, _building(wanted, where)))
    if isinstance(reply, Exception):
        try:
            raise reply
        finally:
            del reply  # the traceback holds this frame, and through it the callers' tensors
    return int(reply)


def _building(value: Value, index: Index) -> Building:
    """Call `value.build` as a generator, even if it is a plain function."""
    outcome = value.build(index)
    return outcome if isinstance(outcome, int) else (yield from outcome)


def pieces(value: Value, roles: Roles) -> Iterator[tuple[int, Columns]]:
    """Yield nodes that cover all of `value`, each with its columns. `torch.cat` gives several."""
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


def inferred_roles(value: Value, rows: Shape) -> Roles:
    """Return the roles of `value`, inferring a leading axis from its size where a role is unknown.

    A role is unknown if the accumulator never reached that dimension. The dimension must match the
    axis in both position and size.
    """
    roles = list(value.roles)
    if len(value.shape) > len(rows) or value.shape == rows:
        for dim, size in enumerate(rows):
            axis = dim - len(rows) + COLUMNS
            if roles[dim] is None and value.shape[dim] == size != 1 and axis not in roles:
                roles[dim] = axis
    return tuple(roles)
