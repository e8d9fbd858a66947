"""Partition the joint graph into a forward and a backward Program, choosing what to save.

Elementwise work is cheap to recompute, but a matmul is not. The forward kernel therefore saves
enough for the backward pass never to read an accumulator:

- Discrete decisions are saved exactly: the keys of a top-k, and comparisons as bit masks.
  Recomputing them from rounded values could change them.
- For the rest, it saves either the pre-activations or the accumulators' columns, whichever are
  fewer. These are rounded to a 16-bit type where that does no harm.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from epifuse.autodiff import fp16_range
from epifuse.ir.column_map import Columns
from epifuse.ir.graph import (
    COLUMNS,
    REDUCTIONS,
    Builder,
    Node,
    Piece,
    Program,
    Result,
    ancestors,
    descendants,
)
from epifuse.ir.joint_graph import RESULT, JointGraph
from epifuse.ir.passes.align_splits import cut_results

_MAX_MASKS = 4
_BYTE_BITS = 8
# These ops depend on their first operand's sign, if their second operand is zero.
_SIGN_OPS = ("lt", "le", "gt", "ge", "maximum")
# Ahead of these ops, a value is saved before offsets are added to it. Rounding after a large
# offset, such as a softmax's mask, would lose all that matters.
_OFFSET_SENSITIVE = frozenset(["amax", "amin", "logsumexp", "sin", "cos", "tan"])
# Rounding an operand could change the result of these ops by a whole step.
_STEPWISE = frozenset(
    ["floor", "ceil", "trunc", "round", "remainder", "fmod", "floor_divide", "trunc_divide"]
)


class Partitioned(NamedTuple):
    """The forward and backward Programs of one epilogue."""

    forward: Program  # its results are the epilogue's, followed by the saved values
    backward: Program  # its tensors are the joint graph's, followed by the saved values
    outputs: tuple[int, ...]  # for each result of `backward`, its index in the joint graph
    # For each matmul, the scalars that scale its gradient: see `fp16_range.scalars_in_gradient`.
    gradient_scalars: tuple[frozenset[int] | None, ...]


def partition_joint_graph(
    joint_graph: JointGraph,
    plain: Program,
    needed: Sequence[bool],
    rank: int,
    dtype: torch.dtype | None,
) -> Partitioned:
    """Partition the joint graph, to compute the gradients that are `needed`.

    `plain` is the epilogue's Program without gradients, and the matmuls have `rank` leading axes.
    Values are saved in `dtype` where that does no harm. If `dtype` is None, nothing is saved, and
    the backward pass recomputes the matmuls.
    """
    joint, outputs = joint_graph.program, joint_graph.results_for(needed)
    gradients = [joint.results[index] for index in outputs]
    partitioner = _Partitioner(
        joint_graph, [piece.node for grad in gradients for piece in grad.pieces], rank
    )
    if dtype:
        partitioner.choose(dtype)

    whole = replace(joint, results=joint.results[: len(plain.results)], tensors=plain.tensors)
    results = [
        result._replace(
            dtype=final.dtype,
            pieces=partitioner.stored(result.pieces, torch.float32 if final.copy else final.dtype),
        )
        for result, final in zip(whole.results, plain.results, strict=True)
    ]
    forward = whole.with_results(
        partitioner.forward, cut_results(partitioner.forward, results + partitioner.saved)
    )
    tensors = (*joint.tensors, *(result.dims for result in partitioner.saved))
    backward = replace(joint, tensors=tensors, results=tuple(gradients))
    gradient_scalars = tuple(
        fp16_range.scalars_in_gradient(
            joint.nodes, joint.results[gradient[1]], partitioner.from_cotangent
        )
        if gradient and gradient[0] == RESULT
        else None
        for gradient in joint_graph.gradients[: len(joint.widths)]
    )
    return Partitioned(
        forward, backward.rewritten(partitioner.restored), tuple(outputs), gradient_scalars
    )


class _Partitioner:
    """Chooses the values to save, adds them to the forward Program, and reads them back.

    Nodes are named by their indices in the joint graph. `roots` has the nodes of the gradients.
    """

    def __init__(self, joint_graph: JointGraph, roots: list[int], rank: int) -> None:
        self.nodes, self.roots = joint_graph.program.nodes, roots
        self.axes = tuple(range(-rank - 1, -1))
        self.forward = Builder(self.nodes)
        self.saved: list[Result] = []
        self.first_source = len(joint_graph.program.tensors)
        # For each node that the backward pass loads instead of computing: the index of its saved
        # result, and its columns there.
        self.saved_at: dict[int, tuple[int, Columns]] = {}
        self.packed: set[int] = set()  # the masks that are saved as one bit for each column
        # For each node that is saved with scales, the number of columns that share a scale. The
        # scales' exponents are the next saved result.
        self.blocks: dict[int, int] = {}
        self.from_accumulator = descendants(self.nodes, lambda node: node.op == "acc")
        self.from_cotangent = descendants(
            self.nodes,
            lambda node: node.op == "input" and node.source >= joint_graph.first_cotangent,
        )

    def _unsaved(self) -> list[int]:
        """Return the forward nodes that the backward pass would still compute from accumulators."""
        live = ancestors(self.nodes, self.roots, self.saved_at)
        forward = self.from_accumulator - self.from_cotangent
        return [index for index in live if index in forward and index not in self.saved_at]

    def _frontier(self, among: Sequence[int]) -> list[int]:
        """Return the nodes in `among` that are roots, or that another backward node reads."""
        inside = set(among)
        outside = (
            set(ancestors(self.nodes, self.roots, self.saved_at)) - inside - set(self.saved_at)
        )
        read = {*self.roots, *(old for index in outside for old in self.nodes[index].operands)}
        return sorted(inside & read)

    def choose(self, dtype: torch.dtype) -> None:
        """Choose what to save. Discrete decisions stay exact; only smooth values are rounded."""
        self._save_topk_keys()
        self._save_masks()
        unsaved = self._unsaved()
        if any(self._is_stepwise(index) for index in unsaved):
            dtype = torch.float32
        chosen, spans = self._pre_activations(unsaved), self._spans(unsaved)
        if sum(self.nodes[index].width for index in chosen) <= sum(span.width for span in spans):
            stops = {*self.saved_at, *chosen}
            live = set(ancestors(self.nodes, self.roots, stops)) - set(self.saved_at)
            for index in chosen:
                if dtype != torch.float16 or fp16_range.fits_unscaled(self.nodes, index, live):
                    self._save(index, self.forward.cast(index, dtype))
                else:
                    self._save_scaled(index)
            return
        if dtype == torch.float16:  # a span cannot be scaled: its reads need not follow blocks
            dtype = torch.float32
        for span in spans:
            self._add_saved(self.forward.cast(self.forward.add(span), dtype))
            for index in (index for index in unsaved if _is_within(self.nodes[index], span)):
                columns = self.nodes[index].columns.scaled(1, -span.columns.offset)
                self.saved_at[index] = len(self.saved) - 1, columns

    def _add_saved(self, value: int) -> None:
        """Make the forward node `value` the next saved result."""
        node = self.forward.nodes[value]
        piece = Piece(value, Columns.run(node.width))
        self.saved.append(Result((*self.axes, node.width), node.dtype, (piece,)))

    def _save(self, index: int, value: int) -> None:
        """Save the forward node `value`, for the backward pass to load in place of node `index`."""
        self.saved_at[index] = len(self.saved), Columns.run(self.nodes[index].width)
        self._add_saved(value)

    def _save_scaled(self, index: int) -> None:
        """Save a value of any magnitude as fp16 with block scales, or as fp32 if no block fits."""
        value = self.forward.cast(index, torch.float32)
        if (block := fp16_range.block_width(self.nodes[index].width)) is None:
            self._save(index, value)
            return
        scaled, exponents = fp16_range.scaled_by_blocks(self.forward, value, block)
        self.blocks[index] = block
        self._save(index, scaled)
        self._add_saved(exponents)

    def _save_topk_keys(self) -> None:
        """Save the int64 keys that each top-k or argmax over columns selected."""
        over_rows = descendants(self.nodes, lambda node: node.op in REDUCTIONS and bool(node.axes))
        for index in reversed(self._unsaved()):
            node = self.nodes[index]
            has_keys = (
                node.op in REDUCTIONS and node.dtype == torch.int64 and index not in over_rows
            )
            if has_keys and index in (unsaved := self._unsaved()):
                self._add_saved(self.forward.pick(index, Columns.run(node.width)))
                for pick in (pick for pick in unsaved if self.nodes[pick].operands == (index,)):
                    self.saved_at[pick] = len(self.saved) - 1, self.nodes[pick].columns
        # Nodes that follow from the saved keys no longer need an accumulator.
        self.from_accumulator = descendants(
            self.nodes, lambda node: node.op == "acc", self.saved_at
        )

    def _save_masks(self) -> None:
        """Save the boolean nodes that the backward pass reads, if there are at most `_MAX_MASKS`.

        A sign test is saved only if the masks are all that the backward pass needs. Otherwise it is
        recomputed from the saved pre-activation.
        """
        unsaved = self._unsaved()
        reduced = descendants(self.nodes, lambda node: node.op in REDUCTIONS)
        flags = [i for i in unsaved if self.nodes[i].dtype == torch.bool and i not in reduced]
        masks = self._frontier(flags)
        if not set(self._frontier(unsaved)) <= set(self._spared_by(masks, unsaved)):
            masks = [index for index in masks if not self._tests_a_sign(index)]
        for index in masks if len(masks) <= _MAX_MASKS else ():
            if self.nodes[index].width % _BYTE_BITS:
                self._save(index, index)
            else:
                self.packed.add(index)
                self._save(index, _packed(self.forward, index))
        self.from_accumulator = descendants(
            self.nodes, lambda node: node.op == "acc", self.saved_at
        )

    def _spared_by(self, masks: list[int], unsaved: list[int]) -> list[int]:
        """Return the `unsaved` nodes that need no accumulator once `masks` are saved.

        The masks themselves are included.
        """
        still_needed = descendants(self.nodes, lambda node: node.op == "acc", masks)
        return [index for index in unsaved if index not in still_needed]

    def _tests_a_sign(self, index: int) -> bool:
        """Whether a node is a pre-activation, or its ReLU, or a comparison of either with zero.

        Rounding keeps the sign of a pre-activation, and so the outcome of such a comparison.
        """
        node = self.nodes[index]
        while node.op in _SIGN_OPS and self.nodes[node.operands[1]].is_zero:
            node = self.nodes[index := node.operands[0]]
        return index in self._pre_activations(self._unsaved())

    def _is_stepwise(self, index: int) -> bool:
        """Whether rounding the saved values could change this node by a whole step."""
        node = self.nodes[index]
        if node.op == "sign":
            return not self._tests_a_sign(node.operands[0])
        if node.dtype.is_floating_point:
            return node.op in _STEPWISE
        return not self._tests_a_sign(index)

    def _pre_activations(self, unsaved: list[int]) -> list[int]:
        """Return the last nodes that are affine in the accumulators, such as `acc + bias`.

        A node that is needed only for an activation's derivative is replaced by that derivative.
        """
        affine: list[int] = []
        shifts = not any(self.nodes[index].op in _OFFSET_SENSITIVE for index in unsaved)
        for index in unsaved:
            node = self.nodes[index]
            terms = [old for old in node.operands if old in self.from_accumulator]
            scales = len(terms) == 1 and (
                node.op == "mul" or (node.op == "div" and terms[0] == node.operands[0])
            )
            sums = node.op in ("add", "sub") and (shifts or len(terms) == 2)
            if (scales or sums or node.op in ("acc", "neg")) and set(terms) <= set(affine):
                affine.append(index)
        frontier, chosen = self._frontier(affine), list[int]()
        for index in frontier:
            behind = ancestors(self.nodes, [index], {*chosen, *self.saved_at})
            if any(self.nodes[old].op == "acc" and old not in chosen for old in behind):
                chosen.append(index)
        return [self._slope_of(index) for index in chosen]

    def _slope_of(self, index: int) -> int:
        """Return the node's only user if that is an activation's derivative, or else the node."""
        live = ancestors(self.nodes, self.roots, self.saved_at)
        users = [
            user
            for user in live
            if index in self.nodes[user].operands and user not in self.saved_at
        ]
        only = len(users) == 1 and index not in self.roots
        return users[0] if only and self.nodes[users[0]].op.endswith("_slope") else index

    def _spans(self, unsaved: list[int]) -> list[Node]:
        """Return "acc" nodes for the fewest column ranges that cover every read in `unsaved`."""
        reads = (self.nodes[index] for index in unsaved if self.nodes[index].op == "acc")
        merged: list[list[int]] = []
        for source, first, last in sorted(
            (n.source, n.columns.first, n.columns.last) for n in reads
        ):
            if merged and merged[-1][0] == source and first <= merged[-1][2]:
                merged[-1][2] = max(merged[-1][2], last)
            else:
                merged.append([source, first, last])
        return [
            Node.reading("acc", torch.float32, Columns.run(last + 1 - first, first), source=source)
            for source, first, last in merged
        ]

    def stored(self, pieces: Sequence[Piece], dtype: torch.dtype) -> tuple[Piece, ...]:
        """Return `pieces` converted to `dtype` in the forward Program."""
        return tuple(Piece(self.forward.store(node, dtype), columns) for node, columns in pieces)

    def _read(self, builder: Builder, place: int, columns: Columns) -> int:
        """Add a node that loads `columns` of the saved result at index `place`."""
        fields = {"source": self.first_source + place, "axes": (*self.axes, COLUMNS)}
        return builder.add(Node.reading("input", self.saved[place].dtype, columns, **fields))

    def restored(self, builder: Builder, index: int, node: Node) -> int:
        """A rewrite for the backward Program, which replaces each saved node with a load."""
        if index not in self.saved_at:
            return builder.add(node)
        place, columns = self.saved_at[index]
        if index in self.packed:
            columns = Columns.fit(np.arange(node.width) // _BYTE_BITS)
        read = self._read(builder, place, columns)
        if index in self.blocks:
            blocks = fp16_range.blocks_of_columns(node.width, self.blocks[index])
            scale = fp16_range.power_of_two(builder, self._read(builder, place + 1, blocks))
            read = builder.apply("mul", torch.float32, builder.cast(read, torch.float32), scale)
        if index not in self.packed:
            return builder.cast(read, node.dtype)
        bits = builder.cast(read, torch.int32), _column_bit(builder, node.width)
        bit = builder.apply("bitwise_and", torch.int32, *bits)
        return builder.apply("ne", torch.bool, bit, builder.constant(0, torch.int32))


def _is_within(node: Node, span: Node) -> bool:
    """Whether `node` reads the same accumulator as `span`, starting within its columns."""
    same = (node.op, node.source) == (span.op, span.source)
    return same and span.columns.first <= node.columns.first <= span.columns.last


def _column_bit(builder: Builder, width: int) -> int:
    """Add a node that has `1 << (column % 8)`: each column's bit in a packed mask."""
    places = Node.reading("column", torch.int32, Columns.fit(np.arange(width) % _BYTE_BITS))
    one = builder.constant(1, torch.int32)
    return builder.apply("bitwise_left_shift", torch.int32, one, builder.add(places))


def _packed(builder: Builder, mask: int) -> int:
    """Add a node that packs each 8 columns of the boolean `mask` into a byte."""
    width = builder.nodes[mask].width
    choices = _column_bit(builder, width), builder.constant(0, torch.int32)
    bits = builder.apply("where", torch.int32, mask, *choices)
    total = builder.add(Node("sum", torch.int32, (bits,), width // _BYTE_BITS, group=_BYTE_BITS))
    return builder.cast(builder.pick(total, Columns.run(width // _BYTE_BITS)), torch.uint8)
