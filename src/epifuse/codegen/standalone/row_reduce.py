"""The body of a sweep in which a team of threads takes each row."""

import ctypes
from collections.abc import Iterator

from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, template
from epifuse.codegen.expression import reducer_type
from epifuse.codegen.kernel_source import ParamsStruct, reduction_name
from epifuse.codegen.standalone.elements import ElementWriter, Run, axis_mask
from epifuse.plan.standalone.row_reduce import RowReduceSpec, Step

_FIRST = "[[maybe_unused]] const int col = first;"
_USE = "[&](int first, const auto& loaded)"


class RowReduceWriter(ElementWriter):
    HEADER = "standalone/row_reduce.cuh"

    def __init__(self, spec: RowReduceSpec, params: ParamsStruct) -> None:
        super().__init__(spec.elements, params)
        self.spec = spec

    def start(self) -> list[str]:
        spec, axes = self.spec, self.spec.elements.axis_count
        extents = self.params.schedule("extents", f"Extents<{axes - 1}>", ctypes.c_int64, axes + 1)
        team = template("Team", axes - 1, axis_mask(spec.outer), spec.team, spec.batch)
        return [f"const {team} team({extents});", "const auto& place = team.place;"]

    def steps(self) -> Iterator[list[str]]:
        for number, step in enumerate(self.spec.steps):
            lines = self._stores(number, step) if step.stores else self._reduction(number, step)
            yield [braced("", lines).lstrip()]

    def _reduction(self, number: int, step: Step) -> list[str]:
        node = self.nodes[step.reduction]
        run = self._run(step, f"group_cols{number}", node.group)
        (term,), kind = node.operands, CUDA_TYPES[node.dtype]
        arguments = [
            self.params.integer(f"groups{number}", node.groups),
            run.width,
            *self.params.tensor(reduction_name(step.reduction), node.dtype),
        ]
        lines, given = self._loads(step, run)
        element = [*self.statements([term], given), f"terms[i] = {self.expressions.name(term)};"]
        body = [f"Array<{kind}, {step.run}> terms;", *run.each(element), "return terms;"]
        call = template("reduce_columns", reducer_type(node), step.lanes, named("Run", step.run))
        head = f"team.{call}(\n    {', '.join(arguments)},\n    load, {_USE}"
        return [*lines, braced(head, body, ");")]

    def _stores(self, number: int, step: Step) -> list[str]:
        run = self._run(step, f"width{number}", step.width)
        lines, given = self._loads(step, run)
        element = self.statements((store.node for store in step.stores), given)
        body = [_FIRST, *self.stored(step.stores, run, element)]
        call = template("map", named("Run", step.run))
        return [*lines, braced(f"team.{call}({run.width}, load, {_USE}", body, ");")]

    def _run(self, step: Step, name: str, width: int) -> Run:
        return Run(step.run, step.whole, width, self.params.integer(name, width))

    def _loads(self, step: Step, run: Run) -> tuple[list[str], dict[int, str]]:
        """What reads the values of a whole row, and defines `load` for the others."""
        fixed = [index for index in step.reads if not self.nodes[index].columns.modes]
        hoist, given = self.loaded(fixed, run, "fixed") if fixed else ([], {})
        load, loaded = self.loaded([i for i in step.reads if i not in fixed], run, "loaded")
        head = "const auto load = [&](int first)"
        return [*hoist, braced(head, [_FIRST, *load, "return loaded;"], ";")], given | loaded
