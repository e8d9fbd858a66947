"""Turn a problem's narrow operands into those that a main loop takes.

Scales that factor out of the sum become the epilogue's first nodes. Two 8-bit operands meet on the
tensor cores. Otherwise one is decoded in registers, and what is left is expanded to 16 bits first.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch

from epifuse.arch import HOPPER
from epifuse.formats.numerics.encodings import ELEMENTS, ENCODINGS
from epifuse.ir.graph import Node
from epifuse.plan.config import Config
from epifuse.plan.problem.groups import read_gathered
from epifuse.plan.problem.layout import QuantLayout, View
from epifuse.plan.problem.problem import Problem, Product, Rewriter
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.rewrite.dequantize import DequantizeKernel, DequantizeKernels
from epifuse.plan.tile.operand_specs import LONGEST_STEP, PROMOTED_STEP, WGMMA_DEPTH


def lowered(
    problem: Problem, workspaces: Workspaces, config: Config
) -> tuple[Problem, list[DequantizeKernel]]:
    if not any(view.coding for product in problem.products for view in product):
        return problem, []
    split = [(_factored(a, b), _factored(b, a)) for a, b in problem.products]
    expansions = DequantizeKernels(problem.batch, workspaces)
    products = [_with_b_settled(a, b, expansions, problem.groups_rows) for (a, _), (b, _) in split]
    swaps = any(b.coding and (b.coding.positions or not a.coding) for a, b in products)
    for index, (a, b) in enumerate(products):
        # Only wgmma's left side can be decoded, and that may be taken.
        taken = swaps or problem.groups  # the loaders of groups move whole lines of A
        if a.coding and not b.coding and (taken or a.coding.perm or not _decodes(a.coding)):
            products[index] = Product(expansions.of(a, b.dtype), b)

    made = Rewriter(problem.views)
    for index, node in enumerate(problem.nodes):
        made.moved[index] = made.copy(node)
        if node.op == "acc":
            (_, by_row), (_, by_column) = split[node.source]
            sides = [by_row, [_along_columns(view, problem.m) for view in by_column]]
            varies = [any(any(view.strides[-2:]) for view in side) for side in sides]
            # One product an element will do, but whether A's factors vary depends on M.
            if not (all(varies) or config.batch_invariant):
                sides = [sides[0] + sides[1]]
            made.moved[index] = _scaled(made, node, made.moved[index], sides)
    stores = [store._replace(node=made.moved[store.node]) for store in problem.stores]
    return made.problem(stores, problem.sizes, products, problem.groups), expansions.planned


def _factored(view: View, other: View) -> tuple[View, list[View]]:
    """The operand without the scales that do not change along K, and those."""
    coding = view.coding
    if coding is None:
        return view, []
    if view.cols == 0:
        return replace(view, coding=None), []
    scale, overall, (rows, cols), factors = coding.scale, coding.global_scale, coding.block, []
    # The epilogue has no e8m0, which is held as bytes.
    plain = scale and scale.dtype.is_floating_point and not coding.swizzled
    if scale and plain and rows <= 1 and not cols and not (coding.across and coding.perm):
        factors, scale = [scale], None
    beside_fp16 = other.coding is None and other.dtype is torch.float16
    if overall and not (scale and beside_fp16 and not _fits_fp16(coding)):
        factors, overall = [*factors, overall], None
    return replace(view, coding=coding._replace(scale=scale, global_scale=overall)), factors


def _fits_fp16(coding: QuantLayout) -> bool:
    """Whether a code times its block's scale surely does, as NVFP4's do."""
    in_e4m3 = coding.scale is not None and coding.scale.dtype is ENCODINGS["e4m3"].dtype
    largest = ENCODINGS[coding.element].largest * ENCODINGS["e4m3"].largest
    return in_e4m3 and largest <= ENCODINGS["float16"].largest


def _along_columns(factor: View, rows: int) -> View:
    strides = (*factor.batch_strides, 0, factor.strides[-2])
    return replace(factor, rows=rows, cols=factor.rows, strides=strides)


def _scaled(made: Rewriter, acc: Node, index: int, sides: Sequence[Sequence[View]]) -> int:
    """Times the product of each side's factors."""

    def read(factor: View) -> int:
        return made.cast(read_gathered(made, factor, acc.columns), torch.float32)

    def product(left: int, right: int) -> int:
        return made.apply("mul", torch.float32, left, right)

    return reduce(product, (reduce(product, map(read, side)) for side in sides if side), index)


def _multiplies(coding: QuantLayout) -> bool:
    """Whether the tensor cores can take its codes, and the main loop its scales."""
    scale_fits = not coding.scale or coding.block[1] % PROMOTED_STEP == 0
    return scale_fits and not (coding.zero or coding.perm or coding.across)


def _decodes(coding: QuantLayout) -> bool:
    cols = coding.block[1] if coding.scale or coding.zero else 0
    fits = cols % LONGEST_STEP == 0 or (cols >= WGMMA_DEPTH and LONGEST_STEP % cols == 0)
    return fits and not (coding.across or coding.global_scale)


def _with_b_settled(a: View, b: View, expansions: DequantizeKernels, grouped: bool) -> Product:
    if a.cols == 0:  # each is replaced by a column of zeros, of any type
        return Product(*(replace(view, dtype=torch.bfloat16) for view in (a, b)))
    if b.coding is None:
        return Product(a, b)
    if a.coding:
        pairs = any(
            {a.coding.element, b.coding.element} <= family for family in HOPPER.wgmma_8bit_families
        )
        if pairs and _multiplies(a.coding) and _multiplies(b.coding):
            return Product(a, b)

    dtype = torch.bfloat16 if a.coding else a.dtype
    if b.coding.positions:
        ready = b.coding.element == ELEMENTS[dtype] and not b.coding.scale
        return Product(expansions.of(a, dtype), b if ready else expansions.of(b, dtype))
    order = b.coding.perm
    # A cannot follow an order for each group, short of a copy of all its rows for each.
    is_fixed = grouped or (a.coding and (a.coding.perm or a.coding.across))
    if not _decodes(b.coding) or (order and is_fixed):
        return Product(a, expansions.of(b, dtype))
    # B's columns stay in the order in which they are stored, and A's follow them.
    return Product(expansions.of(a, dtype, order), replace(b, coding=b.coding._replace(perm=None)))
