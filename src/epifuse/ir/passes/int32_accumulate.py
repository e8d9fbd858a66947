"""Products of int8 operands that go straight to integers, and so are never rounded to fp32."""

from collections.abc import Collection

import torch

from epifuse.ir.graph import Builder, Node, Program, Result

_ROUNDING_OPS = frozenset({"round", "floor", "ceil", "trunc", "sign"})
# These give whole numbers of about their operands' size. A product or a long sum is left out,
# because it soon outgrows int32.
_WHOLE_PRESERVING_OPS = frozenset(
    {"acc", "cast", "add", "sub", "neg", "abs", "maximum", "minimum", "where"}
    | {"amax", "amin", "top", "pick"}
)


def are_whole(program: Program, results: Collection[Result]) -> bool:
    """Whether `results` hold only whole numbers, given that the products of `program` do.

    A float tensor or a run-time number may hold a fraction in some call, so neither is whole.
    """
    whole: list[bool] = []
    for node in program.nodes:
        if not node.dtype.is_floating_point or node.op in _ROUNDING_OPS:
            whole.append(True)
        elif node.op == "constant":
            whole.append(float(node.value).is_integer())
        else:
            whole.append(
                node.op in _WHOLE_PRESERVING_OPS and all(whole[index] for index in node.operands)
            )
    return all(whole[piece.node] for result in results for piece in result.pieces)


def with_whole_sums(program: Program, sources: Collection[int]) -> Program:
    """`sources` are the int8 products. If one is taken as an integer, they all become int32."""

    def is_sum(index: int) -> bool:
        return program.nodes[index].op == "acc" and program.nodes[index].source in sources

    def converts(index: int) -> bool:
        node = program.nodes[index]
        wide = node.dtype in (torch.int32, torch.int64)
        return node.op in ("cast", "saturate") and wide and is_sum(node.operands[0])

    def rewrite(builder: Builder, index: int, node: Node) -> int:
        if is_sum(index):
            return builder.cast(builder.add(node._replace(dtype=torch.int32)), torch.float32)
        if converts(index):
            return builder.cast(builder.nodes[node.operands[0]].operands[0], node.dtype)
        return builder.add(node)

    needed = sources and any(map(converts, range(len(program.nodes))))
    return program.rewritten(rewrite) if needed else program


def whole_sources(nodes: Collection[Node]) -> set[int]:
    return {node.source for node in nodes if node.op == "acc" and node.dtype == torch.int32}
