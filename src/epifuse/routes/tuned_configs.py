"""The configs that `ef.tune` has chosen, and the route that runs one."""

import dataclasses
import json
from collections.abc import Sequence

import torch

from epifuse.arch import Gpu
from epifuse.ir.graph import Program
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import Layout
from epifuse.plan.problem.problem import Problem
from epifuse.plan.search.tile_candidates import check_possible
from epifuse.routes.bind.report import Plan
from epifuse.routes.fused import HopperRoute
from epifuse.runtime import disk_cache

_unwritten: dict[str, bytes] = {}  # for this process, where the cache folder cannot be written


def tuned_config_key(
    program: Program,
    layouts: Sequence[Layout],
    a_sources: Sequence[int],
    device: torch.device,
    config: Config,
) -> str:
    """Only the hopper route asks, so fp32 operands imply that TF32 is allowed."""
    card = torch.cuda.get_device_properties(device)
    # An axis of size 1 may have any stride, and a compiled graph often gives it another.
    tensors = [
        own._replace(
            strides=tuple(s * (n > 1) for n, s in zip(own.shape, own.strides, strict=True))
        )
        for own in layouts
    ]
    invariant = config.batch_invariant or None
    asked = dataclasses.replace(
        config, route=None, arch=None, back_to_back=None, checked=None, batch_invariant=invariant
    )
    return f"{card.name} {card.multi_processor_count} {program.text} {tensors} {a_sources} {asked}"


def remember(key: str, winner: Config) -> None:
    entry = json.dumps(dataclasses.asdict(winner)).encode()
    _unwritten.pop(key, None)
    if not disk_cache.write([key], disk_cache.TUNED_CONFIG, entry):
        _unwritten[key] = entry


def tuned_route(
    key: str, problem: Problem, gpu: Gpu, config: Config, first_free_slot: int
) -> HopperRoute | None:
    entry = _unwritten.get(key) or disk_cache.read([key], disk_cache.TUNED_CONFIG)
    if entry is None:
        return None
    try:
        return _TunedRoute(Config(**json.loads(entry)), problem, gpu, config, first_free_slot)
    except (TypeError, ValueError):  # another release chose it, and this one cannot run it
        return None


class _TunedRoute(HopperRoute):
    def __init__(
        self, winner: Config, problem: Problem, gpu: Gpu, config: Config, first_free_slot: int
    ) -> None:
        check_possible(winner)
        winner = dataclasses.replace(winner, checked=config.checked)
        super().__init__(problem, gpu, winner, first_free_slot)
        self._untuned = problem, gpu, config, first_free_slot

    def rivals(self) -> list[Config]:
        return HopperRoute(*self._untuned).rivals()

    def plan(self) -> Plan:
        plan = super().plan()
        return dataclasses.replace(plan, notes=("ef.tune chose this config.", *plan.notes))
