"""Chooses where to cut a Region: which members the fused kernel computes, and which Inductor does.

Both sides are limited by memory traffic, so the cut that moves the fewest bytes is a minimum cut.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import networkx
from torch.fx import Node

from epifuse.backend.fusion.regions import Region
from epifuse.backend.graph.operations import (
    Kind,
    element_count,
    needs_memory,
    operation_of,
    shape,
    size_bytes,
    users_through_views,
    value,
    viewed,
)
from epifuse.backend.graph.sizes import product
from epifuse.plan.epilogue.partition import MAX_GROUP

# A kernel's launch costs about as much time as moving this many bytes.
LAUNCH_BYTES = 8 * 2**20
# An epilogue's loads and stores overlap the matmul, so they cost about this share of Inductor's.
_FUSED_SHARE = 0.4
# Inductor keeps a row of up to this many columns in registers, and loops twice over a wider one. On
# an H200, the loops take as long as moving these further bytes for each element.
_PERSISTENT_COLUMNS = 1024
_LOOP_BYTES, _WELFORD_BYTES = 1.5, 9


class _Charge(NamedTuple):
    """Bytes that move if one of `if_fused` is fused, and one of `if_left` is left to Inductor.

    An empty collection is no condition.
    """

    size_bytes: float
    if_fused: Collection[Node] = ()
    if_left: Collection[Node] = ()
    is_inductors: bool = True  # Inductor's kernels move the bytes, and not the fused kernel


class Cuts:
    """The ways to cut one Region."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._matmuls = frozenset(matmul.node for matmul in region.group.matmuls)
        self._operations = {node: operation_of(node) for node in region.members}
        # Whole views move no bytes, and follow the member that they show.
        self._nodes = [node for node in region.members if viewed(node) is node]
        self._charges = [*self._storing(), *self._loading(), *self._reducing()]

    def candidates(self) -> list[frozenset[Node]]:
        """Return the cheapest cuts under ever stricter limits, as the members that each fuses.

        Traffic does not show what reductions cost a kernel, so the planner must compare these.
        """
        reductions = [node for node in self._nodes if self._kind(node) is Kind.REDUCTION]
        wide = [node for node in reductions if self._is_wide(node)]
        limits = [(), self._spreading(wide), reductions]
        cuts = (self._cheapest(left) for left in dict.fromkeys(map(frozenset, limits)))
        return [*dict.fromkeys([*cuts, self._matmuls])]

    def inductor_bytes(self, fused: Collection[Node]) -> float:
        """Return the traffic of the kernels that Inductor would generate for the other members."""
        return sum(
            charge.size_bytes
            for charge in self._charges
            if charge.is_inductors
            and (not charge.if_fused or any(node in fused for node in charge.if_fused))
            and (not charge.if_left or any(node not in fused for node in charge.if_left))
        )

    def _kind(self, node: Node) -> Kind | None:
        return (operation := self._operations[node]) and operation.kind

    def _is_wide(self, reduction: Node) -> bool:
        """Whether the reduction spans several tiles' columns or rows."""
        operation = self._operations[reduction]
        assert operation
        group = product(shape(operation.operands[0])[dim] for dim in operation.dims)
        return not self._region.spans_rows(reduction) or group.hint > MAX_GROUP

    def _spreading(self, reductions: Collection[Node]) -> list[Node]:
        """Return the members that apply one of `reductions` to the elements, as a norm does."""
        small, spreading = {node: element_count(node) for node in reductions}, []
        for node in self._region.members:
            counts = [small[each] for each in self._region.member_operands(node) if each in small]
            if counts and element_count(node) > max(counts):
                spreading.append(node)
            elif counts:
                small[node] = max(counts)
        return spreading

    def _storing(self) -> Iterator[_Charge]:
        """Yield what it costs to store each member, and for Inductor to read it back."""
        stored = []
        for node in self._nodes:
            size, readers = size_bytes(node), [*users_through_views(node)]
            inside = [reader for reader in readers if reader in self._region.members]
            has_later_glue = any(self._region.refusals.get(reader) for reader in readers)
            # Inductor stores a value that has many sources, and would compute any other again.
            is_stored = needs_memory(node) or (has_later_glue and self._has_many_sources(node))
            computing = [reader for reader in inside if self._computes(reader)]
            if is_stored:
                yield _Charge(_FUSED_SHARE * size, [node], is_inductors=False)
                if self._kind(node) is not Kind.SLICE:
                    stored.append(node)
                    yield _Charge(size, if_left=[node])
            elif has_later_glue:
                yield _Charge(_FUSED_SHARE * size, [node], is_inductors=False)
                yield _Charge(size, [node])
                continue
            elif inside:
                yield _Charge(_FUSED_SHARE * size, [node], inside, is_inductors=False)
            if computing:
                yield _Charge(size, [node], computing)
        if stored:
            yield _Charge(LAUNCH_BYTES, if_left=stored)

    def _computes(self, member: Node) -> bool:
        """Whether Inductor would read the member's operand. A slice may only be passed on."""
        if self._kind(member) is not Kind.SLICE:
            return True
        inside = (each for each in users_through_views(member) if each in self._region.members)
        return any(map(self._computes, inside))

    def _has_many_sources(self, node: Node) -> bool:
        sources = self._region.operands[self._region.term(node)]
        return sum(element_count(source) == element_count(node) for source in sources) > 1

    def _loading(self) -> Iterator[_Charge]:
        """Yield what it costs each side to read the tensors that are not members."""
        readers = defaultdict(list)
        for node in self._nodes:
            for loaded in self._region.loaded_by(node):
                readers[viewed(loaded)].append(node)
        for loaded, nodes in readers.items():
            yield _Charge(_FUSED_SHARE * size_bytes(loaded), nodes, is_inductors=False)
            yield _Charge(size_bytes(loaded), if_left=nodes)

    def _reducing(self) -> Iterator[_Charge]:
        """Yield the cost of the further kernels that wide reductions take."""
        wide = [n for n in self._nodes if self._kind(n) is Kind.REDUCTION and self._is_wide(n)]
        over_rows = [node for node in wide if not self._region.spans_rows(node)]
        if wide:
            yield _Charge(LAUNCH_BYTES / 2, wide, is_inductors=False)
        for node in wide:
            if node not in over_rows:
                yield _Charge(self._rereading_bytes(node), if_left=[node])
        if over_rows:
            # Inductor reads the elements once more, and reduces them in two steps.
            sources = (self._region.member_operands(node)[0] for node in over_rows)
            elements = max(map(element_count, sources))
            itemsize = value(self._region.group.place).dtype.itemsize
            yield _Charge(elements * itemsize + LAUNCH_BYTES, if_left=over_rows)

    def _rereading_bytes(self, reduction: Node) -> float:
        """Return what Inductor's kernel for a reduction along rows costs beyond its traffic."""
        operation, (source,) = self._operations[reduction], self._region.member_operands(reduction)
        assert operation
        is_looped = element_count(source) > _PERSISTENT_COLUMNS * element_count(reduction)
        is_variance = "var" in operation.target.name()
        # A mean and its variance are two nodes, which share the cost.
        per_element = (_WELFORD_BYTES / 2 if is_variance else _LOOP_BYTES) if is_looped else 0
        return per_element * element_count(source)

    def _cheapest(self, left: Collection[Node]) -> frozenset[Node]:
        """Return the fused side of the minimum cut that leaves at least `left` to Inductor."""
        if len(self._nodes) == len(self._matmuls):
            return self._matmuls
        graph = networkx.DiGraph()  # an edge with no capacity is never cut
        graph.add_nodes_from(("fused", "left"))
        graph.add_edges_from(("fused", node) for node in self._matmuls)
        graph.add_edges_from((node, "left") for node in left)
        for node in self._region.members:
            graph.add_edges_from((node, operand) for operand in self._region.member_operands(node))
        for index, charge in enumerate(self._charges):
            start, end = (index, "start"), (index, "end")
            graph.add_edge(start, end, capacity=math.ceil(charge.size_bytes))
            graph.add_edges_from((node, start) for node in [*charge.if_fused] or {"fused"})
            graph.add_edges_from((end, node) for node in [*charge.if_left] or {"left"})
        # Of equally cheap cuts, take the one that fuses least: the nodes that the flow can reach.
        residual = networkx.algorithms.flow.boykov_kolmogorov(graph, "fused", "left")
        unsaturated = networkx.subgraph_view(
            residual, filter_edge=lambda u, v: residual[u][v]["flow"] < residual[u][v]["capacity"]
        )
        return frozenset(networkx.descendants(unsaturated, "fused") & {*self._nodes})
