"""Elementwise operations on Values, with PyTorch's rules for type promotion."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from epifuse.errors import invalid, refuse
from epifuse.formats.numerics.dtypes import (
    STORABLE,
    compute_dtype,
    dtype_name,
    dtype_names,
    without_fp64,
)
from epifuse.ir.graph import Builder, Node
from epifuse.ir.op_table import OPS
from epifuse.lowering.values.pointwise_rules import COMPARISONS, RULES, Operand, Term
from epifuse.lowering.values.value import Building, Index, Value, broadcast
from epifuse.torch_compat import OpOverload


@dataclass(frozen=True)
class NodeEmitter:
    """The `Emitter` that adds nodes to `builder`, for operands that PyTorch promotes to `dtype`."""

    builder: Builder
    dtype: torch.dtype
    scalar_slots: Mapping[float, int]  # the slot of each run-time scalar, by its probe value

    def __call__(self, op: str, *operands: Operand) -> Term:
        result = OPS[op].result
        nodes = [
            operand.node
            if op == "where" and position == 0 and isinstance(operand, Term)
            else self._widened(operand, rounded=result == torch.bool)
            for position, operand in enumerate(operands)
        ]
        return Term(self.builder.apply(op, result or compute_dtype(self.dtype), *nodes))

    def literal(self, value: float) -> Term:
        return Term(self.builder.constant(value, compute_dtype(self.dtype)))

    def rounded(self, term: Term) -> Term:
        return Term(self.builder.cast(term.node, self.dtype))

    def node(self, operand: Operand) -> int:
        """Return the node for `operand`. A probe value gives a run-time scalar, not a constant."""
        if isinstance(operand, Term):
            return operand.node
        if type(operand) in (float, int) and operand in self.scalar_slots:
            dtype = torch.float32 if type(operand) is float else torch.int64
            return self.builder.add(Node("number", dtype, source=self.scalar_slots[operand]))
        return self.literal(operand).node

    def _widened(self, operand: Operand, rounded: bool) -> int:
        """Return `operand` in the compute type, after rounding it to `dtype` if `rounded`."""
        # As in PyTorch, a scalar keeps its fp32 bits in 16-bit arithmetic, but not in a comparison.
        node = self.node(operand)
        if rounded:
            node = self.builder.cast(node, self.dtype)
        return self.builder.cast(node, compute_dtype(self.dtype))


def mapped(values: list[Value], dtype: torch.dtype, make_node: Callable[..., int]) -> Value:
    """Return an elementwise function of `values`, which are broadcast together.

    `make_node` takes a node for each of the values, and returns the result's node.
    """

    def build(index: Index) -> Building:
        nodes = []
        for value in values:
            nodes.append((yield value, index))
        return make_node(*nodes)

    shape, roles = broadcast(values)
    return Value(shape, dtype, build, roles, values)


def check_storable(dtype: torch.dtype) -> None:
    if dtype not in STORABLE:
        raise refuse(
            f"it converts to {dtype_name(dtype)}, and an epilogue has only {dtype_names(STORABLE)}"
        )


def converted(builder: Builder, value: Value, dtype: torch.dtype) -> Value:
    """Return `value` cast to `dtype`."""
    check_storable(dtype)
    result = mapped([value], dtype, lambda node: builder.cast(node, dtype))
    result.counts_up = value.counts_up
    return result


def applied(
    builder: Builder,
    scalar_slots: Mapping[float, int],
    func: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Value:
    """Apply an ATen operator that has an entry in `RULES`. Its tensor arguments are Values."""
    name = func.overloadpacket.__name__

    def substituted(replace: Callable[[Value], Any]) -> tuple[list[Any], dict[str, Any]]:
        def visit(item: Any) -> Any:
            return replace(item) if isinstance(item, Value) else item

        return [visit(item) for item in args], {key: visit(item) for key, item in kwargs.items()}

    # Run the operator on one element, so that PyTorch promotes the types and checks the arguments.
    samples, keywords = substituted(
        lambda v: torch.ones((1,) * min(len(v.shape), 1), dtype=v.dtype)
    )
    if name in ("fill", "masked_fill") and isinstance(args[-1], Value):
        samples[-1] = samples[-1].reshape(())
    try:
        dtype = without_fp64(func(*samples, **keywords).dtype)
    except (RuntimeError, TypeError, ValueError) as error:
        raise invalid(error) from error
    check_storable(dtype)
    common = torch.result_type(samples[0], samples[-1]) if name in COMPARISONS else dtype
    emit = NodeEmitter(builder, without_fp64(common), scalar_slots)
    values = [item for item in (*args, *kwargs.values()) if isinstance(item, Value)]

    def make_node(*nodes: int) -> int:
        terms = iter(nodes)
        operands, options = substituted(lambda _: Term(next(terms)))
        return builder.cast(emit.node(RULES[name](emit, *operands, **options)), dtype)

    return mapped(values, dtype, make_node)
