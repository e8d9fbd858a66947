"""Drop index tracking from a top-k, max or min whose indices nothing reads.

Lowering packs each value with its index into an int64 key (see `bit_ops.key`). Keys take four times
as long to sort as plain floats.
"""

from functools import partial

from epifuse.ir.graph import Builder, Node, Program

# The chains of first operands that lead from an output value back to the reduction over keys, and
# from that reduction's operand back to the input float.
_UNPACK_OPS = ("ordered_float", "cast", "bitwise_right_shift", "pick")
_PACK_OPS = ("key", "float_order")


def without_unread_keys(program: Program) -> Program:
    """Return `program` with plain floats in each keyed reduction whose indices are unused."""
    reductions = [_keyed_reduction(program.nodes, index) for index in range(len(program.nodes))]
    for reduction in sorted({index for index in reductions if index is not None}, reverse=True):
        plain = program.rewritten(partial(_without_keys, program, reduction))
        if _keyed_count(plain) < _keyed_count(program):
            return without_unread_keys(plain)
    return program


def _follow(nodes: tuple[Node, ...] | list[Node], index: int, ops: tuple[str, ...]) -> int | None:
    """Follow first operands from node `index` through `ops`. Return None if an op differs."""
    for op in ops:
        if nodes[index].op != op:
            return None
        index = nodes[index].operands[0]
    return index


def _keyed_reduction(nodes: tuple[Node, ...], index: int) -> int | None:
    """Return the reduction over keys from which node `index` unpacks a float, if there is one."""
    reduction = _follow(nodes, index, _UNPACK_OPS)
    if reduction is None or _follow(nodes, nodes[reduction].operands[0], _PACK_OPS) is None:
        return None
    return reduction


def _keyed_count(program: Program) -> int:
    """Count the uses of "key" nodes."""
    return sum(program.nodes[i].op == "key" for node in program.nodes for i in node.operands)


def _without_keys(
    program: Program, reduction: int, builder: Builder, index: int, node: Node
) -> int:
    """A rewrite that takes the values of the keyed `reduction` from a reduction over floats."""
    added, nodes = builder.add(node), builder.nodes
    if _keyed_reduction(program.nodes, index) != reduction:
        return added
    pick = nodes[_follow(nodes, added, _UNPACK_OPS[:-1]) or 0]
    keyed = nodes[pick.operands[0]]
    floats = _follow(nodes, keyed.operands[0], _PACK_OPS) or 0
    plain = builder.add(keyed._replace(dtype=node.dtype, operands=(floats,)))
    return builder.pick(plain, pick.columns)
