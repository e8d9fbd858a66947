"""Sweeps that store elements and reduce them over rows.

A CTA takes one index along the outer axes, a slab of columns and a strip of rows, and each of its
threads a run of neighbouring columns. After their walks the CTAs of a slab meet, and the last to
arrive finishes the reductions and stores what follows from them.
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
from epifuse.plan.standalone.vectorize import Traffic, longest_run, traffic_of

MAX_STATE_BYTES = 128  # that a thread holds for all its reductions
_MAX_BATCH = 8
_MAX_BATCH_SLOTS = 1600  # beyond this, unrolling only lengthens the compilation
_LEAST_ELEMENTS = 32  # of a thread that only stores, which must pay for finding its place
_LEAST_ROWS = 8  # of a thread that reduces, which must pay for its CTA's meeting
_MEETING_BATCHES = 3  # take about as long as a meeting
_WAVE_CTAS = 256  # so many run at once, and can keep memory busy
_WAVE_ROWS = 32  # of a thread. With more, many short CTAs end more evenly than one wave does
_AMPLE_CTAS = 8192
_STRIPS_PER_THREAD = 16  # at most, whose states a thread of the last CTA reads
_DEEP_LANES = 8

Axes = frozenset[int]


class Walk(NamedTuple):
    """Work on the same elements, which are read once for all of it."""

    axes: Axes  # that the strips divide
    width: int
    reductions: tuple[int, ...] = ()
    stores: tuple[Store, ...] = ()

    def roots(self, nodes: Sequence[Node]) -> list[int]:
        return [*(nodes[i].operands[0] for i in self.reductions), *(s.node for s in self.stores)]


class CrossCtaReduction(NamedTuple):
    """Of the CTAs that hold parts of the same results."""

    axes: Axes  # the outer ones that it joins, besides the strips
    across: bool  # it joins the columns too
    reductions: tuple[int, ...] = ()
    stores: tuple[Store, ...] = ()

    @property
    def walks(self) -> list[Walk]:
        """What the last CTA stores."""
        widths = dict.fromkeys(store.columns.width for store in self.stores)
        return [
            Walk(Axes(), width, stores=tuple(s for s in self.stores if s.columns.width == width))
            for width in widths
        ]


Work = TypeVar("Work", Walk, CrossCtaReduction)


@dataclass(frozen=True)
class ColReduceSpec:
    elements: Elements
    outer: Axes
    walks: tuple[Walk, ...]
    meetings: tuple[CrossCtaReduction, ...]
    run: int
    lanes: int  # threads across a slab
    down: int  # and down a strip
    batch: int  # the rows that a thread loads before it uses any
    long: bool  # its rows cannot be counted in 32 bits
    reads: tuple[tuple[int, Axes], ...]  # the nodes that can be loaded ahead, and their axes
    whole: frozenset[int | Store]  # those of them, and the stores, that move a run at once
    saved: frozenset[int]  # the reductions that later sweeps read

    @property
    def threads(self) -> int:
        return self.lanes * self.down

    def states_layout(self, meeting: CrossCtaReduction) -> tuple[int, int]:
        """The size and alignment in bytes of what a thread brings to the meeting."""
        size = sum(state_bytes(self.elements.nodes[index]) for index in meeting.reductions)
        size *= 1 if meeting.across else self.run
        alignment = power_of_two(size, MAX_ACCESS_BYTES)
        return round_up(size, alignment), alignment

    def part_bytes(self, meeting: CrossCtaReduction) -> int:
        """What a CTA brings."""
        return self.states_layout(meeting)[0] * (1 if meeting.across else self.lanes)

    @property
    def shared_bytes(self) -> int:
        """A part from each warp, or from each row of threads if that is several warps."""
        warps = self.threads // WARP_THREADS
        layers = (warps if own.across else min(warps, self.down) for own in self.meetings)
        sizes = zip(layers, map(self.part_bytes, self.meetings), strict=True)
        return max((count * size for count, size in sizes if count > 1), default=0)


class ColReduceKernel(NamedTuple):
    spec: ColReduceSpec
    problem: Problem
    reductions: dict[int, View]
    col_chunks: int
    strips: int
    ctas: int
    parts: tuple[View | None, ...]  # for each meeting of more than one CTA
    counters: int

    @property
    def written_views(self) -> list[View]:
        spec = self.spec
        work: list[Walk | CrossCtaReduction] = [*spec.walks, *spec.meetings]
        stored = [self.problem.views[store.view] for item in work for store in item.stores]
        saved = [self.reductions[index] for index in spec.saved]
        return [*stored, *saved, *filter(None, self.parts)]


@dataclass
class ColReduceDraft:
    outer: Axes
    walks: dict[tuple[Axes, int], Walk] = field(default_factory=dict)
    meetings: dict[tuple[Axes, bool], CrossCtaReduction] = field(default_factory=dict)

    @property
    def reductions(self) -> list[int]:
        return [index for walk in self.walks.values() for index in walk.reductions]

    def add(self, axes: Axes, width: int, item: int | Store) -> None:
        """A store, or a reduction, of elements along `axes` and the outer ones."""
        key = axes - self.outer, width
        self.walks[key] = _with(self.walks.get(key, Walk(*key)), item)

    def add_to_meeting(self, key: tuple[Axes, bool], item: int | Store) -> None:
        self.meetings[key] = _with(self.meetings.get(key, CrossCtaReduction(*key)), item)

    def covers(self, axes: Axes, width: int) -> bool:
        return self.outer <= axes and (axes - self.outer, width) in self.walks


def _with(work: Work, item: int | Store) -> Work:
    if isinstance(item, Store):
        return work._replace(stores=(*work.stores, item))
    return work._replace(reductions=(*work.reductions, item))


def place_count(problem: Problem, axes: Iterable[int]) -> int:
    return math.prod(problem.sizes[axis] for axis in axes)


def _streams(traffic: Traffic, walk: Walk) -> bool:
    """A read that serves many rows is made once, before the walk, and may be slow."""
    changes = not walk.axes or not walk.axes.isdisjoint(traffic.view.axes)
    return changes or isinstance(traffic.key, Store)


def _batch(walk: Walk, stream: Collection[Traffic], run: int, elements: Elements) -> int:
    nodes = elements.nodes
    needed = computed(nodes, walk.roots(nodes))
    slots = run * sum(issue_slots(nodes[i], i in elements.approximated) for i in needed)
    registers = sum(traffic.registers(run) for traffic in stream)
    most = min(LOADS_IN_FLIGHT // max(registers, 1), _MAX_BATCH_SLOTS // max(slots, 1))
    return power_of_two((most + 1) / 2, _MAX_BATCH)


def _lattice(runs: int, run: int, depth: int, reduces: bool) -> tuple[int, int]:
    """Only three shapes for a reduction, so that a new M seldom needs a new kernel."""
    if not reduces:
        # Wide slabs give a few rows few CTAs, each of which keeps the next kernel off an SM.
        lanes = power_of_two(runs, CTA_THREADS)
        while lanes > WARP_THREADS and -runs % lanes > runs // 8:
            lanes //= 2
    elif depth <= 16:
        return max(power_of_two(runs, CTA_THREADS // 2), WARP_THREADS), 1
    else:
        # Narrow slabs make for few strips, whose states one CTA must read.
        deep = max(_DEEP_LANES, WARP_THREADS // run)
        lanes = power_of_two(runs, deep if depth > 64 else WARP_THREADS)
    return lanes, CTA_THREADS // lanes


def col_reduce_kernel(
    draft: ColReduceDraft,
    problem: Problem,
    results: dict[int, View],
    workspaces: Workspaces,
    config: Config,
) -> ColReduceKernel:
    elements, own = Elements.of(problem, config), frozenset(draft.reductions)
    walks, meetings = tuple(draft.walks.values()), tuple(draft.meetings.values())
    every = [*walks, *(walk for meeting in meetings for walk in meeting.walks)]
    earlier = {index: view for index, view in results.items() if index not in own}
    traffic = {
        walk: traffic_of(walk.roots(problem.nodes), walk.stores, problem, earlier) for walk in every
    }
    streams = [[each for each in traffic[walk] if _streams(each, walk)] for walk in walks]
    width = max(walk.width for walk in every)
    depth = max(place_count(problem, walk.axes) for walk in walks)
    states_bytes = sum(state_bytes(problem.nodes[index]) for index in own)
    run = longest_run(width, streams, MAX_STATE_BYTES // max(states_bytes, 1))
    moved = [each for walk in every for each in traffic[walk]]
    spec = ColReduceSpec(
        elements,
        draft.outer,
        walks,
        meetings,
        run,
        *_lattice(ceil_div(width, run), run, depth, bool(meetings)),
        min(_batch(*pair, run, elements) for pair in zip(walks, streams, strict=True)),
        depth > MAX_EXTENT,
        tuple((t.key, Axes(t.view.axes)) for t in moved if isinstance(t.key, int)),
        frozenset(each.key for each in moved if each.is_whole(run)),
        own.intersection(results),
    )

    col_chunks, jobs = ceil_div(width, spec.lanes * run), place_count(problem, draft.outer)
    strips = _strips(spec, depth, col_chunks * (1 if config.batch_invariant else jobs))
    ctas = jobs * col_chunks * strips
    parts: list[View | None] = []
    counters = 0
    for meeting in meetings:
        members = (
            place_count(problem, meeting.axes) * strips * (col_chunks if meeting.across else 1)
        )
        if members == 1:
            parts.append(None)
            continue
        parts.append(workspaces.take("parts", torch.uint8, [ctas], [0], spec.part_bytes(meeting)))
        counters = max(counters, ctas // members * len(meetings))
    return ColReduceKernel(spec, problem, results, col_chunks, strips, ctas, tuple(parts), counters)


def _strips(spec: ColReduceSpec, depth: int, ctas_per_strip: int) -> int:
    """They take equal numbers of batches, as nearly as they can."""
    batches = ceil_div(depth, spec.down * spec.batch)
    one_wave = ceil_div(batches, ceil_div(_WAVE_CTAS, ctas_per_strip))
    ample = ceil_div(batches, ceil_div(_AMPLE_CTAS, ctas_per_strip))
    if not spec.meetings:
        each = min(ample, ceil_div(_LEAST_ELEMENTS, spec.run * spec.batch))
    elif batches <= _MEETING_BATCHES or spec.down == 1:
        each = batches
    else:
        each = max(
            one_wave if one_wave * spec.batch <= _WAVE_ROWS else ample,
            ceil_div(batches, _STRIPS_PER_THREAD * spec.down),
            ceil_div(_LEAST_ROWS, spec.batch),
        )
    return ceil_div(batches, each)
