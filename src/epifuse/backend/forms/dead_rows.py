"""Checks an epilogue for the *dead rows* of a grouped matmul, which lie past the last group.

A fused kernel stores zeros there, and leaves them out of reductions. PyTorch leaves them
uninitialized in the product, so a value that follows from the product may be anything. But a model
may mask the product, and what it then computes for those rows must come out as zero.
"""

import enum

import torch

from epifuse.backend.graph.roles import Unfusable
from epifuse.ir.graph import Node, Program
from epifuse.ir.op_table import OPS
from epifuse.ir.passes.grouping import is_over_rows


class _Varying(enum.Enum):
    UNDEFINED = enum.auto()  # it follows from uninitialized memory
    UNKNOWN = enum.auto()  # it has a value that only the call knows


# What PyTorch computes for a dead row. A number holds wherever the value is defined.
_State = float | _Varying
_HARMLESS = (0, _Varying.UNDEFINED)


def check_dead_rows(program: Program) -> None:
    """Raise `Unfusable` unless PyTorch's dead rows are undefined or zero, in every result."""
    states: list[_State] = []
    for node in program.nodes:
        states.append(_state(program, node, [states[operand] for operand in node.operands]))
    stored = (states[piece.node] for result in program.results for piece in result.pieces)
    if any(state not in _HARMLESS for state in stored):
        raise Unfusable("it gives a value to the rows past the last group")


def _state(program: Program, node: Node, operands: list[_State]) -> _State:
    if node.op == "size" or (
        is_over_rows(node) and (node.op != "sum" or operands[0] not in _HARMLESS)
    ):
        raise Unfusable("it counts the rows past the last group")
    if node.op == "acc" or is_over_rows(node):  # a sum has no dead rows, so nothing depends on it
        return _Varying.UNDEFINED
    if node.op == "constant":
        return node.value
    if node.op == "where" and operands[0] is not _Varying.UNDEFINED:
        defined = {*operands[1:]} - {_Varying.UNDEFINED}
        return _Varying.UNKNOWN if len(defined) > 1 else next(iter(defined), _Varying.UNDEFINED)
    if _Varying.UNDEFINED in operands:
        return _Varying.UNDEFINED
    keeps_zero = node.op in ("cast", "div", "pick", "sum", "amax", "amin") and operands[0] == 0
    if keeps_zero or (node.op == "mul" and 0 in operands):
        return 0
    if node.op not in OPS or _Varying.UNKNOWN in operands:
        return _Varying.UNKNOWN
    dtypes = (program.nodes[operand].dtype for operand in node.operands)
    pairs = zip(operands, dtypes, strict=True)
    tensors = [torch.tensor(number, dtype=dtype, device="cpu") for number, dtype in pairs]
    return OPS[node.op].evaluate(*tensors).item()
