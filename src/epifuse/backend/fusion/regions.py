"""Grows the `Region` around a group of matmuls: every node that their epilogue could compute."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from epifuse.backend.fusion.grouping import Group
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    Operation,
    element_count,
    needs_memory,
    nodes_in,
    operation_of,
    producing_call,
    runs_in_a_library,
    shape,
    size_bytes,
    users,
    users_through_views,
    value,
    viewed,
)
from epifuse.backend.graph.ordering import Horizon, segment_of
from epifuse.backend.graph.roles import Roles, Unfusable, operand_roles, result_roles
from epifuse.backend.graph.sizes import ONE
from epifuse.formats.numerics.dtypes import STORABLE

_16_BIT_FLOATS = (torch.bfloat16, torch.float16)
_MOST_MEMBERS = 200
_MOST_PRODUCERS = 12  # the longest chain of producers that a region takes in
_MOST_SOURCE_DEPTH = 6
_BROADCAST_ALLOWANCE = 1.25  # for the rows' and columns' values that come with a full-size source


class Term(NamedTuple):
    """A node, as an epilogue reads it. In a square matrix, one vector may have either role."""

    node: Node
    roles: Roles


class Region:
    """The matmuls of `group`, and all that one kernel could compute from them.

    Attributes:
        members: The matmuls and the nodes that depend on them, in the graph's order, with their
            roles.
        operands: The operands of each member, and of each *producer*: a node that does not depend
            on the matmuls, but is cheaper to compute in the epilogue than to store. A Term that has
            no entry is a tensor that the epilogue loads.
        refusals: Why each node that reads a member is not one.
    """

    def __init__(self, group: Group, excluded: Mapping[Node, str]) -> None:
        """`excluded` has nodes that must stay out of the region, with the reasons."""
        self.group, self._excluded = group, excluded
        self.members: dict[Node, Roles] = {}
        self.operands: dict[Term, dict[Node, Term]] = {}
        self.refusals: dict[Node, str] = {}
        self._horizon = Horizon(group.place, [matmul.node for matmul in group.matmuls])
        self._axes = group.matmuls[0].axes
        self._elements = sum(element_count(matmul.node) for matmul in group.matmuls)

        for matmul in group.matmuls:
            self.members[matmul.node] = matmul.roles
            inputs = matmul.broadcast_inputs
            terms = {node: Term(node, _broadcast_roles(matmul.roles, node)) for node in inputs}
            self.operands[self.term(matmul.node)] = terms
            for term in terms.values():
                self._add_producers(term)
        pending = sorted(user for node in self.members for user in users(node))
        while pending:
            node = heapq.heappop(pending)
            if node in self.members or node in self.refusals:
                continue
            try:
                self._add_member(node)
            except Unfusable as refusal:
                self.refusals[node] = str(refusal)
            else:
                for user in users(node):
                    heapq.heappush(pending, user)

    def term(self, member: Node) -> Term:
        return Term(member, self.members[member])

    def member_operands(self, member: Node) -> list[Node]:
        return [node for node in self.operands[self.term(member)] if node in self.members]

    def loaded_by(self, member: Node) -> list[Node]:
        """Return the tensors that `member` needs from memory, directly or through producers."""
        loaded, pending = {}, [*self.operands[self.term(member)].values()]
        while pending:
            term = pending.pop()
            if term.node not in self.members:
                pending += self.operands.get(term, {}).values()
                loaded[term.node] = term not in self.operands
        return [node for node, is_loaded in loaded.items() if is_loaded]

    def spans_rows(self, member: Node) -> bool:
        """Whether the member has a value for each row, as all do but reductions over rows."""
        counts = (role.size.hint for role in self.members[member] if role)
        return math.prod(counts) == max(step.hint for step in self._axes.steps)

    def _add_member(self, node: Node) -> None:
        """Add `node`, which reads a member, or raise `Unfusable`."""
        if node.op == "output" or runs_in_a_library(node):
            raise Unfusable("")
        operation = self._checked_operation(node)
        if len(self.members) == _MOST_MEMBERS:
            raise Unfusable("the epilogue is long enough")
        roles = result_roles(node, operation, self.members)
        terms = {}
        for operand in operation.operands:
            if operation.kind is Kind.REDUCTION:
                self._check_reduction(operation)
                terms[operand] = self.term(operand)
                continue
            terms[operand] = Term(operand, operand_roles(node, operation, roles, operand))
            if operand not in self.members:
                if not self._horizon.reaches(operand):
                    raise Unfusable("it needs a value that is computed after the matmul")
            elif terms[operand] != self.term(operand):
                raise Unfusable("it pairs one row of the matmul with other rows")
            elif not self.spans_rows(operand) and not _only_passes_on(operation):
                raise Unfusable("it needs a reduction over rows, which ends after the kernel")
        _check_columns(node, roles)
        # A gate's gradient joins two values that are each as large as the matmul's.
        sizes = [element_count(each) for each in operation.operands if each in self.members]
        held = sum(sizes) if operation.kind is Kind.JOIN else max(sizes)
        if element_count(node) > max(self._elements, held):
            raise Unfusable("its result is larger than the matmul's")
        self._axes = self._axes.refined(roles)
        self.members[node], self.operands[Term(node, roles)] = roles, terms
        self._horizon.add_fused(node)
        for term in terms.values():
            self._add_producers(term)

    def _checked_operation(self, node: Node) -> Operation:
        """Return the node's Operation, if the fused call could run it. Else raise `Unfusable`."""
        if node in self._excluded:
            raise Unfusable(self._excluded[node])
        if not (operation := operation_of(node)):
            raise Unfusable("an epilogue has no such operation")
        tensors = [*map(value, [node, *operation.operands])]
        if any(tensor.device != value(self.group.place).device for tensor in tensors):
            raise Unfusable("it uses a tensor on another device")
        if any(tensor.dtype not in STORABLE for tensor in tensors):
            raise Unfusable("an epilogue has no such dtype")
        sizes = ("shape", "size") if operation.kind is not Kind.POINTWISE else ()
        for name, argument in operation.arguments.items():
            if name not in sizes and not set(nodes_in(argument)) <= {*operation.operands}:
                raise Unfusable("it takes a number that changes from call to call")
        if not all(size.hint for operand in [node, *operation.operands] for size in shape(operand)):
            raise Unfusable("it is empty, or a size depends on a tensor's values")
        if segment_of(node) != segment_of(self.group.place):
            raise Unfusable("a tensor is written in place between the matmul and it")
        return operation

    def _check_reduction(self, operation: Operation) -> None:
        (operand,) = operation.operands
        rows = [role for dim in operation.dims if (role := self.members[operand][dim])]
        if not self.spans_rows(operand):
            raise Unfusable("it needs a reduction over rows, which ends after the kernel")
        if rows and all(role.step != ONE for role in rows):
            raise Unfusable("it reduces over rows that different tiles hold")

    def _add_producers(self, term: Term, depth: int = 0) -> None:
        """Take in the node of `term`, and then its operands, as far as they are producers."""
        node, roles = term
        if node in self.members or term in self.operands:
            return
        if depth == 0:
            _check_columns(node, roles)
        try:
            operation = self._checked_operation(node)
            if depth == _MOST_PRODUCERS or not self._is_producer(term, operation):
                return
            terms = {
                operand: Term(operand, operand_roles(node, operation, roles, operand))
                for operand in operation.operands
            }
            for operand in terms.values():
                _check_columns(*operand)
            self._axes = self._axes.refined(r for each in terms.values() for r in each.roles)
        except Unfusable:
            return
        self.operands[term] = terms
        for operand in terms.values():
            self._add_producers(operand, depth + 1)

    def _is_producer(self, term: Term, operation: Operation) -> bool:
        """Whether the epilogue should compute the node, and not have Inductor store it."""
        kind = operation.kind
        if kind is Kind.FILL:
            return True
        if kind.is_whole_view:  # the call can take a view, so look for what lies behind it
            behind = operation_of(operation.operands[0])
            return behind is not None and behind.kind not in (Kind.SLICE, Kind.REDUCTION)
        if kind not in (Kind.POINTWISE, Kind.JOIN, Kind.LOOKUP) or _hangs_on_rounding(operation):
            return False
        # A matmul reads its bias and factors in the epilogue, and only its A and B from memory.
        matmuls = self.group.matmuls
        as_bias = [each.node for each in matmuls if term.node not in map(viewed, (each.a, each.b))]
        scaled = {producing_call(each.node) for each in matmuls if each.factors}
        if needs_memory(term.node, apart_from=scaled.union(as_bias)):
            return False
        # Only a small table, such as each expert's bias, stays in the cache.
        if kind is Kind.LOOKUP and 8 * element_count(operation.operands[0]) > element_count(
            term.node
        ):
            return False
        # Inductor computes a value with other uses anyway, and its sources may be many.
        is_shared = sum(user not in scaled for user in users_through_views(term.node)) > 1
        if is_shared and _source_bytes(term.node) > _BROADCAST_ALLOWANCE * size_bytes(term.node):
            return False
        # The epilogue computes a row's or a column's value once for a tile. Any other value is
        # computed for each element, which is a waste if it is broadcast, as RoPE's cosines are.
        sizes = [*zip(shape(term.node), term.roles, strict=True)]
        by_row = any(role and role.step == ONE for _, role in sizes)
        by_column = any(size != ONE for size, role in sizes if not role)
        rows = math.prod(role.size.hint for _, role in sizes if role)
        every_row = rows == max(step.hint for step in self._axes.steps)
        is_broadcast = not every_row or element_count(term.node) * 8 <= self._elements
        return not (by_row and by_column and is_broadcast)


