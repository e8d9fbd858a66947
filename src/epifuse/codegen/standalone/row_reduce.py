"""Generates the body of a standalone kernel in which a group of threads takes each row."""

import ctypes
from collections.abc import Iterator

from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, template
from epifuse.codegen.expression import reducer_type
from epifuse.codegen.kernel_source import ParamsStruct, reduction_name
from epifuse.codegen.standalone.elements import ElementWriter, ThreadColumns, axis_mask
from epifuse.plan.standalone.row_reduce import RowReduceSpec, Step

_FIRST = "[[maybe_unused]] const int col = first;"
_USE = "[&](int first, const auto& loaded)"


class RowReduceWriter(ElementWriter):
    """Writes a sequence of steps, each of which goes along the row to reduce or to store."""

    HEADER = "standalone/row_reduce.cuh"

    def __init__(self, spec: RowReduceSpec, params: ParamsStruct) -> None:
        super().__init__(spec.elements, params)
        self.spec = spec

    def start(self) -> list[str]:
        """Return the lines that find this thread's row."""
        spec, axes = self.spec, self.spec.elements.axis_count
        extents = self.params.schedule(
            "extents", f"RowReduceExtents<{axes - 1}>", ctypes.c_int64, axes + 1
        )
        threads_type = template(
            "RowReduceThreads", axes - 1, axis_mask(spec.outer), spec.threads_per_row, spec.batch
        )
        return [f"const {threads_type} threads({extents});", "const auto& place = threads.place;"]

    def steps(self) -> Iterator[list[str]]:
        """Yield each step as a block with its own scope."""
        for number, step in enumerate(self.spec.steps):
            lines = self._stores(number, step) if step.stores else self._reduction(number, step)
            yield [braced("", lines).lstrip()]

    def _reduction(self, number: int, step: Step) -> list[str]:
        node = self.nodes[step.reduction]
        cols = self._thread_columns(step, f"group_cols{number}", node.group)
        (term,), kind = node.operands, CUDA_TYPES[node.dtype]
        arguments = [
            self.params.integer(f"groups{number}", node.groups),
            cols.width,
            *self.params.tensor(reduction_name(step.reduction), node.dtype),
        ]
        lines, precomputed = self._loads(step, cols)
        element = [
            *self.statements([term], precomputed),
            f"terms[i] = {self.expressions.name(term)};",
        ]
        body = [f"Array<{kind}, {step.vector_width}> terms;", *cols.each(element), "return terms;"]
        call = template(
            "reduce_columns", reducer_type(node), step.lanes, named("Run", step.vector_width)
        )
        head = f"threads.{call}(\n    {', '.join(arguments)},\n    load, {_USE}"
        return [*lines, braced(head, body, ");")]

    def _stores(self, number: int, step: Step) -> list[str]:
        cols = self._thread_columns(step, f"width{number}", step.width)
        lines, precomputed = self._loads(step, cols)
        element = self.statements((store.node for store in step.stores), precomputed)
        body = [_FIRST, *self.stored(step.stores, cols, element)]
        call = template("map", named("Run", step.vector_width))
        return [*lines, braced(f"threads.{call}({cols.width}, load, {_USE}", body, ");")]

    def _thread_columns(self, step: Step, name: str, width: int) -> ThreadColumns:
        return ThreadColumns(
            step.vector_width, step.vectorized, width, self.params.integer(name, width)
        )

    def _loads(self, step: Step, cols: ThreadColumns) -> tuple[list[str], dict[int, str]]:
        """Return the lines that load a step's inputs, and the expression of each loaded node.

        Values that are constant along the row are read once. The lambda `load` reads the others.
        """
        fixed = [index for index in step.reads if not self.nodes[index].columns.modes]
        hoist, precomputed = self.loaded(fixed, cols, "fixed") if fixed else ([], {})
        load, loaded = self.loaded([i for i in step.reads if i not in fixed], cols, "loaded")
        head = "const auto load = [&](int first)"
        return [*hoist, braced(head, [_FIRST, *load, "return loaded;"], ";")], precomputed | loaded
