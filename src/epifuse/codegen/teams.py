"""The body of a sweep in which a team of threads takes each row."""

import ctypes
from collections.abc import Iterator

from epifuse.codegen.elements import ElementWriter, axis_mask
from epifuse.codegen.expression import reducer_type
from epifuse.codegen.source import ParamsStruct, reduction_name
from epifuse.codegen.text import braced, template
from epifuse.plan.teams import BATCH, Step, TeamSpec

_PLACE = "const auto& place, int col"


class TeamWriter(ElementWriter):
    HEADER = "teams.cuh"

    def __init__(self, spec: TeamSpec, params: ParamsStruct) -> None:
        super().__init__(spec.elements, params)
        self.spec = spec

    def start(self) -> list[str]:
        spec, axes = self.spec, self.spec.elements.axis_count
        extents = self.params.schedule("extents", f"Extents<{axes - 1}>", ctypes.c_int64, axes + 1)
        team = template("Team", axes - 1, axis_mask(spec.outer), spec.team, BATCH)
        return [f"const {team} team({extents});"]

    def steps(self) -> Iterator[list[str]]:
        for number, step in enumerate(self.spec.steps):
            yield self._stores(number, step) if step.stores else self._reduction(number, step)

    def _reduction(self, number: int, step: Step) -> list[str]:
        node = self.nodes[step.reduction]
        arguments = [
            self.params.integer(f"groups{number}", node.groups),
            self.params.integer(f"group_cols{number}", node.group),
            *self.params.tensor(reduction_name(step.reduction), node.dtype),
        ]
        body = [
            *self.statements(node.operands, {}),
            f"return {self.expressions.name(node.operands[0])};",
        ]
        return [
            f"team.{template('reduce_columns', reducer_type(node), step.lanes)}(",
            braced(f"    {', '.join(arguments)},\n    [&]({_PLACE})", body, ");"),
        ]

    def _stores(self, number: int, step: Step) -> list[str]:
        fields, writes = [], []
        for index, store in enumerate(step.stores):
            fields.append(f"{self.expressions.type(store.node)} result{index};")
            writes.append(f"{self.target(store)} = results.result{index};")
        values = ", ".join(self.expressions.name(store.node) for store in step.stores)
        compute = [
            *self.statements((store.node for store in step.stores), {}),
            f"return Results{number}{{{values}}};",
        ]
        return [
            braced(f"struct Results{number}", fields, ";"),
            braced(f"const auto compute{number} = [&]({_PLACE})", compute, ";"),
            braced(
                f"team.map({self.params.integer(f'width{number}', step.width)}, compute{number}, "
                f"[&]({_PLACE}, const auto& results)",
                writes,
                ");",
            ),
        ]
