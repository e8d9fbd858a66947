"""The text that both kinds of sweep use to read and compute an element."""

from collections.abc import Iterable, Mapping

from epifuse.codegen.expression import Expressions, Where, column_at
from epifuse.codegen.source import ParamsStruct, reduction_name
from epifuse.codegen.text import template
from epifuse.plan.elements import FEW_SLICES, Elements, computed
from epifuse.plan.problem import Store

_HERE = Where("place.batch", "place.row", lambda columns: column_at(columns, "col"))


def axis_mask(axes: Iterable[int]) -> str:
    return bin(sum(1 << axis for axis in axes))


class ElementWriter:
    """Its text finds the element in the variables `place` and `col`."""

    def __init__(self, elements: Elements, params: ParamsStruct) -> None:
        self.nodes, self.params = elements.nodes, params
        self.expressions = Expressions(
            elements.nodes, elements.approximated, elements.accesses, params
        )

    def result(self, reduction: int, col: str) -> str:
        """In the reduction's workspace."""
        data, strides = self.params.tensor(reduction_name(reduction), self.nodes[reduction].dtype)
        return f"{data}[{strides}.at(place.batch, place.row, {col})]"

    def target(self, store: Store) -> str:
        data, strides = self.params.tensor(store.view, self.nodes[store.node].dtype)
        return f"{data}[{self.expressions.offset(store.view, strides, _HERE, store.columns)}]"

    def read(self, index: int, run: int = 1) -> str:
        """One element of an input or a pick, or an array of the `run` that starts there."""
        node = self.nodes[index]
        if node.op == "pick":
            element = self.result(node.operands[0], _HERE.col(node.columns))
        else:
            element = self.expressions.expression(index, _HERE)
            if at_once := self.expressions.accesses[node.source].slices_at_once:
                call = template("sum", at_once, at_once > FEW_SLICES, run)
                return f"{self.params.slices(node.source)}.{call}(&{element})" + "[0]" * (run == 1)
        return element if run == 1 else f"load_run<{run}>(&{element})"

    def statements(self, roots: Iterable[int], given: Mapping[int, str]) -> list[str]:
        needed = computed(self.nodes, roots)
        reads = (i for i in needed if self.nodes[i].op in ("input", "pick") and i not in given)
        return self.expressions.statements(
            needed, _HERE, {**given, **{index: self.read(index) for index in reads}}
        )
