"""Plans the standalone kernels that store elements and reduce them over rows.

A CTA takes one index along the outer axes, a chunk of the columns and a chunk of the rows. Each
thread takes one vector of adjacent columns, and walks down the rows. The CTAs of a column chunk
then write out their partial results, and the last to arrive finishes the reductions and stores what
follows from them.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch

from epifuse.arch import MAX_ACCESS_BYTES, WARP_THREADS
from epifuse.ir.analysis import issue_slots, state_bytes
from epifuse.ir.graph import Node
from epifuse.plan.config import Config
from epifuse.plan.problem.elements import (
    CTA_THREADS,
    LOADS_IN_FLIGHT,
    Elements,
    computed,
    power_of_two,
)
from epifuse.plan.problem.layout import View, ceil_div, round_up
from epifuse.plan.problem.problem import MAX_EXTENT, Problem, Store
from epifuse.plan.problem.workspace import Workspaces
from epifuse.plan.standalone.vectorize import Traffic, traffic_of, widest_vector

MAX_STATE_BYTES = 128  # the most that a thread may hold for all its reductions
_MAX_BATCH = 8
_MAX_BATCH_SLOTS = 1600  # issue slots. Beyond this, unrolling only lengthens the compilation
_LEAST_ELEMENTS = 32  # for a thread that only stores, to pay for computing its position
_LEAST_ROWS = 8  # for a thread that reduces, to pay for the cross-CTA reduction
_CROSS_CTA_BATCHES = 3  # this many batches of rows take about as long as a cross-CTA reduction
_WAVE_CTAS = 256  # about this many CTAs run at once, and can keep memory busy
_WAVE_ROWS = 32  # for each thread. With more, many short CTAs end more evenly than one wave
_AMPLE_CTAS = 8192
_ROW_CHUNKS_PER_THREAD = 16  # the most row chunks whose states one thread of the last CTA reads
_DEEP_LANES = 8  # the threads across a column chunk when there are many rows, at least

Axes = frozenset[int]


class Walk(NamedTuple):
    """One loop down a row chunk: reductions and stores that share a single read of the elements."""

    axes: Axes  # the leading axes that the row chunks divide
    width: int
    reductions: tuple[int, ...] = ()
    stores: tuple[Store, ...] = ()

    def roots(self, nodes: Sequence[Node]) -> list[int]:
        """Return the nodes whose values the walk reduces or stores."""
        return [*(nodes[i].operands[0] for i in self.reductions), *(s.node for s in self.stores)]


class CrossCtaReduction(NamedTuple):
    """A reduction across the CTAs that hold parts of the same results, and the stores after it."""

    axes: Axes  # the outer axes that are reduced, besides the row chunks
    across: bool  # the columns are reduced too
    reductions: tuple[int, ...] = ()
    stores: tuple[Store, ...] = ()

    @property
    def walks(self) -> list[Walk]:
        """The stores that the last CTA makes, as one Walk for each width."""
        widths = dict.fromkeys(store.columns.width for store in self.stores)
        return [
            Walk(Axes(), width, stores=tuple(s for s in self.stores if s.columns.width == width))
            for width in widths
        ]


Work = TypeVar("Work", Walk, CrossCtaReduction)


@dataclass(frozen=True)
class ColReduceSpec:
    """Everything that decides the source of a column reduction kernel."""

    elements: Elements
    outer: Axes  # a CTA takes one index along these axes
    walks: tuple[Walk, ...]
    cross_cta_reductions: tuple[CrossCtaReduction, ...]
    vector_width: int
    lanes: int  # threads across a column chunk
    down: int  # threads down a row chunk
    batch: int  # the rows that a thread loads before it uses any
    long: bool  # the rows cannot be counted in 32 bits
    reads: tuple[tuple[int, Axes], ...]  # the nodes that can be loaded ahead, and their axes
    vectorized: frozenset[int | Store]  # the reads and stores that move a whole vector at once
    saved: frozenset[int]  # the reductions that later kernels read

    @property
    def threads(self) -> int:
        return self.lanes * self.down

    def states_layout(self, cross_cta: CrossCtaReduction) -> tuple[int, int]:
        """Return the size and alignment, in bytes, of one thread's partial results."""
        size = sum(state_bytes(self.elements.nodes[index]) for index in cross_cta.reductions)
        size *= 1 if cross_cta.across else self.vector_width
        alignment = power_of_two(size, MAX_ACCESS_BYTES)
        return round_up(size, alignment), alignment

    def part_bytes(self, cross_cta: CrossCtaReduction) -> int:
        """Return the size of one CTA's partial results."""
        return self.states_layout(cross_cta)[0] * (1 if cross_cta.across else self.lanes)

    @property
    def shared_bytes(self) -> int:
        """Room for partial results from each warp, or from each row of several warps."""
        warps = self.threads // WARP_THREADS
        layers = (
            warps if cross_cta.across else min(warps, self.down)
            for cross_cta in self.cross_cta_reductions
        )
        sizes = zip(layers, map(self.part_bytes, self.cross_cta_reductions), strict=True)
        return max((count * size for count, size in sizes if count > 1), default=0)


