"""Plans the counting sort that orders tokens' choices of experts by expert."""

from typing import NamedTuple

from epifuse.arch import WARP_THREADS
from epifuse.plan.problem.layout import ceil_div

WARPS = 16
THREADS = WARP_THREADS * WARPS
MOST_CTAS = 64  # each CTA reads the counts of all the others
_ROUNDS_IN_ONE_LAUNCH = 4  # more rounds in a single CTA would take longer than a second launch


class SortPlan(NamedTuple):
    """The sizes of one launch of `kernels/standalone/moe_sort.cuh`."""

    positions: int  # tokens times choices
    choices: int  # for each token
    experts: int
    rounds: int  # the positions that each thread takes
    row_multiple: int  # each expert's rows are padded to a multiple of this
    rows: int  # in the results, with room for the padding

    @property
    def ctas(self) -> int:
        return ceil_div(self.positions, self.rounds * THREADS)

    @property
    def bins(self) -> int:
        """One bin for each expert, and one for the dropped choices."""
        return self.experts + 1


def sorted_rows(positions: int, experts: int, row_multiple: int) -> int:
    """Return a number of rows that holds the padded experts, whatever the choices are."""
    spare = row_multiple - 1  # the most padding that one expert takes
    return (positions + experts * spare + spare) // row_multiple * row_multiple


def plan_sort(tokens: int, choices: int, experts: int, row_multiple: int) -> SortPlan:
    """Use one CTA for a short input, and up to `MOST_CTAS` for a long one."""
    rounds = ceil_div(tokens * choices, THREADS)
    if rounds > _ROUNDS_IN_ONE_LAUNCH:
        rounds = ceil_div(rounds, MOST_CTAS)
    rows = sorted_rows(tokens * choices, experts, row_multiple)
    return SortPlan(tokens * choices, choices, experts, rounds, row_multiple, rows)
