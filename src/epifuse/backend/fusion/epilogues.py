"""Turns the fused side of a Region's cut into a Program, and the arguments of its call."""

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from epifuse.backend.forms.matmuls import Argument, Matmul, size_of
from epifuse.backend.fusion.copies import with_copies
from epifuse.backend.fusion.layouts import has_fixed_column_strides, stored_order
from epifuse.backend.fusion.moments import over_rows
from epifuse.backend.fusion.regions import Region, Term
from epifuse.backend.graph.aliases import storages
from epifuse.backend.graph.fp8_operators import source_of
from epifuse.backend.graph.operations import (
    CAST,
    Kind,
    Operation,
    element_count,
    nodes_in,
    operation_of,
    shape,
    users_through_views,
    value,
)
from epifuse.backend.graph.roles import RowAxes, Rows, Unfusable
from epifuse.backend.graph.sizes import ONE, Shape, Size, product
from epifuse.dispatch.args.subclass_operands import Wrapping
from epifuse.errors import StepError
from epifuse.formats.numerics.dtypes import FP8, compute_dtype
from epifuse.frontend.trace import MAX_RESULTS, lower_exactly
from epifuse.ir.graph import Program, TensorType
from epifuse.lowering.decompositions import COARSE
from epifuse.lowering.steps import ACCUMULATOR, ARGUMENT, FixedFloat, Script, Step, probe_size
from epifuse.torch_compat.backend import visible_outputs

# The reductions whose results must agree with the values that are stored.
_COMPARED = [getattr(torch.ops.aten, name) for name in ("amax", "amin", "logsumexp", "var_mean")]


class Output(NamedTuple):
    """A member that a fused call returns, with its dimensions in their `order` in memory."""

    node: Node
    order: tuple[int, ...]


class Epilogue(NamedTuple):
    """A Program, and what its call takes from the graph and gives back to it."""

    program: Program
    operands: list[Argument]
    tensors: list[Argument]
    outputs: list[Output]
    computed: list[Node]  # the members and producers, in the graph's order
    wrappings: tuple[Wrapping, ...]
    quantizers: Sequence[Node] = ()  # the calls of `fp8_copies` whose results follow the outputs


class LoweringFailed(Exception):
    """The Program cannot express `node`, for the `reason` that lowering gave."""

    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


class _Ref(NamedTuple):
    """The value of an earlier step."""

    step: int


def epilogue_of(
    region: Region,
    fused: Collection[Node],
    rounds_every_step: bool,
    quantizers: Sequence[Node] = (),
) -> Epilogue:
    """Return the Epilogue that computes the members `fused`. Raises `Unfusable` or LoweringFailed.

    Like Inductor's kernels, it keeps values in fp32 until they are stored. With
    `rounds_every_step`, it rounds each to its dtype, as eager PyTorch does. It also stands in for
    `quantizers`, which are calls of `fp8_copies` that read those members.
    """
    stored = _stored_members(region, fused, quantizers)
    if len(stored) > MAX_RESULTS:
        raise Unfusable(f"it would store {len(stored)} tensors, and the limit is {MAX_RESULTS}")
    quantized = [*map(source_of, quantizers)]
    writer = _ScriptWriter(region, stored, quantized, rounds_every_step)
    for term in writer.terms:
        loaded = (
            each for each in region.operands.get(term, {}).values() if each not in region.operands
        )
        if not all(map(has_fixed_column_strides, loaded)):
            raise LoweringFailed(term.node, "the layout of its operand changes from call to call")
    outputs = [Output(node, stored_order(region.term(node))) for node in stored]
    results = *map(writer.result, outputs), *map(writer.unrounded_result, quantized)
    try:
        program = _lowered(writer.script(), results)
    except StepError as error:
        if error.step < len(region.group.matmuls):
            raise Unfusable(error.reason) from error
        raise LoweringFailed(writer.origins[error.step], error.reason) from error
    matmuls = region.group.matmuls
    program = with_copies(program, quantizers) if quantizers else program
    program, operands, trailing, wrappings = region.group.leader.bind(program, matmuls, writer.axes)
    computed = sorted({term.node for term in writer.terms if term in region.operands})
    tensors = [*writer.arguments, *trailing]
    return Epilogue(program, operands, tensors, outputs, computed, wrappings, quantizers)


@functools.lru_cache(maxsize=1024)
def _lowered(script: Script, results: tuple[int, ...]) -> Program:
    """Lower `script`. A model's layers have equal scripts, whatever the number of rows."""
    return lower_exactly(script, results)


