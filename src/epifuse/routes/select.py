"""Which route a call takes."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.plan.config import Config
from epifuse.plan.hardware import HOPPER, OLDEST_COMPILED, Gpu, gpu_of
from epifuse.plan.layout import Layout
from epifuse.plan.planner import allowed_tilings
from epifuse.plan.problem import describe
from epifuse.program.graph import Program
from epifuse.routes.hopper import HopperRoute
from epifuse.routes.library import LibraryRoute
from epifuse.routes.plan import Route
from epifuse.routes.reference import ReferenceRoute


def select_route(
    program: Program,
    rows: tuple[int, ...],
    layouts: Sequence[Layout],
    a_sources: Sequence[int],
    device: torch.device,
    config: Config,
) -> Route:
    allowed_tilings(config)  # an impossible Config fails on a laptop too
    gpu = gpu_of(device)
    if config.arch and (gpu is None or gpu.capability != Gpu.named(config.arch).capability):
        gpu = Gpu.named(config.arch)

    obstacles = _obstacles(layouts[0].dtype, device, gpu)
    name: Any = config.route or next(name for name in obstacles if obstacles[name] is None)
    if obstacles[name]:
        raise ValueError(
            f"Config(route={name!r}) is impossible: {obstacles[name]}. Leave `route` out, or see "
            "the plan without a GPU through ef.explain and Config(arch='sm_90')."
        )
    notes: tuple[str, ...] = ()
    if not config.route and name != "hopper":
        notes = (f"Not on the hopper route, because {obstacles['hopper']}.",)

    if 0 in (*rows, *program.widths):
        return ReferenceRoute(program, rows, ("The product is empty, so no kernel runs.",))
    problem = describe(program, rows, layouts, a_sources)
    if gpu is None or name == "reference":
        return ReferenceRoute(program, rows, notes)
    if name == "hopper" and any(program.find("acc")):
        return HopperRoute(problem, gpu, config, len(layouts))
    # An epilogue that ignores the product needs no GEMM on either route.
    return LibraryRoute(problem, rows, gpu, Config(route=name, arch=gpu.arch), len(layouts), notes)


def _obstacles(dtype: torch.dtype, device: torch.device, gpu: Gpu | None) -> dict[str, str | None]:
    """What rules out each route, fastest route first."""
    hopper = library = None
    if gpu is None:
        hopper = library = f"the tensors are on {device}, not on an NVIDIA GPU"
    elif gpu.capability != HOPPER:
        hopper = f"the GPU is {gpu.arch}, not sm_{HOPPER}"
        if gpu.capability < OLDEST_COMPILED:
            library = f"the GPU is {gpu.arch}, older than sm_{OLDEST_COMPILED}"
    elif dtype == torch.float32:
        hopper = "the operands are float32, not bfloat16 or float16"
    return {"hopper": hopper, "library": library, "reference": None}
