"""Generates the body of the standalone kernel that stores quantized copies."""

import ctypes
import itertools
from collections.abc import Iterator

from epifuse.codegen.cuda_text import braced, named, template
from epifuse.codegen.kernel_source import ParamsStruct
from epifuse.codegen.quantized_copies import copy_of
from epifuse.codegen.standalone.elements import ElementWriter, ThreadColumns
from epifuse.plan.standalone.quantizer import QuantizedValue, QuantizerSpec


class QuantizerWriter(ElementWriter):
    """Writes a branch for each value, which computes the CTA's tile and stores its copies."""

    HEADER = "standalone/quantizer.cuh"

    def __init__(self, spec: QuantizerSpec, params: ParamsStruct) -> None:
        super().__init__(spec.elements, params)
        self.spec = spec

    def start(self) -> list[str]:
        """Return the line that finds this CTA's tile."""
        axes = self.params.batch_axes
        extents = self.params.schedule(
            "extents", f"QuantizerExtents<{axes}>", ctypes.c_int64, axes + 3
        )
        kind = template("Quantizer", axes, named("Values", len(self.spec.values)))
        return [f"{kind} cta({extents});"]

    def steps(self) -> Iterator[list[str]]:
        return itertools.starmap(self._value, enumerate(self.spec.values))

    def _value(self, number: int, value: QuantizedValue) -> list[str]:
        width = self.params.integer(f"width{number}", value.width)
        cols = ThreadColumns(value.vector_width, self.spec.vectorized, value.width, width)
        inputs = (self.nodes[index] for index in value.reads if self.nodes[index].op == "input")
        indices = [operand for node in inputs for operand in node.operands]
        load, precomputed = self.loaded([*value.reads], cols, "loaded")
        result = f"vector[i] = {self.expressions.name(value.node)};"
        compute = [
            "[[maybe_unused]] const int col = first;",
            *self.statements(indices, {}),
            *(load if value.reads else []),
            f"Array<float, {value.vector_width}> vector;",
            *cols.each([*self.statements([value.node], precomputed), result]),
            "return vector;",
        ]
        head = f"cta.load<{value.vector_width}>({width}, [&](const auto& place, int first)"
        stores = (
            f"cta.store<{named('Aligned', store in self.spec.vectorized)}>"
            f"({copy_of(store, self.expressions)});"
            for store in value.stores
        )
        test = f"if (cta.value_index == {number} && cta.tile_col < {width})"
        return [braced(test, [braced(head, compute, ");"), *stores])]