class ColReduceKernel(NamedTuple):
    """A column reduction kernel with the sizes and workspaces of one launch."""

    spec: ColReduceSpec
    problem: Problem
    reductions: dict[int, View]  # the workspace of each reduction that is saved, by node
    col_chunks: int
    row_chunks: int
    ctas: int
    # Each cross-CTA reduction's partial results; None for a lone CTA.
    parts: tuple[View | None, ...]
    semaphores: int  # how many words count the CTAs' arrivals

    @property
    def depends_on_rows(self) -> bool:
        """Whether another number of rows may need another kernel. See `_thread_layout`."""
        return bool(self.spec.cross_cta_reductions)

    @property
    def written_views(self) -> list[View]:
        spec = self.spec
        work: list[Walk | CrossCtaReduction] = [*spec.walks, *spec.cross_cta_reductions]
        stored = [self.problem.views[store.view] for item in work for store in item.stores]
        saved = [self.reductions[index] for index in spec.saved]
        return [*stored, *saved, *filter(None, self.parts)]


@dataclass
class ColReduceDraft:
    """The work that the planner has given to one column reduction kernel so far."""

    outer: Axes
    walks: dict[tuple[Axes, int], Walk] = field(default_factory=dict)
    cross_cta_reductions: dict[tuple[Axes, bool], CrossCtaReduction] = field(default_factory=dict)

    @property
    def reductions(self) -> list[int]:
        return [index for walk in self.walks.values() for index in walk.reductions]

    def add(self, axes: Axes, width: int, item: int | Store) -> None:
        """Add a store, or a reduction's node, over `width` columns and the leading axes `axes`."""
        key = axes - self.outer, width
        self.walks[key] = _with(self.walks.get(key, Walk(*key)), item)

    def add_to_cross_cta(self, key: tuple[Axes, bool], item: int | Store) -> None:
        self.cross_cta_reductions[key] = _with(
            self.cross_cta_reductions.get(key, CrossCtaReduction(*key)), item
        )

    def covers(self, axes: Axes, width: int) -> bool:
        """Whether one of the walks already visits these elements."""
        return self.outer <= axes and (axes - self.outer, width) in self.walks


def _with(work: Work, item: int | Store) -> Work:
    if isinstance(item, Store):
        return work._replace(stores=(*work.stores, item))
    return work._replace(reductions=(*work.reductions, item))


def place_count(problem: Problem, axes: Iterable[int]) -> int:
    """Return the number of positions along `axes`."""
    return math.prod(problem.sizes[axis] for axis in axes)


def _streams(traffic: Traffic, walk: Walk) -> bool:
    """Whether `traffic` moves data for every row of the walk.

    A read that serves many rows is made once, before the walk, and so may be slow.
    """
    changes = not walk.axes or not walk.axes.isdisjoint(traffic.view.axes)
    return changes or isinstance(traffic.key, Store)


