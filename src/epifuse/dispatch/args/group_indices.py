"""The index tensors of a grouped stage: their checks, and how a Program is bound to them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from epifuse.dispatch.args.checks import check_tensor
from epifuse.dispatch.args.stage import Inverted, Stage
from epifuse.formats.numerics.dtypes import INDEX_DTYPES
from epifuse.ir.graph import Grouping, Program
from epifuse.ir.passes.grouping import MAX_GROUPS, counting_live_rows
from epifuse.routes.torch_matmul import indices_of, is_capturing

_PUBLIC_NAMES = ("offsets", "gather", "scatter")


class Indices(NamedTuple):
    """A grouped stage's index tensors, or any value per index tensor, such as its slot.

    A field is None if the stage does not have that tensor. For the inverses, see `Inverted`.
    """

    offsets: Any
    gather: Any = None
    gather_inverse: Any = None
    scatter: Any = None
    scatter_inverse: Any = None
    # A tensor whose length is a scattered result's row count. Unlike an int, that may vary in a
    # graph.
    extent: Any = None

    def present(self) -> list[Any]:
        return [index for index in self if index is not None]

    def row_count(self, a: Tensor) -> Any:
        """The number of rows of the matmul."""
        return (a if self.gather is None else self.gather).shape[0]

    def options(self) -> dict[str, Any]:
        """The keyword arguments that give a Stage these indices."""
        gather, scatter = (
            index if inverse is None else Inverted(index, inverse)
            for index, inverse in (self[1:3], self[3:5])
        )
        out_rows = None if self.extent is None else self.extent.shape[0]
        return {"offsets": self.offsets, "gather": gather, "scatter": scatter, "out_rows": out_rows}


def stage_indices(stage: Stage) -> Indices | None:
    """Check and collect the index tensors of `stage`. Returns None if it is not grouped."""
    offsets, out_rows = stage.offsets, stage.out_rows
    if out_rows is not None and stage.scatter is None:
        raise TypeError("`out_rows` is the length of a scattered result, so it needs `scatter`.")
    if offsets is None:
        if stage.gather is not None or stage.scatter is not None:
            raise TypeError(
                "`gather` and `scatter` need `offsets`. For one weight, make one group of it."
            )
        return None
    gather, scatter = (
        index if isinstance(index, Inverted) else (index, None)
        for index in (stage.gather, stage.scatter)
    )
    indices = Indices(offsets, *gather, *scatter)
    for name in _PUBLIC_NAMES:
        if getattr(indices, name) is not None:
            _check_index(f"`{name}`", getattr(indices, name))
    if indices.scatter is None or indices.scatter_inverse is not None:
        return indices
    out_rows = indices.scatter.shape[0] if out_rows is None else out_rows
    if not isinstance(out_rows, (int, torch.SymInt)) or isinstance(out_rows, bool) or out_rows < 0:
        raise ValueError(f"out_rows={out_rows!r} must be an int, 0 or more.")
    return Indices(*indices[:-1], offsets[:1].expand(out_rows))


def check_indices(indices: Indices, operands: Sequence[Any]) -> None:
    """Raise unless the shapes and devices of `indices` fit the operands."""
    for slot, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            check_tensor(f"`{'ab'[slot % 2]}`", operand)
    a = operands[0]
    for name in _PUBLIC_NAMES:
        if (index := getattr(indices, name)) is not None and index.device != a.device:
            raise ValueError(
                f"`{name}` is on {index.device}, but the operands are on {a.device}, where the "
                "kernel reads it. Move it there."
            )
    groups = indices.offsets.shape[0]
    for slot, operand in enumerate(operands):
        if operand.dim() != 2 + slot % 2 or (slot % 2 and operand.shape[0] != groups):
            raise ValueError(
                f"`{'ab'[slot % 2]}` has shape {tuple(operand.shape)} and `offsets` has {groups} "
                f"ends, so `a` must be (rows, K) and `b` ({groups}, K, N). Give each group's end "
                "row, with no leading 0."
            )
    if not 0 < groups <= MAX_GROUPS:
        raise ValueError(f"There are {groups:,} groups, and there must be 1 to {MAX_GROUPS:,}.")
    if indices.scatter is not None and indices.scatter.shape[0] != indices.row_count(a):
        raise ValueError(
            f"`scatter` has {indices.scatter.shape[0]:,} indices, and needs one for each of the "
            f"matmul's {indices.row_count(a):,} rows. Use -1 for a row that is to be dropped."
        )


def _check_index(name: str, index: Any) -> None:
    check_tensor(name, index)
    if index.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} is {index.dtype}. Convert it to torch.int32 or torch.int64.")
    if index.dim() != 1:
        raise ValueError(f"{name} has shape {tuple(index.shape)}, and must have one dimension.")


def check_per_group(tensors: Sequence[Tensor], per_group: Sequence[int], groups: Any) -> None:
    """Raise unless each tensor marked with `ef.per_group` has one entry for each group."""
    for source in per_group:
        if tensors[source].shape[:1] != (groups,):
            raise ValueError(
                f"The epilogue's tensor {source} is marked with ef.per_group and has shape "
                f"{tuple(tensors[source].shape)}, but there are {groups} groups. It must be "
                f"({groups}, ...)."
            )


def grouped(
    program: Program,
    tensors: Sequence[Tensor],
    offsets: Tensor,
    gather: Tensor | None = None,
    gathered: Sequence[bool] = (),
    scatter: Sequence[Tensor] = (),
    **options: Any,
) -> tuple[Program, list[Tensor]]:
    """Return `program` with a Grouping, and `tensors` followed by the index tensors.

    `gathered` says for each matmul whether it reads A through `gather`. By default, all do.
    `scatter` is empty, or the index and its `Indices.extent`. `options` are the Grouping's other
    fields.
    """
    flags = [
        is_gathered and gather is not None
        for is_gathered in gathered or [True] * len(program.widths)
    ]
    gathers = tuple(1 + len(scatter) if flag else 0 for flag in flags)
    indices: list[Any] = [offsets, *scatter, gather] if any(flags) else [offsets, *scatter]
    grouping = Grouping(gathers, scatter=int(bool(scatter)), **options)
    return _with_grouping(program, grouping), [*tensors, *indices]


@functools.lru_cache(maxsize=1024)
def _with_grouping(program: Program, grouping: Grouping) -> Program:
    return replace(counting_live_rows(program), grouping=grouping)


def check_values(program: Program, tensors: Sequence[Tensor], rows: int, source_rows: int) -> None:
    """Copy the indices to the host and check their values. The first A has `source_rows` rows."""
    grouping, indices = program.grouping, indices_of(program, tensors)
    assert grouping
    if is_capturing(indices[0]):
        raise RuntimeError(
            "Config(checked=True) waits for the GPU, which it cannot do while a CUDA graph is "
            "being captured. Check a call before the capture."
        )
    live = 0
    for group, end in enumerate(indices[0].tolist()):
        if not live <= end <= rows:
            raise ValueError(
                f"offsets[{group}] is {end:,}, and must lie between the end before it, {live:,}, "
                f"and the number of rows, {rows:,}. Use the cumulative sum of the groups' sizes."
            )
        live = end
    if grouping.gathers[0]:
        _check_range("gather", indices[grouping.gathers[0]][:live], source_rows)
    if grouping.scatter:
        targets = indices[grouping.scatter][:live]
        _check_range("scatter", targets, len(indices[grouping.scatter + 1]))
        values, counts = targets[targets >= 0].unique(return_counts=True)
        if (counts > 1).any():
            raise ValueError(
                f"`scatter` sends several rows to row {int(values[counts > 1][0]):,}, and its "
                "indices must be unique. To add rows up, use ef.moe.combine."
            )


def _check_range(name: str, index: Tensor, count: int) -> None:
    if len(outside := ((index < -1) | (index >= count)).nonzero()):
        row = int(outside[0])
        raise IndexError(
            f"{name}[{row}] is {int(index[row]):,}, and must be below {count:,}, or -1 for no row."
        )