def _stored_members(
    region: Region, fused: Collection[Node], quantizers: Collection[Node]
) -> list[Node]:
    """Return those of `fused` that the rest of the graph reads, apart from `quantizers`.

    A slice stays a view of its base if the base is stored anyway, or if little else would be.
    """
    stored: list[Node] = []
    kept = {*fused, *quantizers}
    for node in region.members:
        if node not in kept:
            continue
        readers = [*users_through_views(node)]
        slices = [reader for reader in readers if reader in kept and _is_slice(reader)]
        passed_on = [each for each in slices if not kept.issuperset(users_through_views(each))]
        covers = sum(map(element_count, passed_on)) >= element_count(node)
        if covers or not kept.issuperset(readers) or not all(map(_may_be_dense, passed_on)):
            stored.append(node)
            kept.difference_update(_slices_of(node))
    return stored


def _is_slice(node: Node) -> bool:
    return (operation := operation_of(node)) is not None and operation.kind is Kind.SLICE


def _slices_of(node: Node) -> list[Node]:
    slices = filter(_is_slice, users_through_views(node))
    return [each for direct in slices for each in [direct, *_slices_of(direct)]]


def _may_be_dense(view: Node) -> bool:
    """Whether the slice `view` may become a tensor of its own, and so have other strides."""
    reads_strides = (
        view.graph.find_nodes(op="call_function", target=target)
        for target in (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_scatter.default)
    )
    if storages(view) & storages(*nodes_in(visible_outputs(view.graph))):
        return False
    # A backward graph learns the strides of saved tensors only if they are constants.
    return all(size.is_static for size in shape(view)) and not any(reads_strides)


