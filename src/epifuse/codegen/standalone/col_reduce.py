"""The body of a sweep in which each CTA takes a strip of rows and a slab of columns."""

import ctypes
import itertools
from collections.abc import Iterator

from epifuse.codegen.cuda_text import braced, named, template
from epifuse.codegen.expression import reducer_type
from epifuse.codegen.kernel_source import Need, ParamsStruct
from epifuse.codegen.standalone.elements import ElementWriter, Run, axis_mask
from epifuse.plan.problem.elements import computed
from epifuse.plan.standalone.col_reduce import ColReduceSpec, CrossCtaReduction, Walk


def parts_name(meeting: int) -> str:
    return f"parts{meeting}"


class ColReduceWriter(ElementWriter):
    HEADER = "standalone/col_reduce.cuh"

    def __init__(self, spec: ColReduceSpec, params: ParamsStruct) -> None:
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
            "extents", f"ColReduceExtents<{axes - 1}>", ctypes.c_int64, axes + 2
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

    def _run(self, length: int, width: int) -> Run:
        width_text = self.params.integer(f"width{next(self.widths)}", width)
        return Run(length, self.spec.whole, width, width_text)

    def _declared(self, number: int, meeting: CrossCtaReduction) -> list[str]:
        # The widest go first, so that nothing is padded but the end.
        ordered = sorted(meeting.reductions, key=lambda index: -self.nodes[index].dtype.itemsize)
        count, name = 1 if meeting.across else self.spec.run, f"States{number}"
        members = [f"Array<{reducer_type(self.nodes[i])}, {count}> of{i};" for i in ordered]
        merges = (f"merge_each(of{i}, other.of{i});" for i in ordered)
        members.append(braced(f"DEV void merge(const {name}& other)", merges))
        _, alignment = self.spec.states_layout(meeting)
        return [braced(f"struct alignas({alignment}) {name}", members, f" states{number};")]

    def _used(self, walk: Walk, run: Run, given: dict[int, str]) -> list[str]:
        element = self.statements(walk.roots(self.nodes), given)
        for index in walk.reductions:
            (term,) = self.nodes[index].operands
            value = f"Array<{self.expressions.type(term)}, 1>{{{self.expressions.name(term)}}}"
            line = f"{self.states[index]}.add({value});"
            element.append(run.inside(line) if self.nodes[index].group > 1 else line)
        return self.stored(walk.stores, run, element)

    def _reads(self, walk: Walk) -> list[int]:
        return [i for i in computed(self.nodes, walk.roots(self.nodes)) if i in self.reads]

    def _walk(self, walk: Walk) -> list[str]:
        run, reads = self._run(self.spec.run, walk.width), self._reads(walk)
        fixed = [index for index in reads if not walk.axes & self.reads[index]]
        hoist, given = self.loaded(fixed, run, "fixed") if fixed else ([], {})
        load, loaded = self.loaded([i for i in reads if i not in fixed], run, "loaded")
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

    def _meeting(self, number: int, meeting: CrossCtaReduction) -> list[str]:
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
            load, given = self.loaded(reads, run, "loaded") if reads else ([], {})
            body.append(run.guarded(first, [*load, *self._used(walk, run, given | picks)]))
        parts = self.params.add(parts_name(number), "void*", ctypes.c_uint64, Need.SCHEDULE)
        counters = self.params.add("counters", "u32*", ctypes.c_uint64, Need.SCHEDULE)
        across = named("Across", meeting.across)
        call = template("meet", axis_mask(meeting.axes), across, len(self.spec.meetings))
        return [braced(f"if (strip.{call}(states{number}, {parts}, {counters} + {number}))", body)]
