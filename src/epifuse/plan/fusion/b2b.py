"""The kernels that could run two products back to back, whatever their leading sizes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from epifuse.arch import MBARRIER_BYTES
from epifuse.plan.config import Config
from epifuse.plan.epilogue.b_boxes import Cover
from epifuse.plan.epilogue.sections import Epilogue
from epifuse.plan.gemm.registers import estimate_registers
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec, Staging
from epifuse.plan.gemm.traits import Sizeless
from epifuse.plan.problem.layout import ceil_div
from epifuse.plan.search.fitting import MAX_SECTIONS, covers_of, epilogues_of, tiled_sections
from epifuse.plan.tile.scheduler import Schedule
from epifuse.plan.tile.tile_shape import MMA_TILE_ROWS, PANEL, Tiling, step_elements, tile_bytes

TILE_ROWS = (64, 128, 192)  # a slab for each consumer
_FIRST_WIDTHS = (128, 64, 192, 256)  # in order of preference, like the rest
_SECOND_WIDTHS = (16, 32, 64, 96, 128, 192, 256)
_WIDTHS_OF_SEVERAL_TILES = (256, 128, 64)
_STAGINGS = (Staging(64, 2, 2), Staging(64, 2, 1), Staging(32, 2, 1), Staging(16, 1, 1))
_STREAM_DEPTHS = (6, 4, 3, 2)
_USEFUL_STAGES = 12


class Declined(Exception):
    """Says why no kernel runs the two back to back."""


class B2bTraits(NamedTuple):
    """What two problems ask of one kernel."""

    first: Sizeless  # with the intermediate's view marked as fed
    second: Sizeless
    steps: int  # along the first product's K
    hidden: int
    same_weights: bool  # for every matrix of the batch


@dataclass(frozen=True)
class B2bSpec:
    """Each product's `stages` are those of its B."""

    first: GemmSpec
    second: GemmSpec
    steps: int
    hidden: int
    same_weights: bool
    a_stages: int
    holds_a: bool  # in its ring, for all the first product's tiles
    resident: bool  # the weights are loaded once, and stay

    @property
    def fed_cols(self) -> int:
        return self.first.fed_cols

    @property
    def first_fed_tile(self) -> int:
        starts = zip((0, *self.first.section_ends), self.first.sections, strict=False)
        return next(start for start, section in starts if section.fed_cols)

    @property
    def rings(self) -> tuple[tuple[int, int], ...]:
        """The stages of A and of each B, and the bytes of one."""
        a_bytes = tile_bytes(self.first.traits.phases[0].a_k_major, self.first.tiling.m)
        weights = (
            (own.stages, tile_bytes(own.traits.phases[0].b_k_major, own.tiling.n))
            for own in (self.first, self.second)
        )
        return (self.a_stages, a_bytes), *weights

    @cached_property
    def shared(self) -> "B2bLayout":
        return B2bLayout(self)

    @property
    def excess_registers(self) -> int:
        """By an estimate, which the build tests hold against ptxas."""
        first, second = self.first, self.second
        sums = second.tiling.accumulator_registers
        # What either epilogue has fetched, or found from its lane alone, lasts through the other.
        lasting = sum(len(section.fetched) for section in second.sections) + 8
        lasting += 8 * (second.schedule.scheduler == "dynamic")
        lasting += sum(
            24 * any(node.op == "column" for node in own.epilogue.nodes) for own in (first, second)
        )
        during_first = estimate_registers(first) + sums * (first.section_ends[-1] > 1)
        most = max(during_first, estimate_registers(second))
        return most + lasting - second.register_limit


class B2bLayout:
    """The three rings, and then each epilogue's own memory."""

    def __init__(self, spec: B2bSpec) -> None:
        *self.pipeline_offsets, start = itertools.accumulate(
            (stages * size for stages, size in spec.rings), initial=0
        )
        self.first = SharedLayout(spec.first, start)
        self.second = SharedLayout(spec.second, self.first.total_bytes)
        a_barriers = self.second.total_bytes
        self.pipeline_barriers = (
            a_barriers,
            self.first.pipeline_barriers,
            self.second.pipeline_barriers,
        )
        self.total_bytes = a_barriers + 2 * spec.a_stages * MBARRIER_BYTES


