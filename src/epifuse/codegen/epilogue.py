"""The `Epilogue` struct of a Hopper kernel.

Each node is computed as rarely as it can be: once a tile, once a row or column, or for every
element. `kernels/gemm.cuh` calls `prefetch` before the main loop and `run` after it.
"""

from epifuse.codegen.expression import define, statements, variable
from epifuse.codegen.source import (
    Param,
    input_name,
    map_param,
    output_name,
    value_params,
    view_params,
)
from epifuse.codegen.text import CUDA_TYPES, braced, paragraphs, template
from epifuse.plan.kernel import BLOCK_ROWS, GemmSpec
from epifuse.plan.problem import Varies

_VECTORS = {Varies.BY_ROW: "Rows", Varies.BY_COLUMN: "Columns"}


class EpilogueWriter:
    def __init__(self, spec: GemmSpec) -> None:
        self.spec = spec
        self.epilogue = spec.product.epilogue
        self.nodes = self.epilogue.program.nodes
        self.sources = self.epilogue.inputs_that_vary(Varies.BY_ELEMENT)
        # What each thread fetches for itself before the main loop: scalars and vector elements.
        self.held = [
            read.node
            for read in self.epilogue.inputs
            if read not in self.sources and not read.by_value
        ]

    def params(self) -> list[Param]:
        axes = self.spec.product.batch_axes
        params = [map_param(input_name(source.node)) for source in self.sources]
        for node in self.held:
            params += view_params(input_name(node), self.nodes[node].dtype, axes)
        for index, dtype in enumerate(self.epilogue.program.result_dtypes):
            name, direct = output_name(index), self.epilogue.direct_stores[index]
            params += view_params(name, dtype, axes, writable=True) if direct else [map_param(name)]
        return params + value_params(self.epilogue)

    def struct(self) -> str:
        maps = [param.name for param in self.params() if param.cuda_type == "TensorMap"]
        members = paragraphs(
            self._types(),
            self._state(),
            [
                braced(
                    "static DEV void prefetch_maps(const Params& params)",
                    (f"prefetch_map(params.{name});" for name in maps),
                )
            ],
            [braced("DEV void start()", ["loads.init();"] if self.sources else [])],
            *([method] for method in self._source_methods()),
            [braced("DEV void prefetch(const Tile::Work& work)", self._prefetch())],
            [
                braced(
                    "DEV void run(const MainLoop::Accumulator& acc, const Tile::Work& work)",
                    self._run(),
                )
            ],
            [braced("DEV void finish()", ["stores.drain();"])],
        )
        return braced("struct Epilogue", members, ";")

    def _type(self, node: int) -> str:
        return CUDA_TYPES[self.nodes[node].dtype]

    def _types(self) -> list[str]:
        staging, shared = self.spec.staging, self.spec.shared
        types = {
            "Block": template("BlockShape", "Tile", "MainLoop::Accumulator", staging.block_cols)
        }
        for varies, name in _VECTORS.items():
            if self.epilogue.nodes(varies):
                types[name] = template("Vectors", "Block", f"Along::{name.upper()}")
        for node, offset in zip(self.epilogue.shared_vectors, shared.vectors, strict=True):
            owner = _VECTORS[self.epilogue.variation[node]]
            types[f"Vector{node}"] = template(f"{owner}::Shared", self._type(node), offset)
        for source, offset in zip(self.sources, shared.sources, strict=True):
            types[f"Source{source.node}"] = template(
                "TmaSource",
                "Block",
                self._type(source.node),
                staging.load_slots,
                offset,
                bin(source.batch_mask),
            )
        for index, result in enumerate(self.epilogue.program.results):
            kind = "DirectSink" if self.epilogue.direct_stores[index] else "TmaSink"
            types[f"Sink{index}"] = template(
                kind, "Block", self._type(result), staging.store_slots, shared.sinks[index]
            )
        return [f"using {name} = {meaning};" for name, meaning in types.items()]

    def _state(self) -> list[str]:
        staging = self.spec.staging
        lines = [
            "const Params& params;",
            "const Tile::Thread thread;",
            f"StoreQueue<{staging.store_slots}> stores;",
        ]
        if self.sources:
            block_bytes = BLOCK_ROWS * staging.block_cols * sum(self.epilogue.source_bytes)
            queue = template(
                "LoadQueue",
                "Block",
                staging.load_slots,
                block_bytes,
                self.spec.shared.load_barriers,
            )
            lines.append(f"{queue} loads{{thread}};")
        for node in self.held:
            owner = _VECTORS.get(self.epilogue.variation[node])
            kind = f"{owner}::Elements<{self._type(node)}>" if owner else self._type(node)
            lines.append(f"{kind} {input_name(node)};")
        return lines

    def _source_methods(self) -> list[str]:
        if not self.sources:
            return []
        reads = [
            (f"Source{s.node}", f"params.{input_name(s.node)}, work, thread, block")
            for s in self.sources
        ]
        return [
            braced(
                "DEV void load(const Tile::Work& work, int block, u32 slot, Barrier full) const",
                (f"{source}::load({place}, slot, full);" for source, place in reads),
            ),
            braced(
                "DEV void prefetch_to_l2(const Tile::Work& work, int block) const",
                (f"tma_prefetch_to_l2({source}::box({place}));" for source, place in reads),
            ),
        ]

    def _prefetch(self) -> list[str]:
        lines = ["loads.start_tile(*this, work);"] if self.sources else []
        for node in self.held:
            name = input_name(node)
            if owner := _VECTORS.get(self.epilogue.variation[node]):
                lines.append(
                    f"{name} = {owner}::fetch(params.{name}, params.{name}_strides, work, thread);"
                )
            else:
                lines.append(
                    f"{name} = params.{name}[params.{name}_strides.of_matrix(work.batch)];"
                )
        return lines

    def _run(self) -> list[str]:
        unroll = "#pragma unroll" + ("" if self.epilogue.unrolled else " 1")
        return paragraphs(
            statements(self.epilogue, self._needed(Varies.NEVER), input_name),
            self._share_vectors(),
            [unroll, braced("for (int block = 0; block < Block::COUNT; ++block)", self._block())],
        )

    def _needed(self, varies: Varies) -> list[int]:
        """The nodes of one kind, less the final casts that the sinks make."""
        used = set(self.epilogue.stored_nodes).union(*(node.operands for node in self.nodes))
        return [index for index in self.epilogue.nodes(varies) if index in used]

    def _share_vectors(self) -> list[str]:
        if not self.epilogue.shared_vectors:
            return []
        lines = [
            "sync_warpgroup(thread.consumer());  // a slower warp may still read the last tile's"
        ]
        for varies, owner in _VECTORS.items():
            body = statements(
                self.epilogue, self._needed(varies), lambda node: f"{input_name(node)}[i]"
            )
            body += [
                f"Vector{node}::write(thread, i, v{node});"
                for node in self.epilogue.shared_vectors
                if self.epilogue.variation[node] is varies
            ]
            if body:
                lines += [
                    "#pragma unroll",
                    braced(f"for (int i = 0; i < {owner}::PER_THREAD; ++i)", body),
                ]
        return [*lines, "sync_warpgroup(thread.consumer());"]

    def _block(self) -> list[str]:
        vectors, stored = self.epilogue.shared_vectors, self.epilogue.stored_nodes
        reads = [
            f"const auto block{node} = Block::take(acc, block);"
            for node, _ in self.epilogue.program.find("acc")
        ]
        reads += [
            f"const auto block{node} = Vector{node}::read(thread, block);" for node in vectors
        ]
        if self.sources:
            reads.append("const u32 loaded = loads.wait();")
        reads += [
            f"const auto block{s.node} = Source{s.node}::read(thread, loaded);"
            for s in self.sources
        ]

        element = [define(self.epilogue, node, f"block{node}[i]") for node in vectors]
        element += statements(
            self.epilogue, self._needed(Varies.BY_ELEMENT), lambda node: f"block{node}[i]"
        )
        element += [
            f"result{index}[i] = {variable(self.epilogue, node)};"
            for index, node in enumerate(stored)
        ]
        compute = [
            f"Block::Fragment<{self._type(node)}> result{index};"
            for index, node in enumerate(stored)
        ]
        compute += ["#pragma unroll", braced("for (int i = 0; i < Block::VALUES; ++i)", element)]

        store = ["const u32 slot = stores.acquire();"]
        store += [
            f"Sink{index}::write(thread, slot, result{index});" for index in range(len(stored))
        ]
        store.append("stores.publish();")
        for index, direct in enumerate(self.epilogue.direct_stores):
            target = f"params.{output_name(index)}"
            target += f", {target}_strides" if direct else ""
            store.append(f"Sink{index}::send({target}, work, thread, block, slot);")
        store.append("stores.commit();")
        if self.sources:
            store.append("loads.refill(*this, work, block);")
        return paragraphs(reads, compute, store)
