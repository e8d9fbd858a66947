"""`Scaled`: `aten._scaled_mm`, a matmul of fp8 operands that have scales.

A scale for a whole tensor, a row or a column multiplies the accumulator. Scales that change along K
belong to the main loop, so their operands are passed as QTensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from epifuse.backend.forms.matmuls import Argument, Binding, Matmul
from epifuse.backend.graph.operations import arguments_of, nodes_in, shape, value
from epifuse.backend.graph.roles import RowAxes, Unfusable
from epifuse.backend.graph.sizes import ONE, hints
from epifuse.dispatch.args.subclass_operands import Wrapping
from epifuse.formats.numerics.dtypes import dtype_name
from epifuse.formats.numerics.parts import QuantSpec
from epifuse.formats.numerics.recipes import VALUE_DTYPES
from epifuse.ir.graph import Program
from epifuse.plan.config import Config
from epifuse.torch_compat.backend import SCALED_MM, SCALED_MM_V2

_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_BLOCK = 128
_UNBLOCKED_RECIPES = {0, 1}  # `F.ScalingType`'s TensorWise and RowWise


@dataclass(frozen=True)
class Scaled(Matmul):
    """A matmul whose `factors` are the scales of A and B, unless those are `block_scales`."""

    block_scales: tuple[Node, ...] = ()

    @property
    def _accumulates_fast(self) -> bool:
        return bool(arguments_of(self.node)["use_fast_accum"])

    @property
    def form(self) -> tuple[object, ...]:
        return *super().form, value(self.b).dtype, self._accumulates_fast, self.block_scales[:1]

    @property
    def inputs(self) -> list[Node]:
        return [*super().inputs, *self.block_scales]

    def check_dtypes(self) -> None:
        scales = self.factors or self.block_scales
        if not {value(self.a).dtype, value(self.b).dtype} <= _FORMATS.keys():
            raise Unfusable("its operands are not fp8")
        if not scales or any(value(scale).dtype != torch.float32 for scale in scales):
            raise Unfusable("its scales are not fp32 ones for a tensor, a row or a block of 128")
        if (dtype := value(self.node).dtype) not in VALUE_DTYPES:
            raise Unfusable(f"its result is in {dtype_name(dtype)}")

    def configured(self, config: Config) -> Config:
        return replace(config, fast_accumulate=self._accumulates_fast or None)

    def library_us(self, plain_us: float) -> float:
        """Return the time of PyTorch's kernel, by the ratios of `epifuse bench formats`."""
        if self.block_scales:
            return (1.05 if self._b_block == _BLOCK else 0.85) * plain_us
        by_row = any(size != ONE for factor in self.factors for size in shape(factor))
        return (1.0 if by_row else 0.93) * plain_us

    @property
    def _b_block(self) -> int:
        """How many of B's columns share a block's scale."""
        return 1 if shape(self.block_scales[1])[1].hint == self.sizes[1].hint else _BLOCK

    def bind(self, program: Program, group: Sequence[Matmul], axes: RowAxes) -> Binding:
        if not self.block_scales:
            return super().bind(program, group, axes)
        operands: list[Argument] = []
        scales, wrappings = list[Argument](), list[Wrapping]()
        for matmul in group:
            assert isinstance(matmul, Scaled)
            (a, b), (of_a, of_b) = matmul.operands(axes), matmul.block_scales
            # A QTensor's parts have K last, so B's are transposed.
            operands += [a, b._replace(order=(1, 0))]
            scales.append(Argument(of_a, (*a.sizes[:-1], shape(of_a)[1])))
            scales.append(Argument(of_b, shape(of_b), (1, 0)))
            for is_b, rows in enumerate((1, matmul._b_block)):
                slot = len(wrappings)
                name = _FORMATS[value(operands[slot].node).dtype]
                spec = QuantSpec(name, (rows, _BLOCK), transposed=bool(is_b))
                first_slot = slot if is_b else operands.index(a)
                wrappings.append(Wrapping(slot, spec, ("scale",), first_slot=first_slot))
        return Binding(program, operands, scales, tuple(wrappings))


def scaled_of(node: Node) -> Scaled | None:
    """Return the Scaled that `node` is, if it is one."""
    if node.target not in (SCALED_MM, SCALED_MM_V2):
        return None
    arguments = arguments_of(node)
    matmul = Scaled(node, arguments["self"], arguments["mat2"], arguments["bias"])
    scales = (*nodes_in(arguments["scale_a"]), *nodes_in(arguments["scale_b"]))
    recipes = {*arguments.get("recipe_a", ()), *arguments.get("recipe_b", ())}
    is_usual = not (arguments.get("scale_result") or arguments.get("contraction_dim"))
    if len(scales) != 2 or not is_usual or not recipes <= _UNBLOCKED_RECIPES:
        return matmul
    # The operator demands that these sizes match, but may have left their symbols distinct.
    m, n, k = (size.hint for size in matmul.sizes)
    of_a, of_b = (hints(value(scale).shape) for scale in scales)
    whole = (), (1,), (1, 1)
    if of_a in (*whole, (m, 1)) and of_b in (*whole, (1, n)):
        return replace(matmul, factors=scales)
    steps, panels = k / _BLOCK, n / _BLOCK
    if not recipes and of_a == (m, steps) and of_b in ((steps, panels), (steps, n)):
        return replace(matmul, block_scales=scales)
    return matmul
