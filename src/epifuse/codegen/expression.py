"""A Program's nodes as CUDA statements. Node `i` is the variable `v{i}`."""

import math
from collections.abc import Callable, Iterable

import torch

from epifuse.codegen.source import input_name, number_name
from epifuse.codegen.text import CUDA_TYPES
from epifuse.plan.epilogue import EpilogueSpec
from epifuse.program.analysis import approximated_nodes
from epifuse.program.graph import Node
from epifuse.program.table import OPS


def variable(epilogue: EpilogueSpec, index: int) -> str:
    """How an expression names a node. Constants are written out."""
    node = epilogue.program.nodes[index]
    return _literal(node) if node.op == "constant" else f"v{index}"


def define(epilogue: EpilogueSpec, index: int, expression: str) -> str:
    return f"const {CUDA_TYPES[epilogue.program.nodes[index].dtype]} v{index} = {expression};"


def statements(
    epilogue: EpilogueSpec, indices: Iterable[int], read: Callable[[int], str]
) -> list[str]:
    """`read` says where the accumulator and the tensors in memory are found."""
    nodes = epilogue.program.nodes
    by_value = {item.node for item in epilogue.inputs if item.by_value}
    lines = []
    for index in indices:
        node = nodes[index]
        operands = [variable(epilogue, operand) for operand in node.operands]
        if node.op == "constant":
            continue
        if node.op == "number":
            expression = f"params.{number_name(node.source)}"
        elif index in by_value:
            expression = f"cast<{CUDA_TYPES[node.dtype]}>(params.{input_name(index)})"
        elif node.op in ("acc", "input"):
            expression = read(index)
        elif node.op in ("cast", "saturate"):
            expression = f"{node.op}<{CUDA_TYPES[node.dtype]}>({operands[0]})"
        else:
            op = OPS[node.op]
            form = op.fast_cuda if index in approximated_nodes(epilogue.program) else op.cuda
            expression = form.format(*operands)
        lines.append(define(epilogue, index, expression))
    return lines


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
