"""Finds the fp8 copies that an epilogue can store, and adds them to its Program."""

from collections.abc import Collection, Iterable, Sequence

from torch.fx import Node

from epifuse.backend.fusion.cut import LAUNCH_BYTES
from epifuse.backend.fusion.regions import Region
from epifuse.backend.graph.fp8_operators import FP8_COPIES, read_copies, source_of
from epifuse.backend.graph.operations import element_count, shape, size_bytes, viewed
from epifuse.backend.graph.roles import Unfusable, row_roles
from epifuse.ir.graph import COPY_BLOCK, Builder, Program
from epifuse.ir.passes.quantized_copies import quantizes_in_one_pass, with_quantized_copies


def quantizers_of(region: Region, fused: Collection[Node]) -> list[Node]:
    """Return the calls of `fp8_copies` that read one of the members `fused`."""
    readers = (user for node in region.members if viewed(node) in fused for user in node.users)
    return [user for user in readers if user.target is FP8_COPIES]


def fits_an_epilogue(region: Region, quantize: Node) -> bool:
    """Whether the tiles of the Region's matmuls hold whole blocks of the quantized matrix."""
    source, matmul = source_of(quantize), region.group.matmuls[0]
    has_the_rows = region.members[source] == (*row_roles(matmul.sizes[:1]), None)
    has_the_rows &= shape(source)[0] == matmul.sizes[0]
    return matmul.stores_copies and has_the_rows and shape(source)[1].hint % COPY_BLOCK == 0


def standalone_bytes(quantizers: Iterable[Node]) -> float:
    """Return the traffic of quantizing each matrix from memory, in a kernel of its own."""
    return sum(
        LAUNCH_BYTES + size_bytes(source) + element_count(source) * len(read_copies(quantize))
        for quantize in quantizers
        for source in [source_of(quantize)]
    )


def with_copies(program: Program, quantizers: Sequence[Node]) -> Program:
    """Replace the last results of `program`, one for each of `quantizers`, with their copies."""
    count = len(program.results)
    first = count - len(quantizers)
    for index, quantize in enumerate(quantizers, first):
        if not quantizes_in_one_pass(program.results[index]):
            raise Unfusable("a block of its fp8 copy has several sources")
        program = with_quantized_copies(program, index, [*read_copies(quantize)])
    kept = *program.results[:first], *program.results[count:]
    return program.with_results(Builder(program.nodes), kept)
