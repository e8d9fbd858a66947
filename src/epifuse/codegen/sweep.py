"""The text of a kernel that runs an epilogue over tensors in memory."""

import functools

from epifuse.codegen.source import KernelSource, ParamsStruct, preamble
from epifuse.codegen.strips import StripWriter
from epifuse.codegen.teams import TeamWriter
from epifuse.codegen.text import braced, paragraphs
from epifuse.plan.hardware import HOPPER, Gpu
from epifuse.plan.sweeps import SweepSpec
from epifuse.plan.teams import TeamSpec

_NAME = "epifuse_sweep"
_EARLY_START = ["wait_for_previous_kernel();", "let_next_kernel_start();"]


@functools.lru_cache(maxsize=1024)
def generate_sweep(spec: SweepSpec, gpu: Gpu) -> KernelSource:
    params, early = ParamsStruct(spec.elements.axis_count - 1), gpu.capability == HOPPER
    writer = TeamWriter(spec, params) if isinstance(spec, TeamSpec) else StripWriter(spec, params)
    body = paragraphs([*writer.start(), *_EARLY_START * early], *writer.steps())
    head = (
        f'extern "C" __global__ __launch_bounds__({spec.threads})\n'
        f"void {_NAME}(const __grid_constant__ Params params)"
    )
    (text,) = paragraphs(
        preamble(writer.HEADER, spec.elements.batch_invariant),
        [params.declaration()],
        [braced(head, body)],
    )
    return KernelSource(
        _NAME, gpu.arch, text + "\n", params, spec.threads, spec.shared_bytes, starts_early=early
    )
