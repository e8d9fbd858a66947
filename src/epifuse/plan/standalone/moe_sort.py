"""How CTAs share the sorting of tokens' choices of experts."""

from typing import NamedTuple

from epifuse.arch import WARP_THREADS
from epifuse.plan.problem.layout import ceil_div

WARPS = 16
THREADS = WARP_THREADS * WARPS
MOST_CTAS = 64  # each reads the counts of all the others
_ROUNDS_IN_ONE_LAUNCH = 4  # more would take longer than a second launch


class SortPlan(NamedTuple):
    """`kernels/standalone/moe_sort.cuh` explains the counts."""

    positions: int
    choices: int
    experts: int
    rounds: int

    @property
    def ctas(self) -> int:
        return ceil_div(self.positions, self.rounds * THREADS)

    @property
    def bins(self) -> int:
        return self.experts + 1


def plan_sort(tokens: int, choices: int, experts: int) -> SortPlan:
    rounds = ceil_div(tokens * choices, THREADS)
    if rounds > _ROUNDS_IN_ONE_LAUNCH:
        rounds = ceil_div(rounds, MOST_CTAS)
    return SortPlan(tokens * choices, choices, experts, rounds)
