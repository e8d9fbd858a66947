"""The text of one pass over a chunk of the tile."""

import itertools
import operator
import re
from collections.abc import Iterator

import torch

from epifuse.codegen.cuda_text import CUDA_TYPES, braced, named, paragraphs, template, unrolled
from epifuse.codegen.expression import Expressions, Where, column_at, columns_type, reducer_type
from epifuse.codegen.kernel_source import Need, reduction_name
from epifuse.ir.column_map import Columns
from epifuse.plan.epilogue.b_boxes import CELL
from epifuse.plan.epilogue.partition import Reach, Task, repeats
from epifuse.plan.epilogue.sections import Varies
from epifuse.plan.epilogue.subtiles import Staged
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec
from epifuse.plan.problem.layout import TMA_ALIGNMENT_BYTES

_CONTEXT = "work, thread, block"


class LoopWriter:
    def __init__(
        self,
        spec: GemmSpec,
        shared: SharedLayout,
        expressions: Expressions,
        section: int,
        number: int,
    ) -> None:
        self.spec, self.shared, self.expressions = spec, shared, expressions
        self.key = section, number
        self.nodes, self.params = expressions.nodes, expressions.params
        self.section = spec.sections[section]
        self.each, self.blocks = self.section.section.passes[number], self.section.blocks[number]
        self.name, self.queue = f"Pass{number}", f"loads{number}"
        self.width = self.params.integer(f"width{section}_{number}", self.each.width)
        self.reductions = [task for task in self.each.tasks if task.reach]
        self.replicated = [task for task in self.each.tasks if task.store and not self.each.run]
        self.fed = [task for task in self.each.tasks if spec.epilogue.feeds(task)]

    def _staged(self, kind: str, items: tuple[Staged, ...]) -> Iterator[tuple[str, Staged]]:
        return ((f"{kind}{self.key[1]}_{index}", item) for index, item in enumerate(items))

    def _sources(self) -> Iterator[tuple[str, Staged]]:
        return self._staged("Source", self.blocks.sources)

    def _sinks(self) -> Iterator[tuple[str, Staged]]:
        return self._staged("Sink", self.blocks.sinks)

    def _map(self, item: Staged) -> str:
        return self.params.tensor_map(
            f"view{item.view}_by_{item.cols}", Need.STAGED_MAP, (item.view, item.cols)
        )

    def _sink_kind(self, sink: Staged) -> str:
        if sink.order is None or self.expressions.accesses[sink.view].index_dtype:
            return "DirectStore"
        return "GroupStore" if self.spec.traits.groups_rows else "TmaStore"

    def _target(self, view: int, dtype: torch.dtype) -> str:
        return ", ".join([*self.params.tensor(view, dtype), self.expressions.places(view)])

    def _pass_of(self, item: Staged) -> str:
        return self.name + "::Paired" * (len(item.nodes) == 2)

    def types(self) -> dict[str, str]:
        blocks, shared = self.blocks, self.shared
        shape = (named("Run", self.each.run), blocks.tile_cols, blocks.chunk_cols, blocks.cols)
        types = {
            self.name: template(
                "Pass",
                "Tile",
                "Accumulator",
                *shape,
                *[named("Spread", False)] * (not self.each.spread),
            )
        }

        def staging(item: Staged, slot_bytes: int, ordered: bool = True) -> list[str]:
            order = [f"Order::{item.order.name}"] if item.order and ordered else []
            slots = template(
                "Slots", shared.offsets[(*self.key, item)], shared.warp_bytes, slot_bytes
            )
            return [
                self._pass_of(item),
                CUDA_TYPES[item.dtype],
                *order,
                columns_type(item.columns),
                slots,
            ]

        for name, item in self._sources():
            mask = bin(self.section.epilogue.accesses[item.view].batch_mask)
            types[name] = template(
                "TmaLoad", *staging(item, shared.load_slot_bytes[self.key]), mask
            )
        for name, item in self._sinks():
            kind = self._sink_kind(item)
            own = staging(item, shared.store_slot_bytes, ordered=kind == "TmaStore")
            if kind == "DirectStore" and item.order:  # only its index keeps TMA from it
                own.append(named("Run", TMA_ALIGNMENT_BYTES // item.dtype.itemsize))
            types[name] = template(kind, *own)
        for task in self.reductions:
            node = self.nodes[task.reduction]
            if task.reach is Reach.COLUMN_PART:
                place = shared.offsets[self.key[0], task.reduction], shared.consumer_bytes
                kind = template("ColumnReduction", self.name, reducer_type(node), *place)
            else:
                # Only this reducer's bits depend on how many values it takes at a time.
                steady = node.op == "logsumexp" and self.spec.traits.batch_invariant
                kind = template(
                    "RowReduction",
                    self.name,
                    reducer_type(node),
                    node.group * (task.reach is Reach.GROUPS),
                    *[named("Stride", CELL)] * steady,
                )
            types[f"Reduction{task.reduction}"] = kind
        return types

    def members(self) -> list[str]:
        """The queue of its full-size arguments."""
        if not self.blocks.sources:
            return []
        reads = [(name, f"{self._map(item)}, {_CONTEXT}") for name, item in self._sources()]
        load = braced(
            "DEV void load(const Tile::Work& work, int block, u32 slot, Barrier full) const",
            (f"{name}::load({place}, slot, full);" for name, place in reads),
        )
        prefetch = braced(
            "DEV void prefetch_to_l2(const Tile::Work& work, int block) const",
            (f"{name}::prefetch_to_l2({place});" for name, place in reads),
        )
        sources = f"Sources{self.key[1]}"
        block_bytes = sum(item.size_bytes for item in self.blocks.sources)
        depth, barriers = self.spec.load_slots(self.blocks), self.shared.load_barriers[self.key]
        queue = template("LoadQueue", self.name, sources, depth, block_bytes, barriers)
        return [
            braced(
                f"struct {sources}",
                ["const Params& params;", "const Tile::Thread thread;", load, prefetch],
                ";",
            ),
            f"{queue} {self.queue}{{{{params, thread}}}};",
        ]

    def start(self) -> list[str]:
        return [f"{self.queue}.init();"] * bool(self.blocks.sources)

    def prefetch(self) -> list[str]:
        lines = [f"{self.queue}.start_tile(work);"] * bool(self.blocks.sources)
        staged = {index for item in self.blocks.sources for index in item.nodes}
        for index in self.each.nodes:
            node = self.nodes[index]
            by_element = self.section.epilogue.variation[index] is Varies.BY_ELEMENT
            if node.op == "input" and by_element and not node.operands and index not in staged:
                tensor = ", ".join(self.params.tensor(node.source, node.dtype))
                prefetch = template("prefetch_rows", self.name, columns_type(node.columns))
                lines.append(f"{prefetch}({tensor}, {self.width}, work, thread);")
        return lines

    def _declared(self, *reaches: Reach) -> list[str]:
        return [
            f"Reduction{t.reduction} reduction{t.reduction};"
            for t in self.reductions
            if t.reach in reaches
        ]

    def _parts(self, task: Task) -> str:
        """The arguments with which a partial reduction is stored."""
        index = task.reduction
        data, strides = self.params.tensor(reduction_name(index), self.nodes[index].dtype)
        if task.reach is Reach.COLUMN_PART:
            return f"{data}, {strides}, {self.width}, work, thread"
        tiles = self.params.integer(f"tiles{self.key[0]}", self.section.cover.tiles)
        return f"{data}, {strides}, {tiles}, work, thread"

    def before_chunks(self) -> list[str]:
        return self._declared(Reach.ROW_PART, Reach.TOTAL_PART)

    def after_chunks(self) -> list[str]:
        lines = []
        for task in self.reductions:
            if task.reach is Reach.TOTAL_PART:
                lines.append(f"reduction{task.reduction}.store_total({self._parts(task)});")
            elif task.reach is Reach.COLUMN_PART:
                lines.append(f"Reduction{task.reduction}::store({self._parts(task)});")
        return lines

    def chunk(self) -> list[str]:
        lines = self._declared(Reach.GROUPS, Reach.ROW)
        lines += [
            f"{self.name}::Chunk<{self.expressions.type(i)}> {self._carrier(i)};"
            for i in self._carried_out()
        ]
        block = [
            f"[[maybe_unused]] const int block = chunk * {self.name}::PARTS + part;",
            *self._reads(),
        ]
        lines += unrolled(
            "part", f"{self.name}::PARTS", paragraphs(block, self._compute(), self._send())
        )
        for task in self.reductions:
            state = f"reduction{task.reduction}"
            if task.reach is Reach.ROW and self.section.exchanges:
                lines.append(f"exchange.finish({state});")
            elif task.reach in (Reach.GROUPS, Reach.ROW):
                lines.append(f"{state}.finish();")
            elif task.reach is Reach.ROW_PART:
                lines.append(f"if ({self.name}::ends_slab(chunk))")
                lines.append(
                    f"  {state}.store_rows({self._parts(task)}, chunk * {self.name}::PARTS);"
                )
        return lines

    def _carried_out(self) -> list[int]:
        alike = (
            other for other in self.section.section.passes if other.geometry == self.each.geometry
        )
        return sorted(
            {index for other in alike for index in other.carried}.intersection(self.each.nodes)
        )

    def _carrier(self, index: int) -> str:
        """Passes of another geometry may carry the same node, for columns of their own."""
        geometries = [other.geometry for other in self.section.section.passes]
        return f"carried{geometries.index(self.each.geometry)}_{index}"

    def _vectors(self) -> list[int]:
        return [index for index in self.each.hoisted if index in self.section.vectors]

    def _reads(self) -> list[str]:
        lines = [
            f"const auto block{held.node} = {self.name}::take<{columns_type(held.columns)}>"
            f"(acc[{held.phase}], chunk, part);"
            for held in self.section.cover.held
            if held.node in self.each.nodes
        ]
        lines += [
            f"const auto block{i} = Vector{i}::read<{self.name}>(thread, block);"
            for i in self._vectors()
        ]
        if not self.blocks.sources:
            return lines
        return [
            *lines,
            f"const u32 loaded = {self.queue}.wait();",
            *(f"const auto {n.lower()} = {n}::read(thread, loaded);" for n, _ in self._sources()),
        ]

    def _given(self) -> dict[int, str]:
        """Where each value that this pass does not compute is found."""
        given = {index: f"block{index}[i]" for index in self._vectors()}
        for index in self.each.carried:
            given[index] = f"{self._carrier(index)}[part * {self.name}::VALUES + i]"
        for name, item in self._sources():
            given |= {
                index: f"{name.lower()}[{_slot(item, phase)}]"
                for phase, index in enumerate(item.nodes)
            }
        for index in self.each.nodes:
            node = self.nodes[index]
            if node.op == "acc":
                bits = f"block{index}[i]"
                given[index] = bits if node.dtype.is_floating_point else f"__float_as_int({bits})"
            elif node.op == "pick":
                col = column_at(
                    node.columns, f"part * {self.name}::COLS + {self.name}::col_in_block(0, i)"
                )
                given[index] = f"reduction{node.operands[0]}.at({self.name}::half(i), {col})"
        return given

    def _col(self, columns: Columns) -> str:
        """The column to read for an element, which is some valid one if that is past the edge."""
        # What a row's lanes share is found without the lane, so that the compiler loads it once.
        shared = self.each.run and repeats(columns, self.each.run)
        place = f"0, i - i % {self.name}::RUN" if shared else "thread.lane, i"
        within, cols = f"{self.name}::col_in_block({place})", self.blocks.cols
        periods = itertools.accumulate((size for size, _ in columns.modes[:-1]), operator.mul)
        if self.each.width % cols or any(period % cols and cols % period for period in periods):
            return column_at(columns, f"min(corner.first_col + {within}, {self.width} - 1)")
        # Blocks are alike, and wholly inside or outside, so their elements are at fixed distances.
        start = column_at(columns, f"min(corner.first_col, {self.width} - {cols})")
        return f"{start} + {column_at(columns._replace(offset=0), within)}"

    def _packed_bits(self) -> Iterator[tuple[int, str]]:
        """The arguments that have a byte for eight columns, and one load for each of two rows."""
        cols = self.blocks.cols
        if not self.each.run or self.each.width % cols:
            return
        first = f"min(corner.first_col, {self.width} - {cols}) / 8"
        rows = [f"min(corner.row + {down}, work.row_end - 1)" for down in (0, 8)]
        for index in self.each.nodes:
            node = self.nodes[index]
            bytewise = node.columns == Columns(0, ((8, 0), (self.each.width // 8, 1)))
            plain = node.op == "input" and not node.operands
            if plain and bytewise and self.expressions.accesses[node.source].in_words:
                places = (Where("work.batch", row, lambda _: first) for row in rows)
                reads = (self.expressions.expression(index, place) for place in places)
                loads = ",\n    ".join(f"load_run<{cols // 8}>(&{read})" for read in reads)
                kind = template("Array", self.expressions.type(index), cols // 8)
                yield index, f"const {kind} bytes{index}[] = {{\n    {loads}}};"

    def _compute(self) -> list[str]:
        name, expressions = self.name, self.expressions
        where = Where("work.batch", "min(row, work.row_end - 1)", self._col)
        given, packed = self._given(), dict(self._packed_bits())
        given |= {i: f"bytes{i}[{name}::half(i)][{name}::col_in_block(0, i) / 8]" for i in packed}
        # A position needs no clamping, since nothing is read there.
        given |= {
            i: column_at(self.nodes[i].columns, "col")
            for i in self.each.nodes
            if self.nodes[i].op == "column"
        }
        element = expressions.statements(
            {*self.each.nodes, *self.each.carried, *self._vectors()}, where, given
        )
        element += [
            f"{self._carrier(i)}[part * {name}::VALUES + i] = v{i};" for i in self._carried_out()
        ]

        fragments = [*packed.values()]
        for sink, item in self._sinks():
            types = {expressions.type(index) for index in item.nodes}
            kind = types.pop() if len(types) == 1 else CUDA_TYPES[item.dtype]
            fragments.append(f"{self._pass_of(item)}::Fragment<{kind}> {sink.lower()};")
            for phase, index in enumerate(item.nodes):
                value = expressions.name(index)
                value = value if expressions.type(index) == kind else f"cast<{kind}>({value})"
                element.append(f"{sink.lower()}[{_slot(item, phase)}] = {value};")
        for number, task in enumerate(self.replicated or self.fed):
            index = self.section.epilogue.value_of(task)
            fragments.append(f"{name}::Fragment<{expressions.type(index)}> result{number};")
            element.append(f"result{number}[i] = {expressions.name(index)};")
        for task in self.reductions:
            fragments.append(
                f"{name}::Fragment<{expressions.type(task.node)}> terms{task.reduction};"
            )
            term = expressions.name(task.node)
            if inside := self._inside(task):
                term = f"{inside} ? {term} : {reducer_type(self.nodes[task.reduction])}::padding()"
            element.append(f"terms{task.reduction}[i] = {term};")

        text = "\n".join(element)
        places = {
            "row": f"corner.row + {name}::row_in_block(0, i)",
            "col": f"corner.col + {name}::col_in_block(0, i)",
        }
        used = [
            f"const int {word} = {place};"
            for word, place in places.items()
            if re.search(rf"(?<![.\w]){word}\b", text)
        ]
        if used or packed or "corner" in text:
            fragments.insert(0, f"const auto corner = {name}::corner({_CONTEXT});")
        return [*fragments, *unrolled("i", f"{name}::VALUES", [*used, *element])]

    def _overhangs(self, task: Task) -> bool:
        """Whether columns past the edge could reach the reduction's results."""
        tiles = self.spec.tiling.cluster_n if self.section.exchanges else self.section.cover.tiles
        along_row = task.reach not in (Reach.GROUPS, Reach.COLUMN_PART)
        return along_row and tiles * self.blocks.tile_cols > task.width

    def _inside(self, task: Task) -> str:
        """What keeps an element past the edge out of a reduction, unless its whole block is."""
        tests = []
        if task.reach is Reach.TOTAL_PART:
            tests.append("row < work.row_end")
        if self._overhangs(task) and task.width % self.blocks.cols:
            tests.append(f"{self.name}::col_in_block(0, i) < {self.width} - corner.col")
        return " && ".join(tests)

    def _send(self) -> list[str]:
        lines = []
        for task in self.reductions:
            index = task.reduction
            by_column = task.reach is Reach.COLUMN_PART
            call = (
                f"Reduction{index}::add({_CONTEXT}" if by_column else f"reduction{index}.add(part"
            )
            if self._overhangs(task) and task.width % self.blocks.cols == 0:
                call = f"if ({self.name}::first_col(work, block) < {self.width}) {call}"
            lines.append(f"{call}, terms{index});")
        for number, (node, *_, store, _, _) in enumerate(self.replicated):
            assert store
            sink = template(
                "ReplicatedStore",
                self.name,
                self.expressions.type(node),
                columns_type(store.columns),
            )
            tensor = self._target(store.view, self.nodes[node].dtype)
            lines.append(f"{sink}::send({tensor}, {self.width}, {_CONTEXT}, result{number});")
        if self.fed:
            lines.append(f"hidden.write<{self.name}>(thread, block, result0);")
            # ptxas would overlap the long chains of all the blocks, until it spilled.
            lines += ["keep_order();"] * (not self.section.cheap)
        return (
            lines
            + self._store()
            + [f"{self.queue}.refill(work, block);"] * bool(self.blocks.sources)
        )

    def _store(self) -> list[str]:
        names = [name for name, _ in self._sinks()]
        if not names:
            return ["hand_to_tma();"] * bool(self.blocks.sources)
        lines = [
            *(f"const auto packed{i} = {n}::packed({n.lower()});" for i, n in enumerate(names)),
            "const u32 slot = stores.acquire();",
            *(f"{name}::write(thread, slot, packed{i});" for i, name in enumerate(names)),
            "hand_to_tma();",
        ]
        for name, item in self._sinks():
            kind = self._sink_kind(item)
            target = (
                self._target(item.view, item.dtype) if kind == "DirectStore" else self._map(item)
            )
            if kind == "GroupStore":
                target = ", ".join([target, *self.params.tensor(item.view, item.dtype)])
            width = "2 * " * (len(item.nodes) == 2) + self.width
            lines.append(f"{name}::send({target}, {width}, {_CONTEXT}, slot);")
        return [*lines, "stores.commit();"]


def _slot(item: Staged, phase: int) -> str:
    return "i" if len(item.nodes) == 1 else f"2 * i + {phase}"
