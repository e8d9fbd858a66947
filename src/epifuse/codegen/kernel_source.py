"""A kernel's text, and the one struct that it takes as its parameter."""

import ctypes
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from epifuse.arch import HOPPER
from epifuse.codegen.cuda_text import CUDA_TYPES, braced

TENSOR_MAP_BYTES = HOPPER.tma_descriptor_bytes
EARLY_START = ["wait_for_previous_kernel();", "let_next_kernel_start();"]
# Which products fuse with a sum depends on what was hoisted, and so on whether M is 1.
CONTRACTION_OFF = "// Built with --fmad=false, so that a row's bits do not depend on its batch."


class Need(enum.Enum):
    """What a route must put in a field. `Param.key` says of which view, number or box."""

    FIXED = enum.auto()  # the key itself
    NUMBER = enum.auto()
    ADDRESS = enum.auto()  # or a CPU scalar's value
    OFFSET = enum.auto()
    ROWS = enum.auto()
    COLUMNS = enum.auto()
    STRIDES = enum.auto()
    LOOKUP_STRIDES = enum.auto()
    SLICES = enum.auto()
    STAGED_MAP = enum.auto()
    OPERAND_MAP = enum.auto()
    EDGE_MAP = enum.auto()
    SCHEDULE = enum.auto()


class Param(NamedTuple):
    """A field of `Params`, as CUDA and ctypes each declare it."""

    name: str
    cuda_type: str
    host_type: Any
    need: Need
    key: Any


class ParamsStruct:
    """Each method adds a field if it is new, and returns the expression that reads it.

    Sizes are fields rather than literals wherever they can be, so that one kernel serves them all.
    """

    def __init__(self, batch_axes: int, prefix: str = "") -> None:
        self._batch_axes, self._prefix = batch_axes, prefix
        self._fields: dict[str, Param] = {}

    def add(self, name: str, cuda_type: str, host_type: Any, need: Need, key: Any = None) -> str:
        name = self._prefix + name
        self._fields.setdefault(name, Param(name, cuda_type, host_type, need, key))
        return f"params.{name}"

    def include(self, other: "ParamsStruct") -> None:
        self._fields |= other._fields

    def integer(self, name: str, value: int) -> str:
        return self.add(name, "int", ctypes.c_int32, Need.FIXED, value)

    def schedule(self, name: str, cuda_type: str, item: Any, count: int) -> str:
        return self.add(name, cuda_type, item * count, Need.SCHEDULE)

    def number(self, slot: int, dtype: torch.dtype) -> str:
        """A compiled graph passes integers as floats too."""
        if dtype.is_floating_point:
            return self.add(f"number{slot}", "float", ctypes.c_float, Need.NUMBER, slot)
        return f"i64({self.add(f'number{slot}', 'double', ctypes.c_double, Need.NUMBER, slot)})"

    def scalar(self, view: int, dtype: torch.dtype) -> str:
        if dtype.is_floating_point:
            return self.add(f"view{view}", "float", ctypes.c_float, Need.ADDRESS, view)
        return self.add(f"view{view}", "i64", ctypes.c_int64, Need.ADDRESS, view)

    def tensor(self, view: int | str, dtype: torch.dtype | str) -> tuple[str, str]:
        """A view by its index, or a workspace or an operand's part by its name."""
        name = view if isinstance(view, str) else f"view{view}"
        kind = dtype if isinstance(dtype, str) else CUDA_TYPES[dtype]
        data = self.add(name, f"{kind}*", ctypes.c_uint64, Need.ADDRESS, view)
        return data, self._strides(name, view)

    def position(self, view: int) -> tuple[str, str]:
        start = self.add(f"view{view}", "i64", ctypes.c_int64, Need.OFFSET, view)
        return start, self._strides(f"view{view}", view)

    def lookups(self, view: int, count: int) -> str:
        types = f"Array<i64, {count}>", ctypes.c_int64 * count
        return self.add(f"view{view}_lookups", *types, Need.LOOKUP_STRIDES, view)

    def slices(self, view: int) -> str:
        return self.add(f"view{view}_slices", "Slices", ctypes.c_int64 * 2, Need.SLICES, view)

    def tensor_map(self, name: str, need: Need, key: Any) -> str:
        return self.add(name, "TensorMap", ctypes.c_uint8 * TENSOR_MAP_BYTES, need, key)

    def extent(self, name: str, need: Need) -> str:
        """The rows or the columns of a view that has a name."""
        return self.add(f"{name}_{need.name.lower()}", "int", ctypes.c_int32, need, name)

    def row_index(self, name: str, dtype: torch.dtype | None) -> str:
        """What finds a row's place in memory. With no dtype, there is no index."""
        if dtype is None:
            return "OwnRows{}"
        (data, strides), count = self.tensor(name, dtype), self.extent(name, Need.COLUMNS)
        return f"RowIndex<{CUDA_TYPES[dtype]}>{{{data}, {strides}.row, u32({count})}}"

    def swizzle(self, view: int, axis: int) -> None:
        """Before any other use of the view. The host takes the batch axes that a map cannot."""
        kind = f"SwizzledStrides<{self._batch_axes}, {min(axis, self._batch_axes)}>"
        self._strides(f"view{view}", view, kind)

    def _strides(self, name: str, view: int | str, kind: str = "") -> str:
        types = kind or f"Strides<{self._batch_axes}>", ctypes.c_int64 * (self._batch_axes + 2)
        return self.add(f"{name}_strides", *types, Need.STRIDES, view)

    @property
    def params(self) -> Sequence[Param]:
        # Tensor maps go first: ctypes cannot give a field their alignment.
        return sorted(self._fields.values(), key=lambda param: param.cuda_type != "TensorMap")

    def maps(self, need: Need) -> list[str]:
        return [f"params.{param.name}" for param in self.params if param.need is need]

    @cached_property
    def host_type(self) -> type[ctypes.Structure]:
        fields = [(param.name, param.host_type) for param in self.params]
        return type("Params", (ctypes.Structure,), {"_fields_": fields})

    def declaration(self) -> str:
        return braced(
            "struct Params", (f"{param.cuda_type} {param.name};" for param in self.params), ";"
        )


def reduction_name(node: int) -> str:
    return f"reduced{node}"


def gathered_name(phase: int) -> str:
    return f"gathered{phase}"


def operand_name(side: str, source: int) -> str:
    return f"{side}{source}_in_memory"


def part_name(side: str, source: int, part: str) -> str:
    return f"{part}_of_{side}{source}"


@dataclass(frozen=True, eq=False)
class KernelSource:
    name: str
    arch: str
    text: str
    params: ParamsStruct
    threads: int
    shared_bytes: int = 0
    cluster: int = 0  # the fewest CTAs in one, or 0 if it is not launched in clusters
    persistent: bool = False  # it loops over its work
    starts_early: bool = False  # it waits for the kernel before it by itself

    @property
    def contracts(self) -> bool:
        return CONTRACTION_OFF not in self.text


def entry_head(name: str, *launch_bounds: int) -> str:
    return (
        f'extern "C" __global__ __launch_bounds__({", ".join(map(str, launch_bounds))})\n'
        f"void {name}(const __grid_constant__ Params params)"
    )


def preamble(header: str, batch_invariant: bool = False) -> list[str]:
    return [*[CONTRACTION_OFF] * batch_invariant, f'#include "{header}"']
