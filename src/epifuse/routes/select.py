"""Which route a call takes."""

from dataclasses import dataclass

import torch

from epifuse.plan.config import Config
from epifuse.plan.hardware import HOPPER, OLDEST_COMPILED, Gpu, gpu_of
from epifuse.plan.planner import allowed_tilings
from epifuse.plan.problem import Problem
from epifuse.routes.hopper import HopperRoute
from epifuse.routes.library import LibraryRoute
from epifuse.routes.plan import Plan, Route, Runner
from epifuse.routes.reference import ReferenceRoute


def select_route(problem: Problem, device: torch.device, config: Config) -> Route:
    allowed_tilings(config)  # an impossible Config fails on a laptop too
    gpu = gpu_of(device)
    if config.arch and (gpu is None or gpu.capability != Gpu.named(config.arch).capability):
        gpu = Gpu.named(config.arch)

    obstacles = _obstacles(problem, device, gpu)
    name: str = config.route or next(name for name in obstacles if obstacles[name] is None)
    if obstacles[name]:
        raise ValueError(
            f"Config(route={name!r}) is impossible: {obstacles[name]}. Leave `route` out, or see "
            "the plan without a GPU through ef.explain and Config(arch='sm_90')."
        )
    notes = (
        ()
        if config.route or name == "hopper"
        else (f"Not on the hopper route, because {obstacles['hopper']}.",)
    )

    if 0 in (*problem.batch, problem.m, problem.n):
        return _Nothing(Plan(name, (), config, notes=("The result is empty, so nothing runs.",)))
    if gpu is None or name == "reference":
        return ReferenceRoute(problem.program, notes)
    return (
        HopperRoute(problem, gpu, config) if name == "hopper" else LibraryRoute(problem, gpu, notes)
    )


def _obstacles(problem: Problem, device: torch.device, gpu: Gpu | None) -> dict[str, str | None]:
    """What rules out each route, fastest route first."""
    hopper = library = None
    if gpu is None:
        hopper = library = f"the tensors are on {device}, not on an NVIDIA GPU"
    elif gpu.capability != HOPPER:
        hopper = f"the GPU is {gpu.arch}, not sm_{HOPPER}"
        if gpu.capability < OLDEST_COMPILED:
            library = f"the GPU is {gpu.arch}, older than sm_{OLDEST_COMPILED}"
    elif problem.a.dtype == torch.float32:
        hopper = "the operands are float32, not bfloat16 or float16"
    return {"hopper": hopper, "library": library, "reference": None}


@dataclass(frozen=True)
class _Nothing:
    empty_plan: Plan

    def plan(self) -> Plan:
        return self.empty_plan

    def bind(self, device: torch.device) -> Runner:
        return lambda tensors, numbers: None
