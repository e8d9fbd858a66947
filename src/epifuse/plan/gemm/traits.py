"""A problem without its leading sizes, which is all that decides the kernels that are possible."""

from dataclasses import replace

import torch

from epifuse.arch import Architecture
from epifuse.formats.numerics.dtypes import FP8
from epifuse.ir.passes.int32_accumulate import whole_sources
from epifuse.plan.config import Config
from epifuse.plan.epilogue.partition import Graph
from epifuse.plan.gemm.spec import GemmTraits
from epifuse.plan.problem.addressing import MAP_BATCH_AXES, Access, Order, access_of
from epifuse.plan.problem.groups import Table
from epifuse.plan.problem.layout import View
from epifuse.plan.problem.problem import Problem, Product
from epifuse.plan.tile.im2col import in_memory, merged_cols, mixes_groups
from epifuse.plan.tile.operand_specs import Phase, operand_spec_of
from epifuse.plan.tile.tile_shape import is_k_major, step_elements

Sizeless = tuple[Graph, tuple[Access, ...], GemmTraits]

_INT8_DEPTH = 2**17  # from which a sum of int8 products could overflow int32


def without_sizes(problem: Problem, config: Config, architecture: Architecture) -> Sizeless:
    batch, written = problem.batch, {store.view for store in problem.stores}
    accesses = tuple(
        access_of(view, batch, index in written) for index, view in enumerate(problem.views)
    )
    if problem.groups_rows:  # TMA cannot start in the middle of 16 bytes, and a group may
        accesses = tuple(
            own._replace(order=None) if own.order is Order.COLUMN_MAJOR else own for own in accesses
        )
    whole = whole_sources(problem.nodes)
    phases: dict[object, Phase] = {}
    for source, product in enumerate(problem.products):
        alone = _phase(product, batch, source in whole, config)
        if problem.groups:  # for the same reason, the axis that they divide must be the outer one
            along_k = problem.groups.along_k
            alone = alone._replace(a_k_major=not along_k, b_k_major=alone.b_k_major and not along_k)
        key = product.a, alone, _grid_steps(product.b)
        phase = phases.get(key, alone)
        phases[key] = phase._replace(sources=(*phase.sources, source))

    def batch_mask(view: View) -> int:
        return access_of(view, batch).batch_mask

    widths = tuple(b.rows for _, b in problem.products)
    traits = GemmTraits(
        architecture,
        tuple(phases.values()),
        tuple(
            (batch_mask(a), batch_mask(b), batch_mask(b.parts.get("positions", b)))
            for a, b in problem.products
        ),
        min(len(batch), MAP_BATCH_AXES),
        tuple(b.block_stride // step_elements(b.dtype) for _, b in problem.products),
        bool(config.batch_invariant),
        Table.of(problem),
        merged_cols(problem.products[0].a),
        mixes_groups(problem.products[0].a),
    )
    assertions = frozenset(index for index, view in enumerate(problem.views) if view.asserts)
    shape = widths, len(batch), len(accesses), problem.groups_rows, assertions
    return Graph(problem.nodes, problem.stores, *shape), accesses, traits


def _phase(product: Product, batch: tuple[int, ...], whole: bool, config: Config) -> Phase:
    # wgmma transposes only plain 16-bit operands, so the others are copied if they are not K-major.
    a_k_major, b_k_major = (
        bool(view.coding) or view.dtype.itemsize != 2 or is_k_major(access_of(view, batch))
        for view in product
    )
    if image := product.a.unfolding:
        a_k_major = not image.window.along_k
    if product.b.unfolding:
        b_k_major = is_k_major(access_of(in_memory(product.b), (1, 1)))
    phase = Phase(
        (),
        a_k_major,
        b_k_major,
        operand_spec_of(product.a),
        operand_spec_of(product.b),
        whole=whole,
    )
    if phase.dtype in FP8:
        needs_care = not config.fast_accumulate
    elif phase.dtype is torch.int8:
        needs_care = product.a.cols >= _INT8_DEPTH and not whole
    else:
        return phase
    return phase._replace(promotes=needs_care or bool(phase.a.scale or phase.b.scale))


def _grid_steps(b: View) -> tuple[tuple[int, int], ...]:
    """The B's of one phase step through their scales together."""
    grids = (b.coding.scale, b.coding.zero) if b.coding else ()
    return tuple((grid.cols, grid.strides[-1]) for grid in grids if grid)


def within_traits(config: Config, traits: GemmTraits) -> Config:
    """With the choices that the operands leave no room in."""
    if traits.swapped is not None:
        if config.swap_operands is (not traits.swapped):
            raise ValueError(
                f"{config} is impossible with these operands: a decoded or 2:4 one must be wgmma's "
                f"left side. Leave `swap_operands` out."
            )
        config = replace(config, swap_operands=traits.swapped)
    if traits.groups and config.split_k_mode in ("global", "stream"):
        raise ValueError(
            f"{config} is impossible with groups: only the GPU knows how many tiles they have. "
            "Use split_k_mode='cluster'."
        )
    if any(phase.whole for phase in traits.phases):
        if (config.split_k or 1) > 1 or (config.split_k_mode and not config.split_k):
            raise ValueError(
                f"{config} is impossible with these operands: slices of K meet in fp32, which "
                "would round an int32 result. Leave the split out, or ask for a float result."
            )
        config = replace(config, split_k=1)
    return config
