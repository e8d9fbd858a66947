"""`Convolution`: a 2-D convolution, or its input's gradient (dgrad), as an implicit GEMM.

The matmul has a row for each pixel of the result, and a column for each of its channels.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from epifuse.backend.forms.matmuls import Argument, Binding, Matmul
from epifuse.backend.graph.operations import (
    arguments_of,
    shape,
    value,
)
from epifuse.backend.graph.roles import Roles, RowAxes, Unfusable, row_roles
from epifuse.backend.graph.sizes import Shape, hints, product
from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.ir.graph import ConvParams, Program
from epifuse.ir.passes.conv import with_conv_params
from epifuse.plan.problem.layout import Layout, dense_strides, round_up
from epifuse.plan.tile.im2col import is_stem, why_conv_unsupported
from epifuse.plan.tile.tile_shape import PANEL

aten = torch.ops.aten

_TO_PIXELS = (0, 2, 3, 1)
_TO_TAPS, _TO_TRANSPOSED_TAPS = (2, 3, 1, 0), (2, 3, 0, 1)
_LIBRARY_TIME = 0.9  # relative to our kernel's with no epilogue, in a profile of ResNet-50


@dataclass(frozen=True)
class Convolution(Matmul):
    """The convolution of the images `a` with the weight `b`, which the node `source` computes.

    For an input's gradient, `a` is the output's gradient, and `node` is one of `source`'s results.
    """

    @property
    def source(self) -> Node:
        return self.node.all_input_nodes[0] if self.is_dgrad else self.node

    @property
    def is_dgrad(self) -> bool:
        return self.node.target is operator.getitem

    @property
    def _options(self) -> dict[str, Any]:
        return arguments_of(self.source)

    @property
    def _pixels(self) -> Shape:
        images, _, *sides = shape(self.node)
        return images, *sides

    @property
    def params(self) -> ConvParams:
        """The geometry of the convolution that the kernel runs. A dgrad reverses the taps."""
        stride, before, dilation = (
            (self._options[name][0], self._options[name][-1])
            for name in ("stride", "padding", "dilation")
        )
        height, width = hints(value(self.b).shape[2:])
        if self.is_dgrad:
            before = (height - 1) * dilation[0] - before[0], (width - 1) * dilation[1] - before[1]
        geometry = (height, width), stride, dilation, before, before, self._options["groups"]
        # The epilogue lays out its own results.
        return ConvParams(*geometry, channels_last=False, along_k=False, flipped=self.is_dgrad)

    @property
    def roles(self) -> Roles:
        images, *sides = row_roles(self._pixels)
        return images, None, *sides

    @property
    def axes(self) -> RowAxes:
        return replace(super().axes, is_fixed=True)

    @property
    def accumulator_order(self) -> tuple[int, ...]:
        return _TO_PIXELS

    @property
    def sizes(self) -> Shape:
        channels, depth = shape(self.node)[1], product(shape(self.b))
        return product(self._pixels), channels, depth.over(channels) or depth

    @property
    def form(self) -> tuple[object, ...]:
        """Only 1 x 1 convolutions can share a kernel, since they are plain matmuls."""
        return Convolution, value(self.a).dtype, self._pixels, self.params.is_pointwise or self.node

    def check(self) -> None:
        self.check_geometry()
        if not is_channels_last(self.node):
            raise Unfusable("its images are not channels-last, and Inductor would not convert them")

    def check_geometry(self) -> None:
        """Raise `Unfusable` unless a fused kernel could compute this, in the right layout."""
        options = self._options
        if options["transposed"] or value(self.b).dim() != 4:
            raise Unfusable("it is a transposed convolution, or is not 2-D")
        numbers = [*options["stride"], *options["padding"], *options["dilation"], options["groups"]]
        if any(isinstance(number, Node) for number in numbers) or not _is_static(self.b):
            raise Unfusable("its filter changes from call to call")
        if not all(size.hint for size in (*shape(self.node), *shape(self.a))):
            raise Unfusable("it is empty, or a size depends on a tensor's values")
        super().check()
        params = self.params
        if self.is_dgrad and (params.stride != (1, 1) or params.groups > 1):
            raise Unfusable("it is the input's gradient of a convolution with a stride or groups")
        if params.groups > 1 and value(self.b).shape[1] == 1:
            raise Unfusable("it is a depthwise convolution, for which cuDNN is faster")
        sizes = tuple(shape(self.a)[dim].hint for dim in _TO_PIXELS)
        image = Layout(value(self.a).dtype, sizes, dense_strides(sizes))
        if is_stem(params, image):
            raise Unfusable("cuDNN is faster for a large filter over so few channels")
        if reason := why_conv_unsupported(params, image):
            raise Unfusable(reason)

    def check_dtypes(self) -> None:
        if (dtype := value(self.node).dtype) not in (torch.bfloat16, torch.float16):
            raise Unfusable(f"it is a convolution in {dtype_name(dtype)}")

    def library_us(self, plain_us: float) -> float:
        """Return cuDNN's time. Our kernel pads the columns, and each tap's channels, to 64.

        cuDNN has kernels for fewer columns, and for 16 channels or a multiple of 32.
        """
        params, columns = self.params, self.sizes[1].hint
        if params.is_pointwise:
            return _LIBRARY_TIME * plain_us
        channels = shape(self.a)[1].hint
        step = PANEL // 2 if channels <= 16 or channels % 32 == 0 else PANEL
        used = round_up(channels, step) / round_up(channels, PANEL) * min(columns / PANEL, 1)
        return _LIBRARY_TIME * used * plain_us

    def bind(self, program: Program, group: Sequence[Matmul], axes: RowAxes) -> Binding:
        return super().bind(with_conv_params(program, self.params), group, axes)

    def operands(self, axes: RowAxes) -> list[Argument]:
        """Return the images as (N, H, W, C), and the weight as (R, S, C / groups, O) or (C, O)."""
        if self.params.is_pointwise:
            weight = Argument(self.b, shape(self.b)[:2], () if self.is_dgrad else (1, 0))
        else:
            order = _TO_TRANSPOSED_TAPS if self.is_dgrad else _TO_TAPS
            weight = Argument(self.b, shape(self.b), order)
        return [Argument(self.a, shape(self.a), _TO_PIXELS), weight]


def convolution_of(node: Node) -> Convolution | None:
    """Return the Convolution that `node` is, if it is one."""
    if node.target is aten.convolution.default:
        arguments = arguments_of(node)
        return Convolution(node, arguments["input"], arguments["weight"])
    if node.target is operator.getitem and node.args[1] == 0:
        (source,) = node.all_input_nodes
        if source.target is aten.convolution_backward.default and node.users:
            arguments = arguments_of(source)
            return Convolution(node, arguments["grad_output"], arguments["weight"])
    return None


def is_channels_last(node: Node) -> bool:
    """Whether the channels of the 4-D `node` are adjacent in memory."""
    return hints(value(node).stride())[1] == 1 or shape(node)[1].hint == 1


def _is_static(node: Node) -> bool:
    return all(size.is_static for size in shape(node))
