"""The grids with which one kernel may be launched: with K whole, or split into slices."""

from collections.abc import Iterator

from epifuse.arch import Gpu
from epifuse.plan.config import Config
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.addressing import MAP_BATCH_AXES
from epifuse.plan.problem.layout import ceil_div
from epifuse.plan.problem.problem import Extent
from epifuse.plan.tile.grid import PARTIAL_STORE_STEPS, Grid

MAX_SLICES = 256
_USEFUL_STREAM_SLICES = 8  # each doubling adds a trip through L2
_USEFUL_STREAM_WAVES = 16


def launch_grids(extent: Extent, spec: GemmSpec, config: Config, gpu: Gpu) -> Iterator[Grid]:
    """Yield the grids that `config` allows and that are worth an estimate."""
    tiling, split = spec.tiling, spec.schedule.split
    unsplit = Grid(
        spec.schedule,
        extent.batch[-MAP_BATCH_AXES:],
        extent.m,
        _phase_steps(extent, spec),
        ceil_div(extent.m, tiling.m * tiling.cluster_m),
        ceil_div(spec.section_ends[-1], tiling.cluster_n),
        gpu.resident_clusters(tiling.cluster, config.max_sms, spec.resident),
    )
    if not unsplit.clusters_per_wave:  # the GPU has fewer SMs than one cluster takes
        return
    if extent.grouped_rows:
        unsplit = _for_groups(unsplit, extent, spec)
    if split != "global" and (config.split_k == 1 or not (config.split_k or config.split_k_mode)):
        yield unsplit
    if split is None or config.split_k == 1:
        return
    counts = [config.split_k] if config.split_k else _useful_counts(unsplit, tiling.cluster, gpu)
    counts = [count for count in counts if not why_split_unsupported(extent, spec, count)]
    if config.split_k_mode and not (
        counts or config.split_k or why_split_unsupported(extent, spec, 2)
    ):
        counts = [2]
    for slices in counts:
        if split == "global":
            yield unsplit._replace(slices=slices, batch=(*extent.batch, slices)[-MAP_BATCH_AXES:])
        elif split == "stream":
            yield _with_split_tail(unsplit, slices)
        elif clusters_per_wave := gpu.resident_clusters(
            tiling.cluster * slices, config.max_sms, spec.resident
        ):
            yield unsplit._replace(slices=slices, clusters_per_wave=clusters_per_wave)


def _for_groups(even: Grid, extent: Extent, spec: GemmSpec) -> Grid:
    """Return the grid for groups of rows, whose sizes only the GPU knows.

    A group may end anywhere, so on average it wastes half of the spec's `row_granule`.
    """
    assert spec.traits.groups
    rows, height = extent.grouped_rows, spec.tiling.m * spec.tiling.cluster_m
    most = min(rows // height + spec.traits.groups.capacity, rows)
    down = max((extent.m + spec.row_granule / 2) / height, 1)
    return even._replace(down=down, rows=rows, most_units=most * even.across)


def _phase_steps(extent: Extent, spec: GemmSpec) -> tuple[int, ...]:
    return tuple(
        ceil_div(max(extent.depths[phase.sources[0]], 1), shape.step)
        for phase, shape in zip(spec.traits.phases, spec.shapes, strict=True)
    )


def _useful_counts(unsplit: Grid, multicast_ctas: int, gpu: Gpu) -> list[int]:
    """Return the numbers of slices that fill one wave, or come near to it."""
    tiles, clusters_per_wave, steps = (
        unsplit.tiles,
        unsplit.clusters_per_wave,
        max(unsplit.phase_steps),
    )
    if unsplit.schedule.split == "cluster":
        most = min(
            gpu.architecture.max_cluster_ctas // multicast_ctas, clusters_per_wave // tiles, steps
        )
        counts = {most, most - 1, most - 2, most // 2}
    elif unsplit.schedule.split == "global":
        most = min(clusters_per_wave // tiles, steps)
        counts = {most, most // 2, most // 4}
    elif tiles % clusters_per_wave and tiles < _USEFUL_STREAM_WAVES * clusters_per_wave:
        most = min(
            max(clusters_per_wave // (tiles % clusters_per_wave), 2), _USEFUL_STREAM_SLICES, steps
        )
        # And the most that take one reduction fewer.
        counts = {most, 1 << (most - 1).bit_length() >> 1}
    else:
        counts = set()
    return sorted(count for count in counts if count > 1)


def _with_split_tail(unsplit: Grid, slices: int) -> Grid:
    """Return the stream-K grid that divides each tile of the last wave into `slices` slices."""
    tail = (unsplit.tiles - 1) % unsplit.clusters_per_wave + 1
    even = unsplit._replace(slices=slices, tail_tiles=tail)
    # If the last wave is over half full, each spare cluster takes the ends of several tiles.
    spare = unsplit.clusters_per_wave - tail
    if slices == 2 and 0 < spare < tail and unsplit.schedule.scheduler != "per_tile":
        ends, steps = ceil_div(tail, spare), max(unsplit.phase_steps)
        end_steps = (steps - PARTIAL_STORE_STEPS * ends) // (ends + 1)
        if end_steps > 0:
            return even._replace(lead=ceil_div(steps, end_steps) - 2)
    return even


def why_split_unsupported(extent: Extent, spec: GemmSpec, slices: int) -> str | None:
    """Return why the kernel cannot split K into `slices` slices, or None if it can."""
    steps = max(_phase_steps(extent, spec))
    if slices > min(steps, MAX_SLICES):
        step = spec.shapes[0].step
        return (
            f"K is {steps} steps of {step}, each slice needs one, and "
            f"the limit is {MAX_SLICES} slices. Use fewer"
        )
    received_bytes = spec.received_bytes(slices)
    if spec.schedule.split == "cluster" and received_bytes > spec.stages * spec.stage_bytes:
        return (
            f"a CTA would receive {received_bytes:,} bytes of sums, which is more than its stages "
            "hold. Use fewer slices, a smaller tile or more stages"
        )
    return None