def _batch(walk: Walk, stream: Collection[Traffic], vector_width: int, elements: Elements) -> int:
    """Return how many rows a thread loads ahead, within the limits on registers and code size."""
    nodes = elements.nodes
    needed = computed(nodes, walk.roots(nodes))
    slots = vector_width * sum(issue_slots(nodes[i], i in elements.approximated) for i in needed)
    registers = sum(traffic.registers(vector_width) for traffic in stream)
    most = min(LOADS_IN_FLIGHT // max(registers, 1), _MAX_BATCH_SLOTS // max(slots, 1))
    return power_of_two((most + 1) / 2, _MAX_BATCH)


def _thread_layout(vectors: int, vector_width: int, rows: int, reduces: bool) -> tuple[int, int]:
    """Return a CTA's threads across and down, for `rows` rows of `vectors` vectors each.

    A reduction has only three shapes, so that a new M seldom needs a new kernel.
    """
    if not reduces:
        # With wide column chunks, a small M takes few CTAs. Each CTA keeps the next kernel off an
        # SM.
        lanes = power_of_two(vectors, CTA_THREADS)
        while lanes > WARP_THREADS and -vectors % lanes > vectors // 8:
            lanes //= 2
    elif rows <= 16:
        return max(power_of_two(vectors, CTA_THREADS // 2), WARP_THREADS), 1
    else:
        # Narrow column chunks need few row chunks, all of whose states one CTA must read.
        deep = max(_DEEP_LANES, WARP_THREADS // vector_width)
        lanes = power_of_two(vectors, deep if rows > 64 else WARP_THREADS)
    return lanes, CTA_THREADS // lanes


def col_reduce_kernel(
    draft: ColReduceDraft,
    problem: Problem,
    results: dict[int, View],
    workspaces: Workspaces,
    config: Config,
) -> ColReduceKernel:
    """Choose the thread layout and the grid for `draft`. `results` has the saved reductions."""
    elements, reductions = Elements.of(problem, config), frozenset(draft.reductions)
    walks, cross_cta_reductions = (
        tuple(draft.walks.values()),
        tuple(draft.cross_cta_reductions.values()),
    )
    all_walks = [*walks, *(walk for cross_cta in cross_cta_reductions for walk in cross_cta.walks)]
    earlier = {index: view for index, view in results.items() if index not in reductions}
    traffic = {
        walk: traffic_of(walk.roots(problem.nodes), walk.stores, problem, earlier)
        for walk in all_walks
    }
    streams = [[move for move in traffic[walk] if _streams(move, walk)] for walk in walks]
    width = max(walk.width for walk in all_walks)
    rows = max(place_count(problem, walk.axes) for walk in walks)
    states_bytes = sum(state_bytes(problem.nodes[index]) for index in reductions)
    vector_width = widest_vector(width, streams, MAX_STATE_BYTES // max(states_bytes, 1))
    moves = [move for walk in all_walks for move in traffic[walk]]
    spec = ColReduceSpec(
        elements,
        draft.outer,
        walks,
        cross_cta_reductions,
        vector_width,
        *_thread_layout(
            ceil_div(width, vector_width), vector_width, rows, bool(cross_cta_reductions)
        ),
        min(_batch(*pair, vector_width, elements) for pair in zip(walks, streams, strict=True)),
        rows > MAX_EXTENT,
        tuple((t.key, Axes(t.view.axes)) for t in moves if isinstance(t.key, int)),
        frozenset(move.key for move in moves if move.is_vectorized(vector_width)),
        reductions.intersection(results),
    )

    col_chunks, jobs = ceil_div(width, spec.lanes * vector_width), place_count(problem, draft.outer)
    row_chunks = _row_chunks(spec, rows, col_chunks * (1 if config.batch_invariant else jobs))
    ctas = jobs * col_chunks * row_chunks
    parts: list[View | None] = []
    semaphores = 0
    for cross_cta in cross_cta_reductions:
        members = (
            place_count(problem, cross_cta.axes)
            * row_chunks
            * (col_chunks if cross_cta.across else 1)
        )
        if members == 1:
            parts.append(None)
            continue
        parts.append(workspaces.take("parts", torch.uint8, [ctas], [0], spec.part_bytes(cross_cta)))
        semaphores = max(semaphores, ctas // members * len(cross_cta_reductions))
    return ColReduceKernel(
        spec, problem, results, col_chunks, row_chunks, ctas, tuple(parts), semaphores
    )


def _row_chunks(spec: ColReduceSpec, rows: int, ctas_per_row_chunk: int) -> int:
    """Return the number of row chunks, which take equal numbers of batches where possible."""
    batches = ceil_div(rows, spec.down * spec.batch)
    one_wave = ceil_div(batches, ceil_div(_WAVE_CTAS, ctas_per_row_chunk))
    ample = ceil_div(batches, ceil_div(_AMPLE_CTAS, ctas_per_row_chunk))
    if not spec.cross_cta_reductions:
        per_chunk = min(ample, ceil_div(_LEAST_ELEMENTS, spec.vector_width * spec.batch))
    elif batches <= _CROSS_CTA_BATCHES or spec.down == 1:
        per_chunk = batches
    else:
        per_chunk = max(
            one_wave if one_wave * spec.batch <= _WAVE_ROWS else ample,
            ceil_div(batches, _ROW_CHUNKS_PER_THREAD * spec.down),
            ceil_div(_LEAST_ROWS, spec.batch),
        )
    return ceil_div(batches, per_chunk)
