"""The Program, and the builder that keeps it canonical.

A Program sees every tensor as rows by columns. The rows are the product's leading axes, whose
sizes it does not know. The columns are all the other dimensions, flattened.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from epifuse.formats.numerics.dtypes import INTEGERS, dtype_name
from epifuse.ir.column_map import Columns

# A leading axis is numbered as in the product: -2 for M, and -3 onwards for the batch.
ROWS = -2
COLUMNS = -1  # stands for a dimension that is part of the columns
LOOKUP = 0  # stands for a dimension that is indexed by a computed value
UPSTREAM_MATMUL = -1  # as a source: the product that gives a backward Program's first cotangent

# A shape, in which a negative entry is the size of that leading axis.
Dims = tuple[int, ...]
Pair = tuple[int, int]  # down and across an image

REDUCTIONS = frozenset({"sum", "prod", "amax", "amin", "logsumexp", "top"})


class Node(NamedTuple):
    """A value for each row and each of `width` columns. A width of 1 broadcasts.

    `op` is a row of the op table, or one of:
      acc       the `columns` of product number `source`
      input     the `columns` of the call's tensor `source`. `axes` says what each dimension is, or
                has None where its size is 1. The operands index the LOOKUP dimensions
      number    the call's Python number `source`, which may change from call to call
      constant  `literal`
      column    the positions in `columns` themselves
      row       the position in the row-major flattening of `axes`
      size      the product of the sizes of `axes`
      cast      the operand converted as PyTorch does, except that fp8 saturates
      saturate  the operand rounded to the nearest integer that the type holds
      sum, prod, amax, amin, logsumexp
                over each `group` neighbouring columns of the operand, or else over `axes`
      top       the `keep` largest of each `group` neighbouring columns, in falling order
      pick      the `columns` of a reduction, which nothing else may read
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    width: int = 1
    source: int = -1
    axes: tuple[int | None, ...] = ()
    columns: Columns = Columns()
    group: int = 1
    keep: int = 1
    literal: str = ""  # text, so that NaN equals itself and -0.0 differs from 0.0

    @classmethod
    def reading(cls, op: str, dtype: torch.dtype, columns: Columns, **fields: Any) -> "Node":
        return cls(op, dtype, width=columns.width, columns=columns, **fields)

    @property
    def value(self) -> float | int:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)

    @property
    def is_zero(self) -> bool:
        return self.op == "constant" and self.value == 0

    @property
    def groups(self) -> int:
        return self.width // self.keep


class Piece(NamedTuple):
    """A node, and the columns of a result that it fills."""

    node: int
    columns: Columns


class Result(NamedTuple):
    dims: Dims
    dtype: torch.dtype
    pieces: tuple[Piece, ...]  # with none, nothing is stored, and its strides are 0
    contiguous: bool = False  # at any price
    swizzled: bool = False  # each matrix is stored as one row, in tiles of 128 x 4
    channels_last: bool = False
    rowless: bool = False  # a grouped product has one row, and no dimension of this is that row

    @property
    def memory_order(self) -> list[int]:
        """Its dimensions from the outermost: contiguous, unless that would part its columns."""
        if self.channels_last:
            return [0, 2, 3, 1]
        columns = [dim for dim, size in enumerate(self.dims) if size > 1]
        order = list(range(len(self.dims)))
        if not self.contiguous and columns and min(self.dims[columns[0] : columns[-1] + 1]) < 0:
            order.sort(key=lambda dim: min(self.dims[dim], 0))
        return order


class Grouping(NamedTuple):
    """How a Program's rows, or the steps of its sum, fall into groups that each have their own B.

    A call's *indices* follow the Program's tensors. The first has the groups' ends, so 0 is free to
    mean that there is no index.
    """

    gathers: tuple[int, ...]  # for each product, the index that picks its A's rows
    per_group: tuple[int, ...] = ()  # the tensors that have one more axis, for the groups
    scatter: int = 0  # the index that places the results' rows. The next is as long as those are
    scattered: int = 0  # so many results are placed by it, if they have rows
    along_k: bool = False  # the groups divide K, and each has a matrix of the result


