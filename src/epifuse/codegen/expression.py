"""Nodes as CUDA statements. Node `i` is the variable `v{i}`."""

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
    """Expressions for the element that is being computed. It must lie inside the matrix."""

    batch: str
    row: str
    col: Callable[[Columns], str]  # the column that a map gives it


def columns_type(columns: Columns) -> str:
    modes = [number for size, stride in columns.modes or ((1, 0),) for number in (stride, size)]
    return template("Columns", columns.offset, *modes[:-1])


def column_at(columns: Columns, index: str) -> str:
    if not columns.modes:
        return str(columns.offset)
    if columns == Columns.run(columns.width):
        return index
    return f"{columns_type(columns)}::at({f'i64({index})' if columns.last >= 2**30 else index})"


def reducer_type(node: Node) -> str:
    sizes = (node.keep, (node.keep - 1).bit_length()) if node.op == "top" else ()
    return template(node.op.capitalize(), CUDA_TYPES[node.dtype], *sizes)


@dataclass(frozen=True)
class Expressions:
    nodes: tuple[Node, ...]
    approximated: Collection[int]
    accesses: Sequence[Access]
    params: ParamsStruct

    def __post_init__(self) -> None:
        for view, access in enumerate(self.accesses):
            if access.swizzled_axis is not None:
                self.params.swizzle(view, access.swizzled_axis)

    def places(self, view: int) -> str:
        """Of a result's rows."""
        return self.params.row_index("scatter", self.accesses[view].index_dtype)

    def type(self, index: int) -> str:
        return CUDA_TYPES[self.nodes[index].dtype]

    def name(self, index: int) -> str:
        """Constants are written out."""
        return _literal(self.nodes[index]) if self.nodes[index].op == "constant" else f"v{index}"

    def statements(
        self, indices: Iterable[int], where: Where, given: Mapping[int, str]
    ) -> list[str]:
        """`given` has the nodes that are found elsewhere."""
        return [
            f"const {self.type(i)} v{i} = {given.get(i) or self.expression(i, where)};"
            for i in sorted(indices)
            if self.nodes[i].op != "constant"
        ]

    def offset(self, view: int, strides: str, where: Where, columns: Columns) -> str:
        """With a stride of 1 known, neighbouring elements share one address register."""
        if self.accesses[view].adjacent:
            return f"{strides}.at({where.batch}, {where.row}, 0) + {where.col(columns)}"
        return f"{strides}.at({where.batch}, {where.row}, {where.col(columns)})"

    def expression(self, index: int, where: Where) -> str:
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
                for place, operand in enumerate(operands):
                    terms.append(
                        f"{operand} * {self.params.lookups(node.source, len(operands))}[{place}]"
                    )
                return f"{data}[{' + '.join(terms)}]"
            case "cast" | "saturate":
                return f"{node.op}<{self.type(index)}>({operands[0]})"
        op = OPS[node.op]
        return (op.fast_cuda if index in self.approximated else op.cuda).format(*operands)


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
