"""Which route a call takes."""

from collections.abc import Sequence
from typing import Any

import torch

from epifuse.arch import GENERIC, HOPPER, Gpu, gpu_of
from epifuse.ir.graph import Program
from epifuse.ir.passes.grouping import needs_rows_axis
from epifuse.ir.passes.int32_accumulate import with_whole_sums
from epifuse.plan.config import Config
from epifuse.plan.problem.layout import Layout
from epifuse.plan.rewrite.from_program import describe
from epifuse.plan.rewrite.index_checks import with_index_checks
from epifuse.plan.search.tile_candidates import check_possible
from epifuse.plan.tile.im2col import is_stem, window_obstacle
from epifuse.routes.bind.report import Route
from epifuse.routes.fused import HopperRoute
from epifuse.routes.library import LibraryRoute
from epifuse.routes.reference import ReferenceRoute
from epifuse.routes.tuned_configs import tuned_config_key, tuned_route


def allows_tf32() -> bool:
    """Every way to set it shows here. The older getters raise once the ways have been mixed."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def route_for(
    dtype: torch.dtype, device: torch.device, config: Config, unfit: str | None = None
) -> tuple[Any, Gpu | None, tuple[str, ...]]:
    """Its name, the GPU to plan for, and why it is not the fastest route.

    `unfit` says why no Hopper kernel has the product's form, if none does.
    """
    check_possible(config)  # an impossible Config fails on a laptop too
    gpu = gpu_of(device)
    if config.arch and (gpu is None or gpu.capability != Gpu.named(config.arch).capability):
        gpu = Gpu.named(config.arch)

    obstacles = _obstacles(dtype, device, gpu, unfit)
    name: Any = config.route or next(name for name in obstacles if obstacles[name] is None)
    if obstacles[name]:
        remedy = (
            "Or leave `route` out"
            if gpu and gpu.architecture.has_wgmma
            else "Leave `route` out, or see the plan without a GPU through ef.explain and "
            "Config(arch='sm_90')"
        )
        raise ValueError(f"Config(route={name!r}) is impossible: {obstacles[name]}. {remedy}.")
    notes: tuple[str, ...] = ()
    if not config.route and name != "hopper":
        notes = (f"Not on the hopper route, because {obstacles['hopper']}.",)
    return name, gpu, notes


def select_route(
    program: Program,
    rows: tuple[int, ...],
    layouts: Sequence[Layout],
    a_sources: Sequence[int],
    device: torch.device,
    config: Config,
) -> Route:
    name, gpu, notes = route_for(
        layouts[0].dtype, device, config, _unfit(program, layouts[0], config)
    )
    pairs = [layouts[2 * source : 2 * source + 2] for source in range(len(a_sources))]
    if name != "hopper" and any(b.block_stride for _, b in pairs):
        notes += ("Only the hopper route reads a K-blocked b, so each call unblocks a copy.",)
    if name != "hopper" and any(own.is_narrow for pair in pairs for own in pair):
        notes += ("Only the hopper route reads narrow operands, so each call decodes a copy.",)
    in_int8 = (all(own.dtype is torch.int8 and not own.packing for own in pair) for pair in pairs)
    program = with_whole_sums(program, [source for source, raw in enumerate(in_int8) if raw])
    invariant = config.batch_invariant
    checked = config.checked if gpu else None  # a CPU always raises
    reference = Config(route="reference", batch_invariant=invariant, checked=checked)

    # Groups need a row of memory to fall back on, for an index that is out of range, and so
    # does an image's map.
    read = (own for _, node in program.find("acc") for own in pairs[node.source])
    needs_memory = program.grouping or program.window
    if (needs_memory and any(0 in own.shape for own in read)) or 0 in (*rows, *program.widths):
        notes = ("The product is empty, so no kernel runs.",)
        return ReferenceRoute(program, rows, layouts, reference, notes)
    # A plan drops an axis of size 1, and with it the means to leave a spare row out of a reduction.
    groups_rows = program.grouping and not program.grouping.along_k
    if groups_rows and rows == (1,) and needs_rows_axis(program):
        notes = ("The groups share a single row, and a result has no rows, so no kernel runs.",)
        return ReferenceRoute(program, rows, layouts, reference, notes)
    problem = with_index_checks(describe(program, rows, layouts, a_sources), config)
    if gpu is None or name == "reference":
        return ReferenceRoute(program, rows, layouts, reference, notes)
    if name == "hopper" and any(program.find("acc")):
        if gpu is gpu_of(device):
            key = tuned_config_key(program, layouts, a_sources, device, config)
            if tuned := tuned_route(key, problem, gpu, config, len(layouts)):
                return tuned
        return HopperRoute(problem, gpu, config, len(layouts))
    # An epilogue that ignores the product needs no GEMM on either route.
    library = Config(route=name, arch=gpu.arch, batch_invariant=invariant, checked=config.checked)
    return LibraryRoute(program, problem, rows, layouts, gpu, library, notes)


def _unfit(program: Program, a: Layout, config: Config) -> str | None:
    if program.grouping and a.dtype == torch.float32:
        return "the operands are float32, and its grouped kernels take 16 bits or fewer"
    if program.window is None:
        return None
    # Any choice that the caller has made is one for a Hopper kernel.
    if is_stem(program.window, a) and config == Config(arch=config.arch, checked=config.checked):
        return "it is slower for a large window over so few channels"
    return window_obstacle(program.window, a)


def _obstacles(
    dtype: torch.dtype, device: torch.device, gpu: Gpu | None, unfit: str | None
) -> dict[str, str | None]:
    """What rules out each route, fastest route first."""
    hopper = library = None
    if gpu is None:
        hopper = library = f"the tensors are on {device}, not on an NVIDIA GPU"
    elif not gpu.architecture.has_wgmma:
        hopper = f"the GPU is {gpu.arch}, not sm_{HOPPER.capability}"
        if not gpu.runs_kernels:
            library = f"the GPU is {gpu.arch}, older than sm_{GENERIC.capability}"
    elif unfit:
        hopper = unfit
    elif dtype == torch.float32 and not allows_tf32():
        hopper = (
            "the operands are float32, which it would round to TF32, and PyTorch's precision "
            "setting forbids that. torch.set_float32_matmul_precision('high') allows it"
        )
    return {"hopper": hopper, "library": library, "reference": None}
