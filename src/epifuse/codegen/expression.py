"""Writes IR nodes as CUDA statements. Node `i` becomes the variable `v{i}`."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from epifuse.codegen.cuda_text import CUDA_TYPES, template
from epifuse.codegen.kernel_source import ParamsStruct
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import Node
from epifuse.ir.op_table import OPS
from epifuse.plan.problem.addressing import Access


class Where(NamedTuple):
    """CUDA expressions for the position of the current element, which must be in bounds."""

    batch: str
    row: str
    col: Callable[[Columns], str]  # the column that a precomputed column map assigns to the element


def columns_type(columns: Columns) -> str:
    """Return the CUDA type that applies the column map `columns`."""
    modes = [value for size, stride in columns.modes or ((1, 0),) for value in (stride, size)]
    return template("Columns", columns.offset, *modes[:-1])


def column_at(columns: Columns, index: str) -> str:
    """Return an expression for the column that `columns` maps the expression `index` to."""
    if not columns.modes:
        return str(columns.offset)
    if columns == Columns.run(columns.width):
        return index
    return f"{columns_type(columns)}::at({f'i64({index})' if columns.last >= 2**30 else index})"


def reducer_type(node: Node) -> str:
    """Return the CUDA type that holds the running state of the reduction `node`."""
    sizes = (node.keep, (node.keep - 1).bit_length()) if node.op == "top" else ()
    return template(node.op.capitalize(), CUDA_TYPES[node.dtype], *sizes)


@dataclass(frozen=True)
class Expressions:
    """Writes the nodes of one kernel, and adds the fields that they read to `params`.

    The nodes in `approximated` use their fast approximations. `accesses` describes each view.
    """

    nodes: tuple[Node, ...]
    approximated: Collection[int]
    accesses: Sequence[Access]
    params: ParamsStruct

    def __post_init__(self) -> None:
        for view, access in enumerate(self.accesses):
            if access.swizzled_axis is not None:
                self.params.swizzle(view, access.swizzled_axis)

    def scatter_index(self, view: int) -> str:
        """Return the object that maps each row of the result `view` to its row in memory."""
        return self.params.row_index("scatter", self.accesses[view].index_dtype)

    def type(self, index: int) -> str:
        return CUDA_TYPES[self.nodes[index].dtype]

    def name(self, index: int) -> str:
        """Return the variable that holds a node, or a literal if the node is a constant."""
        return _literal(self.nodes[index]) if self.nodes[index].op == "constant" else f"v{index}"

    def statements(
        self, indices: Iterable[int], where: Where, precomputed: Mapping[int, str]
    ) -> list[str]:
        """Return a declaration for each node in `indices`, in dependency order.

        `precomputed` gives the expression of each node whose value is already available.
        """
        return [
            f"const {self.type(i)} v{i} = {precomputed.get(i) or self.expression(i, where)};"
            for i in sorted(indices)
            if self.nodes[i].op != "constant"
        ]

    def offset(self, view: int, strides: str, where: Where, columns: Columns) -> str:
        """Return the offset of an element in `view`.

        A column stride of 1 is left out, so that neighbouring elements share one address register.
        """
        if self.accesses[view].adjacent:
            return f"{strides}.at({where.batch}, {where.row}, 0) + {where.col(columns)}"
        return f"{strides}.at({where.batch}, {where.row}, {where.col(columns)})"

    def expression(self, index: int, where: Where) -> str:
        """Return the expression that computes a node from the variables of its operands."""
        node = self.nodes[index]
        operands = [self.name(operand) for operand in node.operands]
        match node.op:
            case "number":
                return self.params.number(node.source, node.dtype)
            case "column":
                return where.col(node.columns)
            case "row":
                start, strides = self.params.position(node.source)
                return f"{start} + {strides}.at({where.batch}, {where.row}, 0)"
            case "input" if self.accesses[node.source].by_value:
                return f"cast<{self.type(index)}>({self.params.scalar(node.source, node.dtype)})"
            case "input":
                data, strides = self.params.tensor(node.source, node.dtype)
                terms = [self.offset(node.source, strides, where, node.columns)]
                for position, operand in enumerate(operands):
                    terms.append(
                        f"{operand} * {self.params.lookups(node.source, len(operands))}[{position}]"
                    )
                return f"{data}[{' + '.join(terms)}]"
            case "cast" if self._rounds_an_accumulator(node):
                return f"cast_accumulator<{self.type(index)}>({operands[0]})"
            case "cast" | "saturate":
                return f"{node.op}<{self.type(index)}>({operands[0]})"
        op = OPS[node.op]
        return (op.fast_cuda if index in self.approximated else op.cuda).format(*operands)

    def _rounds_an_accumulator(self, cast: Node) -> bool:
        source = self.nodes[cast.operands[0]]
        return source.op == "acc" and cast.dtype in (torch.bfloat16, torch.float16)


def _literal(node: Node) -> str:
    value = node.value
    if node.dtype != torch.float32:
        # C++ has no literal for the lowest int64, only the negation of one that overflows.
        return f"{CUDA_TYPES[node.dtype]}({value if value > -(2**63) else '1ull << 63'})"
    if math.isnan(value):
        return "__uint_as_float(0x7FFFFFFF)"
    if math.isinf(value):
        return f"__uint_as_float({'0x7F800000' if value > 0 else '0xFF800000'})"
    return f"({value!r}f)" if math.copysign(1, value) < 0 else f"{value!r}f"
