"""The kinds of kernel that the planner considers, and which of them a Config leaves."""

import functools
import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

from epifuse.plan.config import Config, SplitMode
from epifuse.plan.epilogue.partition import Reach
from epifuse.plan.epilogue.sections import Epilogue
from epifuse.plan.gemm.spec import GemmTraits
from epifuse.plan.problem.layout import ceil_div, round_up
from epifuse.plan.tile.tile_shape import (
    CLUSTER_SIZES,
    MAX_CLUSTER,
    MAX_TILE_N,
    MMA_TILE_ROWS,
    Tiling,
)


class TileCandidate(NamedTuple):
    tiling: Tiling
    split: SplitMode | None = None


def _family(
    rows: int,
    widths: Iterable[int],
    team: tuple[int, int] = (1, 1),
    split: SplitMode | None = None,
    pingpong: bool = False,
) -> list[TileCandidate]:
    swapped = rows % MMA_TILE_ROWS > 0
    return [TileCandidate(Tiling(rows, n, pingpong, *team, swapped=swapped), split) for n in widths]


# For a product of several waves: spread so that one fills the last.
FOR_MANY_WAVES = (
    *_family(128, (192, 176, 160, 128), (2, 1), pingpong=True),
    *_family(128, (192, 160, 128), (1, 2), pingpong=True),
    *_family(128, (128,), (1, 2), "stream", pingpong=True),
    *_family(128, (224,), (2, 1)),
    *_family(128, (128,), (2, 1), "stream"),
)
# A smaller product gains from tiles that suit its M and N.
FOR_FEW_WAVES = (
    *_family(16, (64, 128), split="cluster"),
    *_family(32, (32, 48, 64, 96, 128), split="cluster"),
    *_family(64, (32, 48, 64, 96, 128), split="cluster"),
    *_family(64, (64, 96, 128, 192), (2, 1)),
    *_family(96, (128,), split="cluster"),
    *_family(128, (64, 96, 128, 160, 192, 256), split="cluster"),
    *_family(128, (64, 96), (2, 1)),
    *_family(128, (64,), (1, 2), "cluster"),
    *_family(128, (96, 112, 144), (1, 2), pingpong=True),
    *_family(160, (64, 128), split="cluster"),
    *_family(160, (128, 192), split="stream"),
    *_family(160, (128,), (2, 1), "stream"),
    *_family(192, (48, 64, 96, 128), split="cluster"),
    *_family(192, (128, 192), (1, 2), "stream"),
    *_family(224, (64, 128), split="cluster"),
    *_family(224, (128,), split="stream"),
    *_family(64, (64,), split="global"),
    *_family(128, (128, 192, 256), (2, 1), "global"),
    *_family(128, (128,), (2, 2), "global"),
    *_family(192, (192,), (1, 2), "global"),
)
USUAL = FOR_MANY_WAVES + FOR_FEW_WAVES
# Under an epilogue this is 3% slower than 128 x 192, so it serves only where that would be ragged.
_TALL = _family(192, (128,), (1, 2), pingpong=True)
# What `ef.tune` tries besides.
TUNING_CANDIDATES = (
    *_TALL,
    *_family(96, (64,), split="cluster"),
    *_family(128, (160,), (2, 1), "stream", pingpong=True),
    *_family(128, (208,), (2, 1), pingpong=True),
    *_family(128, (256,), (2, 1), "stream"),
    *_family(160, (192,), (2, 1), "stream"),
    *_family(256, (128,), (1, 2)),
)


class CandidateSet(NamedTuple):
    many_waves: tuple[TileCandidate, ...]
    few_waves: tuple[TileCandidate, ...]
    rivals: tuple[TileCandidate, ...]

    @property
    def usual(self) -> tuple[TileCandidate, ...]:
        return self.many_waves + self.few_waves


_DENSE = CandidateSet(FOR_MANY_WAVES, FOR_FEW_WAVES, TUNING_CANDIDATES)
# A consumer that promotes leaves the tensor cores to another, so they must share a tile.
_PROMOTING = CandidateSet(
    (
        *_family(128, (256,), (2, 1)),
        *_family(128, (128,), (2, 1), "stream"),
        *_family(192, (128,), (1, 2)),
    ),
    tuple(design for design in FOR_FEW_WAVES if not design.tiling.pingpong),
    (
        *_family(128, (256, 192, 128), (1, 2)),
        *_family(128, (256,), (2, 1), "stream"),
        *_family(256, (128,), (1, 2)),
    ),
)
# For a B that is decoded or sparse, and so must be wgmma's left side.
_SWAPPED = CandidateSet(
    tuple(own for rows in (256, 192, 128) for own in _family(rows, (128,), (1, 2), "stream")),
    (
        *(own for rows in (16, 32, 64) for own in _family(rows, (64, 128), split="cluster")),
        *(own for rows in (96, 128, 192, 256) for own in _family(rows, (128,), split="cluster")),
    ),
    (
        *_family(256, (128,), (2, 1)),
        *(own for rows in (96, 128) for own in _family(rows, (256,), split="stream")),
        *(own for rows in (16, 32) for own in _family(rows, (64, 128), split="stream")),
    ),
)


