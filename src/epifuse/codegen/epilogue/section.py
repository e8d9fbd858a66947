"""The struct that runs one section of the epilogue.

Each node is computed as rarely as it can be: once a tile, once a row or column, or for every
element. `prefetch` is called before the main loop, and `run` after it.
"""

from epifuse.codegen.cuda_text import aliases, braced, paragraphs, template, unrolled
from epifuse.codegen.epilogue.loops import LoopWriter
from epifuse.codegen.expression import Expressions, Where, column_at
from epifuse.plan.epilogue.partition import Reach
from epifuse.plan.epilogue.sections import Varies
from epifuse.plan.gemm.smem import SharedLayout
from epifuse.plan.gemm.spec import GemmSpec


def _fetched_name(node: int, vector: str | None, subscript: str = "i") -> str:
    return f"fetched{node}[{subscript}]" if vector else f"fetched{node}"


class SectionWriter:
    def __init__(
        self, spec: GemmSpec, shared: SharedLayout, expressions: Expressions, index: int
    ) -> None:
        self.spec, self.shared, self.expressions, self.index = spec, shared, expressions, index
        self.section = spec.sections[index]
        self.passes = [
            LoopWriter(spec, shared, expressions, index, n) for n in range(len(self.section.blocks))
        ]
        # The hoisted nodes, by the vector that they lie along. None is for those that never change.
        self.along: dict[str | None, list[int]] = {None: []}
        self.ends = {"Rows": "work.row_end"}
        for node in self.section.hoisted:
            self.along.setdefault(self._vector_of(node), []).append(node)

    def _vector_of(self, node: int) -> str | None:
        varies = self.section.epilogue.variation[node]
        if varies is not Varies.BY_COLUMN:
            return "Rows" if varies is Varies.BY_ROW else None
        owner = next(
            own for own in self.passes if own.each.width == self.expressions.nodes[node].width
        )
        self.ends[f"ColumnsOf{owner.name}"] = owner.width
        return f"ColumnsOf{owner.name}"

    def struct(self) -> str:
        queues = "Stores& stores" + ", Exchange& exchange" * self.spec.exchanges
        queues += ", Hidden& hidden" * self.spec.feeds
        run = f"DEV void run(const Accumulators& acc, const Tile::Work& work, {queues})"
        members = paragraphs(
            aliases(self._types()),
            ["const Params& params;", "const Tile::Thread thread;", *self._fetched()],
            *(own.members() for own in self.passes),
            [braced("DEV void start()", (line for own in self.passes for line in own.start()))],
            [braced("DEV void prefetch(const Tile::Work& work)", self._prefetch())],
            [braced(run, self._run())],
        )
        return braced(f"struct Section{self.index}", members, ";")

    def _types(self) -> dict[str, str]:
        types = {name: meaning for own in self.passes for name, meaning in own.types().items()}
        for vector, nodes in self.along.items():
            if vector is None:
                continue
            along = "Along::ROWS" if vector == "Rows" else "Along::COLUMNS"
            types[vector] = template(
                "Vectors", "Tile", along, self.section.vector_length(nodes[0], self.spec.tiling)
            )
            for node in (node for node in nodes if node in self.section.vectors):
                place = self.shared.offsets[self.index, node], self.shared.consumer_bytes
                types[f"Vector{node}"] = template(
                    f"{vector}::Shared", self.expressions.type(node), *place
                )
        return types

    def _fetched(self) -> list[str]:
        return [
            f"{self.expressions.type(node)} {_fetched_name(node, vector, f'{vector}::PER_THREAD')};"
            for vector, nodes in self.along.items()
            for node in nodes
            if node in self.section.fetched
        ]

    def _where(self, vector: str | None) -> Where:
        position = f"{vector}::position(work, thread, i, {self.ends[vector]})" if vector else "0"
        return Where(
            "work.batch",
            position if vector == "Rows" else "0",
            lambda own: column_at(own, position),
        )

    def _for_each(self, vector: str | None, body: list[str]) -> list[str]:
        return unrolled("i", f"{vector}::PER_THREAD", body) if vector and body else body

    def _prefetch(self) -> list[str]:
        lines = [line for own in self.passes for line in own.prefetch()]
        for vector, nodes in self.along.items():
            where = self._where(vector)
            reads = [
                f"{_fetched_name(node, vector)} = {self.expressions.expression(node, where)};"
                for node in nodes
                if node in self.section.fetched
            ]
            lines += self._for_each(vector, reads)
        return lines

    def _hoisted(self, vector: str | None) -> list[str]:
        nodes = self.along[vector]
        given = {node: _fetched_name(node, vector) for node in self.section.fetched}
        body = self.expressions.statements(nodes, self._where(vector), given)
        body += [
            f"Vector{node}::write(thread, i, v{node});"
            for node in nodes
            if node in self.section.vectors
        ]
        return self._for_each(vector, body)

    def _run(self) -> list[str]:
        vectors = [line for vector in self.along if vector for line in self._hoisted(vector)]
        sync = "sync_warpgroup(thread.consumer());"
        if vectors or self.section.section.tasks(Reach.COLUMN_PART):
            vectors = [
                f"{sync}  // a slower warp may still read the last tile's",
                *vectors,
                *[sync] * bool(vectors),
            ]
        chunk = paragraphs(*(own.chunk() for own in self.passes))
        return paragraphs(
            self._hoisted(None),
            vectors,
            [
                *(line for own in self.passes for line in own.before_chunks()),
                *unrolled("chunk", "Pass0::CHUNKS", chunk, self.section.unrolled),
                *(line for own in self.passes for line in own.after_chunks()),
            ],
        )
