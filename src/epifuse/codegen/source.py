"""A kernel's text, and the one struct that it takes as its parameter."""

import ctypes
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from epifuse.codegen.text import CUDA_TYPES, braced
from epifuse.plan.epilogue import EpilogueSpec

TENSOR_MAP_BYTES = 128


class Param(NamedTuple):
    """A field of `Params`, as CUDA and ctypes each declare it."""

    name: str
    cuda_type: str
    host_type: Any


def map_param(name: str) -> Param:
    return Param(name, "TensorMap", ctypes.c_uint8 * TENSOR_MAP_BYTES)


def view_params(
    name: str, dtype: torch.dtype, batch_axes: int, writable: bool = False
) -> list[Param]:
    return [
        Param(name, f"{'' if writable else 'const '}{CUDA_TYPES[dtype]}*", ctypes.c_uint64),
        Param(f"{name}_strides", f"Strides<{batch_axes}>", ctypes.c_int64 * (batch_axes + 2)),
    ]


def value_params(epilogue: EpilogueSpec) -> list[Param]:
    """Python numbers and CPU scalars, which travel in the launch itself."""
    nodes = epilogue.program.nodes
    numbers = [number_name(node.source) for _, node in epilogue.program.find("number")]
    scalars = [
        (input_name(read.node), nodes[read.node].dtype) for read in epilogue.inputs if read.by_value
    ]
    return [
        Param(name, "float", ctypes.c_float)
        if dtype.is_floating_point
        else Param(name, "i64", ctypes.c_int64)
        for name, dtype in [(name, torch.float32) for name in numbers] + scalars
    ]


def input_name(node: int) -> str:
    return f"input{node}"


def output_name(index: int) -> str:
    return f"output{index}"


def number_name(slot: int) -> str:
    return f"number{slot}"


class ParamsStruct:
    def __init__(self, params: list[Param]) -> None:
        # Tensor maps go first: ctypes cannot give a field their alignment.
        self.params = sorted(params, key=lambda param: param.cuda_type != "TensorMap")

    @cached_property
    def host_type(self) -> type[ctypes.Structure]:
        fields = [(param.name, param.host_type) for param in self.params]
        return type("Params", (ctypes.Structure,), {"_fields_": fields})

    def declaration(self) -> str:
        return braced(
            "struct Params", (f"{param.cuda_type} {param.name};" for param in self.params), ";"
        )


@dataclass(frozen=True, eq=False)
class KernelSource:
    name: str
    arch: str
    text: str
    params: ParamsStruct
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    persistent: bool = False  # it loops over its work, and itself waits for the kernel before it
