"""Has the backward Program of an fp8 stage quantize the accumulators' gradients as it goes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from epifuse.autodiff.specialize import SpecializedBackward
from epifuse.dispatch.run.fp8_stages import Fp8Matrix, fuses_copies
from epifuse.dispatch.run.quantized_copies import as_copy_parts
from epifuse.ir.graph import QuantizedCopy
from epifuse.ir.joint_graph import RESULT, JointGraph
from epifuse.ir.passes.quantized_copies import with_quantized_copies

CopiesBySource = dict[int, tuple[QuantizedCopy, ...]]  # for some of a stage's matmuls


def with_gradient_copies(
    specialized: SpecializedBackward,
    joint_graph: JointGraph,
    outputs: Sequence[int],
    wanted: CopiesBySource,
    rows: Any,
) -> tuple[SpecializedBackward, CopiesBySource]:
    """Add to the Program those of the `wanted` copies that its kernel can make, and return which.

    `outputs` is that of `Partitioned`. The copies' parts follow the gradients in `places`.
    """
    program, places, first_result = (
        specialized.program,
        specialized.places,
        len(specialized.tensors),
    )
    place_by_reference = {(RESULT, at): place for at, place in zip(outputs, places, strict=True)}
    readers = [place_by_reference.get(reference) for reference in joint_graph.gradients]  # type: ignore[arg-type]
    fused: CopiesBySource = {}
    for source, copies in wanted.items():
        place = readers[source]
        if not program or place is None or place < first_result:
            continue
        if fuses_copies(program, place - first_result, rows):
            is_shared = readers.count(place) > 1 or bool(joint_graph.deferred)
            start = first_result + len(program.results)
            program = with_quantized_copies(program, place - first_result, copies, is_shared)
            places += tuple(range(start, first_result + len(program.results)))
            fused[source] = copies
    by_row = specialized.by_row + (False,) * (len(places) - len(outputs))
    return specialized._replace(program=program, places=places, by_row=by_row), fused


def stored_copies(fused: CopiesBySource, parts: Sequence[Tensor]) -> dict[int, Fp8Matrix]:
    """Group the `parts` that the Program of `with_gradient_copies` has stored, by matmul."""
    rest = iter(as_copy_parts(parts))
    return {
        source: Fp8Matrix.of(copies, [next(rest) for _ in copies])
        for source, copies in fused.items()
    }