# For groups of rows. Each wastes a part of its last row of tiles, so those are low, and CTAs share
# A rather than B.
_FEW_GROUP_ROWS = (
    *_family(16, (64, 128), split="cluster"),
    *_family(32, (128,), split="cluster"),
    *_family(64, (64, 128), split="cluster"),
    *_family(128, (64, 128), split="cluster"),
)
_GROUPED = CandidateSet(
    (
        *_family(128, (192, 160, 128), (1, 2), pingpong=True),
        *_family(128, (192,), pingpong=True),
        *_family(128, (256,), (1, 2)),
    ),
    (*_FEW_GROUP_ROWS, *_family(16, (128,), pingpong=True), *_family(64, (128,), pingpong=True)),
    (*_family(128, (192, 128), (2, 1), pingpong=True), *_family(64, (192, 256))),
)
_GROUPED_PROMOTING = CandidateSet(
    (*_family(128, (256,), (1, 2)),), _FEW_GROUP_ROWS, (*_family(128, (256,), (2, 1)),)
)
_MAX_GATHERED_ROWS = 192  # the addresses of more would take registers that a consumer needs


def _sharing_no_b(designs: Sequence[TileCandidate]) -> tuple[TileCandidate, ...]:
    alone = (TileCandidate(tiling._replace(cluster_m=1), split) for tiling, split in designs)
    return tuple(dict.fromkeys(alone))


# TMA is slow to unfold an image. CTAs that share B gain nothing, and wait for each other's A.
_UNFOLDED = CandidateSet(*map(_sharing_no_b, _DENSE))


def candidate_set_for(traits: GemmTraits) -> CandidateSet:
    if traits.unfolds:
        return _UNFOLDED
    phases, groups_rows = traits.phases, traits.groups_rows
    if any(phase.swapped for phase in phases):
        menu = _SWAPPED
    elif any(phase.promotes or phase.decoded for phase in phases):
        menu = _GROUPED_PROMOTING if groups_rows else _PROMOTING
    else:
        menu = _GROUPED if groups_rows else _DENSE
    if traits.groups is None:
        return menu
    return CandidateSet(*(tuple(dict.fromkeys(_for_groups(own, traits.gathers))) for own in menu))


def _for_groups(designs: Sequence[TileCandidate], gathers: bool) -> Iterator[TileCandidate]:
    """Their tiles are counted on the GPU, so only a cluster can split K."""
    for tiling, split in designs:
        if not (gathers and tiling.m > _MAX_GATHERED_ROWS):
            own = tiling._replace(cluster_n=1) if gathers else tiling  # it cannot be multicast
            yield TileCandidate(own, split if split == "cluster" else None)


# For units, such as heads of 128 or 256 columns, that leave the usual wide tiles half empty.
_FOR_WIDE_UNITS = (
    *_family(128, (256,), (2, 1), "stream"),
    *_family(64, (256,), (2, 1), pingpong=True),
    *_family(64, (256,), split="cluster"),
)
# For many rows and few columns, as a convolution often has.
_NARROW = (*_family(128, (64,), pingpong=True), *_family(192, (64, 96), pingpong=True))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_ROW_SHAPES = ((128, True), (128, False), (64, True), (64, False))


def tile_candidates_for(
    epilogue: Epilogue, usual: Sequence[TileCandidate], traits: GemmTraits
) -> list[TileCandidate]:
    sections = epilogue.sections
    wide_units = any(each.width >= 64 * own.units > 64 for own in sections for each in own.passes)
    ragged = wide_units or any(each.width % 192 for own in sections for each in own.passes)
    more = [*_TALL * (ragged and not traits.gathers), *_FOR_WIDE_UNITS * wide_units]
    more = [*_for_groups(more, traits.gathers)] if traits.groups else more
    narrow = all(each.width <= 96 for own in sections for each in own.passes)
    if traits.merged_cols or (narrow and candidate_set_for(traits) in (_DENSE, _UNFOLDED)):
        more += _NARROW
    return [*usual, *more, *_for_whole_rows(epilogue)]


