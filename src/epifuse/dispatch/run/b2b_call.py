"""Two stages of a chain, bound to their layouts as one back-to-back kernel."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from epifuse.dispatch.args.operands import is_narrow
from epifuse.dispatch.run.prepared_call import Footprint, runner_of
from epifuse.ir.graph import Program
from epifuse.plan.config import Config
from epifuse.plan.rewrite.from_program import Bound
from epifuse.routes.bind.report import Runner
from epifuse.routes.fused_b2b import B2bRoute, b2b_route
from epifuse.routes.select import route_for


class B2bCall:
    def __init__(self, route: B2bRoute, first: Footprint, second: Footprint) -> None:
        self.route, self.device = route, first.device
        self._first_makers, self._second_makers = first.makers[1:], second.makers

    @cached_property
    def _runner(self) -> Runner:
        return runner_of(self.route, self.device, self.route.config)

    def __call__(
        self,
        first_tensors: Sequence[torch.Tensor],
        second_tensors: Sequence[torch.Tensor],
        first_numbers: Sequence[Any],
        second_numbers: Sequence[Any],
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Takes unwrapped tensors. Returns each stage's results, but for the intermediate."""
        first = [*map(operator.call, self._first_makers)]
        second = [*map(operator.call, self._second_makers)]
        unused = first_tensors[0]  # fills the intermediate's slot
        self._runner(
            [*first_tensors, unused, *first, *second_tensors, *second],
            [*first_numbers[: self.route.first_numbers], *second_numbers],
        )
        return first, second


def b2b_call(
    first: Program,
    second: Program,
    first_tensors: Sequence[torch.Tensor],
    second_tensors: Sequence[torch.Tensor],
    config: Config,
) -> B2bCall | None:
    """None if the two should run as separate kernels.

    The first's first result is the A of all the second's products. In those slots,
    `second_tensors` has stand-ins, whose memory is never read.
    """
    operands = [*first_tensors[: 2 * len(first.widths)], *second_tensors[: 2 * len(second.widths)]]
    if any(map(is_narrow, operands)):
        if config.back_to_back:
            raise ValueError(f"{config} is impossible: the kernel takes only 16-bit operands.")
        return None
    name, gpu, _ = route_for(first_tensors[0].dtype, first_tensors[0].device, config)
    if name != "hopper" or gpu is None:
        return None
    one = Footprint(first, first_tensors, [None] * len(first.results))
    other = Footprint(second, second_tensors, [None] * len(second.results))
    layouts, products = other.layouts.copy(), len(second.widths)
    layouts[: 2 * products : 2] = [one.layouts[len(first_tensors)]] * products
    route = b2b_route(
        Bound(first, one.layouts, one.a_sources),
        Bound(second, layouts, (0,) * products),
        (one.rows, other.rows),
        gpu,
        config,
    )
    return B2bCall(route, one, other) if route else None
