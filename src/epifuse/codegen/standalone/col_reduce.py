"""Generates the body of a standalone kernel in which each CTA takes a chunk of rows and columns.

The CTA goes down its rows, storing results and accumulating reductions. For each cross-CTA
reduction, the last CTA to arrive then merges all the partial states and stores what depends on
them.
"""

import ctypes
import itertools
from collections.abc import Iterator

from epifuse.codegen.cuda_text import braced, named, template
from epifuse.codegen.expression import reducer_type
from epifuse.codegen.kernel_source import Need, ParamsStruct
from epifuse.codegen.standalone.elements import ElementWriter, ThreadColumns, axis_mask
from epifuse.plan.problem.elements import computed
from epifuse.plan.standalone.col_reduce import ColReduceSpec, CrossCtaReduction, Walk


def partials_name(number: int) -> str:
    """Return the field that points to the partial states of cross-CTA reduction `number`."""
    return f"partials{number}"


class ColReduceWriter(ElementWriter):
    """Writes the reductions' states, the walks down the rows, and the cross-CTA reductions."""

    HEADER = "standalone/col_reduce.cuh"

    def __init__(self, spec: ColReduceSpec, params: ParamsStruct) -> None:
        super().__init__(spec.elements, params)
        self.spec, self.reads, self.widths = spec, dict(spec.reads), itertools.count()
        self.states = {
            index: f"states{number}.of{index}[{'0' if cross_cta.across else 'i'}]"
            for number, cross_cta in enumerate(spec.cross_cta_reductions)
            for index in cross_cta.reductions
        }

    def start(self) -> list[str]:
        """Return the lines that find this CTA's rows and this thread's columns."""
        spec, axes = self.spec, self.spec.elements.axis_count
        extents = self.params.schedule(
            "extents", f"ColReduceExtents<{axes - 1}>", ctypes.c_int64, axes + 2
        )
        shape = {
            "Run": spec.vector_width,
            "Lanes": spec.lanes,
            "Down": spec.down,
            "Batch": spec.batch,
        }
        cta_type = template(
            "ColReduceCta",
            axes - 1,
            axis_mask(spec.outer),
            *itertools.starmap(named, shape.items()),
        )
        return [f"{cta_type} cta({extents});", "[[maybe_unused]] const auto& place = cta.place;"]

    def steps(self) -> Iterator[list[str]]:
        yield from itertools.starmap(self._states_struct, enumerate(self.spec.cross_cta_reductions))
        yield from map(self._walk, self.spec.walks)
        yield from itertools.starmap(
            self._finish_reduction, enumerate(self.spec.cross_cta_reductions)
        )

    def _thread_columns(self, length: int, width: int) -> ThreadColumns:
        width_text = self.params.integer(f"width{next(self.widths)}", width)
        return ThreadColumns(length, self.spec.vectorized, width, width_text)

    def _states_struct(self, number: int, cross_cta: CrossCtaReduction) -> list[str]:
        """Return the struct that holds a thread's states for one cross-CTA reduction."""
        # The widest types go first, so that only the end of the struct is padded.
        ordered = sorted(cross_cta.reductions, key=lambda index: -self.nodes[index].dtype.itemsize)
        count, name = 1 if cross_cta.across else self.spec.vector_width, f"States{number}"
        members = [f"Array<{reducer_type(self.nodes[i])}, {count}> of{i};" for i in ordered]
        merges = (f"merge_each(of{i}, other.of{i});" for i in ordered)
        members.append(braced(f"DEV void merge(const {name}& other)", merges))
        _, alignment = self.spec.states_layout(cross_cta)
        return [braced(f"struct alignas({alignment}) {name}", members, f" states{number};")]

    def _use_loaded(
        self, walk: Walk, cols: ThreadColumns, precomputed: dict[int, str]
    ) -> list[str]:
        """Return the lines that compute a row's loaded elements, and reduce or store them."""
        element = self.statements(walk.roots(self.nodes), precomputed)
        for index in walk.reductions:
            (term,) = self.nodes[index].operands
            value = f"Array<{self.expressions.type(term)}, 1>{{{self.expressions.name(term)}}}"
            line = f"{self.states[index]}.add({value});"
            element.append(cols.inside(line) if self.nodes[index].group > 1 else line)
        return self.stored(walk.stores, cols, element)

    def _reads(self, walk: Walk) -> list[int]:
        return [i for i in computed(self.nodes, walk.roots(self.nodes)) if i in self.reads]

    def _walk(self, walk: Walk) -> list[str]:
        """Return a loop down the CTA's rows. Reads that no row changes are hoisted out of it."""
        cols, reads = self._thread_columns(self.spec.vector_width, walk.width), self._reads(walk)
        fixed = [index for index in reads if not walk.axes & self.reads[index]]
        hoist, precomputed = self.loaded(fixed, cols, "fixed") if fixed else ([], {})
        load, loaded = self.loaded([i for i in reads if i not in fixed], cols, "loaded")
        body = [
            *hoist,
            braced("const auto load = [&](const auto& place)", [*load, "return loaded;"], ";"),
            braced(
                f"cta.walk<{axis_mask(walk.axes)}, {'u64' if self.spec.long else 'u32'}>"
                "(load, [&](const auto& place, const auto& loaded)",
                self._use_loaded(walk, cols, precomputed | loaded),
                ");",
            ),
        ]
        return [cols.guarded("cta.col", body)]

    def _finish_reduction(self, number: int, cross_cta: CrossCtaReduction) -> list[str]:
        """Return the block in which the last CTA to arrive stores a reduction's results."""
        length, first = (1, "0") if cross_cta.across else (self.spec.vector_width, "cta.col")
        results = {index: f"{self.states[index]}.result(0)" for index in cross_cta.reductions}
        picks = {
            index: results[node.operands[0]]
            for index, node in enumerate(self.nodes)
            if node.op == "pick" and node.operands[0] in results
        }
        body = []
        for index in sorted(self.spec.saved.intersection(results)):
            cols = self._thread_columns(length, self.nodes[index].width)
            save = cols.inside(f"{self.result(index, 'col')} = {results[index]};")
            body.append(cols.guarded(first, cols.each([save])))
        for walk in cross_cta.walks:
            cols, reads = self._thread_columns(length, walk.width), self._reads(walk)
            load, precomputed = self.loaded(reads, cols, "loaded") if reads else ([], {})
            body.append(
                cols.guarded(first, [*load, *self._use_loaded(walk, cols, precomputed | picks)])
            )
        partials = self.params.add(partials_name(number), "void*", ctypes.c_uint64, Need.SCHEDULE)
        semaphores = self.params.add("semaphores", "u32*", ctypes.c_uint64, Need.SCHEDULE)
        across = named("Across", cross_cta.across)
        call = template(
            "reduce_across_ctas",
            axis_mask(cross_cta.axes),
            across,
            len(self.spec.cross_cta_reductions),
        )
        return [
            braced(f"if (cta.{call}(states{number}, {partials}, {semaphores} + {number}))", body)
        ]
