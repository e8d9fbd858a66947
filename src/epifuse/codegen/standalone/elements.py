"""The text that both kinds of sweep use to read and compute an element."""

from collections.abc import Collection, Iterable, Mapping

from epifuse.codegen.cuda_text import braced, template, unrolled
from epifuse.codegen.expression import Expressions, Where, column_at
from epifuse.codegen.kernel_source import ParamsStruct, reduction_name
from epifuse.plan.problem.elements import FEW_SLICES, Elements, computed
from epifuse.plan.problem.problem import Store
from epifuse.plan.standalone.vectorize import is_uniform

_BAD_INDEX = "epifuse: an index in the epilogue is out of range"
_HERE = Where("place.batch", "place.row", lambda columns: column_at(columns, "col"))


def axis_mask(axes: Iterable[int]) -> str:
    return bin(sum(1 << axis for axis in axes))


class Run:
    """A thread's columns of something `width` wide. They start at the variable `first`."""

    def __init__(
        self, length: int, whole: Collection[int | Store], width: int, width_text: str
    ) -> None:
        """`whole` has the reads and the stores that move all the columns at once."""
        self.length, self.width, self.ragged = length, width_text, width % length != 0
        self.whole = whole

    def each(self, body: list[str]) -> list[str]:
        """Past the edge, `col` repeats the last column."""
        col = f"min(first + i, {self.width} - 1)" if self.ragged else "first + i"
        return unrolled("i", str(self.length), [f"[[maybe_unused]] const int col = {col};", *body])

    def inside(self, statement: str) -> str:
        return f"if (first + i < {self.width}) {statement}" if self.ragged else statement

    def guarded(self, first: str, body: list[str]) -> str:
        head = f"if (const int first = {first}; first < {self.width})"
        return braced(head, ["[[maybe_unused]] const int col = first;", *body])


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
        where = _HERE._replace(row="own_row") if self._is_scattered(store) else _HERE
        return f"{data}[{self.expressions.offset(store.view, strides, where, store.columns)}]"

    def _is_scattered(self, store: Store) -> bool:
        return self.expressions.accesses[store.view].index_dtype is not None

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

    def loaded(self, indices: list[int], run: Run, name: str) -> tuple[list[str], dict[int, str]]:
        """What declares and fills `name`, and where each node then is."""
        fields, lines, given = [], [], {}
        for index in indices:
            field, kind = f"{name}.of{index}", self.expressions.type(index)
            if is_uniform(self.nodes[index].columns, run.length):
                fields.append(f"{kind} of{index};")
                lines.append(f"{field} = {self.read(index)};")
                given[index] = field
                continue
            fields.append(f"Array<{kind}, {run.length}> of{index};")
            if index in run.whole:
                lines.append(f"{field} = {self.read(index, run.length)};")
            else:
                lines += run.each([f"{field}[i] = {self.read(index)};"])
            given[index] = f"{field}[i]"
        return [braced("struct", fields, f" {name}{'' if fields else '{}'};"), *lines], given

    def stored(self, stores: Iterable[Store], run: Run, element: list[str]) -> list[str]:
        """What runs the lines of `element` for each column of the run, and stores the results."""
        before, after, element = [], [], [*element]
        for number, store in enumerate(stores):
            value = self.expressions.name(store.node)
            if self.expressions.accesses[store.view].asserts:
                element.append(run.inside(f'assert(!{value} && "{_BAD_INDEX}");'))
                continue
            target = self.target(store)
            placed = f"if (const int own_row = {self.expressions.places(store.view)}.at(place.row)"
            kept = f"{placed}; own_row >= 0) " * self._is_scattered(store)
            if store not in run.whole:
                element.append(run.inside(f"{kept}{target} = {value};"))
                continue
            before.append(f"Array<{self.expressions.type(store.node)}, {run.length}> out{number};")
            element.append(f"out{number}[i] = {value};")
            count = f"{run.width} - first" if run.ragged else run.length
            after.append(f"{kept}store_run(&{target}, out{number}, {count});")
        return [*before, *run.each(element), *after]
