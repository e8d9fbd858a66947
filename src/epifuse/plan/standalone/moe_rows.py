"""How threads share the sums and dot products of rows that indices choose."""

import enum
from typing import NamedTuple

import torch

from epifuse.arch import MAX_ACCESS_BYTES, WARP_THREADS, Gpu
from epifuse.plan.problem.elements import power_of_two
from epifuse.plan.problem.layout import Layout, ceil_div

BAD_SLOT = "epifuse: a slot in `slots` is neither a row of `y` nor -1"
THREADS = 256
_LOADS_IN_FLIGHT = 8  # of one thread
_SHORT_SUM_LOADS = 4  # short sums need few registers, so more threads are resident
_LONG_SUM_TERMS = 32  # from here on, a whole CTA takes a sum
_LONG_SUM_LANES = 16
_STRIP_CTAS_PER_SM = 2  # one sum may hold every row, and should still fill the GPU
_MOST_STRIP_CTAS = 8192  # most of them find no work, which is not quite free


class Work(enum.Enum):
    """What makes a row of the result."""

    LISTED = "summed_rows"  # the rows that its slots name
    COMBINED = "combined_rows"  # the same, and it asserts that each slot names a row or is -1
    SEGMENTS = "summed_segments"  # a range of rows
    INDEXED = "summed_by_index"  # the rows whose slots name it
    DOTS = "dotted_rows"  # the products of one row with those that its slots name


class RowSpec(NamedTuple):
    """What the kernel's text depends on. `kernels/standalone/moe_rows.cuh` explains the counts."""

    work: Work
    source: torch.dtype
    index_dtype: torch.dtype
    factor: torch.dtype | None  # of the weights, or of the left side of the dot products
    out: torch.dtype
    run: int
    runs: int
    batch: int
    lanes: int
    down: int = 1

    @property
    def totals_bytes(self) -> int:
        return 4 * self.run * self.runs


class RowPlan(NamedTuple):
    spec: RowSpec
    ctas: int
    out_rows: int
    source_rows: int
    width: int
    choices: int
    positions: int  # of terms, over all the sums
    col_chunks: int = 1
    strips: int = 1

    @property
    def extents(self) -> tuple[int, ...]:
        return self[2:]

    @property
    def counters(self) -> int:
        return self.out_rows * self.col_chunks * (self.strips > 1)

    @property
    def parts_bytes(self) -> int:
        return self.counters * self.strips * self.spec.lanes * self.spec.totals_bytes


def plan_rows(
    work: Work, source: Layout, index: Layout, factor: Layout | None, out: Layout, gpu: Gpu
) -> RowPlan:
    """No size may be zero. A 1-D `index` has one choice for each row."""
    (source_rows, width), out_rows = source.shape, out.shape[0]
    choices = index.shape[1] if len(index.shape) > 1 else 1
    positions = source_rows if work is Work.SEGMENTS else index.shape[0] * choices
    sizes = out_rows, source_rows, width, choices, positions
    dtypes = source.dtype, index.dtype, factor.dtype if factor else None, out.dtype

    run = _longest_run(source)
    if work is Work.DOTS:
        assert factor
        run = min(run, _longest_run(factor))
        lanes = power_of_two(width // run, WARP_THREADS)
        spec = RowSpec(work, *dtypes, run, 1, _LOADS_IN_FLIGHT // 2, lanes)
        return RowPlan(spec, ceil_div(positions * lanes, THREADS), *sizes)

    terms, row_runs = ceil_div(positions, out_rows), width // run
    if work in (Work.LISTED, Work.COMBINED) or terms < _LONG_SUM_TERMS:
        lanes, batch = (
            power_of_two(row_runs, WARP_THREADS),
            power_of_two(terms, _LOADS_IN_FLIGHT),
        )
        runs = power_of_two(row_runs // lanes, max(_SHORT_SUM_LOADS // batch, 1))
        col_chunks = ceil_div(row_runs, lanes * runs)
        spec = RowSpec(work, *dtypes, run, runs, batch, lanes)
        return RowPlan(spec, ceil_div(out_rows * lanes, THREADS) * col_chunks, *sizes, col_chunks)

    least_lanes = _LONG_SUM_LANES if run > 1 else WARP_THREADS
    down = power_of_two(terms // _LOADS_IN_FLIGHT, THREADS // least_lanes)
    lanes = power_of_two(row_runs, THREADS // down)
    spec = RowSpec(work, *dtypes, run, 1, _LOADS_IN_FLIGHT, lanes, THREADS // lanes)
    col_chunks = ceil_div(row_runs, lanes)
    strips = min(
        ceil_div(_STRIP_CTAS_PER_SM * gpu.sm_count, col_chunks),
        ceil_div(positions, spec.batch * spec.down),
        max(_MOST_STRIP_CTAS // (out_rows * col_chunks), 1),
    )
    return RowPlan(spec, out_rows * col_chunks * strips, *sizes, col_chunks, strips)


def _longest_run(matrix: Layout) -> int:
    """How many neighbours one instruction can move, in the matrix and in a dense one like it."""
    (rows, width), (row_stride, col_stride) = matrix.shape, matrix.strides
    if col_stride != 1 or not matrix.aligned:
        return 1
    multiples = width | row_stride * (rows > 1) | MAX_ACCESS_BYTES // matrix.dtype.itemsize
    return multiples & -multiples
