"""`Program`, the graph that describes an epilogue, and the `Builder` that keeps it canonical.

A Program is a list of `Node`s, which compute values, and a list of `Result`s, which say where
values are stored. It is immutable and hashable, so it serves as a cache key.

**Rows and axes.** A Program sees every value as a matrix of rows by columns. The rows are the
leading axes of the matmul's output: M, and any batch axes. An axis is named by its negative index
in that output, so M is -2 (`ROWS`) and the batch axes are -3, -4 and so on. A Program does not know
their sizes, so one Program serves every M and batch size.

**Columns.** All other dimensions of a value are flattened into its columns, whose count (`width`)
is a constant. There are no nodes for views. Lowering folds slices, reshapes and broadcasts into the
nodes that read data, as a `Columns`: a strided list of the columns to read. Elementwise nodes then
combine column i of one operand with column i of the other.

**Sources.** A call has three lists of inputs: its matmuls (several when it has several B operands),
the epilogue's tensor arguments, and its run-time Python scalars. A node that reads an input has a
`source`, which is an index into the list that the node's op selects.

For example, take a bf16 matmul with N = 8, a `bias` of 4 elements, and the epilogue `silu(acc[:,
:4]) * acc[:, 4:] + bias`. Its Program has these nodes, each 4 columns wide:

    0  acc    source=0, columns 0..3
    1  silu   operands=(0,)
    2  acc    source=0, columns 4..7
    3  mul    operands=(1, 2)
    4  input  source=0, columns 0..3, axes=(COLUMNS,)
    5  cast   operands=(4,), to fp32
    6  add    operands=(3, 5)
    7  cast   operands=(6,), to bf16

Its one Result has `dims=(ROWS, 4)`, and a single `Piece` that stores node 7 in columns 0..3.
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

# The entries of `Node.axes`. A leading axis has its negative index in the matmul's output: -2 for
# M, and -3 onwards for the batch axes.
ROWS = -2
COLUMNS = -1  # a dimension that is flattened into the columns
LOOKUP = 0  # a dimension that is indexed by a computed value, as in `table[ids]`

# A special `source` of an "acc" node in a backward Program: the next stage's dgrad matmul, whose
# accumulator is this stage's first cotangent.
UPSTREAM_MATMUL = -1

# A shape in which a negative entry names a leading axis, and stands for that axis's run-time size.
# For example, (ROWS, 64) is M x 64.
Dims = tuple[int, ...]
ANY_SIZE = -1  # the first of a tensor's `Dims`, if it is only looked up and may have any length
Pair = tuple[int, int]  # a value for an image's height, and a value for its width

REDUCTIONS = frozenset({"sum", "prod", "amax", "amin", "logsumexp", "top"})

COPY_BLOCK = 128  # the elements along K that share a scale in a `QuantizedCopy`


class Node(NamedTuple):
    """One operation of a Program. It has a value for each row and each of `width` columns.

    `op` is either an elementwise op from `op_table.OPS`, or one of these:

      acc       the `columns` of the accumulator of matmul `source`
      input     the `columns` of the tensor argument `source`
      number    the Python scalar `source`, which may change from call to call
      constant  the value of `literal`
      column    the column indices in `columns` themselves, as `arange` gives them
      row       the row's index in the row-major flattening of `axes`
      size      the number of rows along `axes`: their sizes multiplied together
      cast      the operand converted as PyTorch does, except that fp8 saturates
      saturate  the operand rounded to the nearest integer that `dtype` holds
      sum, prod, amax, amin, logsumexp
                a reduction over the leading `axes` if there are any, and otherwise over each
                `group` adjacent columns of the operand
      top       the `keep` largest of each `group` adjacent columns, in descending order
      pick      the `columns` of a reduction's output. Only a pick may read a reduction

    For an "input", `axes` has an entry for each dimension of the tensor: the leading axis that the
    dimension follows, `COLUMNS`, `LOOKUP`, or None where its size is 1. So a bias has (COLUMNS,), a
    residual (ROWS, COLUMNS), and a per-row scale (ROWS, None). The operands of an "input" are the
    indices for its `LOOKUP` dimensions.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # indices of earlier nodes
    width: int = 1  # the number of columns. A width of 1 broadcasts
    source: int = -1  # which matmul, tensor or scalar the node reads
    axes: tuple[int | None, ...] = ()
    columns: Columns = Columns()
    group: int = 1
    keep: int = 1
    literal: str = ""  # text, so that NaN equals itself and -0.0 differs from 0.0

    @classmethod
    def reading(cls, op: str, dtype: torch.dtype, columns: Columns, **fields: Any) -> "Node":
        """Return a node that reads `columns`, and so has their width."""
        return cls(op, dtype, width=columns.width, columns=columns, **fields)

    @property
    def value(self) -> float | int:
        """The value of a "constant" node."""
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)

    @property
    def is_zero(self) -> bool:
        return self.op == "constant" and self.value == 0

    @property
    def groups(self) -> int:
        """The number of column groups that a reduction reduces separately."""
        return self.width // self.keep


