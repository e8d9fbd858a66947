"""The options and measurements of a benchmark, and their output as a table or as JSON."""

import dataclasses
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich import box
from rich.table import Table

import epifuse

Shape = tuple[int, int, int]
_SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {
    "geometric mean": statistics.geometric_mean,
    "lowest": min,
}


@dataclass(frozen=True)
class Options:
    """The command line's options, which each family's `cases` receives."""

    shapes: Sequence[Shape] = ()  # these replace the family's default shapes
    dtype: torch.dtype = torch.bfloat16
    torch_compile: bool = False
    tune: bool = False


@dataclass(frozen=True)
class Measurement:
    """One cell of a table, in row `case` and column `comparison`.

    The cell shows the speed-up over the peer or, if there is no peer, the time itself. Sustained
    times are taken at the GPU's power limit, and burst times on a rested GPU.
    """

    case: str
    comparison: str
    ours_us: float
    peer_us: float | None = None
    ours_burst_us: float | None = None
    peer_burst_us: float | None = None
    ours_bytes: int | None = None  # peak memory
    peer_bytes: int | None = None
    has_failed: bool = False  # the case raised an error or gave a wrong result, and has no time
    ours_error: float | None = None  # of the gradients, relative to those in a higher precision
    peer_error: float | None = None

    @property
    def speed_ups(self) -> list[float]:
        """The sustained speed-up and then the burst speed-up, omitting any not measured."""
        pairs = ((self.peer_us, self.ours_us), (self.peer_burst_us, self.ours_burst_us))
        return [peer / ours for peer, ours in pairs if peer and ours]


def table(title: str, measurements: Sequence[Measurement], summarised: bool) -> Table:
    """Lay out `measurements`. With `summarised`, add each column's geometric mean and minimum."""
    cases = list(dict.fromkeys(item.case for item in measurements))
    comparisons = list(dict.fromkeys(item.comparison for item in measurements))
    cells = {(item.case, item.comparison): item for item in measurements}
    result = Table("", *comparisons, title=title, box=box.MARKDOWN)
    for case in cases:
        result.add_row(case, *(_cell(cells.get((case, comparison))) for comparison in comparisons))
    timed = [item for item in measurements if not item.has_failed]
    columns = [[m.speed_ups for m in timed if m.comparison == name] for name in comparisons]
    for name, summary in _SUMMARIES.items() if summarised and len(cases) > 1 and timed else ():
        figures = ([*map(summary, zip(*column, strict=True))] for column in columns)
        result.add_row(name, *map(_ratios, figures))
    return result


def _cell(item: Measurement | None) -> str:
    if item is None:
        return ""
    if item.has_failed:
        return "failed"
    if item.ours_burst_us:
        return _ratios(item.speed_ups)
    if item.ours_bytes is not None and item.peer_bytes is not None:
        memory = f"{item.ours_bytes / 2**20:,.0f} MiB against {item.peer_bytes / 2**20:,.0f}"
        errors = [f"{error:.1%}" for error in (item.ours_error, item.peer_error) if error]
        accuracy = f", error {' against '.join(errors)}" if errors else ""
        return f"{_ratios(item.speed_ups)}, {item.ours_us / 1e3:.2f} ms, {memory}{accuracy}"
    if item.peer_us and item.peer_us > 1e6:
        return f"{_ratios(item.speed_ups)}, {item.ours_us / 1e6:.1f} s"
    if item.peer_us:
        return f"{_ratios(item.speed_ups)}, {item.ours_us:.1f} us"
    return f"{item.ours_us / 1e6:.2f} s"


def _ratios(ratios: Sequence[float]) -> str:
    return " ".join([f"{ratios[0]:.2f}", *(f"({burst:.2f})" for burst in ratios[1:])])


def as_json(families: dict[str, list[Measurement]], options: Options) -> dict[str, Any]:
    """Return every measurement, with the GPU's name and the software versions, for `--json`."""
    return {
        "gpu": torch.cuda.get_device_name(),
        "epifuse": epifuse.__version__,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "dtype": str(options.dtype),
        "families": {
            name: list(map(dataclasses.asdict, items)) for name, items in families.items()
        },
    }
