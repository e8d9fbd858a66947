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

_GIVEN = ("offsets", "gather", "scatter")


class Indices(NamedTuple):
    """Or anything that there is one of for each. None for those that the stage does not have."""

    offsets: Any
    gather: Any = None
    gather_inverse: Any = None
    scatter: Any = None
    scatter_inverse: Any = None
    extent: Any = None  # as long as a scattered result, so that a graph may have any length

    def present(self) -> list[Any]:
        return [own for own in self if own is not None]

    def row_count(self, a: Tensor) -> Any:
        return (a if self.gather is None else self.gather).shape[0]

    def options(self) -> dict[str, Any]:
        """Those of a Stage that has these."""
        gather, scatter = (
            index if inverse is None else Inverted(index, inverse)
            for index, inverse in (self[1:3], self[3:5])
        )
        out_rows = None if self.extent is None else self.extent.shape[0]
        return {"offsets": self.offsets, "gather": gather, "scatter": scatter, "out_rows": out_rows}


def stage_indices(stage: Stage) -> Indices | None:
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
        own if isinstance(own, Inverted) else (own, None) for own in (stage.gather, stage.scatter)
    )
    found = Indices(offsets, *gather, *scatter)
    for name in _GIVEN:
        if getattr(found, name) is not None:
            _check_index(f"`{name}`", getattr(found, name))
    if found.scatter is None or found.scatter_inverse is not None:
        return found
    out_rows = found.scatter.shape[0] if out_rows is None else out_rows
    if not isinstance(out_rows, (int, torch.SymInt)) or isinstance(out_rows, bool) or out_rows < 0:
        raise ValueError(f"out_rows={out_rows!r} must be an int, 0 or more.")
    return Indices(*found[:-1], offsets[:1].expand(out_rows))


def check_indices(indices: Indices, operands: Sequence[Any]) -> None:
    for slot, operand in enumerate(operands):
        if not isinstance(operand, Tensor):
            check_tensor(f"`{'ab'[slot % 2]}`", operand)
    a = operands[0]
    for name in _GIVEN:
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
            f"product's {indices.row_count(a):,} rows. Use -1 for a row that is to be dropped."
        )


def _check_index(name: str, index: Any) -> None:
    check_tensor(name, index)
    if index.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} is {index.dtype}. Convert it to torch.int32 or torch.int64.")
    if index.dim() != 1:
        raise ValueError(f"{name} has shape {tuple(index.shape)}, and must have one dimension.")


def check_per_group(tensors: Sequence[Tensor], per_group: Sequence[int], groups: Any) -> None:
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
    """The Program with a Grouping, and its tensors followed by the indices.

    `gathered` has a flag for each product, if not all read through `gather`. `scatter` has the
    index and the extent, and `options` the Grouping's other fields.
    """
    flags = [own and gather is not None for own in gathered or [True] * len(program.widths)]
    gathers = tuple(own * (1 + len(scatter)) for own in flags)
    indices: list[Any] = [offsets, *scatter, *[gather] * any(flags)]
    grouping = Grouping(gathers, scatter=int(bool(scatter)), **options)
    return _with(program, grouping), [*tensors, *indices]


@functools.lru_cache(maxsize=1024)
def _with(program: Program, grouping: Grouping) -> Program:
    return replace(counting_live_rows(program), grouping=grouping)


def check_values(program: Program, tensors: Sequence[Tensor], rows: int, sources: int) -> None:
    """Reads the indices on the host. `sources` is how many rows the first A has."""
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
        _check_range("gather", indices[grouping.gathers[0]][:live], sources)
    if grouping.scatter:
        places = indices[grouping.scatter][:live]
        _check_range("scatter", places, len(indices[grouping.scatter + 1]))
        values, counts = places[places >= 0].unique(return_counts=True)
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
