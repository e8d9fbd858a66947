"""What the forward kernel keeps of the products, so that the backward pass need not repeat them."""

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
_SIGN_KEEPERS = ("lt", "le", "gt", "ge", "maximum")  # if their second operand is zero
# Under these, a large offset such as a softmax's mask would round away all that matters.
_BLIND_TO_SHIFTS = frozenset(["amax", "amin", "logsumexp", "sin", "cos", "tan"])
# Rounding an operand could change these by a whole step.
_STEPWISE = frozenset(
    ["floor", "ceil", "trunc", "round", "remainder", "fmod", "floor_divide", "trunc_divide"]
)


class Passes(NamedTuple):
    forward: Program  # its results are the epilogue's, and then what is saved
    backward: Program  # its tensors are the Derivative's, and then what is saved
    outputs: tuple[int, ...]  # which of the Derivative's results the backward one has
    # For each product, the numbers that scale its gradient, as `numbers_in_slope` gives them.
    slope_numbers: tuple[frozenset[int] | None, ...]


def split_passes(
    derivative: JointGraph,
    plain: Program,
    needed: Sequence[bool],
    rank: int,
    dtype: torch.dtype | None,
) -> Passes:
    """`plain` is the epilogue alone, and the products have `rank` leading axes.

    They are saved in `dtype` where that does no harm. With None, the backward pass reads them.
    """
    joint, outputs = derivative.program, derivative.results_behind(needed)
    gradients = [joint.results[index] for index in outputs]
    saver = _Saver(derivative, [piece.node for own in gradients for piece in own.pieces], rank)
    if dtype:
        saver.choose(dtype)

    whole = replace(joint, results=joint.results[: len(plain.results)], tensors=plain.tensors)
    results = [
        own._replace(dtype=final.dtype, pieces=saver.stored(own.pieces, final.dtype))
        for own, final in zip(whole.results, plain.results, strict=True)
    ]
    forward = whole.holding(saver.forward, cut_results(saver.forward, results + saver.saved))
    tensors = (*joint.tensors, *(own.dims for own in saver.saved))
    backward = replace(joint, tensors=tensors, results=tuple(gradients))
    slope_numbers = tuple(
        fp16_range.numbers_in_slope(joint.nodes, joint.results[gradient[1]], saver.from_cotangent)
        if gradient and gradient[0] == RESULT
        else None
        for gradient in derivative.gradients[: len(joint.widths)]
    )
    return Passes(forward, backward.rewritten(saver.restored), tuple(outputs), slope_numbers)


