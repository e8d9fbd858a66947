"""The body of a sweep in which each CTA takes a strip of rows and a slab of columns."""

import ctypes
import itertools
from collections.abc import Iterator

from epifuse.codegen.elements import ElementWriter, axis_mask
from epifuse.codegen.expression import reducer_type
from epifuse.codegen.source import Need, ParamsStruct
from epifuse.codegen.text import braced, named, template, unrolled
from epifuse.plan.elements import computed
from epifuse.plan.strips import Meeting, StripSpec, Walk, is_uniform


def parts_name(meeting: int) -> str:
    return f"parts{meeting}"


class _Run:
    """A thread's columns of something `width` wide. They start at the variable `first`."""

    def __init__(self, length: int, width: int, width_text: str) -> None:
        self.length, self.width, self.ragged = length, width_text, width % length != 0

    def each(self, body: list[str]) -> list[str]:
        """Past the edge, `col` repeats the last column."""
        col = f"min(first + i, {self.width} - 1)" if self.ragged else "first + i"
        return unrolled("i", str(self.length), [f"[[maybe_unused]] const int col = {col};", *body])

    def inside(self, statement: str) -> str:
        return f"if (first + i < {self.width}) {statement}" if self.ragged else statement

    def guarded(self, first: str, body: list[str]) -> str:
        head = f"if (const int first = {first}; first < {self.width})"
        return braced(head, ["[[maybe_unused]] const int col = first;", *body])


class StripWriter(ElementWriter):
    HEADER = "strips.cuh"

    def __init__(self, spec: StripSpec, params: ParamsStruct) -> None:
        super().__init__(spec.elements, params)
        self.spec, self.reads, self.widths = spec, dict(spec.reads), itertools.count()
        self.states = {
            index: f"states{number}.of{index}[{'0' if meeting.across else 'i'}]"
            for number, meeting in enumerate(spec.meetings)
            for index in meeting.reductions
        }

    def start(self) -> list[str]:
        spec, axes = self.spec, self.spec.elements.axis_count
        extents = self.params.schedule(
            "extents", f"StripExtents<{axes - 1}>", ctypes.c_int64, axes + 2
        )
        shape = {"Run": spec.run, "Lanes": spec.lanes, "Down": spec.down, "Batch": spec.batch}
        strip = template(
            "Strip", axes - 1, axis_mask(spec.outer), *itertools.starmap(named, shape.items())
        )
        return [f"{strip} strip({extents});", "[[maybe_unused]] const auto& place = strip.place;"]

    def steps(self) -> Iterator[list[str]]:
        yield from itertools.starmap(self._declared, enumerate(self.spec.meetings))
        yield from map(self._walk, self.spec.walks)
        yield from itertools.starmap(self._meeting, enumerate(self.spec.meetings))

    def _run(self, length: int, width: int) -> _Run:
        return _Run(length, width, self.params.integer(f"width{next(self.widths)}", width))

    def _declared(self, number: int, meeting: Meeting) -> list[str]:
        # The widest go first, so that nothing is padded but the end.
        ordered = sorted(meeting.reductions, key=lambda index: -self.nodes[index].dtype.itemsize)
        count, name = 1 if meeting.across else self.spec.run, f"States{number}"
        members = [f"Array<{reducer_type(self.nodes[i])}, {count}> of{i};" for i in ordered]
        merges = (f"merge_each(of{i}, other.of{i});" for i in ordered)
        members.append(braced(f"DEV void merge(const {name}& other)", merges))
        _, alignment = self.spec.states_layout(meeting)
        return [braced(f"struct alignas({alignment}) {name}", members, f" states{number};")]

    def _loaded(self, indices: list[int], run: _Run, name: str) -> tuple[list[str], dict[int, str]]:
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
            if index in self.spec.whole:
                lines.append(f"{field} = {self.read(index, run.length)};")
            else:
                lines += run.each([f"{field}[i] = {self.read(index)};"])
            given[index] = f"{field}[i]"
        return [braced("struct", fields, f" {name}{'' if fields else '{}'};"), *lines], given

    def _used(self, walk: Walk, run: _Run, given: dict[int, str]) -> list[str]:
        before, after, element = [], [], self.statements(walk.roots(self.nodes), given)
        for index in walk.reductions:
            (term,) = self.nodes[index].operands
            value = f"Array<{self.expressions.type(term)}, 1>{{{self.expressions.name(term)}}}"
            line = f"{self.states[index]}.add({value});"
            element.append(run.inside(line) if self.nodes[index].group > 1 else line)
        for number, store in enumerate(walk.stores):
            value, target = self.expressions.name(store.node), self.target(store)
            if store not in self.spec.whole:
                element.append(run.inside(f"{target} = {value};"))
                continue
            before.append(f"Array<{self.expressions.type(store.node)}, {run.length}> out{number};")
            element.append(f"out{number}[i] = {value};")
            count = f"{run.width} - first" if run.ragged else run.length
            after.append(f"store_run(&{target}, out{number}, {count});")
        return [*before, *run.each(element), *after]

    def _reads(self, walk: Walk) -> list[int]:
        return [i for i in computed(self.nodes, walk.roots(self.nodes)) if i in self.reads]

    def _walk(self, walk: Walk) -> list[str]:
        run, reads = self._run(self.spec.run, walk.width), self._reads(walk)
        fixed = [index for index in reads if not walk.axes & self.reads[index]]
        hoist, given = self._loaded(fixed, run, "fixed") if fixed else ([], {})
        load, loaded = self._loaded([i for i in reads if i not in fixed], run, "loaded")
        body = [
            *hoist,
            braced("const auto load = [&](const auto& place)", [*load, "return loaded;"], ";"),
            braced(
                f"strip.walk<{axis_mask(walk.axes)}, {'u64' if self.spec.long else 'u32'}>"
                "(load, [&](const auto& place, const auto& loaded)",
                self._used(walk, run, given | loaded),
                ");",
            ),
        ]
        return [run.guarded("strip.col", body)]

    def _meeting(self, number: int, meeting: Meeting) -> list[str]:
        length, first = (1, "0") if meeting.across else (self.spec.run, "strip.col")
        results = {index: f"{self.states[index]}.result(0)" for index in meeting.reductions}
        picks = {
            index: results[node.operands[0]]
            for index, node in enumerate(self.nodes)
            if node.op == "pick" and node.operands[0] in results
        }
        body = []
        for index in sorted(self.spec.saved.intersection(results)):
            run = self._run(length, self.nodes[index].width)
            save = run.inside(f"{self.result(index, 'col')} = {results[index]};")
            body.append(run.guarded(first, run.each([save])))
        for walk in meeting.walks:
            run, reads = self._run(length, walk.width), self._reads(walk)
            load, given = self._loaded(reads, run, "loaded") if reads else ([], {})
            body.append(run.guarded(first, [*load, *self._used(walk, run, given | picks)]))
        parts = self.params.add(parts_name(number), "void*", ctypes.c_uint64, Need.SCHEDULE)
        counters = self.params.add("counters", "u32*", ctypes.c_uint64, Need.SCHEDULE)
        across = named("Across", meeting.across)
        call = template("meet", axis_mask(meeting.axes), across, len(self.spec.meetings))
        return [braced(f"if (strip.{call}(states{number}, {parts}, {counters} + {number}))", body)]