class Piece(NamedTuple):
    """A node, by index, and the columns of a result that the node fills."""

    node: int
    columns: Columns


class QuantizedCopy(NamedTuple):
    """How a value of shape (..., M, N) is stored as fp8 codes, with an fp32 scale for each block.

    The codes are contiguous, and have the value's shape. If they are `transposed`, their shape is
    (..., N, M), with M padded by zeros to a multiple of `COPY_BLOCK`. A block is `block_rows` rows
    of the codes, which is 1 or `COPY_BLOCK`, by `COPY_BLOCK` columns. The scales are contiguous,
    and in the codes' orientation. Both are those of `ef.quantize` with its default scales.

    A grouped matmul may have a copy that `spans_rows` only if every offset is a multiple of
    `COPY_BLOCK`. Its copies have unspecified values for the rows past the last group.
    """

    block_rows: int
    transposed: bool
    # An infinity gets the largest code and the largest finite scale, as from `ef.quantize`.
    # Otherwise its scale is infinite and its code is NaN, so that no matmul can make it finite.
    saturates: bool = False

    @property
    def spans_rows(self) -> bool:
        """Whether a block has elements of several of the value's rows."""
        return self.transposed or self.block_rows > 1


class Result(NamedTuple):
    """One output tensor of a Program: its shape, its layout, and the nodes that fill it.

    The non-negative entries of `dims`, flattened in order, are the result's columns. Most results
    have one piece that fills all the columns; `torch.cat` gives a piece for each part.
    """

    dims: Dims
    dtype: torch.dtype
    pieces: tuple[Piece, ...]  # if empty, nothing is stored, and the tensor's strides are 0
    contiguous: bool = False  # the tensor must be contiguous, even if that makes its stores slower
    swizzled: bool = False  # each matrix of scales is stored as one row, in tiles of 128 x 4
    channels_last: bool = False
    # Set when a grouped matmul was traced with a single row, and no dimension of this result is
    # that row. `dims` alone cannot tell a single row from a broadcast.
    rowless: bool = False
    # Set for two consecutive results, with equal `dims` and equal pieces in fp32. The first holds
    # the codes of that value, and the second the scales.
    copy: QuantizedCopy | None = None

    @property
    def holds_scales(self) -> bool:
        return self.copy is not None and self.dtype is torch.float32

    @property
    def memory_order(self) -> list[int]:
        """The result's dimensions in memory, from the outermost to the innermost.

        The order is contiguous, unless a leading axis lies between two column dimensions. The
        leading axes then move outermost, so that each row's columns stay together.
        """
        if self.channels_last:
            return [0, 2, 3, 1]
        columns = [dim for dim, size in enumerate(self.dims) if size > 1]
        order = list(range(len(self.dims)))
        if not self.contiguous and columns and min(self.dims[columns[0] : columns[-1] + 1]) < 0:
            order.sort(key=lambda dim: min(self.dims[dim], 0))
        return order


