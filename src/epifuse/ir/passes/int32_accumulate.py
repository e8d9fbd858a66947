"""Keep an int8 matmul's accumulator in int32 when the epilogue converts it to an integer.

An accumulator is normally read as fp32, which would round sums beyond 2^24.
"""

from collections.abc import Collection

import torch

from epifuse.ir.graph import Builder, Node, Program, Result

_ROUNDING_OPS = frozenset({"round", "floor", "ceil", "trunc", "sign"})
# From integers, these ops give integers of about the same size. Multiplication and long sums are
# left out, because they soon outgrow int32.
_INTEGRAL_OPS = frozenset(
    {"acc", "cast", "add", "sub", "neg", "abs", "maximum", "minimum", "where"}
    | {"amax", "amin", "top", "pick"}
)


def are_integral(program: Program, results: Collection[Result]) -> bool:
    """Whether `results` hold only integers, given that the accumulators of `program` do.

    A float tensor or a run-time scalar may hold a fraction in some call, so neither counts.
    """
    integral: list[bool] = []
    for node in program.nodes:
        if not node.dtype.is_floating_point or node.op in _ROUNDING_OPS:
            integral.append(True)
        elif node.op == "constant":
            integral.append(float(node.value).is_integer())
        else:
            integral.append(
                node.op in _INTEGRAL_OPS and all(integral[index] for index in node.operands)
            )
    return all(integral[piece.node] for result in results for piece in result.pieces)


def with_int32_accumulators(program: Program, sources: Collection[int]) -> Program:
    """Read the int8 matmuls in `sources` as int32, if any is converted to int32 or int64.

    Those conversions then skip fp32. Otherwise, `program` itself is returned.
    """

    def is_accumulator(index: int) -> bool:
        return program.nodes[index].op == "acc" and program.nodes[index].source in sources

    def converts(index: int) -> bool:
        node = program.nodes[index]
        wide = node.dtype in (torch.int32, torch.int64)
        return node.op in ("cast", "saturate") and wide and is_accumulator(node.operands[0])

    def rewrite(builder: Builder, index: int, node: Node) -> int:
        if is_accumulator(index):
            return builder.cast(builder.add(node._replace(dtype=torch.int32)), torch.float32)
        if converts(index):
            return builder.cast(builder.nodes[node.operands[0]].operands[0], node.dtype)
        return builder.add(node)

    needed = sources and any(map(converts, range(len(program.nodes))))
    return program.rewritten(rewrite) if needed else program


def int32_sources(nodes: Collection[Node]) -> set[int]:
    """Return the indices of the matmuls whose accumulators `nodes` read as int32."""
    return {node.source for node in nodes if node.op == "acc" and node.dtype == torch.int32}
