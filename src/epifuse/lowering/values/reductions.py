"""Reductions of Values. A reduction over both runs over the columns first, and then the rows."""

import contextlib
import functools
import math
from collections.abc import Generator, Sequence

import numpy as np

from epifuse.errors import StepError, refuse
from epifuse.ir.column_map import Columns, Split, check_listable, ravel, unravel
from epifuse.ir.graph import COLUMNS, Builder, Node, is_axis
from epifuse.ir.op_table import identity
from epifuse.lowering.values.value import (
    MAX_PIECES,
    Building,
    Index,
    Lookup,
    Shape,
    Value,
    too_many_pieces,
)
from epifuse.lowering.values.views import taken_as_rows

# For each reduction, the elementwise op that combines two partial results.
_COMBINE_OPS = {
    "sum": "add",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
    "logsumexp": "logaddexp",
}


def reduced(
    builder: Builder, op: str, value: Value, dims: Sequence[int], keep: int, rows: Shape
) -> Value:
    """Reduce `value`, which is fp32, int32 or int64, over `dims`. Each remains, with size `keep`.

    `rows` has the sizes of the leading axes.
    """
    plain = _reduced(builder, op, value, dims, keep)
    # A dimension of unknown role that has a leading axis's size is first tried as that axis.
    # Columns must be listed in the Program, but rows need not be, and there may be any number of
    # them.
    guess = value if op == "top" else taken_as_rows(value, dims, rows)

    def build(index: Index) -> Building:
        if guess.roles != value.roles:
            with contextlib.suppress(StepError):
                return (yield _reduced(builder, op, guess, dims, keep), index)
        return (yield plain, index)

    result = Value(plain.shape, plain.dtype, build, plain.roles, [value])
    result.has_unreduced_accumulator, result.has_reduction = False, True
    return result


def _reduced(builder: Builder, op: str, value: Value, dims: Sequence[int], keep: int) -> Value:
    """Like `reduced`, but with the roles of `value` taken as they are."""
    axes = [dim for dim in dims if is_axis(value.roles[dim])]
    columns = [dim for dim in dims if dim not in axes and value.shape[dim] != 1]
    if op == "top" and axes:
        raise refuse("it ranks rows against each other, and only columns can be ranked")
    for chosen in (columns, axes):
        if chosen:
            value = _Reduction(builder, op, value, chosen, keep).result
    return value


class _Reduction:
    """One reduction, whose `dims` are either all columns or all leading axes.

    A *group* is the set of columns that reduce to one output column, and those columns are the
    group's *members*. In a reduction over leading axes, each column is its own group.
    """

    def __init__(self, builder: Builder, op: str, value: Value, dims: list[int], keep: int) -> None:
        self.builder, self.op, self.value, self.dims, self.keep = builder, op, value, dims, keep
        self.axes = tuple(value.roles[dim] for dim in dims if is_axis(value.roles[dim]))
        self.member_dims = [] if self.axes else dims
        shape = tuple(keep if dim in dims else size for dim, size in enumerate(value.shape))
        # A remaining dimension must not be mistaken for a reduced axis that has the same size.
        reduced_sizes = self._sizes(dims) if self.axes else []
        roles = tuple(
            COLUMNS if dim in dims or (role is None and shape[dim] in reduced_sizes) else role
            for dim, role in enumerate(value.roles)
        )
        self.result = Value(shape, value.dtype, self._build, roles, [value])

    def _sizes(self, dims: Sequence[int]) -> list[int]:
        return [self.value.shape[dim] for dim in dims]

    def _build(self, index: Index) -> Building:
        if 0 in self._sizes(self.member_dims):
            return self.builder.constant(identity(self.op, self.value.dtype), self.value.dtype)
        if any(entry in self.axes for entry in index):
            raise refuse("it pairs a reduction's columns with rows. Do that to the result")
        top_position = index[self.dims[0]] or Columns()
        if not isinstance(top_position, Columns) or any(
            isinstance(entry, Lookup) for entry in index
        ):
            raise refuse("it indexes a reduction of an argument. Reduce it before the call")
        group_dims = [
            dim
            for dim, entry in enumerate(index)
            if isinstance(entry, Columns) and dim not in self.dims
        ]
        wanted = ravel([index[dim] for dim in group_dims], self._sizes(group_dims))  # type: ignore[misc]
        # Several of the requested columns may come from one group, which is reduced only once.
        groups, order = np.unique(wanted.array(), return_inverse=True)
        picked = Columns.fit(order * self.keep + top_position.array())
        try:
            reductions = yield from self._reduce(index, group_dims, groups)
        except Split as split:
            raise Split(split.mask[order]) from None
        combine = functools.partial(
            self.builder.apply, _COMBINE_OPS.get(self.op, ""), self.value.dtype
        )
        return functools.reduce(combine, (self._pick(index, picked) for index in reductions))

    def _pick(self, reduction: int, columns: Columns) -> int:
        """Return the node that reads `columns` of the node `reduction`.

        If all the operand's columns are the same, as in padding, the reduction is simplified away.
        """
        builder, node = self.builder, self.builder.nodes[reduction]
        (operand,) = node.operands
        if node.axes or builder.nodes[operand].width > 1 or node.op not in ("sum", "amax", "amin"):
            return builder.pick(reduction, columns)
        if node.op != "sum" or node.group == 1:
            return operand
        return builder.apply("mul", node.dtype, operand, builder.constant(node.group, node.dtype))

    def _reduce(
        self, index: Index, group_dims: list[int], groups: np.ndarray
    ) -> Generator[tuple[Value, Index], int, list[int]]:
        """Return reduction nodes whose results, combined, give the reduction of `groups`.

        There are several nodes if a group's members come from several pieces, as after `torch.cat`.
        Raises `Split` if the groups are not all divided into pieces in the same way.
        """
        group_size, dims = math.prod(self._sizes(self.member_dims)), group_dims + self.member_dims
        entries = [
            self.value.roles[dim] if dim in self.dims else entry for dim, entry in enumerate(index)
        ]
        nodes: list[int] = []
        pending: list[np.ndarray | None] = [None]  # each piece's members; None means all of them
        while pending:
            members = pending.pop()
            try:
                if members is None and len(groups) == 1:
                    flat = Columns.run(group_size, int(groups[0]) * group_size)
                else:
                    check_listable(len(groups) * group_size)
                    within = np.arange(group_size) if members is None else members
                    flat = Columns.fit((groups[:, None] * group_size + within).ravel())
                parts = dict(zip(dims, unravel(flat, self._sizes(dims)), strict=True))
                operand = yield self.value, tuple(parts.get(d, e) for d, e in enumerate(entries))
            except Split as split:
                masks = split.mask.reshape(len(groups), -1)
                if (masks != masks[0]).any():
                    raise Split((masks == masks[0]).all(1)) from None
                if self.op == "top":
                    raise refuse(
                        "it ranks columns that were joined. Join the weights instead"
                    ) from None
                if len(nodes) + len(pending) >= MAX_PIECES:
                    raise too_many_pieces() from None
                within = np.arange(group_size) if members is None else members
                pending += [within[~masks[0]], within[masks[0]]]
                continue
            node = Node(
                self.op,
                self.value.dtype,
                (operand,),
                len(groups) * self.keep,
                axes=self.axes,
                group=flat.width // len(groups),
                keep=self.keep,
            )
            nodes.append(self.builder.add(node))
        return nodes