class _Cut(NamedTuple):
    """An epilogue, over tiles of one width."""

    epilogue: Epilogue
    cols: int
    covers: list[Cover]

    @property
    def tiles(self) -> int:
        return sum(cover.tiles for cover in self.covers)


@functools.lru_cache(maxsize=1024)
def b2b_specs(pairing: B2bTraits, config: Config) -> list[B2bSpec]:
    """At most one for each height of tile. One that would spill is a last resort."""
    _check_config(config)
    for name, (_, _, traits) in (("first", pairing.first), ("second", pairing.second)):
        if traits.dtype.itemsize != 2:
            raise Declined("the operands are float32, and the kernel takes bfloat16 and float16")
        if len(traits.phases) > 1:
            raise Declined(f"the {name} stage's products differ in their `a`, or in `b`'s layout")
    firsts, seconds = _first_cuts(pairing.first, config), _second_cuts(pairing.second, config)

    specs = []
    for rows in config.tile[:1] if config.tile else TILE_ROWS:
        fitting = []
        for spec in _fitting(pairing, firsts, seconds, rows, config):
            fitting.append(spec)
            if spec.excess_registers <= 0:
                break
        specs += sorted(fitting, key=lambda own: own.excess_registers)[:1]
    if not specs:
        smem_bytes = pairing.first[-1].architecture.smem_bytes_per_cta()
        raise Declined(
            f"its buffers need more than the {smem_bytes:,} bytes of shared memory that a "
            "CTA has, or its accumulators more than its registers"
        )
    specs.sort(key=lambda own: max(own.excess_registers, 0))
    return [spec for spec in specs if spec.excess_registers <= 0] or specs[:1]


def _check_config(config: Config) -> None:
    if config.tile and config.tile[0] not in TILE_ROWS:
        raise Declined(f"a back-to-back tile has one of {TILE_ROWS} rows")
    lacking = {
        "multicast": config.cluster not in (None, (1, 1)),
        "pingpong consumers": config.consumers == "pingpong",
        "swapped operands": config.swap_operands,
        "split of K": (config.split_k or 1) > 1 or config.split_k_mode,
    }
    for name, asked in lacking.items():
        if asked:
            raise Declined(f"the back-to-back kernel has no {name}")


def _cuts(stage: Sizeless, epilogue: Epilogue, widths: Sequence[int]) -> Iterator[_Cut]:
    for cols in widths if len(epilogue.sections) <= MAX_SECTIONS else ():
        if covers := covers_of(stage[-1], epilogue, Tiling(MMA_TILE_ROWS, cols, False)):
            yield _Cut(epilogue, cols, covers)


def _steady(cuts: list[_Cut], config: Config) -> list[_Cut]:
    """A row's reduction is ordered by the tiles' widths, so only the columns may decide those."""
    return cuts[:1] if config.batch_invariant and cuts[0].epilogue.reduces_along_rows else cuts


def _first_cuts(stage: Sizeless, config: Config) -> list[_Cut]:
    graph, accesses, _ = stage
    if sum(accesses[store.view].fed for store in graph.stores) != 1:
        raise Declined("the intermediate is joined from several pieces")
    for epilogue in epilogues_of(graph, accesses):
        if not any(task.run and epilogue.feeds(task) for task in epilogue.partition.tasks):
            continue
        cuts = [cut for cut in _cuts(stage, epilogue, _FIRST_WIDTHS) if _fills_steps(cut)]
        if cuts:
            # The epilogue is paid for past the edge too.
            least = min(cut.tiles * cut.cols for cut in cuts)
            return _steady(sorted(cuts, key=lambda cut: cut.tiles * cut.cols > 1.2 * least), config)
    raise Declined(
        "each column of the intermediate must follow from a few columns of the first product, or "
        "from a row that fits one tile"
    )


