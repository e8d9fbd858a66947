"""Products of int8 operands that go straight to integers, and so are never rounded to fp32."""

from collections.abc import Collection

import torch

from epifuse.program.graph import Builder, Node, Program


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