class Grouping(NamedTuple):
    """How a grouped matmul divides its rows, or K, into groups that each have their own B.

    A grouped call passes *index tensors* after the Program's tensors, and `gathers` and `scatter`
    are positions among those. Position 0 always holds the groups' end offsets, so 0 is free to mean
    that there is no such index tensor.
    """

    gathers: tuple[int, ...]  # for each matmul, the index tensor that gathers the rows of A
    per_group: tuple[int, ...] = ()  # the tensor arguments with an extra first axis, for the groups
    # The index tensor that scatters the results' rows. The length of the index tensor after it is
    # the number of rows in a scattered result.
    scatter: int = 0
    scattered: int = 0  # the number of leading results that are scattered, if they have rows
    # The groups divide K, and each gives a matrix of the result (wgrad). The operands have 16 bits,
    # or else both are fp8 and every offset is a multiple of 128.
    along_k: bool = False


class ConvParams(NamedTuple):
    """The geometry of a 2-D convolution that runs as an implicit GEMM.

    A is then the input, (N, H, W, C), and B is the filter, (R, S, C / groups, O). The Program's
    rows are the output's pixels. A *tap* is one of the filter's R x S positions.
    """

    size: Pair  # of the filter: (R, S)
    stride: Pair
    dilation: Pair
    before: Pair  # padding at the top and left. Negative padding crops
    after: Pair  # padding at the bottom and right
    groups: int
    # The layout of results that have the dimensions of the convolution's output.
    channels_last: bool
    # Set for the weight's gradient (wgrad), where the pixels lie along K. B is then the output's
    # gradient, (pixels, O), and the rows are (R, S, C / groups).
    along_k: bool
    flipped: bool = False  # the taps are in reverse order, as for the input's gradient (dgrad)

    @property
    def reach(self) -> tuple[int, ...]:
        """The dilated filter's height and width: the pixels from its first tap to its last."""
        return tuple((n - 1) * step + 1 for n, step in zip(self.size, self.dilation, strict=True))

    @property
    def overlap(self) -> float:
        """How many output pixels read each input pixel, on average over those that are read."""
        return max(math.prod(self.size) / math.prod(self.stride), 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether the convolution is 1 x 1 and equal to a plain matmul over the pixels."""
        plain = self.size == self.stride == (1, 1) and self.before == self.after == (0, 0)
        return plain and self.groups == 1 and not self.along_k


@dataclass(frozen=True)
class Program:
    """An epilogue as a dataflow graph, from the accumulators and arguments to the results.

    The module's docstring explains rows, columns and sources, and has an example.
    """

    nodes: tuple[Node, ...]  # in topological order: a node's operands come before it
    results: tuple[Result, ...]
    widths: tuple[int, ...]  # N, for each matmul
    tensors: tuple[Dims, ...] = ()  # the shape of each tensor argument
    resizable: bool = False  # all columns are treated alike, so `resized` can give any other N
    grouping: Grouping | None = None  # set for a grouped matmul
    conv_params: ConvParams | None = None  # set for a convolution

    @cached_property
    def text(self) -> str:
        """The Program as canonical JSON, which represents it in compiled and exported graphs.

        Fields are stored by position, so their order in this module is part of a stored format.
        """
        fields: list[Any] = [self.nodes, self.results, self.widths, self.tensors, self.resizable]
        fields += [self.grouping, self.conv_params]
        return json.dumps(fields, separators=(",", ":"), default=dtype_name)

    @classmethod
    def from_text(cls, text: str) -> "Program":
        """Parse the JSON that `text` gives."""
        rows, outputs, widths, tensors, resizable, grouping, conv_params = frozen(json.loads(text))
        nodes = (
            node._replace(dtype=getattr(torch, str(node.dtype)), columns=Columns(*node.columns))
            for node in (Node(*row) for row in rows)
        )
        results = (
            Result(
                dims, getattr(torch, kind), tuple(Piece(n, Columns(*c)) for n, c in parts), *flags
            )
            for dims, kind, parts, *flags in outputs
        )
        results = (each._replace(copy=each.copy and QuantizedCopy(*each.copy)) for each in results)
        variants = grouping and Grouping(*grouping), conv_params and ConvParams(*conv_params)
        return cls(tuple(nodes), tuple(results), widths, tensors, resizable, *variants)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(result.dtype for result in self.results)

    def find(self, op: str) -> Iterator[tuple[int, Node]]:
        """Yield the index and the node of every node that has this `op`."""
        return ((index, node) for index, node in enumerate(self.nodes) if node.op == op)

    def shape(self, dims: Dims, rows: Sequence[Any], widths: Sequence[Any]) -> tuple[Any, ...]:
        """Return the actual shape for `dims`, given the leading axes' sizes and each matmul's N."""
        resized = {self.widths[0]: widths[0]} if self.resizable else {}
        return tuple(rows[dim + 1] if dim < 0 else resized.get(dim, dim) for dim in dims)

    def resized(self, width: int) -> "Program":
        """Return this resizable Program for N = `width`, which replaces every use of the old N."""

        def size(old_size: int) -> int:
            return width if old_size == self.widths[0] else old_size

        def stretched(columns: Columns) -> Columns:
            return columns._replace(modes=tuple((size(n), step) for n, step in columns.modes))

        nodes = (
            node._replace(
                width=size(node.width), group=size(node.group), columns=stretched(node.columns)
            )
            for node in self.nodes
        )
        results = (
            result._replace(
                dims=tuple(map(size, result.dims)),
                pieces=tuple(Piece(n, stretched(c)) for n, c in result.pieces),
            )
            for result in self.results
        )
        tensors = tuple(tuple(map(size, dims)) for dims in self.tensors)
        return replace(
            self, nodes=tuple(nodes), results=tuple(results), widths=(width,), tensors=tensors
        )

    def stored_as(self, dtypes: Sequence[torch.dtype]) -> "Program":
        """Return this Program with each result converted to the corresponding one of `dtypes`."""
        builder = Builder(self.nodes)
        results = [
            result
            if result.copy
            else result._replace(
                dtype=dtype,
                pieces=tuple(Piece(builder.store(n, dtype), c) for n, c in result.pieces),
            )
            for result, dtype in zip(self.results, dtypes, strict=True)
        ]
        return self.with_results(builder, results)

    def rewritten(self, rewrite: Callable[["Builder", int, Node], int]) -> "Program":
        """Return a new Program, built by passing every node in order through `rewrite`.

        `rewrite(builder, index, node)` receives the node's index in this Program, and the node with
        its operands already renumbered for `builder`. It adds the replacement to `builder`, and
        returns the replacement's index. Nodes that no result needs are dropped afterwards.
        """
        builder, moved = Builder(), list[int]()
        for index, node in enumerate(self.nodes):
            operands = tuple(moved[operand] for operand in node.operands)
            moved.append(rewrite(builder, index, node._replace(operands=operands)))
        results = [
            result._replace(pieces=tuple(Piece(moved[n], c) for n, c in result.pieces))
            for result in self.results
        ]
        return self.with_results(builder, results)

    def with_results(self, builder: "Builder", results: Sequence[Result]) -> "Program":
        """Return this Program with new `results`, and the nodes of `builder` that they need."""
        nodes, moved = builder.finish(piece.node for result in results for piece in result.pieces)
        renumbered = (
            result._replace(pieces=tuple(Piece(moved[n], c) for n, c in result.pieces))
            for result in results
        )
        return replace(self, nodes=nodes, results=tuple(renumbered))


def frozen(item: Any) -> Any:
    """Convert the lists in parsed JSON to tuples, recursively, so that the value is hashable."""
    return tuple(map(frozen, item)) if type(item) is list else item


def ancestors(nodes: Sequence[Node], roots: Iterable[int], stop: Any = ()) -> list[int]:
    """Return the sorted indices of `roots` and of every node that they depend on.

    A node in `stop` is included when it is reached, but its operands are not followed.
    """
    reached, pending = set(), list(roots)
    while pending:
        if (index := pending.pop()) not in reached:
            reached.add(index)
            if index not in stop:
                pending += nodes[index].operands
    return sorted(reached)


def descendants(nodes: Sequence[Node], is_root: Callable[[Node], bool], stop: Any = ()) -> set[int]:
    """Return the indices of the nodes that satisfy `is_root`, and of all that depend on them.

    A node in `stop` is left out, and dependence does not pass through it.
    """
    reached: set[int] = set()
    for index, node in enumerate(nodes):
        if index not in stop and (is_root(node) or not reached.isdisjoint(node.operands)):
            reached.add(index)
    return reached


class Builder:
    """A growing list of nodes. Its methods take and return nodes by index.

    Equal nodes are interned, so a repeated subexpression is computed once.
    """

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {node: index for index, node in enumerate(nodes)}

    def add(self, node: Node) -> int:
        """Add `node` unless an equal node exists. An elementwise node's width is inferred."""
        if node.operands and node.op != "pick" and node.op not in REDUCTIONS:
            widths = (self.nodes[operand].width for operand in node.operands)
            if (width := max(node.columns.width, *widths)) != node.width:
                node = node._replace(width=width)
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def apply(self, op: str, dtype: torch.dtype, *operands: int) -> int:
        """Add the elementwise `op` of `operands`, whose result has `dtype`."""
        return self.add(Node(op, dtype, operands))

    def pick(self, reduction: int, columns: Columns) -> int:
        """Add a node that reads `columns` of a reduction's output."""
        dtype = self.nodes[reduction].dtype
        return self.add(Node.reading("pick", dtype, columns, operands=(reduction,)))

    def constant(self, value: float, dtype: torch.dtype) -> int:
        """Add `value`, rounded to `dtype`, which must be fp32, an integer type or bool."""
        wide = torch.float64 if type(value) is float else torch.int64
        rounded = torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()
        literal = repr(rounded if dtype.is_floating_point else int(rounded))
        return self.add(Node("constant", dtype, literal=literal))

    def cast(self, operand: int, dtype: torch.dtype) -> int:
        """Add the conversion of `operand` to `dtype`, if it needs any."""
        from_dtype = self.nodes[operand].dtype
        if from_dtype == dtype:
            return operand
        # Every float type converts through fp32, so each needs only those two conversions.
        if torch.float32 not in (from_dtype, dtype) and (
            from_dtype.is_floating_point or dtype.is_floating_point
        ):
            operand = self.cast(operand, torch.float32)
        return self.apply("cast", dtype, operand)

    def masked(self, kept: int, operand: int, fill: float = 0) -> int:
        """Add a node that equals `operand` where the node `kept` is true, and `fill` elsewhere."""
        dtype = self.nodes[operand].dtype
        other = self.constant(fill, torch.float32 if dtype.is_floating_point else dtype)
        return self.apply("where", dtype, kept, operand, self.cast(other, dtype))

    def store(self, operand: int, dtype: torch.dtype) -> int:
        """Convert `operand` for storing. Unlike `cast`, this rounds and saturates to integers."""
        from_dtype = self.nodes[operand].dtype
        if dtype not in INTEGERS or from_dtype in (dtype, torch.bool):
            return self.cast(operand, dtype)
        widened = self.cast(operand, torch.float32 if from_dtype.is_floating_point else torch.int64)
        return self.apply("saturate", dtype, widened)

    def finish(self, roots: Iterable[int]) -> tuple[tuple[Node, ...], dict[int, int]]:
        """Return only the nodes that `roots` need, and a map from their old indices to the new."""
        moved = {old: new for new, old in enumerate(ancestors(self.nodes, roots))}
        if len(moved) == len(self.nodes):
            return tuple(self.nodes), moved
        nodes = (
            node._replace(operands=tuple(moved[operand] for operand in node.operands))
            for node in (self.nodes[old] for old in moved)
        )
        return tuple(nodes), moved


def is_axis(entry: Any) -> bool:
    """Whether an entry of `Node.axes` or of `Dims` names a leading axis."""
    return type(entry) is int and entry <= ROWS


class TensorType(NamedTuple):
    """A tensor's shape and dtype, which are all that tracing knows of the tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
