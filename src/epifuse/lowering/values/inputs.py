"""The Values that an epilogue starts from: accumulators, tensors, positions and random numbers."""

import math
from collections.abc import Sequence

import torch

from epifuse.errors import StepError, refuse
from epifuse.ir.column_map import Columns, ravel
from epifuse.ir.graph import COLUMNS, LOOKUP, Builder, Node, TensorType, is_axis
from epifuse.lowering.values.value import Building, Index, Lookup, Roles, Shape, Value

SEED_WORDS = 2  # the int64 elements of a random seed: a counter offset and a key


def _flat_columns(index: Index, shape: Shape) -> tuple[Columns, int]:
    """Return the flattened columns that `index` asks for, and the total number of columns."""
    pairs = [pair for pair in zip(index, shape, strict=True) if isinstance(pair[0], Columns)]
    sizes = [size for _, size in pairs]
    return ravel([entry for entry, _ in pairs if isinstance(entry, Columns)], sizes), math.prod(
        sizes
    )


def accumulator(builder: Builder, source: int, shape: Shape) -> Value:
    """Return the accumulator of matmul `source`. An element cannot move to another row."""

    def build(index: Index) -> int:
        if index[:-1] != value.roles[:-1] or not isinstance(index[-1], Columns | None):
            raise refuse("it moves the matmul's elements between rows. Do that to the result")
        columns, _ = _flat_columns(index, shape)
        return builder.add(Node.reading("acc", torch.float32, columns, source=source))

    value = Value(shape, torch.float32, build, tuple(range(-len(shape), 0)))
    value.from_accumulator = value.has_unreduced_accumulator = True
    return value


def tensor(builder: Builder, source: int, stored: TensorType, dtype: torch.dtype) -> Value:
    """Return the epilogue's tensor `source`, converted to `dtype`."""

    def build(index: Index) -> int:
        kinds = {Columns: COLUMNS, Lookup: LOOKUP}
        node = Node.reading(
            "input",
            stored.dtype,
            _flat_columns(index, stored.shape)[0],
            operands=tuple(entry.node for entry in index if isinstance(entry, Lookup)),
            source=source,
            axes=tuple(kinds.get(type(entry), entry) for entry in index),
        )
        return builder.cast(builder.add(node), dtype)

    return Value(stored.shape, dtype, build)


def positions(builder: Builder, count: int) -> Value:
    """Return `arange(count)`, in int32."""

    def build(index: Index) -> int:
        (entry,) = index
        if isinstance(entry, Lookup):
            return builder.cast(entry.node, torch.int32)
        if isinstance(entry, int):
            return builder.cast(builder.add(Node("row", torch.int64, axes=(entry,))), torch.int32)
        if entry is None or not entry.modes:
            return builder.constant(entry.offset if entry else 0, torch.int32)
        return builder.add(Node.reading("column", torch.int32, entry))

    if count >= 2**31:
        raise refuse(f"it counts to {count:,}, and the limit is 2^31")
    return Value((count,), torch.int32, build)


def element_count(builder: Builder, value: Value, dims: Sequence[int]) -> Value:
    """Return the number of elements along `dims` of `value`, as an int64 scalar."""
    axes = tuple(value.roles[dim] for dim in dims if is_axis(value.roles[dim]))
    columns = math.prod(value.shape[dim] for dim in dims if not is_axis(value.roles[dim]))
    node = builder.constant(columns, torch.int64)
    if axes:
        rows = builder.add(Node("size", torch.int64, axes=axes))
        node = builder.apply("mul", torch.int64, rows, node)
    return Value((), torch.int64, lambda index: node)


def uniform(builder: Builder, seed_source: int, stream: int, shape: Shape, roles: Roles) -> Value:
    """Return random numbers in [0, 1), from Philox.

    Each depends only on the seed, the `stream` and the element's position, and so not on the
    tiling.
    """

    def seed(word: int) -> int:
        return builder.add(
            Node("input", torch.int64, source=seed_source, axes=(COLUMNS,), columns=Columns(word))
        )

    def wide(op: str, *operands: int) -> int:
        return builder.apply(op, torch.int64, *operands)

    def build(index: Index) -> int:
        if any(isinstance(entry, Lookup) for entry in index):
            raise refuse("it indexes random numbers. Draw them in the shape that you need")
        columns, count = _flat_columns(index, shape)
        axes = tuple(entry for entry in index if isinstance(entry, int))
        row = builder.add(Node("row", torch.int64, axes=axes))
        start = wide("add", seed(0), wide("mul", row, builder.constant(count, torch.int64)))
        column = builder.cast(
            builder.add(Node.reading("column", torch.int32, columns)), torch.int64
        )
        key = wide("add", seed(1), builder.constant(stream, torch.int64))
        return builder.apply("philox", torch.float32, wide("add", start, column), key)

    return Value(shape, torch.float32, build, roles)


def looked_up(table: Value, shape: Shape, roles: Roles, sources: Sequence[int | Value]) -> Value:
    """Return a Value of `shape` that is loaded from `table`.

    `sources` has an entry for each dimension of `table`: the dimension of the result that it
    follows, or a Value of positions that are in range.
    """
    indices = [source for source in sources if isinstance(source, Value)]
    if any(
        isinstance(s, Value) and size == 0 for s, size in zip(sources, table.shape, strict=True)
    ):
        raise StepError(f"it indexes an empty dimension of shape {table.shape}", ValueError)

    def build(index: Index) -> Building:
        entries = []
        for source in sources:
            if isinstance(source, Value):
                entries.append(Lookup((yield source, index)))
            else:
                entries.append(index[source] or Columns())  # type: ignore[arg-type]
        return (yield table, tuple(entries))

    return Value(shape, table.dtype, build, roles, indices)