def _fills_steps(cut: _Cut) -> bool:
    """Whether a tile gives the second product whole steps along its K."""
    sections = tiled_sections(cut.epilogue, cut.covers, _STAGINGS[0].block_cols)
    return sum(section.fed_cols for section in sections) % PANEL == 0


def _second_cuts(stage: Sizeless, config: Config) -> list[_Cut]:
    """The narrowest tile that holds the whole output, and then those that hold a part of it."""
    for epilogue in epilogues_of(*stage[:2]):
        if config.tile:
            cuts = list(_cuts(stage, epilogue, config.tile[1:]))
        else:
            every = _cuts(stage, epilogue, _SECOND_WIDTHS)
            whole = next((cut for cut in every if cut.tiles == len(cut.covers)), None)
            narrower = [n for n in _WIDTHS_OF_SEVERAL_TILES if not whole or n < whole.cols]
            cuts = [*filter(None, [whole]), *_cuts(stage, epilogue, narrower)]
        if cuts:
            return _steady(cuts, config)
    raise Declined("the second epilogue does not read its product")


def _fitting(
    pairing: B2bTraits, firsts: list[_Cut], seconds: list[_Cut], rows: int, config: Config
) -> Iterator[B2bSpec]:
    """Those that fit shared memory, best first."""

    def product(stage: Sizeless, cut: _Cut) -> list[GemmSpec]:
        tiling = Tiling(rows, cut.cols, False)
        schedule = Schedule.of(tiling, None, replace(config, raster=config.raster or "along_n"))
        return [
            GemmSpec(stage[-1], tiling, schedule, 1, staging, sections)
            for staging in _STAGINGS
            if not tiling.flaw()
            and (sections := tiled_sections(cut.epilogue, cut.covers, staging.block_cols))
        ]

    stagings = [product(pairing.first, cut) for cut in firsts]
    for cut in seconds:
        second = product(pairing.second, cut)
        may_stay = pairing.same_weights and cut.tiles == 1
        for resident, first in itertools.product((True, False)[not may_stay :], stagings):
            for pair in zip(first, second, strict=False):
                specs = (_filled(own, config) for own in _ring_choices(pairing, *pair, resident))
                yield from itertools.islice(filter(None, specs), 1)


def _ring_choices(
    pairing: B2bTraits, first: GemmSpec, second: GemmSpec, resident: bool
) -> Iterator[B2bSpec]:
    """Each with the fewest stages of A that it is worth."""
    steps, tiles, step = pairing.steps, first.section_ends[-1], step_elements(first.traits.dtype)
    fed_cols = first.fed_cols
    if resident:
        stages = [(tiles * steps, ceil_div(pairing.hidden, fed_cols) * fed_cols // step)]
    else:
        stages = [(depth, fed_cols // step * min(depth - 1, 2)) for depth in _STREAM_DEPTHS]
    for holds_a in (False,) if tiles == 1 else (True,) if resident else (True, False):
        for own, other in stages:
            fewest = steps + 1 if holds_a else min(steps + 1, 4) if resident else own
            pair = replace(first, stages=own), replace(second, stages=other)
            yield B2bSpec(
                *pair, steps, pairing.hidden, pairing.same_weights, fewest, holds_a, resident
            )


def _filled(spec: B2bSpec, config: Config) -> B2bSpec | None:
    """With the memory that is left given to A, if it fits at all."""
    spare_bytes = spec.first.traits.architecture.smem_bytes_per_cta() - spec.shared.total_bytes
    most = spec.a_stages + spare_bytes // (spec.rings[0][1] + 2 * MBARRIER_BYTES)
    stages = config.stages or min(most, max(spec.a_stages, _USEFUL_STAGES))
    return replace(spec, a_stages=stages) if spec.a_stages <= stages <= most else None
