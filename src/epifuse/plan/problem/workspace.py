"""Temporary memory of a call: padded copies of operands, and values passed between kernels."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from epifuse.arch import CACHE_LINE_BYTES
from epifuse.plan.problem.addressing import why_not_loadable
from epifuse.plan.problem.layout import Layout, View, dense_strides, round_up


class Copy(NamedTuple):
    """A copy of `source` into a workspace.

    `reason` says why TMA cannot read the source directly.
    """

    source: View
    shape: tuple[int, ...]
    reason: str


class Workspace(NamedTuple):
    """One temporary tensor."""

    layout: Layout
    copy: Copy | None = None  # fills the workspace before the kernels read it


class Workspaces:
    """Collects a plan's workspaces, and gives them the slots that follow the call's own tensors."""

    def __init__(self, first_slot: int) -> None:
        self.first_slot = first_slot
        self.taken: list[Workspace] = []
        self._copies: dict[View, View] = {}

    @property
    def total_bytes(self) -> int:
        return sum(workspace.layout.span_bytes for workspace in self.taken)

    def take(
        self,
        name: str,
        dtype: torch.dtype,
        sizes: Sequence[int],
        axes: Collection[int],
        cols: int,
        padded: bool = False,
        kept_axes: Collection[int] = (),
    ) -> View:
        """Add a workspace with leading sizes `sizes` and `cols` columns, and return its view.

        The view is broadcast along the leading axes that are not in `axes`, and along those of size
        1 that are not in `kept_axes`. With `padded`, its rows are padded so that TMA can address
        them.
        """
        pitch = (
            round_up(cols, CACHE_LINE_BYTES // dtype.itemsize if cols > 64 else 16)
            if padded
            else cols
        )
        shape = (*(size if axis in axes else 1 for axis, size in enumerate(sizes)), pitch)
        layout = Layout(dtype, shape, dense_strides(shape))
        self.taken.append(Workspace(layout))
        strides = tuple(
            step if shape[axis] > 1 or (axis in axes and axis in kept_axes) else 0
            for axis, step in enumerate(layout.strides)
        )
        return View(name, self.first_slot + len(self.taken) - 1, dtype, sizes[-1], cols, strides)

    def addressable(self, view: View, batch: Sequence[int]) -> View:
        """Return `view` if TMA can read it row by row, or else the view of a padded copy."""
        reason = why_not_loadable(view)
        if reason is None:
            return view
        if view not in self._copies:
            # With K = 0, one column of zeros gives the empty sum.
            sizes, axes = (*batch, view.rows), {*view.axes, len(batch)}
            copy = self.take(view.name, view.dtype, sizes, axes, max(view.cols, 1), padded=True)
            layout = self.taken[-1].layout
            self.taken[-1] = Workspace(layout, Copy(view, (*layout.shape[:-1], view.cols), reason))
            self._copies[view] = copy
        return self._copies[view]
