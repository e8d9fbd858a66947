"""Reorders a sum of fp8 and 16-bit matmuls, such as a frozen layer and its LoRA tail.

The two kinds cannot share a kernel, so one must load the other's result. A tail is bound by memory,
while a large matmul hides its epilogue's traffic. So the 16-bit terms are summed first, and the fp8
terms last, in the kernel that then also runs the activation.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from epifuse.backend.forms.recognition import multiplies
from epifuse.backend.graph.edits import call, dependents_before, size_node
from epifuse.backend.graph.fp8_operators import FP8_COPIES, FP8_MM
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    operation_of,
    runs_in_a_library,
    shape,
    users,
    value,
)
from epifuse.backend.graph.ordering import number_segments, segment_of
from epifuse.formats.numerics.recipes import VALUE_DTYPES

aten = torch.ops.aten


def sum_fp8_terms_last(graph: Graph) -> None:
    number_segments(graph)
    sums, siblings = defaultdict(list), defaultdict(list)
    for node in graph.nodes:
        if node.target in (FP8_MM, aten.mm.default):
            sums[_total_of(node), shape(node), value(node).dtype].append(node)
    for terms in sums.values():
        if len({term.target for term in terms}) > 1 and _may_wait(terms[:-1], terms[-1]):
            for node in _reorder(terms):
                siblings[node.args[0]].append(node)
    # Q, K and V can only share a kernel if all their tails have run.
    for *earlier, last in map(sorted, siblings.values()):
        if earlier and _may_wait(earlier, last):
            for node in dependents_before(earlier, last):
                last.prepend(node)


def _total_of(term: Node) -> Node:
    """Follow `term` as far as nothing else reads it, and each of its elements is added once."""
    node = term
    while len(readers := [*users(node)]) == 1 and (operation := operation_of(readers[0])):
        (reader,) = readers
        is_added = operation.target is aten.add.Tensor and operation.arguments["alpha"] == 1
        is_added_once = is_added and len(operation.operands) == 2 and shape(reader) == shape(node)
        is_passed_on = operation.kind is Kind.RESHAPE or operation.target is CAST
        if not (is_added_once or is_passed_on) or value(reader).dtype not in VALUE_DTYPES:
            break
        node = reader
    return node


def _may_wait(nodes: Sequence[Node], last: Node) -> bool:
    """Whether only glue, quantizers and unrelated matmuls lie between `nodes` and `last`."""
    waiting, node = set(dependents_before(nodes, last)).difference(nodes), nodes[0]
    while (node := node.next) is not last:
        is_unrelated = node not in waiting and multiplies(node)
        if runs_in_a_library(node) and not (is_unrelated or node.target is FP8_COPIES):
            return False
    is_read = not waiting.union(nodes).isdisjoint(last.all_input_nodes)
    return not is_read and segment_of(nodes[0]) == segment_of(last)


def _reorder(terms: Sequence[Node]) -> list[Node]:
    """Put the whole sum in the last term's place, and zeros in the others'. Return the fp8 ones."""
    readers, place = {term: [*term.users] for term in terms}, terms[-1].next
    in_fp8 = [term for term in terms if term.target is FP8_MM]
    sizes = [size_node(terms[0], size.expr) for size in shape(terms[0])]
    options = {"dtype": value(terms[0]).dtype, "device": value(terms[0]).device}
    zeros = call(terms[0], aten.full.default, sizes, 0, **options)
    for term in in_fp8:
        place.prepend(term)
    ordered = [*(term for term in terms if term not in in_fp8), *in_fp8]
    total = functools.reduce(functools.partial(call, place, aten.add.Tensor), ordered)
    for term in terms:
        for reader in readers[term]:
            reader.replace_input_with(term, total if term is terms[-1] else zeros)
    return in_fp8
