"""Generates the loads, arithmetic and stores that the row and column reduction kernels share."""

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
    """Return a binary literal with a bit set for each of `axes`."""
    return bin(sum(1 << axis for axis in axes))


class ThreadColumns:
    """The `length` adjacent columns that one thread handles, from the CUDA variable `first`.

    The matrix has `width` columns, which the kernel reads from the expression `width_text`. `whole`
    has the reads and stores that move all the thread's columns as one vector.
    """

    def __init__(
        self, length: int, whole: Collection[int | Store], width: int, width_text: str
    ) -> None:
        self.length, self.width, self.ragged = length, width_text, width % length != 0
        self.whole = whole

    def each(self, body: list[str]) -> list[str]:
        """Return a loop of `body` over the columns. Past the edge, `col` is the last column."""
        col = f"min(first + i, {self.width} - 1)" if self.ragged else "first + i"
        return unrolled("i", str(self.length), [f"[[maybe_unused]] const int col = {col};", *body])

    def inside(self, statement: str) -> str:
        """Guard a statement in the loop of `each`, so that it does not run past the edge."""
        return f"if (first + i < {self.width}) {statement}" if self.ragged else statement

    def guarded(self, first: str, body: list[str]) -> str:
        """Return a block that defines `first`, and runs `body` if that column is in bounds."""
        head = f"if (const int first = {first}; first < {self.width})"
        return braced(head, ["[[maybe_unused]] const int col = first;", *body])


class ElementWriter:
    """Base of the two kernels' writers. Its code finds the element in `place` and `col`."""

    def __init__(self, elements: Elements, params: ParamsStruct) -> None:
        self.nodes, self.params = elements.nodes, params
        self.expressions = Expressions(
            elements.nodes, elements.approximated, elements.accesses, params
        )

    def result(self, reduction: int, col: str) -> str:
        """Return the element of a reduction's workspace at the current row and at `col`."""
        data, strides = self.params.tensor(reduction_name(reduction), self.nodes[reduction].dtype)
        return f"{data}[{strides}.at(place.batch, place.row, {col})]"

    def target(self, store: Store) -> str:
        """Return the element that `store` writes."""
        data, strides = self.params.tensor(store.view, self.nodes[store.node].dtype)
        where = _HERE._replace(row="out_row") if self._is_scattered(store) else _HERE
        return f"{data}[{self.expressions.offset(store.view, strides, where, store.columns)}]"

    def _is_scattered(self, store: Store) -> bool:
        return self.expressions.accesses[store.view].index_dtype is not None

    def read(self, index: int, vector_width: int = 1) -> str:
        """Return the read of an input, or of a reduction's result (a "pick" node).

        The value is one element, or an array of the `vector_width` elements that start there.
        """
        node = self.nodes[index]
        if node.op == "pick":
            element = self.result(node.operands[0], _HERE.col(node.columns))
        else:
            element = self.expressions.expression(index, _HERE)
            if at_once := self.expressions.accesses[node.source].slices_at_once:
                call = template("sum", at_once, at_once > FEW_SLICES, vector_width)
                total = f"{self.params.slices(node.source)}.{call}(&{element})"
                return f"{total}[0]" if vector_width == 1 else total
        return element if vector_width == 1 else f"load_vector<{vector_width}>(&{element})"

    def statements(self, roots: Iterable[int], precomputed: Mapping[int, str]) -> list[str]:
        """Return the statements that compute `roots`, reading whatever is not `precomputed`."""
        needed = computed(self.nodes, roots)
        reads = (
            i for i in needed if self.nodes[i].op in ("input", "pick") and i not in precomputed
        )
        return self.expressions.statements(
            needed, _HERE, {**precomputed, **{index: self.read(index) for index in reads}}
        )

    def loaded(
        self, indices: list[int], cols: ThreadColumns, name: str
    ) -> tuple[list[str], dict[int, str]]:
        """Return the lines that load nodes into the struct `name`, and each node's expression."""
        fields, lines, precomputed = [], [], {}
        for index in indices:
            field, kind = f"{name}.of{index}", self.expressions.type(index)
            if is_uniform(self.nodes[index].columns, cols.length):
                fields.append(f"{kind} of{index};")
                lines.append(f"{field} = {self.read(index)};")
                precomputed[index] = field
                continue
            fields.append(f"Array<{kind}, {cols.length}> of{index};")
            if index in cols.whole:
                lines.append(f"{field} = {self.read(index, cols.length)};")
            else:
                lines += cols.each([f"{field}[i] = {self.read(index)};"])
            precomputed[index] = f"{field}[i]"
        return [braced("struct", fields, f" {name}{'' if fields else '{}'};"), *lines], precomputed

    def stored(self, stores: Iterable[Store], cols: ThreadColumns, element: list[str]) -> list[str]:
        """Return the lines that run `element` for each column in `cols`, and store the results."""
        before, after, element = [], [], [*element]
        for number, store in enumerate(stores):
            value = self.expressions.name(store.node)
            if self.expressions.accesses[store.view].asserts:
                element.append(cols.inside(f'assert(!{value} && "{_BAD_INDEX}");'))
                continue
            target = self.target(store)
            scatter = self.expressions.scatter_index(store.view)
            lookup = f"if (const int out_row = {scatter}.at(place.row)"
            guard = f"{lookup}; out_row >= 0) " if self._is_scattered(store) else ""
            if store not in cols.whole:
                element.append(cols.inside(f"{guard}{target} = {value};"))
                continue
            before.append(f"Array<{self.expressions.type(store.node)}, {cols.length}> out{number};")
            element.append(f"out{number}[i] = {value};")
            count = f"{cols.width} - first" if cols.ragged else cols.length
            after.append(f"{guard}store_vector(&{target}, out{number}, {count});")
        return [*before, *cols.each(element), *after]