class _ScriptWriter:
    """Writes the steps that compute some members, over shapes in which each axis is a dimension.

    The leading axes get huge, distinct sizes. The Program then holds for any number of rows, and
    lowering cannot mistake columns for rows.

    Attributes:
        axes: The fewest leading axes that those members need.
        terms: The members, producers and loaded tensors that they need, each after its operands.
        origins: For each step, the node that it comes from.
    """

    def __init__(
        self,
        region: Region,
        stored: Collection[Node],
        quantized: Collection[Node],
        rounds_every_step: bool,
    ) -> None:
        self._region, self._stored, self._rounds_every_step = region, stored, rounds_every_step
        matmuls = region.group.matmuls
        self.terms: dict[Term, None] = {}
        for node in [*(matmul.node for matmul in matmuls), *stored, *quantized]:
            self._collect(region.term(node))
        self.axes = RowAxes().refined(role for term in self.terms for role in term.roles)
        if quantized and len(self.axes.steps) > 2:  # a copy's blocks may cross between sequences
            self._merge_axes()
        dims = self._split(region.term(matmuls[0].node))
        self._leading = [axis for dim in matmuls[0].accumulator_order[:-1] for axis in dims[dim]]
        # A backward pass compares a stored value with its stored maximum, or subtracts the two.
        # A norm subtracts a stored mean from a stored value, and magnifies the difference.
        operations = filter(None, (operation_of(term.node) for term in self.terms))
        self._rounds_stored = any(each.target.overloadpacket in _COMPARED for each in operations)
        self._steps: list[Step] = [ACCUMULATOR] * len(matmuls)
        self.origins = [matmul.node for matmul in matmuls]
        self._values: dict[Term, _Ref] = {}
        self._rounded: dict[Node, _Ref] = {}  # in the node's own dtype
        self._loads: dict[tuple[Argument, TensorType], _Ref] = {}
        self._known: dict[Step, _Ref] = {}
        for term in self.terms:
            self._origin = term.node
            self._values[term] = self._rounded_if_stored(term, self._compute(term))

    def script(self) -> Script:
        widths = tuple(matmul.sizes[-2].hint for matmul in self._region.group.matmuls)
        rows, types = tuple(map(self._probe, self._leading)), tuple(t for _, t in self._loads)
        return Script(tuple(self._steps), rows, widths, types, scalars=())

    @property
    def arguments(self) -> list[Argument]:
        return [argument for argument, _ in self._loads]

    def result(self, output: Output) -> int:
        """Add the steps that lay a stored member out in memory, and return the last one."""
        self._origin, term = output.node, self._region.term(output.node)
        order = self._axes_of(term, output.order)
        ordered = self._call(torch.permute, self._rounded[output.node], order)
        return self._call(Tensor.contiguous, ordered).step

    def unrounded_result(self, matrix: Node) -> int:
        """Add the steps that give a member in fp32, to be quantized, and return the last one."""
        self._origin = matrix
        in_fp32 = self._call(Tensor.to, self._values[self._region.term(matrix)], torch.float32)
        return self._call(Tensor.contiguous, in_fp32).step

    def _merge_axes(self) -> None:
        """Make one leading axis of them all, or raise `Unfusable`."""
        for term in self.terms:
            rows = [role.size for role in term.roles if role]
            if rows and product(rows) != self.axes.row_count:
                raise Unfusable("it reads a value for each sequence, or for each position")
            is_stored = term.node in self._stored
            if is_stored or term not in self._region.operands:
                order = stored_order(term) if is_stored else range(len(term.roles))
                roles = [term.roles[dim] for dim in order if shape(term.node)[dim] != ONE]
                pairs = itertools.pairwise(roles)
                joins = sum(
                    bool(outer and inner and outer.step == inner.span) for outer, inner in pairs
                )
                if joins < len(rows) - 1:
                    raise Unfusable("a tensor has other dimensions between its rows")
        self.axes = replace(self.axes, is_merged=True)

    def _collect(self, root: Term) -> None:
        pending = [root]
        while pending:
            operands = self._region.operands.get(pending[-1], {}).values()
            if missing := [operand for operand in operands if operand not in self.terms]:
                pending.append(missing[0])
            else:
                self.terms[pending.pop()] = None

    def _split(self, term: Term) -> list[list[Rows | Size]]:
        return self.axes.split(shape(term.node), term.roles)

    def _probe(self, axis: Rows | Size) -> int:
        """Return the size that `axis` has in the script."""
        if not isinstance(axis, Rows):
            return axis.hint
        return probe_size(len(self._leading)) + 2 * self._leading.index(axis) + 1

    def _shape(self, term: Term) -> list[int]:
        return [self._probe(axis) for dim in self._split(term) for axis in dim]

    def _axes_of(self, term: Term, dims: Collection[int]) -> list[int]:
        """Return the script's dimensions that make up the node's `dims`."""
        counts = [len(dim) for dim in self._split(term)]
        return [sum(counts[: dim % len(counts)]) + i for dim in dims for i in range(counts[dim])]

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> _Ref:
        keywords = tuple((name, _encoded(argument)) for name, argument in kwargs.items())
        step = function, tuple(map(_encoded, args)), keywords
        if step not in self._known:
            self._known[step] = self._add(step)
        return self._known[step]

    def _add(self, step: Step) -> _Ref:
        self._steps.append(step)
        self.origins.append(self._origin)
        return _Ref(len(self._steps) - 1)

    def _rounded_if_stored(self, term: Term, computed: _Ref) -> _Ref:
        """Round the value if it is stored, and return what its other uses are to read."""
        node, dtype = term.node, value(term.node).dtype
        is_stored = node in self._stored
        if is_stored:
            # The fast approximations err far less than the rounding of a 16-bit matmul's result.
            is_coarse = dtype.itemsize > value(self._region.group.place).element_size()
            marked = (
                self._call(COARSE, computed) if is_coarse and dtype is torch.float32 else computed
            )
            self._rounded[node] = self._call(Tensor.to, marked, dtype)
        rounds = self._rounds_every_step or dtype in FP8 or (is_stored and self._rounds_stored)
        if not rounds or term not in self._region.operands:
            return computed
        return self._call(Tensor.to, self._call(Tensor.to, computed, dtype), compute_dtype(dtype))

    def _compute(self, term: Term) -> _Ref:
        if term not in self._region.operands:
            return self._load(term)
        for source, matmul in enumerate(self._region.group.matmuls):
            if matmul.node is term.node:
                return self._multiply(matmul, _Ref(source), term)
        operation = operation_of(term.node)
        assert operation
        return self._operate(term, operation)

    def _multiply(self, matmul: Matmul, total: _Ref, term: Term) -> _Ref:
        """Add the steps that turn the accumulator `total` into the value of the matmul's node."""
        if matmul.bias and not matmul.HAS_PRODUCT:
            return self._broadcast(matmul.bias, term)
        order = self._axes_of(term, matmul.accumulator_order)
        if len(order) != len(self._leading) + 1:  # the first term has more or fewer axes of size 1
            total = self._call(torch.reshape, total, self._shape(term))
        elif order != sorted(order):
            total = self._call(torch.permute, total, [*map(order.index, sorted(order))])
        for factor in matmul.factors:
            total = self._call(torch.mul, total, self._broadcast(factor, term))
        total = self._scaled(total, matmul.alpha)
        if matmul.bias is None:
            return total
        bias = self._scaled(self._broadcast(matmul.bias, term), matmul.beta)
        return self._call(torch.add, total, bias)

    def _scaled(self, ref: _Ref, scale: float) -> _Ref:
        return ref if scale == 1 else self._call(torch.mul, ref, scale)

    def _load(self, term: Term) -> _Ref:
        sizes: Shape = tuple(size_of(axis) for dim in self._split(term) for axis in dim)
        key = (
            Argument(term.node, sizes),
            TensorType(tuple(self._shape(term)), value(term.node).dtype),
        )
        if key not in self._loads:
            self._loads[key] = self._add(ARGUMENT)
        return self._loads[key]

    def _broadcast(self, operand: Node, user: Term) -> _Ref:
        """Return `operand`, with a size of 1 for each axis along which `user` repeats it."""
        term = self._region.operands[user][operand]
        own, dims = self._split(term), self._split(user)
        pairs = zip(own, dims[len(dims) - len(own) :], strict=True)
        aligned = [
            axis for dim, wide in pairs for axis in (dim * len(wide) if dim == [ONE] else dim)
        ]
        if len(aligned) == len(self._shape(term)):
            return self._values[term]
        return self._call(torch.reshape, self._values[term], [*map(self._probe, aligned)])

    def _operate_on_rounded(self, term: Term, operation: Operation) -> _Ref:
        """Add a comparison or a rounding, in the operands' own dtypes.

        It must see the values that eager PyTorch does, or `x @ w == y` would fail.
        """
        args, kwargs = operation.call_arguments(
            lambda _, argument: (
                self._call(Tensor.to, self._broadcast(argument, term), value(argument).dtype)
                if isinstance(argument, Node)
                else argument
            )
        )
        outcome = self._call(operation.target, *args, **kwargs)
        return self._call(Tensor.to, outcome, compute_dtype(value(term.node).dtype))

    def _operate(self, term: Term, operation: Operation) -> _Ref:
        """Add the steps of `operation`, with its dimensions translated to the script's."""
        kind, operands = operation.kind, self._region.operands[term]
        if kind is Kind.FILL:
            dtype = value(term.node).dtype
            filled = self._call(torch.full, self._shape(term), operation.fill, dtype=dtype)
            return self._call(Tensor.to, filled, compute_dtype(dtype))
        first = operands[operation.operands[0]]
        if kind is Kind.RESHAPE:
            return self._call(torch.reshape, self._values[first], self._shape(term))
        if kind is Kind.EXPAND:
            return self._call(Tensor.expand, self._broadcast(first.node, term), self._shape(term))
        if kind is Kind.PERMUTE:
            order = self._axes_of(first, operation.arguments["dims"])
            return self._call(torch.permute, self._values[first], order)
        if operation.is_discontinuous:
            return self._operate_on_rounded(term, operation)
        if operation.target is CAST:
            return self._call(Tensor.to, self._values[first], compute_dtype(value(term.node).dtype))

        def translated(name: str, argument: Any) -> Any:
            if name == "dim":
                axes = self._axes_of(first, operation.dims)
                return axes if kind is Kind.REDUCTION else axes[0]
            if isinstance(argument, list | tuple):
                return [translated(name, item) for item in argument]
            if not isinstance(argument, Node):
                return compute_dtype(argument) if isinstance(argument, torch.dtype) else argument
            if kind is Kind.POINTWISE:
                return self._broadcast(argument, term)
            return self._values[operands[argument]]

        args, kwargs = operation.call_arguments(translated)
        reduces_rows = kind is Kind.REDUCTION and any(first.roles[dim] for dim in operation.dims)
        function = over_rows(operation) if reduces_rows else operation.target
        outcome = self._call(function, *args, **kwargs)
        if operation.item is not None:
            outcome = self._call(operator.getitem, outcome, operation.item)
        if kind is Kind.REDUCTION:
            return self._call(torch.reshape, outcome, self._shape(term))
        return outcome


def _encoded(argument: Any) -> Any:
    """Encode a step's argument as `lowering.steps` has it. Numbers become constants."""
    if isinstance(argument, _Ref):
        return (argument.step,)
    if isinstance(argument, list | tuple):
        return list, tuple(map(_encoded, argument))
    if isinstance(argument, bool):
        return bool, argument
    return FixedFloat(argument) if isinstance(argument, float) else argument