def _hangs_on_rounding(operation: Operation) -> bool:
    """Whether the result may jump if an operand is rounded, which Inductor's kernels skip.

    A backward pass may compute such a value again, such as dropout's mask under checkpointing. The
    two passes agree only if Inductor computes it in both.
    """
    if not operation.is_discontinuous or operation.arguments.get("other") == 0:
        return False
    narrow = (each for each in operation.operands if value(each).dtype in _16_BIT_FLOATS)
    return any(not _is_in_memory(operand) for operand in narrow)


def _is_in_memory(node: Node) -> bool:
    while (operation := operation_of(node)) and operation.kind.is_view:
        node = operation.operands[0]
    source = producing_call(node)
    return source.op != "call_function" or runs_in_a_library(source)


def _source_bytes(node: Node, depth: int = 0) -> float:
    """Return the fewest bytes that an epilogue must load, if it computes `node` itself."""
    operation = operation_of(node)
    if not operation or operation.kind is Kind.REDUCTION or depth == _MOST_SOURCE_DEPTH:
        return math.inf
    return sum(
        min(size_bytes(operand), _source_bytes(operand, depth + 1))
        for operand in operation.operands
    )


def _only_passes_on(operation: Operation) -> bool:
    """Whether the operation is a view, a cast, or arithmetic with constants."""
    is_unary = operation.kind is Kind.POINTWISE and len(operation.operands) == 1
    return is_unary or operation.target is CAST or operation.kind in (Kind.RESHAPE, Kind.PERMUTE)


def _broadcast_roles(roles: Roles, operand: Node) -> Roles:
    pairs = zip(shape(operand), roles[len(roles) - value(operand).dim() :], strict=True)
    return tuple(None if size == ONE else role for size, role in pairs)


def _check_columns(node: Node, roles: Roles) -> None:
    if not all(role or size.is_static for size, role in zip(shape(node), roles, strict=True)):
        raise Unfusable("its number of columns changes from call to call")
