"""Generates a standalone kernel, which runs an epilogue over tensors in global memory."""

import functools

from epifuse.arch import Gpu
from epifuse.codegen.cuda_text import braced, paragraphs
from epifuse.codegen.kernel_source import (
    EARLY_START,
    KernelSource,
    ParamsStruct,
    entry_head,
    preamble,
)
from epifuse.codegen.standalone.col_reduce import ColReduceWriter
from epifuse.codegen.standalone.quantizer import QuantizerWriter
from epifuse.codegen.standalone.row_reduce import RowReduceWriter
from epifuse.plan.standalone.planner import StandaloneSpec
from epifuse.plan.standalone.quantizer import QuantizerSpec
from epifuse.plan.standalone.row_reduce import RowReduceSpec

_NAME = "epifuse_standalone"


@functools.lru_cache(maxsize=1024)
def generate_standalone(spec: StandaloneSpec, gpu: Gpu) -> KernelSource:
    params = ParamsStruct(spec.elements.axis_count - 1)
    early = gpu.architecture.has_dependent_launch
    writer, name, launch_bounds = _writer(spec, params), _NAME, [spec.threads]
    if isinstance(spec, QuantizerSpec):
        name, launch_bounds = "epifuse_quantize", [spec.threads, spec.resident]
    early_start = EARLY_START if early else []
    body = paragraphs([*writer.start(), *early_start], *writer.steps())
    (text,) = paragraphs(
        preamble(writer.HEADER, spec.elements.batch_invariant),
        [params.declaration()],
        [braced(entry_head(name, *launch_bounds), body)],
    )
    return KernelSource(
        name, gpu.arch, text + "\n", params, spec.threads, spec.shared_bytes, starts_early=early
    )


def _writer(
    spec: StandaloneSpec, params: ParamsStruct
) -> RowReduceWriter | ColReduceWriter | QuantizerWriter:
    if isinstance(spec, RowReduceSpec):
        return RowReduceWriter(spec, params)
    if isinstance(spec, QuantizerSpec):
        return QuantizerWriter(spec, params)
    return ColReduceWriter(spec, params)
