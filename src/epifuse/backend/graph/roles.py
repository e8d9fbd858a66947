"""Tracks which dimensions of a graph's values follow a matmul's rows.

A graph views the matmul's M rows in many ways, such as (M,) and (batch, tokens). An epilogue can
rearrange columns freely, but it cannot split or merge its leading axes. So each dimension gets a
*role*: the `Rows` that it steps through, or None for columns and for a size of 1. `RowAxes` then
finds the leading axes of which every such dimension is a run.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from epifuse.backend.graph.operations import Kind, Operation, shape
from epifuse.backend.graph.sizes import ONE, Shape, Size, product

_MAX_AXES = 4


class Unfusable(Exception):
    """A node cannot be part of an epilogue. The message is a clause that says why."""


class Rows(NamedTuple):
    """A dimension of `size` positions, which lie `step` of the matmul's rows apart."""

    step: Size
    size: Size

    @property
    def span(self) -> Size:
        return self.step.times(self.size)


Roles = tuple[Rows | None, ...]


def row_roles(sizes: Shape, step: Size = ONE) -> Roles:
    """Return the roles of adjacent dimensions that are all rows. The last one has `step`."""
    roles: list[Rows | None] = []
    for size in reversed(sizes):
        roles.append(None if size == ONE else Rows(step, size))
        step = step.times(size)
    return tuple(reversed(roles))


@dataclass(frozen=True)
class RowAxes:
    """The leading axes of an epilogue, as the steps at which one axis ends and the next begins."""

    steps: frozenset[Size] = frozenset({ONE})
    is_fixed: bool = False  # the kernel knows only these axes, as for a convolution's pixels
    # There is one axis, of all the rows. It takes the place of the innermost dimension of rows, and
    # the others get a size of 1. That is right for a tensor that spans all the rows, or none.
    is_merged: bool = False

    def refined(self, roles: Iterable[Rows | None]) -> "RowAxes":
        """Return axes that can express `roles` too, or raise `Unfusable`."""
        steps = self.steps.union(*((role.step, role.span) for role in roles if role))
        if len(steps) == len(self.steps):
            return self
        if self.is_fixed:
            raise Unfusable("it divides the rows, which this kind of matmul does not allow")
        ordered = sorted(steps, key=lambda step: step.hint)
        if len({step.hint for step in steps}) < len(steps):  # the hints must order the axes
            raise Unfusable("a size that changes from call to call is 1 in this one")
        if len(steps) > _MAX_AXES + 1 or not all(
            outer.over(inner) for inner, outer in itertools.pairwise(ordered)
        ):
            raise Unfusable("it divides the rows in a way that does not fit the other uses")
        return RowAxes(steps)

    def axes(self, role: Rows) -> list[Rows]:
        """Return the leading axes that make up `role`, from the outermost."""
        within = (step for step in self.steps if role.step.hint <= step.hint <= role.span.hint)
        pairs = itertools.pairwise(sorted(within, key=lambda step: -step.hint))
        return [Rows(inner, outer.over(inner) or ONE) for outer, inner in pairs]

    @property
    def row_count(self) -> Size:
        return max(self.steps, key=lambda step: step.hint)

    def split(self, sizes: Shape, roles: Roles) -> list[list[Rows | Size]]:
        """Return, for each dimension, its leading axes, or else its size."""
        pairs = zip(sizes, roles, strict=True)
        if self.is_merged:
            whole = Rows(ONE, self.row_count)
            return [
                [(whole if role.step == ONE else ONE) if role else size] for size, role in pairs
            ]
        return [[*self.axes(role)] if role else [size] for size, role in pairs]


def result_roles(node: Node, operation: Operation, known: Mapping[Node, Roles]) -> Roles:
    """Return the roles of `node`, given those of its operands in `known`."""
    kind, sizes = operation.kind, shape(node)
    operands = [operand for operand in operation.operands if operand in known]
    roles = known[operands[0]]
    if kind is Kind.LOOKUP:
        raise Unfusable("it picks elements by an index")
    if kind is Kind.RESHAPE:
        return _reshaped(roles, shape(operands[0]), sizes)
    if kind is Kind.PERMUTE:
        return tuple(roles[dim] for dim in operation.arguments["dims"])
    if kind in (Kind.POINTWISE, Kind.EXPAND):
        padded = ((None,) * (len(sizes) - len(known[each])) + known[each] for each in operands)
        return tuple(next(filter(None, across), None) for across in zip(*padded, strict=True))
    dims = operation.dims
    if len(sizes) > len(roles):  # `select_scatter` gives its source one more dimension
        return (*roles[: dims[0]], None, *roles[dims[0] :])
    if kind is not Kind.REDUCTION and roles[dims[0]]:
        raise Unfusable("it slices or joins the matmul's rows")
    keeps_dims = len(sizes) == len(roles)
    return tuple(
        None if dim in dims else role
        for dim, role in enumerate(roles)
        if keeps_dims or dim not in dims
    )


def operand_roles(node: Node, operation: Operation, roles: Roles, operand: Node) -> Roles:
    """Return the roles that `operand` must have, if `node` has `roles`. It is not a reduction."""
    kind, sizes = operation.kind, shape(operand)
    if kind is Kind.RESHAPE:
        return _reshaped(roles, shape(node), sizes)
    if kind is Kind.PERMUTE:
        order = [dim % len(roles) for dim in operation.arguments["dims"]]
        return tuple(roles[order.index(dim)] for dim in range(len(roles)))
    if kind in (Kind.POINTWISE, Kind.EXPAND):
        pairs = zip(sizes, roles[len(roles) - len(sizes) :], strict=True)
        return tuple(None if size == ONE else role for size, role in pairs)
    if kind is Kind.LOOKUP:
        index, *others = operation.arguments["indices"]
        if index is None or others or any(roles[len(shape(index)) :]):
            raise Unfusable("it does not look up a table's rows")
        return roles[: len(sizes)] if operand is index else (None,) * len(sizes)
    (dim,) = operation.dims
    if len(sizes) > len(roles):
        return (*roles[:dim], None, *roles[dim:])
    if roles[dim] or (len(sizes) < len(roles) and kind is not Kind.JOIN):
        raise Unfusable("it slices or joins the matmul's rows")
    return roles if len(sizes) == len(roles) else (*roles[:dim], *roles[dim + 1 :])


def _reshaped(roles: Roles, old: Shape, new: Shape) -> Roles:
    """Return the roles after a reshape, which may regroup rows, or columns, but not mix them."""
    olds, news = ([dim for dim, size in enumerate(sizes) if size != ONE] for sizes in (old, new))
    reshaped: list[Rows | None] = [None] * len(new)
    while olds and news:
        # Take the shortest runs of dimensions that have equally many elements.
        before, after = [olds.pop(0)], [news.pop(0)]
        while (had := product(old[d] for d in before)) != (has := product(new[d] for d in after)):
            run, rest = (before, olds) if had.hint < has.hint else (after, news)
            if not rest:
                raise Unfusable("its symbolic sizes cannot be matched")
            run.append(rest.pop(0))
        rows = [role for dim in before if (role := roles[dim])]
        if not rows:
            continue
        if len(rows) < len(before) or any(a.step != b.span for a, b in itertools.pairwise(rows)):
            raise Unfusable("it merges the matmul's rows with its columns, or reorders them")
        for dim, role in zip(
            after, row_roles(tuple(new[d] for d in after), rows[-1].step), strict=True
        ):
            reshaped[dim] = role
    return tuple(reshaped)