class _Saver:
    def __init__(self, derivative: JointGraph, roots: list[int], rank: int) -> None:
        self.nodes, self.roots = derivative.program.nodes, roots
        self.axes = tuple(range(-rank - 1, -1))
        self.forward = Builder(self.nodes)
        self.saved: list[Result] = []
        self.first_source = len(derivative.program.tensors)
        # For each node that the backward pass reads instead: which saved result, and its columns.
        self.homes: dict[int, tuple[int, Columns]] = {}
        self.packed: set[int] = set()
        # For each node that is saved with scales, the columns that share one. The scales' exponents
        # are the next saved result.
        self.blocks: dict[int, int] = {}
        self.from_product = descendants(self.nodes, lambda node: node.op == "acc")
        self.from_cotangent = descendants(
            self.nodes,
            lambda node: node.op == "input" and node.source >= derivative.first_cotangent,
        )

    def _unsaved(self) -> list[int]:
        """The forward values that the backward pass would still take from the products."""
        live = ancestors(self.nodes, self.roots, self.homes)
        own = self.from_product - self.from_cotangent
        return [index for index in live if index in own and index not in self.homes]

    def _frontier(self, among: Sequence[int]) -> list[int]:
        """Those of them that something else reads."""
        inside = set(among)
        outside = set(ancestors(self.nodes, self.roots, self.homes)) - inside - set(self.homes)
        read = {*self.roots, *(old for index in outside for old in self.nodes[index].operands)}
        return sorted(inside & read)

    def choose(self, dtype: torch.dtype) -> None:
        """Decisions are kept as they were made, and only what is smooth is rounded."""
        self._save_rankings()
        self._save_masks()
        unsaved = self._unsaved()
        if any(self._is_stepwise(index) for index in unsaved):
            dtype = torch.float32
        chosen, spans = self._pre_activations(unsaved), self._spans(unsaved)
        if sum(self.nodes[index].width for index in chosen) <= sum(own.width for own in spans):
            live = set(ancestors(self.nodes, self.roots, {*self.homes, *chosen})) - set(self.homes)
            for index in chosen:
                if dtype != torch.float16 or fp16_range.fits_unscaled(self.nodes, index, live):
                    self._save(index, self.forward.cast(index, dtype))
                else:
                    self._save_scaled(index)
            return
        if dtype == torch.float16:  # the reads of a span need not follow blocks of columns
            dtype = torch.float32
        for span in spans:
            self._keep(self.forward.cast(self.forward.add(span), dtype))
            for index in (index for index in unsaved if _is_within(self.nodes[index], span)):
                columns = self.nodes[index].columns.scaled(1, -span.columns.offset)
                self.homes[index] = len(self.saved) - 1, columns

    def _keep(self, value: int) -> None:
        node = self.forward.nodes[value]
        piece = Piece(value, Columns.run(node.width))
        self.saved.append(Result((*self.axes, node.width), node.dtype, (piece,)))

    def _save(self, index: int, value: int) -> None:
        self.homes[index] = len(self.saved), Columns.run(self.nodes[index].width)
        self._keep(value)

    def _save_scaled(self, index: int) -> None:
        """Save a value of any size as fp16 with a scale for each block, or else as fp32."""
        value = self.forward.cast(index, torch.float32)
        if (block := fp16_range.block_width(self.nodes[index].width)) is None:
            self._save(index, value)
            return
        scaled, exponents = fp16_range.scaled_by_blocks(self.forward, value, block)
        self.blocks[index] = block
        self._save(index, scaled)
        self._keep(exponents)

    def _save_rankings(self) -> None:
        over_rows = descendants(self.nodes, lambda node: node.op in REDUCTIONS and bool(node.axes))
        for index in reversed(self._unsaved()):
            node = self.nodes[index]
            ranks = node.op in REDUCTIONS and node.dtype == torch.int64 and index not in over_rows
            if ranks and index in (unsaved := self._unsaved()):
                self._keep(self.forward.pick(index, Columns.run(node.width)))
                for pick in (pick for pick in unsaved if self.nodes[pick].operands == (index,)):
                    self.homes[pick] = len(self.saved) - 1, self.nodes[pick].columns
        # What follows from them needs no product any more.
        self.from_product = descendants(self.nodes, lambda node: node.op == "acc", self.homes)

    def _save_masks(self) -> None:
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
        self.from_product = descendants(self.nodes, lambda node: node.op == "acc", self.homes)

    def _spared_by(self, masks: list[int], unsaved: list[int]) -> list[int]:
        """All that the masks would spare the backward pass, themselves included."""
        still = descendants(self.nodes, lambda node: node.op == "acc", masks)
        return [index for index in unsaved if index not in still]

    def _tests_a_sign(self, index: int) -> bool:
        """Rounding keeps the sign of a pre-activation, and so that of its ReLU."""
        node = self.nodes[index]
        while node.op in _SIGN_KEEPERS and self.nodes[node.operands[1]].is_zero:
            node = self.nodes[index := node.operands[0]]
        return index in self._pre_activations(self._unsaved())

    def _is_stepwise(self, index: int) -> bool:
        node = self.nodes[index]
        if node.op == "sign":
            return not self._tests_a_sign(node.operands[0])
        if node.dtype.is_floating_point:
            return node.op in _STEPWISE
        return not self._tests_a_sign(index)

    def _pre_activations(self, unsaved: list[int]) -> list[int]:
        """The last values that are affine in the products, or the slopes that are all they give."""
        affine: list[int] = []
        shifts = not any(self.nodes[index].op in _BLIND_TO_SHIFTS for index in unsaved)
        for index in unsaved:
            node = self.nodes[index]
            terms = [old for old in node.operands if old in self.from_product]
            scales = len(terms) == 1 and (
                node.op == "mul" or (node.op == "div" and terms[0] == node.operands[0])
            )
            sums = node.op in ("add", "sub") and (shifts or len(terms) == 2)
            if (scales or sums or node.op in ("acc", "neg")) and set(terms) <= set(affine):
                affine.append(index)
        frontier, chosen = self._frontier(affine), list[int]()
        for index in frontier:
            behind = ancestors(self.nodes, [index], {*chosen, *self.homes})
            if any(self.nodes[old].op == "acc" and old not in chosen for old in behind):
                chosen.append(index)
        return [self._slope_of(index) for index in chosen]

    def _slope_of(self, index: int) -> int:
        live = ancestors(self.nodes, self.roots, self.homes)
        users = [own for own in live if index in self.nodes[own].operands and own not in self.homes]
        only = len(users) == 1 and index not in self.roots
        return users[0] if only and self.nodes[users[0]].op.endswith("_slope") else index

    def _spans(self, unsaved: list[int]) -> list[Node]:
        """The fewest runs of the products' columns that hold all those that are read."""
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
        return tuple(Piece(self.forward.store(node, dtype), columns) for node, columns in pieces)

    def _read(self, builder: Builder, place: int, columns: Columns) -> int:
        fields = {"source": self.first_source + place, "axes": (*self.axes, COLUMNS)}
        return builder.add(Node.reading("input", self.saved[place].dtype, columns, **fields))

    def restored(self, builder: Builder, index: int, node: Node) -> int:
        if index not in self.homes:
            return builder.add(node)
        place, columns = self.homes[index]
        if index in self.packed:
            columns = Columns.fit(np.arange(node.width) // _BYTE_BITS)
        read = self._read(builder, place, columns)
        if index in self.blocks:
            blocks = fp16_range.blocks_of_columns(node.width, self.blocks[index])
            scale = fp16_range.power_of_two(builder, self._read(builder, place + 1, blocks))
            read = builder.apply("mul", torch.float32, builder.cast(read, torch.float32), scale)
        if index not in self.packed:
            return builder.cast(read, node.dtype)
        bits = builder.cast(read, torch.int32), _own_bit(builder, node.width)
        own = builder.apply("bitwise_and", torch.int32, *bits)
        return builder.apply("ne", torch.bool, own, builder.constant(0, torch.int32))


def _is_within(node: Node, span: Node) -> bool:
    same = (node.op, node.source) == (span.op, span.source)
    return same and span.columns.first <= node.columns.first <= span.columns.last


def _own_bit(builder: Builder, width: int) -> int:
    places = Node.reading("column", torch.int32, Columns.fit(np.arange(width) % _BYTE_BITS))
    one = builder.constant(1, torch.int32)
    return builder.apply("bitwise_left_shift", torch.int32, one, builder.add(places))


def _packed(builder: Builder, mask: int) -> int:
    width = builder.nodes[mask].width
    choices = _own_bit(builder, width), builder.constant(0, torch.int32)
    bits = builder.apply("where", torch.int32, mask, *choices)
    total = builder.add(Node("sum", torch.int32, (bits,), width // _BYTE_BITS, group=_BYTE_BITS))
    return builder.cast(builder.pick(total, Columns.run(width // _BYTE_BITS)), torch.uint8)
