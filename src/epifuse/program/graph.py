"""The Program, and the builder that keeps it canonical."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from epifuse.program.dtypes import INTEGERS, dtype_name

# For each dimension of a tensor, the axis of the accumulator that it runs along (-1 for columns,
# -2 for rows, and so on), or None where the dimension has size 1.
Axes = tuple[int | None, ...]


class Node(NamedTuple):
    """One value for each element of the accumulator.

    `op` is a row of the op table, or one of:
      acc       the matrix product
      input     an element of the call's tensor number `source`, addressed through `axes`
      number    the call's Python number `source`, which may change from call to call
      constant  `literal`
      cast      the operand converted as PyTorch does, except that fp8 saturates
      saturate  the operand rounded to the nearest integer that the type holds
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    source: int = -1
    axes: Axes = ()
    literal: str = ""  # text, so that NaN equals itself and -0.0 differs from 0.0

    @property
    def value(self) -> float | int:
        return float(self.literal) if self.dtype.is_floating_point else int(self.literal)


@dataclass(frozen=True)
class Program:
    """Nodes in an order that puts operands first. No size appears, so one Program serves all."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    @cached_property
    def text(self) -> str:
        """The canonical form, which stands for the Program inside compiled graphs."""
        rows = [(node.op, dtype_name(node.dtype), *node[2:]) for node in self.nodes]
        return json.dumps([rows, self.results], separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Program":
        rows, results = json.loads(text)
        nodes = (
            Node(op, getattr(torch, dtype), tuple(operands), source, tuple(axes), literal)
            for op, dtype, operands, source, axes, literal in rows
        )
        return cls(tuple(nodes), tuple(results))

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def result_dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(self.nodes[result].dtype for result in self.results)

    def find(self, op: str) -> Iterator[tuple[int, Node]]:
        return ((index, node) for index, node in enumerate(self.nodes) if node.op == op)

    def stored_as(self, dtypes: Sequence[torch.dtype]) -> "Program":
        """The same Program with each result rounded to the dtype that it is stored in."""
        builder = Builder(self.nodes)
        pairs = zip(self.results, dtypes, strict=True)
        return builder.finish([builder.store(result, dtype) for result, dtype in pairs])


class Builder:
    """Interns nodes, so that a repeated subexpression is computed once."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._indices = {node: index for index, node in enumerate(nodes)}

    def add(self, node: Node) -> int:
        index = self._indices.setdefault(node, len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index

    def constant(self, value: float, dtype: torch.dtype) -> int:
        """`dtype` is fp32, an integer type or bool."""
        exact = torch.tensor(value, dtype=torch.float64 if type(value) is float else torch.int64)
        held = exact.to(dtype).item()
        literal = repr(held if dtype.is_floating_point else int(held))
        return self.add(Node("constant", dtype, literal=literal))

    def cast(self, operand: int, dtype: torch.dtype) -> int:
        source = self.nodes[operand].dtype
        if source == dtype:
            return operand
        # Every float type converts through fp32, so each needs only those two conversions.
        if torch.float32 not in (source, dtype) and (
            source.is_floating_point or dtype.is_floating_point
        ):
            operand = self.cast(operand, torch.float32)
        return self.add(Node("cast", dtype, (operand,)))

    def store(self, operand: int, dtype: torch.dtype) -> int:
        source = self.nodes[operand].dtype
        if dtype not in INTEGERS or source in (dtype, torch.bool):
            return self.cast(operand, dtype)
        widened = self.cast(operand, torch.float32 if source.is_floating_point else torch.int64)
        return self.add(Node("saturate", dtype, (widened,)))

    def finish(self, results: Sequence[int]) -> Program:
        """Drop the nodes that no result needs."""
        live = set(results)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].operands)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        nodes = (
            node._replace(operands=tuple(renumbered[operand] for operand in node.operands))
            for node in (self.nodes[old] for old in renumbered)
        )
        return Program(tuple(nodes), tuple(renumbered[result] for result in results))
