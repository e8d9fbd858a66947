"""The text of a kernel that runs an epilogue over tensors in memory."""

import functools

from epifuse.codegen.source import EARLY_START, KernelSource, ParamsStruct, entry_head, preamble
from epifuse.codegen.strips import StripWriter
from epifuse.codegen.teams import TeamWriter
from epifuse.codegen.text import braced, paragraphs
from epifuse.plan.hardware import HOPPER, Gpu
from epifuse.plan.sweeps import SweepSpec
from epifuse.plan.teams import TeamSpec

_NAME = "epifuse_sweep"


@functools.lru_cache(maxsize=1024)
def generate_sweep(spec: SweepSpec, gpu: Gpu) -> KernelSource:
    params, early = ParamsStruct(spec.elements.axis_count - 1), gpu.capability == HOPPER
    writer = TeamWriter(spec, params) if isinstance(spec, TeamSpec) else StripWriter(spec, params)
    body = paragraphs([*writer.start(), *EARLY_START * early], *writer.steps())
    (text,) = paragraphs(
        preamble(writer.HEADER, spec.elements.batch_invariant),
        [params.declaration()],
        [braced(entry_head(_NAME, spec.threads), body)],
    )
    return KernelSource(
        _NAME, gpu.arch, text + "\n", params, spec.threads, spec.shared_bytes, starts_early=early
    )
