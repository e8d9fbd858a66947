"""Puts a graph back as it was if a rewrite fails midway, so that Inductor can still compile it."""

import contextlib
from collections.abc import Iterator

from torch.fx import Graph, Node
from torch.fx.node import map_arg

_ENDS = ("placeholder", "output")  # no rewrite adds or erases these nodes


@contextlib.contextmanager
def undone_on_error(graph: Graph) -> Iterator[None]:
    """If the block raises an error, restore `graph` before passing the error on."""
    output = graph.output_node()
    saved = [(node, node.target, node.args, node.kwargs, node.meta.copy()) for node in graph.nodes]
    try:
        yield
    except Exception:
        edited = [node for node in graph.nodes if node.op not in _ENDS]
        restored: dict[Node, Node] = {}  # an erased node cannot be inserted again
        with graph.inserting_before(output):
            for node, target, args, kwargs, meta in saved:
                own = (
                    node if node.op in _ENDS else graph.create_node(node.op, target, name=node.name)
                )
                own.args, own.kwargs = map_arg((args, kwargs), restored.__getitem__)
                own.meta, restored[node] = meta, own
        for node in edited:
            node.args, node.kwargs = (), {}
        for node in edited:
            graph.erase_node(node)
        raise
