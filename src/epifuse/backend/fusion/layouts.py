"""Keeps the number of tokens out of a kernel's source, so that a new length needs no new kernel.

A kernel has the distance between its groups of columns as a constant. In a contiguous tensor of
shape (heads, tokens, features), that distance depends on the tokens.
"""

from epifuse.backend.fusion.regions import Term
from epifuse.backend.graph.operations import memory_order, shape
from epifuse.backend.graph.sizes import ONE


def has_fixed_column_strides(term: Term) -> bool:
    """Whether no dimension of a varying size lies between two column dimensions in memory."""
    sizes, order = shape(term.node), memory_order(term.node)
    places = [i for i, dim in enumerate(order) if not term.roles[dim] and sizes[dim] != ONE]
    return not places or all(sizes[dim].is_static for dim in order[places[0] : places[-1]])


def stored_order(term: Term) -> tuple[int, ...]:
    """Return the dimensions of a result from the outermost to the innermost, as a kernel stores it.

    If that is not the order which the graph expects, Inductor copies the result.
    """
    order = memory_order(term.node)
    if has_fixed_column_strides(term):
        return order
    return tuple(sorted(order, key=lambda dim: not term.roles[dim]))