class ConvParams(NamedTuple):
    """How a convolution's weight slides over its input.

    A is then (N, H, W, C), B is (R, S, C / groups, O), and the rows are the result's pixels.
    """

    size: Pair
    stride: Pair
    dilation: Pair
    before: Pair  # padding, which crops if it is negative
    after: Pair
    groups: int
    channels_last: bool  # for results that have the product's axes
    # For a weight's gradient. B is the result's, (pixels, O), and the rows are (R, S, C / groups).
    along_k: bool
    flipped: bool = False  # the last tap comes first

    @property
    def reach(self) -> tuple[int, ...]:
        """The pixels from its first tap to its last."""
        return tuple((n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True))

    @property
    def overlap(self) -> float:
        """How many windows hold each pixel that is read."""
        return max(math.prod(self.size) / math.prod(self.stride), 1)

    @property
    def is_pointwise(self) -> bool:
        plain = self.size == self.stride == (1, 1) and self.before == self.after == (0, 0)
        return plain and self.groups == 1 and not self.along_k


@dataclass(frozen=True)
class Program:
    """Nodes in an order that puts operands first."""

    nodes: tuple[Node, ...]
    results: tuple[Result, ...]
    widths: tuple[int, ...]  # of the products
    tensors: tuple[Dims, ...] = ()
    resizable: bool = False  # it treats all columns alike, so `resized` gives it any other N
    grouping: Grouping | None = None
    window: ConvParams | None = None

    @cached_property
    def text(self) -> str:
        """The canonical form, which stands for the Program inside compiled graphs."""
        fields: list[Any] = [self.nodes, self.results, self.widths, self.tensors, self.resizable]
        fields += [self.grouping, self.window]
        return json.dumps(fields, separators=(",", ":"), default=dtype_name)

    @classmethod
    def from_text(cls, text: str) -> "Program":
        rows, outputs, widths, tensors, resizable, grouping, window = frozen(json.loads(text))
        nodes = (
            node._replace(dtype=getattr(torch, str(node.dtype)), columns=Columns(*node.columns))
            for node in (Node(*row) for row in rows)
        )
        results = (
            Result(dims, getattr(torch, kind), tuple(Piece(n, Columns(*c)) for n, c in own), *flags)
            for dims, kind, own, *flags in outputs
        )
        forms = grouping and Grouping(*grouping), window and ConvParams(*window)
        return cls(tuple(nodes), tuple(results), widths, tensors, resizable, *forms)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(result.dtype for result in self.results)

    def find(self, op: str) -> Iterator[tuple[int, Node]]:
        return ((index, node) for index, node in enumerate(self.nodes) if node.op == op)

    def shape(self, dims: Dims, rows: Sequence[Any], widths: Sequence[Any]) -> tuple[Any, ...]:
        """The sizes that `dims` stands for, given those of the leading axes and the products."""
        resized = {self.widths[0]: widths[0]} if self.resizable else {}
        return tuple(rows[dim + 1] if dim < 0 else resized.get(dim, dim) for dim in dims)

    def resized(self, width: int) -> "Program":
        """With `width` wherever the first product's width stands."""

        def size(own: int) -> int:
            return width if own == self.widths[0] else own

        def stretched(columns: Columns) -> Columns:
            return columns._replace(modes=tuple((size(n), step) for n, step in columns.modes))

        nodes = (
            node._replace(
                width=size(node.width), group=size(node.group), columns=stretched(node.columns)
            )
            for node in self.nodes
        )
        results = (
            own._replace(
                dims=tuple(map(size, own.dims)),
                pieces=tuple(Piece(n, stretched(c)) for n, c in own.pieces),
            )
            for own in self.results
        )
        tensors = tuple(tuple(map(size, dims)) for dims in self.tensors)
        return replace(
            self, nodes=tuple(nodes), results=tuple(results), widths=(width,), tensors=tensors
        )

    def stored_as(self, dtypes: Sequence[torch.dtype]) -> "Program":
        """The same Program with each result rounded to the dtype that it is stored in."""
        builder = Builder(self.nodes)
        results = [
            own._replace(
                dtype=dtype, pieces=tuple(Piece(builder.store(n, dtype), c) for n, c in own.pieces)
            )
            for own, dtype in zip(self.results, dtypes, strict=True)
        ]
        return self.holding(builder, results)

    def rewritten(self, rewrite: Callable[["Builder", int, Node], int]) -> "Program":
        """`rewrite` gets each node's index, and the node over the new operands. It adds one."""
        builder, moved = Builder(), list[int]()
        for index, node in enumerate(self.nodes):
            operands = tuple(moved[operand] for operand in node.operands)
            moved.append(rewrite(builder, index, node._replace(operands=operands)))
        results = [
            own._replace(pieces=tuple(Piece(moved[n], c) for n, c in own.pieces))
            for own in self.results
        ]
        return self.holding(builder, results)

    def holding(self, builder: "Builder", results: Sequence[Result]) -> "Program":
        nodes, moved = builder.finish(piece.node for result in results for piece in result.pieces)
        renumbered = (
            result._replace(pieces=tuple(Piece(moved[n], c) for n, c in result.pieces))
            for result in results
        )
        return replace(self, nodes=nodes, results=tuple(renumbered))