def _for_whole_rows(epilogue: Epilogue) -> Iterator[TileCandidate]:
    for section in (section for section in epilogue.sections if section.tasks(Reach.ROW)):
        nodes = epilogue.nodes
        reads = {i for each in section.passes for i in each.nodes if nodes[i].op == "acc"}
        # Spreading a row thinly is worth it only to spare its elements a trip through memory.
        feeds_back = any(each.spread and each.run for each in section.passes[1:])
        # Reads that overlap share columns, so try both ends of what the row may take.
        widths = {max(each.width for each in section.passes), sum(nodes[i].width for i in reads)}
        for width, across, granule in itertools.product(
            widths, CLUSTER_SIZES if feeds_back else (1, 2), (16, 64)
        ):
            cols = round_up(ceil_div(width, across), granule)
            if cols <= MAX_TILE_N and (across == 1 or cols >= 64):
                for rows, pingpong in _ROW_SHAPES:
                    splits = rows == MMA_TILE_ROWS and not pingpong and across < MAX_CLUSTER
                    tiling = Tiling(rows, cols, pingpong, 1, across)
                    yield TileCandidate(tiling, "cluster" if splits else None)


def allowed_candidates(config: Config, usual: Sequence[TileCandidate]) -> list[TileCandidate]:
    """The usual designs, with whatever the caller has fixed."""
    return [own for own in dict.fromkeys(_with_choices(config, usual)) if not _flaw(own, config)]


@functools.lru_cache(maxsize=256)
def check_possible(config: Config) -> None:
    """As far as that is known without the operands."""
    reason = _contradiction(config)
    if reason is None and not allowed_candidates(config, USUAL):
        reason = statistics.mode(_flaw(own, config) for own in _with_choices(config, USUAL))
    if reason:
        raise ValueError(f"{config} is impossible: {reason}.")


def _fewest_slices(config: Config) -> int:
    """Asking for a mode is asking for a split."""
    return config.split_k or 1 + bool(config.split_k_mode)


def _contradiction(config: Config) -> str | None:
    if config.stages == 1:
        return "the ring needs at least 2 stages"
    if config.scheduler_host and config.scheduler not in (None, "dynamic"):
        return "only the dynamic scheduler fetches tiles, so no other has a host"
    if config.max_sms and config.scheduler == "per_tile":
        return "one CTA for each tile takes every SM that it can get. Use a persistent scheduler"
    if config.split_k == 1 and config.split_k_mode == "global":
        return "a second kernel needs at least 2 slices to sum"
    if config.batch_invariant and _fewest_slices(config) > 1:
        return "a batch-invariant kernel does not split K"
    return None


def _with_choices(config: Config, usual: Sequence[TileCandidate]) -> Iterator[TileCandidate]:
    designs: Iterable[TileCandidate] = usual
    any_split = (None, *get_args(SplitMode))
    if config.tile:
        (m, n), teams = config.tile, [*_CLUSTERS, *(design.tiling.team for design in usual)]
        kinds = itertools.product(any_split, (False, True), dict.fromkeys(teams))
        designs = (_family(m, [n], team, split, pingpong)[0] for split, pingpong, team in kinds)
    for tiling, usual_split in designs:
        if config.consumers:
            tiling = tiling._replace(pingpong=config.consumers == "pingpong")
        if config.cluster:
            tiling = tiling._replace(cluster_m=config.cluster[0], cluster_n=config.cluster[1])
        if config.swap_operands is not None:
            tiling = tiling._replace(swapped=config.swap_operands)
        if config.split_k_mode:
            yield TileCandidate(tiling, config.split_k_mode)
        elif config.batch_invariant or config.split_k == 1:
            yield TileCandidate(tiling)
        elif config.split_k:
            yield from (TileCandidate(tiling, split) for split in get_args(SplitMode))
        else:
            yield TileCandidate(tiling, usual_split)
            if _flaw(TileCandidate(tiling, usual_split), config):
                yield TileCandidate(tiling)


def _flaw(design: TileCandidate, config: Config) -> str | None:
    tiling = design.tiling
    ctas = tiling.cluster * (_fewest_slices(config) if design.split == "cluster" else 1)
    if flaw := tiling.flaw():
        return flaw
    if design.split == "cluster" and tiling.pingpong:
        return "a cluster's slices meet in the ring's stages, which pingpong consumers never leave"
    if ctas > MAX_CLUSTER:
        return f"its slices need a cluster of {ctas} CTAs, and one has at most {MAX_CLUSTER}"
    if ctas > (config.max_sms or ctas):
        return f"one cluster takes {ctas} SMs"
    return None
