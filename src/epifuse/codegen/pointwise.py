"""The text of a kernel that applies an epilogue to a product in global memory."""

import ctypes
import functools

import torch

from epifuse.codegen.expression import statements, variable
from epifuse.codegen.source import (
    KernelSource,
    Param,
    ParamsStruct,
    input_name,
    output_name,
    value_params,
    view_params,
)
from epifuse.codegen.text import CUDA_TYPES, braced, paragraphs
from epifuse.plan.epilogue import EpilogueSpec

THREADS = 256
COLUMNS_PER_LANE = 8
_NAME = "epifuse_pointwise"


@functools.lru_cache(maxsize=1024)
def generate_pointwise(epilogue: EpilogueSpec, batch_axes: int, arch: str) -> KernelSource:
    program = epilogue.program
    fields = [Param("extents", f"Extents<{batch_axes}>", ctypes.c_int64 * (batch_axes + 2))]
    fields += view_params("acc", torch.float32, batch_axes)
    for read in epilogue.inputs:
        if not read.by_value:
            fields += view_params(input_name(read.node), program.nodes[read.node].dtype, batch_axes)
    outputs = {output_name(index): dtype for index, dtype in enumerate(program.result_dtypes)}
    for name, dtype in outputs.items():
        fields += view_params(name, dtype, batch_axes, writable=True)
    params = ParamsStruct(fields + value_params(epilogue))

    def element(name: str) -> str:
        return f"place.in(params.{name}, params.{name}_strides)"

    compute = statements(
        epilogue,
        range(len(program.nodes)),
        lambda node: element("acc" if program.nodes[node].op == "acc" else input_name(node)),
    )
    compute.append(
        f"return {{{', '.join(variable(epilogue, result) for result in program.results)}}};"
    )
    place = f"const Place<{batch_axes}>& place"
    members = paragraphs(
        ["const Params& params;"],
        [
            braced(
                "struct Results",
                (f"{CUDA_TYPES[dtype]} {name};" for name, dtype in outputs.items()),
                ";",
            )
        ],
        [braced(f"DEV Results compute({place}) const", compute)],
        [
            braced(
                f"DEV void store({place}, const Results& results) const",
                (f"{element(name)} = results.{name};" for name in outputs),
            )
        ],
    )
    entry = braced(
        f'extern "C" __global__ void {_NAME}(const __grid_constant__ Params params)',
        [f"run_pointwise<Epilogue, {COLUMNS_PER_LANE}>(Epilogue{{params}}, params.extents);"],
    )
    (text,) = paragraphs(
        ['#include "pointwise.cuh"'],
        [params.declaration()],
        [braced("struct Epilogue", members, ";")],
        [entry],
    )
    return KernelSource(_NAME, arch, text + "\n", params, THREADS)