def frozen(item: Any) -> Any:
    """JSON's lists as tuples."""
    return tuple(map(frozen, item)) if type(item) is list else item


def ancestors(nodes: Sequence[Node], roots: Iterable[int], stop: Any = ()) -> list[int]:
    """The roots and all that they need, in order, without looking behind the nodes in `stop`."""
    found, pending = set(), list(roots)
    while pending:
        if (index := pending.pop()) not in found:
            found.add(index)
            if index not in stop:
                pending += nodes[index].operands
    return sorted(found)


def descendants(nodes: Sequence[Node], is_root: Callable[[Node], bool], stop: Any = ()) -> set[int]:
    """The roots and all that needs them, without passing the nodes in `stop`."""
    found: set[int] = set()
    for index, node in enumerate(nodes):
        if index not in stop and (is_root(node) or not found.isdisjoint(node.operands)):
            found.add(index)
    return found


class Builder:
    """Interns nodes, so that a repeated subexpression is computed once."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {node: index for index, node in enumerate(nodes)}

    def add(self, node: Node) -> int:
        if node.operands and node.op != "pick" and node.op not in REDUCTIONS:
            widths = (self.nodes[operand].width for operand in node.operands)
            node = node._replace(width=max(node.columns.width, *widths))
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def apply(self, op: str, dtype: torch.dtype, *operands: int) -> int:
        return self.add(Node(op, dtype, operands))

    def pick(self, reduction: int, columns: Columns) -> int:
        dtype = self.nodes[reduction].dtype
        return self.add(Node.reading("pick", dtype, columns, operands=(reduction,)))

    def constant(self, value: float, dtype: torch.dtype) -> int:
        """`dtype` is fp32, an integer type or bool."""
        wide = torch.float64 if type(value) is float else torch.int64
        held = torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()
        literal = repr(held if dtype.is_floating_point else int(held))
        return self.add(Node("constant", dtype, literal=literal))

    def cast(self, operand: int, dtype: torch.dtype) -> int:
        source = self.nodes[operand].dtype
        if source == dtype:
            return operand
        # Every float type converts through fp32, so each needs only those two conversions.
        if torch.float32 not in (source, dtype) and (
            source.is_floating_point or dtype.is_floating_point
        ):
            operand = self.cast(operand, torch.float32)
        return self.apply("cast", dtype, operand)

    def masked(self, kept: int, operand: int, fill: float = 0) -> int:
        """The operand where `kept` is true."""
        dtype = self.nodes[operand].dtype
        other = self.constant(fill, torch.float32 if dtype.is_floating_point else dtype)
        return self.apply("where", dtype, kept, operand, self.cast(other, dtype))

    def store(self, operand: int, dtype: torch.dtype) -> int:
        source = self.nodes[operand].dtype
        if dtype not in INTEGERS or source in (dtype, torch.bool):
            return self.cast(operand, dtype)
        widened = self.cast(operand, torch.float32 if source.is_floating_point else torch.int64)
        return self.apply("saturate", dtype, widened)

    def finish(self, roots: Iterable[int]) -> tuple[tuple[Node, ...], dict[int, int]]:
        """The nodes that the roots need, and the new number of each."""
        moved = {old: new for new, old in enumerate(ancestors(self.nodes, roots))}
        nodes = (
            node._replace(operands=tuple(moved[operand] for operand in node.operands))
            for node in (self.nodes[old] for old in moved)
        )
        return tuple(nodes), moved


def is_axis(entry: Any) -> bool:
    return type(entry) is int and entry <= ROWS


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
