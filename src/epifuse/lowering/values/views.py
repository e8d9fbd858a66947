"""Views of Values: permutes, slices, reshapes and concatenations.

A view adds no node. It translates the index that is requested of it into an index of its base.
Columns can be rearranged freely, but a leading axis can only move as a whole.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from epifuse.errors import refuse
from epifuse.ir.column_map import Columns, Split, ravel, unravel
from epifuse.ir.graph import COLUMNS, is_axis
from epifuse.lowering.values.value import (
    Building,
    Entry,
    Index,
    Roles,
    Shape,
    Value,
    inferred_roles,
)


def _view(value: Value, shape: Shape, roles: Roles, base_index: Callable[[Index], Index]) -> Value:
    """Return a view of `value`. `base_index` maps an index of the view to an index of `value`."""

    def build(index: Index) -> Building:
        return (yield value, base_index(index))

    return Value(shape, value.dtype, build, roles, [value])


def _with(items: tuple[Any, ...], dim: int, item: Any) -> tuple[Any, ...]:
    """Return `items` with `item` at position `dim`."""
    return (*items[:dim], item, *items[dim + 1 :])


def _positions(entry: Entry, action: str) -> Columns:
    """Return the columns that `entry` names. Refuse `action` on rows or on a computed position."""
    if entry is None:
        return Columns()
    if not isinstance(entry, Columns):
        raise refuse(
            f"it {action} {'rows' if is_axis(entry) else 'an indexed dimension'}, and only "
            "columns can be rearranged. Do that before the call, or to its result"
        )
    return entry


def permuted(value: Value, dims: Sequence[int]) -> Value:
    order = [dim % len(value.shape) for dim in dims]
    return _view(
        value,
        tuple(value.shape[dim] for dim in order),
        tuple(value.roles[dim] for dim in order),
        lambda index: tuple(index[order.index(dim)] for dim in range(len(order))),
    )


def expanded(value: Value, shape: Shape) -> Value:
    roles = (None,) * (len(shape) - len(value.shape)) + value.roles
    return _view(value, shape, roles, lambda index: index)


def taken_as_rows(value: Value, dims: Sequence[int], rows: Shape) -> Value:
    """Return `value`, with each of `dims` that matches a leading axis given that axis's role."""
    inferred = inferred_roles(value, rows)
    roles = tuple(inferred[dim] if dim in dims else role for dim, role in enumerate(value.roles))
    return _view(value, value.shape, roles, lambda index: index)


def sliced(value: Value, dim: int, kept: range) -> Value:
    """Return the positions `kept` of `value` along `dim`."""
    if kept == range(value.shape[dim]):
        return value
    _positions(value.roles[dim] if is_axis(value.roles[dim]) else None, "slices")
    return _view(
        value,
        _with(value.shape, dim, len(kept)),
        value.roles,
        lambda index: _with(
            index, dim, _positions(index[dim], "slices").scaled(kept.step, kept.start)
        ),
    )


def reshaped(value: Value, shape: Shape) -> Value:
    """Return `value` with a new `shape`, which must not split or merge a leading axis."""
    if shape == value.shape:
        return value
    groups = list(_matching_dims(value.shape, shape))
    roles: list[int | None] = [None] * len(shape)
    for old, new in groups:
        known = [value.roles[dim] for dim in old]
        if len(old) + len(new) > 2 and any(map(is_axis, known)):
            raise refuse(
                f"it turns shape {value.shape} into {shape}, which splits or joins rows, as an "
                "image's pixels are. Reshape only the columns or channels here, and the rest "
                "before the call or after it"
            )
        for dim in new:
            roles[dim] = known[0] if len(old) == 1 else COLUMNS if COLUMNS in known else None

    def base_index(index: Index) -> Index:
        entries: list[Entry] = [None] * len(value.shape)
        for old, new in groups:
            parts: Sequence[Entry] = [index[dim] for dim in new]
            if len(old) + len(new) > 2:
                positions = [_positions(part, "splits or joins") for part in parts]
                flat = ravel(positions, [shape[dim] for dim in new])
                parts = unravel(flat, [value.shape[dim] for dim in old])
            for dim, part in zip(old, parts, strict=True):
                entries[dim] = part
        return tuple(entries)

    return _view(value, shape, tuple(roles), base_index)


def _matching_dims(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest groups of adjacent dimensions that have equal sizes in both shapes.

    For example, (M, 8) and (M, 2, 4) give ([0], [0]) and then ([1], [1, 2]).
    """
    shapes = [[size or 2**61 - 1 for size in shape] for shape in (old, new)]  # 0 matches only 0
    remaining = [[dim for dim, size in enumerate(shape) if size != 1] for shape in shapes]
    while remaining[0] and remaining[1]:
        groups = [remaining[0].pop(0)], [remaining[1].pop(0)]
        while True:
            counts = [math.prod(shapes[side][dim] for dim in groups[side]) for side in (0, 1)]
            side = int(counts[1] < counts[0])
            if counts[0] == counts[1] or not remaining[side]:
                break
            groups[side].append(remaining[side].pop(0))
        yield groups


def _merged_roles(values: Sequence[Value]) -> Roles:
    """Return, for each dimension, the first role that any of `values` knows."""
    across = zip(*(value.roles for value in values), strict=True)
    return tuple(next((role for role in roles if role is not None), None) for roles in across)


def concatenated(values: Sequence[Value], dim: int) -> Value:
    """Return `values` concatenated along `dim`. A request that spans several raises `Split`."""
    starts = [0, *itertools.accumulate(value.shape[dim] for value in values)]
    roles = _merged_roles(values)
    _positions(roles[dim] if is_axis(roles[dim]) else None, "joins")

    def build(index: Index) -> Building:
        wanted = _positions(index[dim], "joins")
        parts = np.searchsorted(starts, wanted.array(), side="right") - 1
        if (parts != parts[0]).any():
            raise Split(parts == parts[0])
        return (yield values[parts[0]], _with(index, dim, wanted.scaled(1, -starts[parts[0]])))

    shape = _with(values[0].shape, dim, starts[-1])
    return Value(shape, values[0].dtype, build, _with(roles, dim, COLUMNS), values)


def overwritten(value: Value, dim: int, replaced: range, part: Value) -> Value:
    """Return `value` with `part` in place of the positions `replaced` along `dim`."""
    if replaced == range(value.shape[dim]):
        return part

    def build(index: Index) -> Building:
        steps, rest = np.divmod(
            _positions(index[dim], "assigns to").array() - replaced.start, replaced.step
        )
        inside = (rest == 0) & (steps >= 0) & (steps < len(replaced))
        if not inside.any():
            return (yield value, index)
        if not inside.all():
            raise Split(inside)
        return (yield part, _with(index, dim, Columns.fit(steps)))

    return Value(value.shape, value.dtype, build, _merged_roles([value, part]), [value, part])
