"""Plans the kernels that sum indexed rows, or take their dot products, for a mixture of experts."""

import enum
from typing import NamedTuple

import torch

from epifuse.arch import MAX_ACCESS_BYTES, WARP_THREADS, Gpu
from epifuse.plan.problem.elements import power_of_two
from epifuse.plan.problem.layout import Layout, ceil_div

BAD_SLOT = "epifuse: a slot in `slots` is neither a row of `y` nor -1"
THREADS = 256
_LOADS_IN_FLIGHT = 8  # for one thread
_SHORT_SUM_LOADS = 4  # short sums need few registers, so more threads are resident
_LONG_SUM_TERMS = 32  # a sum of at least this many terms takes a whole CTA
_LONG_SUM_LANES = 16
_LONG_SUM_CTAS_PER_SM = 2  # one sum may hold every row, and should still fill the GPU
_MOST_LONG_SUM_CTAS = 8192  # most of these CTAs find no work, which is not quite free


class Work(enum.Enum):
    """How one row of the result is computed."""

    LISTED = "summed_rows"  # the sum of the rows that the result row's slots name
    COMBINED = "combined_rows"  # the same, asserting that each slot names a row or is -1
    SEGMENTS = "summed_segments"  # the sum of a range of rows
    INDEXED = "summed_by_index"  # the sum of the rows whose slots name the result row
    DOTS = "dotted_rows"  # the dot products of one row with the rows that its slots name


class RowSpec(NamedTuple):
    """Everything that decides the source of a kernel of `kernels/standalone/moe_rows.cuh`."""

    work: Work
    source: torch.dtype
    index_dtype: torch.dtype
    factor: torch.dtype | None  # of the weights, or of the left side of the dot products
    out: torch.dtype
    run: int  # the vector width: adjacent columns that one instruction moves
    runs: int  # the vectors of one row that a thread takes
    batch: int  # the terms that a thread loads before it adds any
    lanes: int  # threads across a row
    down: int = 1  # rows of threads that share one sum

    @property
    def totals_bytes(self) -> int:
        """The size of one thread's fp32 sums."""
        return 4 * self.run * self.runs


class RowPlan(NamedTuple):
    """A RowSpec with the sizes of one launch."""

    spec: RowSpec
    ctas: int
    out_rows: int
    source_rows: int
    width: int
    choices: int  # the slots in each row of the index
    positions: int  # the number of terms in all the sums together
    col_chunks: int = 1
    row_chunks: int = 1  # the CTAs that share one long sum

    @property
    def extents(self) -> tuple[int, ...]:
        """The sizes that the kernel takes as parameters."""
        return self[2:]

    @property
    def semaphores(self) -> int:
        """How many words count the arrivals of CTAs that share a sum."""
        return self.out_rows * self.col_chunks * (self.row_chunks > 1)

    @property
    def parts_bytes(self) -> int:
        """The size of the workspace for those CTAs' partial sums."""
        return self.semaphores * self.row_chunks * self.spec.lanes * self.spec.totals_bytes


def plan_rows(
    work: Work, source: Layout, index: Layout, factor: Layout | None, out: Layout, gpu: Gpu
) -> RowPlan:
    """Choose the thread layout and the grid. No size may be zero.

    A 1-D `index` has one choice for each row.
    """
    (source_rows, width), out_rows = source.shape, out.shape[0]
    choices = index.shape[1] if len(index.shape) > 1 else 1
    positions = source_rows if work is Work.SEGMENTS else index.shape[0] * choices
    sizes = out_rows, source_rows, width, choices, positions
    dtypes = source.dtype, index.dtype, factor.dtype if factor else None, out.dtype

    run = _widest_vector(source)
    if work is Work.DOTS:
        assert factor
        run = min(run, _widest_vector(factor))
        lanes = power_of_two(width // run, WARP_THREADS)
        spec = RowSpec(work, *dtypes, run, 1, _LOADS_IN_FLIGHT // 2, lanes)
        return RowPlan(spec, ceil_div(positions * lanes, THREADS), *sizes)

    terms, row_vectors = ceil_div(positions, out_rows), width // run
    if work in (Work.LISTED, Work.COMBINED) or terms < _LONG_SUM_TERMS:
        lanes, batch = (
            power_of_two(row_vectors, WARP_THREADS),
            power_of_two(terms, _LOADS_IN_FLIGHT),
        )
        runs = power_of_two(row_vectors // lanes, max(_SHORT_SUM_LOADS // batch, 1))
        col_chunks = ceil_div(row_vectors, lanes * runs)
        spec = RowSpec(work, *dtypes, run, runs, batch, lanes)
        return RowPlan(spec, ceil_div(out_rows * lanes, THREADS) * col_chunks, *sizes, col_chunks)

    least_lanes = _LONG_SUM_LANES if run > 1 else WARP_THREADS
    down = power_of_two(terms // _LOADS_IN_FLIGHT, THREADS // least_lanes)
    lanes = power_of_two(row_vectors, THREADS // down)
    spec = RowSpec(work, *dtypes, run, 1, _LOADS_IN_FLIGHT, lanes, THREADS // lanes)
    col_chunks = ceil_div(row_vectors, lanes)
    row_chunks = min(
        ceil_div(_LONG_SUM_CTAS_PER_SM * gpu.sm_count, col_chunks),
        ceil_div(positions, spec.batch * spec.down),
        max(_MOST_LONG_SUM_CTAS // (out_rows * col_chunks), 1),
    )
    return RowPlan(spec, out_rows * col_chunks * row_chunks, *sizes, col_chunks, row_chunks)


def _widest_vector(matrix: Layout) -> int:
    """Return the most adjacent elements that one instruction can move.

    The width suits both `matrix` and a contiguous matrix of the same shape.
    """
    (rows, width), (row_stride, col_stride) = matrix.shape, matrix.strides
    if col_stride != 1 or not matrix.aligned:
        return 1
    multiples = width | row_stride * (rows > 1) | MAX_ACCESS_BYTES // matrix.dtype.itemsize
    return multiples & -multiples
