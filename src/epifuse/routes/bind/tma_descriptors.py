"""The tensor maps of a Hopper kernel: what memory each covers, and the box that it moves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from epifuse.codegen.kernel_source import Need, Param, gathered_name
from epifuse.plan.epilogue.b_boxes import Box, PositionBox
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.addressing import along_memory
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES, Im2colParams, View, ceil_div, round_up
from epifuse.plan.problem.problem import Problem
from epifuse.plan.problem.quant_layout import codes_of
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.tile.im2col import corners, in_memory
from epifuse.plan.tile.operand_specs import POSITION_LINE_BYTES
from epifuse.plan.tile.tile_shape import BLOCK_ROWS, PANEL
from epifuse.routes.bind.params import view_slot
from epifuse.runtime.arguments import Im2col, Map


class Mapped(NamedTuple):
    view: View  # with contiguous rows
    box: tuple[int, int]
    as_tf32: bool = False
    reads_ahead: bool = False
    unfolding: Im2colParams | None = None  # with this, the batch axes are its first two
    im2col: Im2col | None = None

    def argument(self, batch: Sequence[int], outer_index: Sequence[int]) -> Map:
        view = self.view.at_outer_index(outer_index)
        size = view.dtype.itemsize
        if self.unfolding:  # the kernel steps along these axes even if they are broadcast
            axes = [*zip(self.unfolding.shape, view.batch_strides, strict=False)]
        else:
            pairs = zip(batch, view.batch_strides, strict=True)
            axes = [(count if stride else 1, stride) for count, stride in pairs]
        axes = [(view.rows, view.strides[-2]), *(axes[::-1] if self.im2col else axes)]
        # An axis of size 1 is never stepped along, but its stride must still be valid.
        unused = round_up(view.cols * size, TMA_ALIGNMENT_BYTES)
        strides = tuple(step * size or unused * (count == 1) for count, step in axes)
        sizes = (view.cols, *(count for count, _ in axes))
        options = self.box, self.as_tf32, self.reads_ahead, self.im2col
        return Map(view_slot(view), size, sizes, strides, *options)


def tensor_maps(
    params: Sequence[Param],
    problem: Problem,
    spec: GemmSpec,
    views: Sequence[View],
    workspaces: Workspaces,
) -> dict[str, Mapped]:
    """By the field's name. What TMA cannot address is copied to a workspace first."""
    found = {}
    for param in params:
        if param.need is Need.STAGED_MAP:
            found[param.name] = _staged(views[param.key[0]], param.key[1])
        elif param.need in (Need.OPERAND_MAP, Need.EDGE_MAP):
            found[param.name] = _operand(param, problem, spec)
    for name, own in found.items():
        batch = own.unfolding.shape[:2] if own.unfolding else problem.batch
        found[name] = own._replace(view=workspaces.addressable(own.view, batch))
    return found


def group_views(problem: Problem, spec: GemmSpec, workspaces: Workspaces) -> dict[str, View]:
    """The offsets, and each gathered A with its index. It must be aligned as for TMA."""
    if problem.groups is None:
        return {}
    found = {"offsets": problem.groups.offsets}
    for number, phase in enumerate(spec.traits.phases):
        a, name = problem.products[phase.sources[0]].a, gathered_name(number)
        if a.index:
            found[name] = workspaces.addressable(codes_of(a), problem.batch)
            found[f"{name}_index"] = a.index
    return found


def _staged(view: View, cols: int) -> Mapped:
    lines = along_memory(view)
    return Mapped(lines, (cols, BLOCK_ROWS) if lines is view else (BLOCK_ROWS, cols))


def _operand(param: Param, problem: Problem, spec: GemmSpec) -> Mapped:
    tiling, key = spec.tiling, param.key
    if isinstance(box := key.values if isinstance(key, PositionBox) else key, Box):
        extent, sharers, pace = box.width, tiling.cluster_m, box.step
        side = spec.shapes[box.phase].b
        operand = problem.products[box.source].b
        unfolding = operand.unfolding
        whole = in_memory(operand) if unfolding else codes_of(operand)
        if box is not key:
            whole, side = operand.parts["positions"], side._replace(line_bytes=POSITION_LINE_BYTES)
        # A box that lies wholly past the edge is never loaded, but its map must be valid.
        start, count = box.start, box.end - box.start
        view = whole.transposed().narrowed(start if count else 0, count or 1).transposed()
    else:
        phase = spec.traits.phases[key]
        extent, sharers, pace, side = tiling.m, tiling.cluster_n, tiling.m, spec.shapes[key].a
        view, unfolding = codes_of(problem.products[phase.sources[0]].a), None
        if view.unfolding:
            return _image(view, (extent if side.k_major else PANEL) // sharers)
    step = side.line_bytes // view.dtype.itemsize
    if not side.k_major:
        return Mapped(view.transposed(), (PANEL, step // sharers), unfolding=unfolding)
    share = extent // sharers
    if param.need is Need.EDGE_MAP:
        in_last_tile = (view.rows - 1) % pace + 1 if pace else view.rows
        share = in_last_tile % share or share
    if view.block_stride:  # its blocks lie one under the other
        rows = (ceil_div(view.cols, step) - 1) * view.block_stride // step + view.rows
        view = replace(view, rows=rows, cols=step, strides=(*view.batch_strides, step, 1))
    streams_codes = spec.resident > 1 and isinstance(key, Box)
    return Mapped(view, (step, share), view.dtype is torch.float32, streams_codes, unfolding)


def _image(a: View, pixels: int) -> Mapped:
    assert a.unfolding
    window = a.unfolding.window
    im2col = Im2col(*(own[::-1] for own in (*corners(window), window.stride)))
    return Mapped(in_memory(a), (PANEL, pixels), unfolding=a.unfolding, im2col=im2col)
