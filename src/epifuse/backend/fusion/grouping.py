"""Finds the matmuls that one kernel may run together: terms of a sum, or those that share an A."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node

from epifuse.backend.forms.explicit import Explicit
from epifuse.backend.forms.matmuls import Matmul
from epifuse.backend.forms.recognition import multiplies
from epifuse.backend.forms.transposed import Transposed
from epifuse.backend.graph.fp8_operators import FP8_COPIES
from epifuse.backend.graph.operations import CAST, Kind, operation_of, runs_in_a_library, users
from epifuse.backend.graph.ordering import Horizon, segment_of
from epifuse.dispatch.args.operands import MAX_MATMULS

# The matmuls of a group lie at most this many other matmuls apart. Running one earlier or later
# than the graph has it keeps its result or its operands alive for longer.
_MOST_BETWEEN = 8


class Group(NamedTuple):
    """Matmuls in the graph's order, and the one of them in whose place they would all run."""

    matmuls: tuple[Matmul, ...]
    place: Node

    @classmethod
    def of_one(cls, matmul: Matmul) -> "Group":
        return cls((matmul,), matmul.node)

    @property
    def leader(self) -> Matmul:
        """The matmul whose form decides how the call is made. Any others may be plain ones."""
        return next((each for each in self.matmuls if type(each) is not Matmul), self.matmuls[0])


def groups_of(matmuls: Sequence[Matmul]) -> list[tuple[Node, ...]]:
    """Divide `matmuls` into runs that are worth trying as one kernel, in the graph's order.

    The runs hold nodes, because fusing an earlier run replaces the operands of a later one.
    """
    by_node = {matmul.node: matmul for matmul in matmuls}
    sums, siblings = defaultdict(list), defaultdict(list)
    for matmul in matmuls:
        end = _end_of_sum(matmul.node)
        sums[end, matmul.term_form, segment_of(matmul.node)].append(matmul.node)
    runs = [run for terms in sums.values() for run in _runs(terms) if len(run) > 1]
    summed = {node for run in runs for node in run}
    for matmul in matmuls:
        if matmul.node not in summed:
            siblings[_identity(matmul.a), _form(matmul)].append(matmul.node)
    for key, nodes in [*siblings.items()]:
        if len(nodes) == 1 and (flipped := Transposed.of(by_node[nodes[0]])):
            siblings[_identity(flipped.a), _form(flipped)] += siblings.pop(key)
    by_last = [(run[-1], run) for run in runs]
    by_first = [(run[0], run) for nodes in siblings.values() for run in _runs(nodes)]
    return [run for _, run in sorted(by_last + by_first, key=lambda pair: pair[0])]


def as_group(matmuls: Sequence[Matmul]) -> Group | None:
    """Return one of the runs of `groups_of` as a Group, or None if its matmuls need each other.

    Matmuls that share an A run in the first one's place, and a sum's terms in the last one's.
    """
    if group := _sharing_a(matmuls):
        return group
    if len({_end_of_sum(matmul.node) for matmul in matmuls}) == 1:
        forms = {matmul.form for matmul in matmuls if isinstance(matmul, Explicit)}
        return Group(tuple(matmuls), matmuls[-1].node) if len(forms) <= 1 else None
    flipped = [*filter(None, map(Transposed.of, matmuls))]
    return _sharing_a(flipped) if len(flipped) == len(matmuls) else None


def _sharing_a(matmuls: Sequence[Matmul]) -> Group | None:
    first, *others = matmuls
    if any((_identity(each.a), each.form) != (_identity(first.a), first.form) for each in others):
        return None
    horizon = Horizon(first.node, [matmul.node for matmul in matmuls])
    shared = [replace(other, a=first.a) for other in others]
    if not all(horizon.reaches(node) for other in shared for node in other.inputs):
        return None
    return Group((first, *shared), first.node)


def _form(matmul: Matmul) -> tuple[object, ...]:
    return matmul.form, segment_of(matmul.node)


def _identity(node: Node) -> Hashable:
    """A key that is equal for equal views and casts, which inference graphs repeat for each use."""
    operation = operation_of(node)
    if not operation or not (operation.kind.is_whole_view or operation.target is CAST):
        return node
    return operation.target, _identity(operation.operands[0]), str(node.args[1:])


def _end_of_sum(node: Node) -> Node:
    """Follow `node` through the additions that alone read it, and return the last of them."""
    end = node
    while len(readers := [*users(node)]) == 1 and (operation := operation_of(readers[0])):
        (node,) = readers
        if operation.target is torch.ops.aten.add.Tensor and operation.arguments["alpha"] == 1:
            end = node
        elif operation.kind is not Kind.RESHAPE and operation.target is not CAST:
            break
    return end


def _runs(nodes: Sequence[Node]) -> Iterator[tuple[Node, ...]]:
    """Cut `nodes` into runs of neighbours that are short enough for one kernel."""
    run = [nodes[0]]
    for node in nodes[1:]:
        if len(run) == MAX_MATMULS or not _are_neighbours(run[0], node):
            yield tuple(run)
            run = []
        run.append(node)
    yield tuple(run)


def _are_neighbours(first: Node, last: Node) -> bool:
    """Whether only glue and a few other matmuls lie between the two nodes."""
    between, node = 0, first
    while (node := node.next) is not last:
        if runs_in_a_library(node) and node.target is not FP8_COPIES:
            between += 1
            if between > _MOST_BETWEEN or not multiplies(node):
                return False
    return True
