"""A ranking whose positions nobody reads needs no keys, which take four times as long to sort."""

from functools import partial

from epifuse.ir.graph import Builder, Node, Program

# From a ranked float back to the reduction of its key, and on to the float that went in.
_OPENING = ("ordered_float", "cast", "bitwise_right_shift", "pick")
_KEYING = ("key", "float_order")


def without_unread_keys(program: Program) -> Program:
    rankings = [_ranking(program.nodes, index) for index in range(len(program.nodes))]
    for ranking in sorted({own for own in rankings if own is not None}, reverse=True):
        plain = program.rewritten(partial(_unkeyed, program, ranking))
        if _keyed_count(plain) < _keyed_count(program):
            return without_unread_keys(plain)
    return program


def _behind(nodes: tuple[Node, ...] | list[Node], index: int, ops: tuple[str, ...]) -> int | None:
    """The node that so many first operands lead to, if they have these ops."""
    for op in ops:
        if nodes[index].op != op:
            return None
        index = nodes[index].operands[0]
    return index


def _ranking(nodes: tuple[Node, ...], index: int) -> int | None:
    """The reduction of keyed floats of which this node is a value."""
    reduction = _behind(nodes, index, _OPENING)
    if reduction is None or _behind(nodes, nodes[reduction].operands[0], _KEYING) is None:
        return None
    return reduction


def _keyed_count(program: Program) -> int:
    return sum(program.nodes[i].op == "key" for node in program.nodes for i in node.operands)


def _unkeyed(program: Program, ranking: int, builder: Builder, index: int, node: Node) -> int:
    added, nodes = builder.add(node), builder.nodes
    if _ranking(program.nodes, index) != ranking:
        return added
    pick = nodes[_behind(nodes, added, _OPENING[:-1]) or 0]
    keyed = nodes[pick.operands[0]]
    floats = _behind(nodes, keyed.operands[0], _KEYING) or 0
    plain = builder.add(keyed._replace(dtype=node.dtype, operands=(floats,)))
    return builder.pick(plain, pick.columns)
